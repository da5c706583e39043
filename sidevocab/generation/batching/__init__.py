"""Continuous batching: sequences with different packs share passes, and join as others end."""
