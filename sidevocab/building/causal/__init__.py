"""Training for a causal model. One pass of the teacher serves both mining and training."""
