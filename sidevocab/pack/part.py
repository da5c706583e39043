"""A run of a pack's terms that share their networks, with the weights as they are stored."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from einops import reduce
from torch import Tensor

from sidevocab.config import Table
from sidevocab.model.adapter import COMPACT_ADAPTER_WIDTH
from sidevocab.model.pointer import Pointer
from sidevocab.model.weights import SideWeights, Sizes
from sidevocab.pack.fingerprint import BaseFingerprint
from sidevocab.terms import Term, count_embeddings

# Matrices are stored in int8, each beside a tensor of the same name and this suffix.
_SCALE = ".row_scale"
_MATRIX_SUFFIXES = (".weight", "table", "seeds")

# The tensors of `SideWeights`, by what they have a row for.
_BY_EMBEDDING = "inputs.table"
_BY_TERM = ("outputs.table", "seed_shares", "clusters")
_BY_FORM = ("bias", "projected")
_BY_CLUSTER = ("inputs.cluster_table", "outputs.cluster_table")
_NOT_SHARED = (_BY_EMBEDDING, *_BY_TERM, *_BY_FORM, "seeds")

_ERASED_SEED_SHARE = 1e-6  # A share of 0 would change the shape of `seeds`.


@dataclass(frozen=True, eq=False)
class Part:
    """Terms that share one input network and one output network. Each build makes one.

    Edits copy stored rows without requantising, so the terms that stay are exactly what they were.

    Attributes:
        terms: Its terms in the order of their ids, with those that were removed.
        table: What each term has for itself.
        stored: The state dict of its `SideWeights`, on the CPU and as `compress` gives it.
    """

    terms: tuple[Term, ...]
    table: Table
    stored: Mapping[str, Tensor]

    @classmethod
    def of(cls, terms: Sequence[Term], table: Table, state: Mapping[str, Tensor]) -> "Part":
        """Store the state dict of `SideWeights`. A definition is kept only if it is taught."""
        kept = tuple(
            replace(term, definition=term.definition if term.meaning else "", frequency=None)
            for term in terms
        )
        on_cpu = {name: tensor.to("cpu", copy=True) for name, tensor in state.items()}
        return cls(kept, table, compress(on_cpu))

    @property
    def pointer(self) -> Pointer:
        """The network that corrects logits in `generate`. It is zeros unless a build trained it."""
        zeros = Pointer.zeros()._asdict()
        return Pointer(*(self.stored.get(f"pointer_{name}", zeros[name]) for name in zeros))

    @property
    def teaches(self) -> bool:
        """Whether its terms have meanings. Either all do, or none."""
        return bool(self.terms[0].meaning)

    @property
    def is_compact(self) -> bool:
        """Whether its networks are the compact ones, which `from_terms` gives a few terms."""
        adapter = self.stored.get("inputs.adapter_in.weight", torch.zeros(0))
        return self.table == "full" and adapter.shape[:1] == (COMPACT_ADAPTER_WIDTH,)

    def blank(self, base: BaseFingerprint) -> SideWeights:
        """Return weights of the right shapes on the meta device, where they take no memory."""
        # While a pack is being read, its tensors of zeros are still missing.
        seed_shares = self.stored.get("seed_shares", torch.zeros(1))
        clusters = self.stored.get("clusters", torch.zeros(1))
        sizes = Sizes(
            base.embedding_width,
            base.head_width or base.embedding_width,
            self.table,
            seeds=int(seed_shares.count_nonzero()),
            clusters=int(clusters.max()) + 1 if self.table == "clusters" else 0,
            copying="inputs.contrast.down.weight" in self.stored,
            compact=self.is_compact,
        )
        with torch.device("meta"):
            return SideWeights(self.terms, sizes)

    def weights(self, base: BaseFingerprint) -> SideWeights:
        """Return a new copy of the weights, in fp32 on the CPU."""
        weights = self.blank(base)
        state = {name: tensor.clone() for name, tensor in expand(self.stored).items()}
        weights.load_state_dict(state, assign=True)
        return weights

    def differs_from(self, weights: SideWeights) -> bool:
        """Return whether any parameter of `weights` isn't what is stored."""
        state = expand(self.stored)
        return not all(
            torch.equal(parameter.cpu(), state[name])
            for name, parameter in weights.named_parameters()
        )

    def shares_networks_with(self, other: "Part") -> bool:
        """Return whether both parts have the same weights, apart from each term's own."""
        shared = (name for name in self.stored if name.removesuffix(_SCALE) not in _NOT_SHARED)
        is_same_kind = self.table == other.table and self.stored.keys() == other.stored.keys()
        return is_same_kind and all(
            torch.equal(self.stored[name], other.stored[name]) for name in shared
        )

    def own_weights(self) -> Iterator[Tensor]:
        """Yield, for each term, all the values that are its alone, as one vector."""
        state = expand(self.stored)
        seeds = iter(state["seeds"])
        by_term = torch.column_stack([state[name] for name in _BY_TERM if name in state])
        by_form = torch.column_stack([state[name] for name in _BY_FORM])
        forms_by_term = by_form.split([len(term.forms) for term in self.terms])
        shares = state["seed_shares"].tolist()
        counts = list(map(count_embeddings, self.terms))
        tables = state.get(_BY_EMBEDDING, torch.zeros(sum(counts))).split(counts)
        for term, share, *own in zip(
            self.terms, shares, tables, by_term, forms_by_term, strict=True
        ):
            meaning = torch.tensor([token_id for run in term.meaning for token_id in run])
            own += [meaning, next(seeds)] if share else [meaning]
            yield torch.cat([values.flatten() for values in own])

    def only(self, indices: Sequence[int]) -> "Part":
        """Return the part with only the terms at `indices`, which must be in ascending order."""
        kept = torch.tensor(indices)
        rows = self._rows_of(kept)
        cluster_count = int(self.stored["clusters"][kept].max()) + 1
        rows |= dict.fromkeys(_BY_CLUSTER, torch.arange(cluster_count))
        stored = dict(self.stored)
        for name, tensor in self.stored.items():
            kept_rows = rows.get(name.removesuffix(_SCALE))
            if kept_rows is not None:
                stored[name] = tensor[kept_rows]
        return Part(tuple(self.terms[index] for index in indices), self.table, stored)

    def followed_by(self, other: "Part") -> "Part":
        """Return the part with the terms of `other` too, and their rows, but not its networks."""
        stored = dict(self.stored)
        for name, tensor in self.stored.items():
            if name.removesuffix(_SCALE) in _NOT_SHARED:
                stored[name] = torch.cat([tensor, other.stored[name]])
        return Part(self.terms + other.terms, self.table, stored)

    def with_removed_erased(self) -> "Part":
        """Return the part with the text of removed terms blanked, and their rows set to zero."""
        removed = [index for index, term in enumerate(self.terms) if term.removed]
        rows = self._rows_of(torch.tensor(removed, dtype=torch.long))
        del rows["seed_shares"], rows["clusters"]  # They set the shapes of other tensors.
        stored = dict(self.stored)
        for name, tensor in self.stored.items():
            erased_rows = rows.get(name.removesuffix(_SCALE))
            if erased_rows is not None:
                stored[name] = tensor.index_fill(0, erased_rows, 0)
        terms = tuple(term.erased() if term.removed else term for term in self.terms)
        return Part(terms, self.table, stored)

    def without_seeds(self, indices: Sequence[int]) -> "Part":
        """Return the part with the terms at `indices` read from their own pieces, with no seed."""
        terms = torch.tensor(indices)
        seed_rows = self._rows_of(terms)["seeds"]
        stored = dict(self.stored)
        for name in ("seeds", "seeds" + _SCALE):
            stored[name] = stored[name].index_fill(0, seed_rows, 0)
        shares = stored["seed_shares"]
        lowered = shares[terms].clamp(max=_ERASED_SEED_SHARE)
        stored["seed_shares"] = shares.index_copy(0, terms, lowered)
        return Part(self.terms, self.table, stored)

    def _rows_of(self, indices: Tensor) -> dict[str, Tensor]:
        """Return, by tensor name, the rows that belong to the terms at `indices`."""
        form_owners = [index for index, term in enumerate(self.terms) for _ in term.forms]
        seed_owners = self.stored["seed_shares"].nonzero().flatten()
        form_rows = torch.isin(torch.tensor(form_owners), indices).nonzero().flatten()
        counts = torch.tensor(list(map(count_embeddings, self.terms)))
        return {
            _BY_EMBEDDING: torch.isin(torch.repeat_interleave(counts), indices).nonzero().flatten(),
            **dict.fromkeys(_BY_TERM, indices),
            **dict.fromkeys(_BY_FORM, form_rows),
            "seeds": torch.isin(seed_owners, indices).nonzero().flatten(),
        }


