"""Worker processes, for work that holds Python's lock for long or calls a library that may crash."""
