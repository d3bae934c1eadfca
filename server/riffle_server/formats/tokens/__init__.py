"""Files of token IDs."""
