"""The peers, one file for each library. These run in the peers' environment.

A loader is a generator `(data, workers)` of endless batches. A conversion is a function `(data, out)`, and its loader
gets `out` as its `data`.
"""
