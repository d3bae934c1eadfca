"""From positions to samples: the block cache, prefetching and gathering."""
