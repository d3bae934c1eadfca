"""Shards that hold samples end to end: WebDataset and MDS."""
