"""A pack's weights as they are stored: on the CPU, with matrices quantised to int8.

The tensor `seeds` holds the initial embeddings that don't come from a term's subwords, and
`seed_shares` has their weight against the subwords.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import torch
from einops import reduce
from torch import Tensor

from sidevocab.config import Table
from sidevocab.model.adapter import COMPACT_ADAPTER_WIDTH
from sidevocab.model.drafter import Drafter
from sidevocab.model.pointer import Pointer
from sidevocab.model.weights import SideWeights, Sizes
from sidevocab.pack.fingerprint import BaseFingerprint
from sidevocab.terms import Term, count_embeddings

# Each int8 matrix has its scales in a tensor of the same name and this suffix.
_SCALE = ".row_scale"
_MATRIX_SUFFIXES = (".weight", "table", "seeds")

_ERASED_SHARE = 1e-6  # A share of 0 would change the shape of `seeds`.


@dataclass(frozen=True, eq=False)
class Part:
    """Consecutive terms that share one input network and one output network. A build makes one.

    Edits copy the quantised values, so the terms that stay have exactly the weights that they had.

    Attributes:
        terms: Its terms in the order of their ids, including those that were removed.
        table: The kind of side table, as in `BuildConfig`.
        stored: The state dict of its `SideWeights`, as `compress` returns it.
    """

    terms: tuple[Term, ...]
    table: Table
    stored: Mapping[str, Tensor]

    @classmethod
    def of(cls, terms: Sequence[Term], table: Table, state: Mapping[str, Tensor]) -> "Part":
        """Quantise the state dict of `SideWeights`. A definition is kept only if it is taught."""
        kept = tuple(
            replace(term, definition=term.definition if term.meaning else "", frequency=None)
            for term in terms
        )
        return cls(kept, table, compress({n: t.to("cpu", copy=True) for n, t in state.items()}))

    @property
    def pointer(self) -> Pointer:
        """The weights of the copy mechanism, which are zeros unless a build trained them."""
        zeros = Pointer.zeros()._asdict()
        return Pointer(*(self.stored.get(f"pointer_{name}", zeros[name]) for name in zeros))

    @property
    def teaches(self) -> bool:
        """Whether its terms have meanings. Either all do, or none."""
        return bool(self.terms[0].meaning)

    @property
    def is_compact(self) -> bool:
        """Whether it has the narrow adapters and full-width table that suit a few terms."""
        adapter = self.stored.get("inputs.adapter_in.weight", torch.zeros(0))
        return self.table == "full" and adapter.shape[:1] == (COMPACT_ADAPTER_WIDTH,)

    def blank(self, base: BaseFingerprint) -> SideWeights:
        """Return weights of the right shapes on the meta device, where they take no memory."""
        # While a pack is being read, its all-zero tensors are still missing.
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
        """Return whether both parts have the same weights, apart from the per-term ones."""
        if self.table != other.table or self.stored.keys() != other.stored.keys():
            return False
        shared = self.stored.keys() - self._owners().keys()
        return all(torch.equal(self.stored[name], other.stored[name]) for name in shared)

    def own_weights(self) -> list[tuple[object, ...]]:
        """Return a value for each term that is equal whenever its meaning and own weights are."""
        state, columns = expand(self.stored), []
        for name, owners in self._owners().items():
            if name in state:
                values = (state[name] + 0).numpy()  # The sum turns -0.0 into 0.0.
                bounds = torch.searchsorted(owners, torch.arange(len(self.terms) + 1)).tolist()
                columns.append([values[start:stop].tobytes() for start, stop in pairwise(bounds)])
        return list(zip((term.meaning for term in self.terms), *columns, strict=True))

    def only(self, indices: Sequence[int]) -> "Part":
        """Return the part with only the terms at `indices`, which must be in ascending order."""
        stored = self._edited(indices, lambda tensor, rows: tensor[rows])
        cluster_count = int(stored["clusters"].max()) + 1
        stored |= {n: t[:cluster_count] for n, t in stored.items() if "cluster_table" in n}
        return Part(tuple(self.terms[index] for index in indices), self.table, stored)

    def followed_by(self, other: "Part") -> "Part":
        """Return the part with the terms and per-term weights of `other`, but not its networks."""
        joined = {n: torch.cat([self.stored[n], other.stored[n]]) for n in self._owners()}
        return Part(self.terms + other.terms, self.table, {**self.stored, **joined})

    def with_removed_erased(self) -> "Part":
        """Return the part with the text of removed terms blanked, and their weights zeroed."""
        removed = [index for index, term in enumerate(self.terms) if term.removed]
        names = self.stored.keys() - {"seed_shares", "clusters"}  # These set other tensors' shapes.
        terms = tuple(term.erased() if term.removed else term for term in self.terms)
        return Part(terms, self.table, self._edited(removed, _zeroed, names))

    def without_initial_embeddings(self, indices: Sequence[int]) -> "Part":
        """Return the part with the terms at `indices` embedded from their subwords alone."""
        stored = self._edited(indices, _zeroed, ["seeds", "seeds" + _SCALE])
        shares = stored["seed_shares"] = stored["seed_shares"].clone()
        shares[list(indices)] = shares[list(indices)].clamp(max=_ERASED_SHARE)
        return replace(self, stored=stored)

    def _owners(self) -> dict[str, Tensor]:
        """Return, for each tensor of per-term weights, the index of each row's term: (rows,)."""
        terms = torch.arange(len(self.terms))
        forms = terms.repeat_interleave(torch.tensor([len(term.forms) for term in self.terms]))
        embeddings = terms.repeat_interleave(torch.tensor(list(map(count_embeddings, self.terms))))
        owners = {
            "inputs.table": embeddings,
            "outputs.table": terms,
            "bias": forms,
            "projected": forms,
            "seeds": terms[self.stored["seed_shares"] != 0],
            "seed_shares": terms,
            "clusters": terms,
        }
        owners |= {name + _SCALE: indices for name, indices in owners.items()}
        return {name: indices for name, indices in owners.items() if name in self.stored}

    def _edited(
        self,
        indices: Sequence[int],
        edit: Callable[[Tensor, Tensor], Tensor],
        names: Collection[str] | None = None,
    ) -> dict[str, Tensor]:
        """Return `stored` with `edit(tensor, rows)` applied for the rows of the terms at `indices`.

        That is done to every tensor of per-term weights, or only to those among `names`.
        """
        stored, terms = dict(self.stored), torch.tensor(indices, dtype=torch.long)
        for name, owners in self._owners().items():
            if names is None or name in names:
                stored[name] = edit(stored[name], torch.isin(owners, terms).nonzero().flatten())
        return stored


