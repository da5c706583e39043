"""Training for a causal model. It reads the text once, and that reading prices and teaches."""
