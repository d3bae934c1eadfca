"""Commits: checkpoints that a server stores."""
