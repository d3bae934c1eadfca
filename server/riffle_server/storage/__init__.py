"""Bytes on disk, in S3 or behind any fsspec URL: ranged reads, retries, the state store and the cache."""
