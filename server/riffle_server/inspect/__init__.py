"""Questions about a run, answered with no serving."""
