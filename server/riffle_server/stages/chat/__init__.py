"""Conversations and pairs to tokens and loss masks. It runs for each row, and so in the worker pool."""
