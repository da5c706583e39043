"""The side table, its adapter and the side head, for training and for inference."""
