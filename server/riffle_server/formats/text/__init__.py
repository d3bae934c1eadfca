"""JSON, CSV and plain text."""
