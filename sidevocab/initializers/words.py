"""Starts that need only the base's table: other words for a term, or no knowledge of it at all."""

import unicodedata
import zlib

import torch
from torch import Tensor

from sidevocab.initializers.sources import Sources, blend
from sidevocab.terms import Term


def similar(term: Term, sources: Sources) -> Tensor | None:
    return blend((sources.row(word), weight) for word, weight in term.similar)


def full_form(term: Term, sources: Sources) -> Tensor | None:
    return sources.row(term.full_form) if term.full_form else None


def unicode_name(term: Term, sources: Sources) -> Tensor | None:
    """For an emoji or another symbol: 🩺 starts from "stethoscope"."""
    if any(map(str.isalnum, term.text)):
        return None
    names = (unicodedata.name(c, "") for c in term.text if unicodedata.category(c) == "So")
    return blend((sources.row(name.lower()), 1) for name in names if name)


def mean(term: Term, sources: Sources) -> Tensor:
    return sources.table_mean


def zeros(term: Term, sources: Sources) -> Tensor:
    return torch.zeros_like(sources.table_mean)


def noise(term: Term, sources: Sources) -> Tensor:
    """With the table's mean and spread in each dimension. A term always gets the same draw."""
    generator = torch.Generator().manual_seed(zlib.crc32(term.text.encode()))
    draw = torch.randn(len(sources.table_mean), generator=generator)
    return sources.table_mean + sources.table_spread * draw.to(sources.table_mean)
