"""How two packs differ."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from sidevocab.pack.pack import Pack
from sidevocab.pack.part import Part


@dataclass(frozen=True)
class PackDiff:
    """Terms, by their text."""

    added: list[str]
    removed: list[str]
    renumbered: list[str]
    """In both packs, but with other ids, so that text encoded with one misleads the other."""
    retrained: list[str]
    """In both packs, but with other weights."""

    @classmethod
    def between(cls, old: Pack, new: Pack) -> "PackDiff":
        before, after = dict(_places(old)), dict(_places(new))
        shared = [text for text in after if text in before]
        same_networks = {(a, b): a.shares_networks_with(b) for a in old.parts for b in new.parts}
        return cls(
            added=[text for text in after if text not in before],
            removed=[text for text in before if text not in after],
            renumbered=[text for text in shared if before[text].ids != after[text].ids],
            retrained=[
                text
                for text in shared
                if not same_networks[before[text].part, after[text].part]
                or not torch.equal(before[text].own_weights, after[text].own_weights)
            ],
        )


@dataclass(frozen=True)
class _Place:
    part: Part
    ids: range
    own_weights: torch.Tensor


def _places(pack: Pack) -> Iterator[tuple[str, _Place]]:
    in_use = set(map(id, pack.terms))
    for part in pack.parts:
        for term, weights in zip(part.terms, part.own_weights(), strict=True):
            if id(term) in in_use:
                yield term.text, _Place(part, pack.slots(term), weights)
