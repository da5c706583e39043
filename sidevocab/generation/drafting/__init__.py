"""Speculative decoding: a pack drafts tokens, and the model checks them in one pass."""
