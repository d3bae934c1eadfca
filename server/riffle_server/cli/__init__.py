"""The `riffle` command: one file for each subcommand."""
