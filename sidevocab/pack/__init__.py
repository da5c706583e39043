"""A pack: its contents, its files, the fingerprint of its base and its card."""

from sidevocab.pack.pack import Pack

__all__ = ["Pack"]
