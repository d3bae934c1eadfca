"""Folders whose files say what the data is: cards, logs, indexes, class folders and metadata."""