def compress(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Quantise each matrix of a state dict to int8, with an absmax scale for each row."""
    stored = dict(state)
    for name, tensor in state.items():
        if name.endswith(_MATRIX_SUFFIXES):
            scale = reduce(tensor.abs(), "rows width -> rows 1", "max") / 127
            stored[name + _SCALE] = scale
            stored[name] = (tensor / scale.clamp(min=1e-30)).round().to(torch.int8)
    return stored


def expand(stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Dequantise what `compress` gave, back to a state dict in fp32."""
    return {
        name: tensor * stored[name + _SCALE] if name + _SCALE in stored else tensor
        for name, tensor in stored.items()
        if not name.endswith(_SCALE)
    }


def fill_in_zeros(saved: Mapping[str, Tensor], blank: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Check a part's tensors from a file, and add those of zeros, which a file leaves out.

    Args:
        saved: The tensors from the file, compressed.
        blank: The state dict of `Part.blank`, which has the shapes and dtypes to expect.

    Raises:
        ValueError: If a tensor is unexpected, has another shape or dtype, or isn't finite.
    """
    expected = {name: (tuple(tensor.shape), tensor.dtype) for name, tensor in blank.items()}
    for name, tensor in blank.items():
        if name.endswith(_MATRIX_SUFFIXES):
            expected[name] = tuple(tensor.shape), torch.int8
            expected[name + _SCALE] = (len(tensor), 1), tensor.dtype
    for name, tensor in saved.items():
        if expected.get(name) != (tuple(tensor.shape), tensor.dtype):
            raise ValueError(f"the tensor {name!r:.60} doesn't fit the terms")
        if not tensor.isfinite().all():
            raise ValueError(f"the tensor {name!r} isn't finite")
    zeros = {
        name: torch.zeros((), dtype=dtype).expand(shape)  # Expanded, they take no memory.
        for name, (shape, dtype) in expected.items()
    }
    return zeros | dict(saved)
