"""Where the tasks of a scan run."""
