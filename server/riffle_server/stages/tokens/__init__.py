"""What the stages `tokenize` and `pack` are made of: loading a tokenizer, and laying documents out in sequences."""
