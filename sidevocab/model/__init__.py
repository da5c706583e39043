"""The side table, adapter and head, their routing, and what we know of architectures."""
