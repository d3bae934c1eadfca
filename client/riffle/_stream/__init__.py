"""Streams and datasets: what to ask a server for, and how far a loop has come."""
