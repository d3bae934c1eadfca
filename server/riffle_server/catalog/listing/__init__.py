"""From a source's paths to its shards."""
