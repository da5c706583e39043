"""How two packs differ."""

from dataclasses import dataclass

import torch

from sidevocab.pack.pack import Pack
from sidevocab.pack.part import Part


@dataclass(frozen=True)
class PackDiff:
    """The terms in which two packs differ, by their text.

    Attributes:
        added: Those in the new pack alone.
        removed: Those in the old pack alone.
        renumbered: Those in both but with other ids, so that text encoded with one pack misleads
            the other.
        retrained: Those in both but with other weights.
    """

    added: list[str]
    removed: list[str]
    renumbered: list[str]
    retrained: list[str]

    @classmethod
    def between(cls, old: Pack, new: Pack) -> "PackDiff":
        """Compare the terms that `old` and `new` have in use."""
        before, after = _stored_terms(old), _stored_terms(new)
        shared = [text for text in after if text in before]
        same_networks = {
            (old_part, new_part): old_part.shares_networks_with(new_part)
            for old_part in old.parts
            for new_part in new.parts
        }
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
class _StoredTerm:
    part: Part
    ids: range
    own_weights: torch.Tensor


def _stored_terms(pack: Pack) -> dict[str, _StoredTerm]:
    in_use = {id(term) for term in pack.terms}  # A merged pack may hold an equal, unused copy.
    return {
        term.text: _StoredTerm(part, pack.slots(term), weights)
        for part in pack.parts
        for term, weights in zip(part.terms, part.own_weights(), strict=True)
        if id(term) in in_use
    }
