"""Replicas on a Ray cluster, and how clients find them."""
