"""Open jobs, and what the state store keeps of them."""
