"""From the rows of a block to its samples: splits, where, template, tokenize and pack."""
