"""Initialisers that need only the base's embedding. Each gives a row, (width,), or None."""

import unicodedata
import zlib

import torch
from torch import Tensor

from sidevocab.pack.initializers.sources import Sources, blend
from sidevocab.terms import Term


def similar(term: Term, sources: Sources) -> Tensor | None:
    """Return the weighted mean of the rows of the term's similar words."""
    return blend((sources.row(word), weight) for word, weight in term.similar)


def full_form(term: Term, sources: Sources) -> Tensor | None:
    """Return the row of what the term abbreviates."""
    return sources.row(term.full_form) if term.full_form else None


def unicode_name(term: Term, sources: Sources) -> Tensor | None:
    """Return the row of the Unicode name of an emoji or a symbol: "stethoscope" for 🩺."""
    if any(map(str.isalnum, term.text)):
        return None
    symbols = (character for character in term.text if unicodedata.category(character) == "So")
    names = (unicodedata.name(symbol, "") for symbol in symbols)
    return blend((sources.row(name.lower()), 1) for name in names if name)


def mean(term: Term, sources: Sources) -> Tensor:
    """Return the mean of the base's rows."""
    return sources.table_mean


def zeros(term: Term, sources: Sources) -> Tensor:
    """Return a row of zeros."""
    return torch.zeros_like(sources.table_mean)


def noise(term: Term, sources: Sources) -> Tensor:
    """Draw a row with the base's mean and spread in each dimension, seeded by the term's text."""
    generator = torch.Generator().manual_seed(zlib.crc32(term.text.encode()))
    draw = torch.randn(len(sources.table_mean), generator=generator)
    return sources.table_mean + sources.table_spread * draw.to(sources.table_mean)