def erased_state(part: Part, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return a part's unquantised state dict, with zeros wherever `part` itself was erased."""
    on_cpu = {name: tensor.cpu() for name, tensor in state.items()}
    kept = dict(replace(part, stored=on_cpu).with_removed_erased().stored)
    kept["seeds"] = kept["seeds"].where(part.stored["seeds"].any(1, keepdim=True), 0)
    kept["seed_shares"] = part.stored["seed_shares"].clone()
    return kept


@dataclass(frozen=True, eq=False)
class StoredDrafter:
    """The state dict of a `Drafter`, as `compress` returns it."""

    stored: Mapping[str, Tensor]

    @classmethod
    def of(cls, drafter: Drafter) -> "StoredDrafter":
        """Quantise the weights of `drafter`."""
        return cls(compress({name: tensor.cpu() for name, tensor in drafter.state_dict().items()}))

    def weights(self, base: BaseFingerprint) -> Drafter:
        """Return a new copy of the weights, in fp32 on the CPU."""
        drafter = blank_drafter(base, len(self.stored["tokens"]))
        drafter.load_state_dict(expand(self.stored))
        return drafter

    def equals(self, other: "StoredDrafter") -> bool:
        """Return whether both have the same weights."""
        return all(torch.equal(tensor, other.stored[name]) for name, tensor in self.stored.items())


def blank_drafter(base: BaseFingerprint, token_count: int = 0) -> Drafter:
    """Return an untrained drafter for `base`. With no tokens, it only copies from the context."""
    head_width = base.head_width or base.embedding_width
    return Drafter(token_count, base.embedding_width, head_width).requires_grad_(False)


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
    """Dequantise the result of `compress`, back to a state dict in fp32."""
    return {
        name: tensor * stored[name + _SCALE] if name + _SCALE in stored else tensor
        for name, tensor in stored.items()
        if not name.endswith(_SCALE)
    }


def fill_in_zeros(saved: Mapping[str, Tensor], blank: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Check the tensors from a file, and add the all-zero ones, which a file leaves out.

    Args:
        saved: The quantised tensors from the file.
        blank: An unquantised state dict with the shapes and dtypes to expect.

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


def _zeroed(tensor: Tensor, rows: Tensor) -> Tensor:
    return tensor.index_fill(0, rows, 0)
