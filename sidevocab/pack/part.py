"""A run of a pack's terms that share their networks, with the weights as they are stored."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from sidevocab.config import Table
from sidevocab.layers.weights import SideWeights, Sizes
from sidevocab.pack.fingerprint import BaseFingerprint
from sidevocab.terms import Term

_BY_TERM = ("inputs.table", "outputs.table", "seed_shares", "clusters")
_BY_FORM = ("bias", "projected")
_BY_CLUSTER = ("inputs.cluster_table", "outputs.cluster_table")


@dataclass(frozen=True, eq=False)
class Part:
    """Its edits copy stored rows as they are, so the terms that stay are exactly what they were."""

    terms: tuple[Term, ...]
    table: Table
    stored: Mapping[str, Tensor]

    @classmethod
    def of(cls, terms: Sequence[Term], table: Table, state: Mapping[str, Tensor]) -> "Part":
        """From the state of `SideWeights`. Definitions have done their work, and aren't kept."""
        kept = tuple(replace(term, definition="", frequency=None) for term in terms)
        return cls(
            kept, table, compress({name: t.to("cpu", copy=True) for name, t in state.items()})
        )

    def blank(self, base: BaseFingerprint) -> SideWeights:
        """Weights of the right shapes that hold no memory."""
        shares, clusters = (self.stored.get(name, torch.zeros(1)) for name in _BY_TERM[2:])
        sizes = Sizes(
            base.embedding_width,
            base.head_width or base.embedding_width,
            self.table,
            seeds=int(shares.count_nonzero()),
            clusters=int(clusters.max()) + 1 if self.table == "clusters" else 0,
        )
        with torch.device("meta"):
            return SideWeights(self.terms, sizes)

    def weights(self, base: BaseFingerprint) -> SideWeights:
        weights = self.blank(base)
        state = {name: each.clone() for name, each in expand(self.stored).items()}
        weights.load_state_dict(state, assign=True)
        return weights

    def differs_from(self, weights: SideWeights) -> bool:
        before = expand(self.stored)
        return not all(torch.equal(now.cpu(), before[n]) for n, now in weights.named_parameters())

    def shares_networks_with(self, other: "Part") -> bool:
        own = (*_BY_TERM, *_BY_FORM, "seeds")
        shared = (name for name in self.stored if name.removesuffix(SCALE) not in own)
        return self.table == other.table and all(
            torch.equal(self.stored[name], other.stored[name]) for name in shared
        )

    def own_weights(self) -> Iterator[Tensor]:
        """For each term, all the values that are its alone."""
        state = expand(self.stored)
        seeds = iter(state["seeds"])
        by_term = torch.column_stack([state[name] for name in _BY_TERM if name in state])
        by_form = torch.column_stack([state[name] for name in _BY_FORM])
        forms = by_form.split([len(term.forms) for term in self.terms])
        for row, own, share in zip(by_term, forms, state["seed_shares"].tolist(), strict=True):
            yield torch.cat([row, own.flatten(), *([next(seeds)] if share else [])])

    def only(self, indices: Sequence[int]) -> "Part":
        """The part with only these of its terms, which are in order."""
        kept = torch.tensor(indices)
        owners = torch.tensor([index for index, term in enumerate(self.terms) for _ in term.forms])
        seeded = self.stored["seed_shares"].nonzero()[:, 0]
        rows = dict.fromkeys(_BY_TERM, kept) | {"seeds": torch.isin(seeded, kept).nonzero()[:, 0]}
        rows |= dict.fromkeys(_BY_FORM, torch.isin(owners, kept).nonzero()[:, 0])
        rows |= dict.fromkeys(
            _BY_CLUSTER, torch.arange(int(self.stored["clusters"][kept].max()) + 1)
        )
        edits = {kind: lambda _, t, at=at: t[at] for kind, at in rows.items()}
        return self._edited(tuple(self.terms[index] for index in indices), edits)

    def followed_by(self, other: "Part") -> "Part":
        """With the terms of `other` too, and their own rows, but not its networks."""

        def join(name: str, tensor: Tensor) -> Tensor:
            return torch.cat([tensor, other.stored[name]])

        edits = dict.fromkeys([*_BY_TERM, *_BY_FORM, "seeds"], join)
        return self._edited(self.terms + other.terms, edits)

    def with_removed_erased(self) -> "Part":
        gone = torch.tensor([term.removed for term in self.terms])
        by_form = torch.tensor([term.removed for term in self.terms for _ in term.forms])
        rows = dict.fromkeys(_BY_TERM[:2], gone) | dict.fromkeys(_BY_FORM, by_form)
        rows["seeds"] = gone[self.stored["seed_shares"] > 0]
        edits = {
            kind: lambda _, t, at=at: t.index_fill(0, at.nonzero()[:, 0], 0)
            for kind, at in rows.items()
        }
        return self._edited(tuple(t.erased() if t.removed else t for t in self.terms), edits)

    def _edited(
        self, terms: tuple[Term, ...], edits: Mapping[str, Callable[..., Tensor]]
    ) -> "Part":
        stored = dict(self.stored)
        for name, tensor in self.stored.items():
            if edit := edits.get(name.removesuffix(SCALE)):
                stored[name] = edit(name, tensor)
        return Part(terms, self.table, stored)


SCALE = ".row_scale"

_MATRICES = (".weight", "table", "seeds")


def compress(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    stored = dict(state)
    for name, tensor in state.items():
        if name.endswith(_MATRICES):
            stored[name + SCALE] = scale = tensor.abs().amax(1, keepdim=True) / 127
            stored[name] = (tensor / scale.clamp(min=1e-30)).round().to(torch.int8)
    return stored


def expand(stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {
        name: tensor * stored[name + SCALE] if name + SCALE in stored else tensor
        for name, tensor in stored.items()
        if not name.endswith(SCALE)
    }


def completed(saved: Mapping[str, Tensor], blank: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """`saved`, with the zeros that a file leaves out. Raises ValueError unless it fits `blank`."""
    expected = {name: (tuple(tensor.shape), tensor.dtype) for name, tensor in blank.items()}
    for name in filter(lambda name: name.endswith(_MATRICES), blank):
        shape, dtype = expected[name]
        expected |= {name: (shape, torch.int8), name + SCALE: ((shape[0], 1), dtype)}
    for name, tensor in saved.items():
        if expected.get(name) != (tuple(tensor.shape), tensor.dtype):
            raise ValueError(f"the tensor {name!r:.60} doesn't fit the terms")
        if not tensor.isfinite().all():
            raise ValueError(f"the tensor {name!r} isn't finite")
    zeros = {name: torch.zeros((), dtype=d).expand(shape) for name, (shape, d) in expected.items()}
    return zeros | dict(saved)
