"""From a span as it arrives to the batch that a loop receives."""
