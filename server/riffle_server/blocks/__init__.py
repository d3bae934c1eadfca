"""Decoded blocks, from wanted to dropped."""
