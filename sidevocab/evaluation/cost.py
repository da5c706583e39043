"""From losses on windows of text to figures in bits per byte."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sidevocab.pack.manifest import Measure

_GROUPS = 16


class Score(NamedTuple):
    """One window, scored by the base in its tokens and by the pack in its own."""

    bytes: int
    base_tokens: int
    pack_tokens: int
    term_uses: int
    base_nats: float
    pack_nats: float
    reading_nats: float
    """How much more the first piece of each token surprises the model once it reads terms."""


def summarise(scores: Sequence[Score]) -> Measure:
    """`scores` are in corpus order. Neighbours are alike, so the error is taken over stretches."""
    table = np.array(scores, dtype=np.float64)
    total = Score(*table.sum(0).tolist())
    ratio = total.pack_nats / total.base_nats
    groups = [Score(*part.sum(0)) for part in np.array_split(table, min(_GROUPS, len(table)))]
    squares = sum((group.pack_nats - ratio * group.base_nats) ** 2 for group in groups)
    error = math.sqrt(squares * len(groups) / max(1, len(groups) - 1)) / total.base_nats
    return Measure(
        bytes=int(total.bytes),
        term_uses=int(total.term_uses),
        tokens_saved=round(100 * (1 - total.pack_tokens / total.base_tokens), 2),
        base_bits_per_byte=round(total.base_nats / math.log(2) / total.bytes, 4),
        pack_bits_per_byte=round(total.pack_nats / math.log(2) / total.bytes, 4),
        cost=round(100 * (ratio - 1), 2),
        cost_error=round(100 * error, 2),
        read_only_cost=round(100 * total.reading_nats / total.base_nats, 2),
    )
