"""What the public adapters are made of."""
