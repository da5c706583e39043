"""The immutable `Pack`: how one is made without training, changed, described and stored."""

from sidevocab.pack.pack import Pack

__all__ = ["Pack"]
