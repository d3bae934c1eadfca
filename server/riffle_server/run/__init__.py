"""A recipe's order under a seed: its steps, what a checkpoint means, and changes."""
