"""Training for a masked model, on masked terms and their masked neighbours."""
