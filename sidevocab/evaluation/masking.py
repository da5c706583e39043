"""Choosing which tokens of a text to mask."""

import zlib
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional


class MaskRates(NamedTuple):
    """How likely a token is to be masked: a term, a neighbour of an unmasked term, or any other."""

    term: float
    neighbour: float
    other: float


MEASURING_RATES = MaskRates(term=0, neighbour=0.5, other=0.15)
"""Most of a pack's cost falls on neighbours, so they are masked more often and weighted less."""


def draw_masks(
    is_term: Tensor, is_special: Tensor, rates: MaskRates, generator: torch.Generator
) -> Tensor:
    """Return 0 for each token that stays, and for a masked one how many tokens it stands for."""
    draws = torch.rand(len(is_term), generator=generator)
    is_neighbour = near(is_term & (draws >= rates.term), 1)
    chances = torch.where(
        is_term, rates.term, torch.where(is_neighbour, rates.neighbour, rates.other)
    )
    return torch.where((draws < chances) & ~is_special, 1 / chances, 0)


def generator_for(text: str) -> torch.Generator:
    """Return a generator that gives a text the same masks each time."""
    return torch.Generator().manual_seed(zlib.crc32(text.encode()))


def near(flags: Tensor, reach: int) -> Tensor:
    """Return whether each position is at most `reach` from one that is flagged."""
    return functional.pad(flags, (reach, reach)).unfold(0, 2 * reach + 1, 1).any(1)
