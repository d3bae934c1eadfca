"""Ranged reads from disks, S3 and other URLs."""
