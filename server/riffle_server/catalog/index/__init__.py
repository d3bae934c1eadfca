"""Scans of shards, and the snapshots that are made of them."""
