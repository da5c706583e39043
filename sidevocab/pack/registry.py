"""The loaded packs of a model, kept in step with its router, its config and its tokenizer."""

import threading
import warnings
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from torch import Tensor

from sidevocab.errors import PackError, SideVocabError
from sidevocab.model.adapter import SubwordViews
from sidevocab.model.head import SideEmbeddings
from sidevocab.model.hooks import check_routing, cloned_embeddings
from sidevocab.model.patches import ModelPatches
from sidevocab.model.request import Request, open_requests
from sidevocab.model.router import Router
from sidevocab.model.view import LogitScale, ModelView
from sidevocab.model.weights import SideWeights, TrainablePack
from sidevocab.pack import Pack
from sidevocab.pack.fingerprint import BaseFingerprint
from sidevocab.pack.selection import LoadedPack, LoadOptions, Selection, Switches
from sidevocab.terms import is_base_token, key_of
from sidevocab.tokenization.term_index import TermIndex
from sidevocab.tokenization.tokenizer import PackTokenizer

_ROUNDING = 1e-5
_KEPT_SELECTIONS = 64
# Without a capacity, freed ids stay unused until they would widen the logits by this much.
_MAX_UNUSED_IDS = 16_384


class IdRanges:
    """Allocates a range of ids to each pack, moving forward so that freed ids are reused last.

    Args:
        start: The first side id. A pack that is loaded alone always starts here.
        capacity: How many ids there are, or None for no limit.
    """

    def __init__(self, start: int, capacity: int | None = None) -> None:
        self.start = start
        self.capacity = capacity
        self.owned: dict[str, range] = {}
        self._cursor = start

    @property
    def stop(self) -> int:
        """The width of the logits that these ranges need."""
        if self.capacity is not None:
            return self.start + self.capacity
        return max((ids.stop for ids in self.owned.values()), default=self.start)

    def claim(self, name: str, count: int, preferred: int | None = None) -> range:
        """Give `name` a range of `count` ids, from the id `preferred` on if those are free."""
        in_use = sum(len(ids) for ids in self.owned.values())
        if preferred is not None and self._is_free(preferred, count):
            first = preferred
        else:
            limit = self.start + (self.capacity or in_use + count + _MAX_UNUSED_IDS)
            first = self._first_gap(self._cursor if self.owned else self.start, count)
            if first + count > limit:
                first = self._first_gap(self.start, count)
        if not self._is_free(first, count):
            raise SideVocabError(
                f"The pack needs {count:,} consecutive ids, and other packs hold {in_use:,} of "
                f"the capacity of {self.capacity:,}. Unload one, or wrap with a larger capacity."
            )
        self.owned[name] = range(first, first + count)
        self._cursor = first + count
        return self.owned[name]

    def release(self, name: str) -> None:
        """Free the ids that `name` owns."""
        del self.owned[name]

    def _is_free(self, first: int, count: int) -> bool:
        fits = self.capacity is None or first + count <= self.stop
        return fits and first >= self.start and self._first_gap(first, count) == first

    def _first_gap(self, first: int, count: int) -> int:
        """Return the lowest id from `first` on that starts `count` unowned ids."""
        for ids in sorted(self.owned.values(), key=lambda ids: ids.start):
            if first < ids.stop and ids.start < first + count:
                first = ids.stop
        return first


class PackRegistry:
    """Loads, switches and unloads the packs of one model.

    Changes take a lock. `loaded` and `active` are replaced and never edited, so any thread may
    read them without it.

    Args:
        view: The model, before it is patched.
        tokenizer: The tokenizer that encodes with the active packs.
        router: An empty router, for their embeddings.
        patches: Keep the model's `vocab_size` at the width of its logits.
        logit_scale: How the model scales logits after its head.
        capacity: How many side ids to reserve, or None to grow as needed.
    """

    def __init__(
        self,
        view: ModelView,
        tokenizer: PackTokenizer,
        router: Router,
        patches: ModelPatches,
        logit_scale: LogitScale,
        capacity: int | None,
    ) -> None:
        self.view = view
        self.tokenizer = tokenizer
        self.router = router
        self.base = BaseFingerprint.of(view)
        self.ranges = IdRanges(view.side_start, capacity)
        self.loaded: Mapping[str, LoadedPack] = {}
        self._switches = Switches(router)
        self._selections: dict[tuple[LoadedPack, ...], Selection] = {}
        tokenizer.backend_tokenizer.get_active = self._switches.active_term_indexes
        self._freed_forms: dict[int, int] = {}  # The hash of the form that each freed id had.
        self._patches = patches
        self._logit_factor = logit_scale.factor
        self._lock = threading.RLock()

    def __getstate__(self) -> dict[str, object]:
        """Leave the lock out, since it can't be copied or pickled."""
        return {name: value for name, value in vars(self).items() if name != "_lock"}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state, _lock=threading.RLock())
        backend = self.tokenizer.backend_tokenizer
        backend.active, backend.get_active = (), self._switches.active_term_indexes

    @property
    def active(self) -> Selection:
        """The packs that are active for this thread or task."""
        return self._switches.active

    @property
    def rows(self) -> Sequence[Selection]:
        """The packs for each row of the caller's request, or a single selection for all rows."""
        requests = open_requests.of_caller(id(self.router))
        return requests[0].rows if requests else [self.active]

    def attach(self) -> None:
        """Run the self-check on the hooked model, and then reserve the capacity."""
        check_routing(self.view, self.router, self._patches)
        self._update_model()

    def detach(self) -> None:
        """Unload every pack."""
        for name in self.loaded:
            self.remove(name)

    def add(
        self,
        name: str,
        pack: Pack,
        options: LoadOptions,
        first_id: int | None = None,
        exact_states: Sequence[Mapping[str, Tensor]] = (),
    ) -> None:
        """Load `pack` without making it active.

        Args:
            name: What to call it.
            pack: A pack whose base the caller has checked.
            options: How it is to be used.
            first_id: The id that it should start at, if that range is free.
            exact_states: A state dict for each of its parts, to replace the quantised weights.
        """
        backend = self.tokenizer.backend_tokenizer
        backend.base_encoder.check_spelled(pack.all_terms)
        parts = [] if options.exact else pack.unpack(self.view)
        for (weights, _), state in zip(parts, exact_states, strict=False):
            weights.load_state_dict(state)
        side = self._fold(parts)
        if parts:  # An exact load has no side embeddings.
            self._keep_untrained_embeddings(pack, side)
        trains_head = bool(self.view.head) and not options.read_only
        for weights, _ in parts if options.is_trainable and trains_head else ():
            if not weights.projected.any():  # An untrained head can be standardised in any way.
                weights.set_head_units(self.view.sample_states())
            weights.projected.fill_(1)

        with self._lock:
            self._check_new_name(name)
            ids = self.ranges.claim(name, len(side.bias), first_id)
            trainable = (
                self._make_trainable(parts, ids, trains_head) if options.is_trainable else []
            )
            term_index = backend.add(options.terms_of(pack), ids.start)
            loaded = LoadedPack(pack, term_index, options, trainable)
            self.router.resize(self.ranges.stop)
            self.router.place(ids, side)
            for part in trainable:
                self.router.add_trainable(part)
            self.loaded = {**self.loaded, name: loaded}
            self._update_model()
            self._warn_if_reused(loaded.term_index)

    def remove(self, name: str) -> None:
        """Unload a pack and free its ids."""
        with self._lock:
            removed = self.get(name)
            self.loaded = {other: kept for other, kept in self.loaded.items() if other != name}
            self._switches.select_again(self._select_loaded)
            self._freed_forms |= _form_hashes(removed.term_index)
            self.tokenizer.backend_tokenizer.remove(removed.term_index)
            self.router.release(removed.ids)
            self.ranges.release(name)
            self._update_model()

    def use(self, names: Sequence[str]) -> None:
        """Make exactly these packs active, in the tokenizer and the router together."""
        with self._lock:
            self._switches.use(self.select(names))

    @contextmanager
    def using(self, names: Sequence[str]) -> Iterator[None]:
        """Make exactly these packs active for a block, whatever other callers switch to."""
        with self._lock:
            block = self._switches.begin(self.select(names))
        try:
            with open_requests.open(block):
                yield
        finally:
            with self._lock:
                self._switches.end(block)

    def get(self, name: str) -> LoadedPack:
        """Return the loaded pack of that name, or raise an error that lists the loaded ones."""
        loaded = self.loaded
        if not isinstance(name, str) or name not in loaded:
            names = ", ".join(map(repr, loaded)) or "none"
            raise SideVocabError(f"No pack named {name!r} is loaded (loaded: {names}).")
        return loaded[name]

    def select(self, names: Sequence[str]) -> Selection:
        """Return these packs as a selection, without making them active."""
        with self._lock:
            packs = {name: self.get(name) for name in names}
            stack, kept = tuple(packs.values()), self._selections
            if stack not in kept:  # Cached, since the copy mechanism's tables are slow to build.
                if len(kept) == _KEPT_SELECTIONS:
                    del kept[next(iter(kept))]
                kept[stack] = Selection(packs, self.router.side_ids, self.router.device)
            return kept[stack]

    @contextmanager
    def request(self, stacks: Sequence[tuple[str, ...]]) -> Iterator[list[Selection]]:
        """Give each row of a batch the packs that `stacks` names, for this caller and this block.

        The logits keep their present width in the block, whatever is loaded meanwhile.

        Yields:
            The selection of each row.

        Raises:
            SideVocabError: One of the packs isn't loaded, or was unloaded during the block, or
                the block failed after a change of width.
        """
        with self._lock:
            selections = {stack: self.select(stack) for stack in dict.fromkeys(stacks)}
            loaded_before = self.loaded
        rows = [selections[stack] for stack in stacks]
        try:
            with open_requests.open(Request(self.router, rows)):
                yield rows
        except RuntimeError as error:
            # The width in the config, and that of a bias outside the head, are shared by threads.
            width_may_differ = self.ranges.capacity is None and self.loaded is not loaded_before
            if width_may_differ and any(word in str(error) for word in ("shape", "size")):
                raise SideVocabError(
                    "Loading or unloading a pack changed the width of the logits during this "
                    "call. Repeat it, or fix the width with sidevocab.wrap(..., capacity=N)."
                ) from error
            raise
        for selection in selections.values():
            for name, loaded in selection.packs.items():
                if self.loaded.get(name) is not loaded:
                    raise SideVocabError(
                        f"The pack {name!r} was unloaded during this call. Repeat it."
                    )

    def _select_loaded(self, names: Sequence[str]) -> Selection:
        return self.select([name for name in names if name in self.loaded])

    def _warn_if_reused(self, term_index: TermIndex) -> None:
        """Warn if a pack's ids were other terms', since stale ids in a tensor can't be detected."""
        forms = _form_hashes(term_index)
        earlier = {i: self._freed_forms.pop(i, form) for i, form in forms.items()}
        if earlier != forms:
            warnings.warn(
                "This pack takes ids that an unloaded pack had. Don't use tensors or files of ids "
                "from that pack any more. To keep ids apart, load the next pack before you unload "
                "the last, or call vocab.expand() on them first.",
                stacklevel=4,
            )

    def _check_new_name(self, name: str) -> None:
        if not isinstance(name, str):
            raise SideVocabError(f"A pack's name must be a string, not {name!r:.60}.")
        if name in self.loaded:
            raise SideVocabError(
                f"A pack named {name!r} is loaded already. Pass another name, or unload it."
            )

    def _fold(self, parts: Sequence[tuple[SideWeights, SubwordViews]]) -> SideEmbeddings:
        """Return the tensors for all of a pack's ids, adapted to this model's head."""
        folded = [weights.fold(subwords) for weights, subwords in parts]
        side = SideEmbeddings.join(folded) if folded else cloned_embeddings(self.view, [])
        side = side.for_head(self.router.outputs.shape[1], self._logit_factor)
        if not side.fit_in(self.router.inputs.dtype):
            raise PackError("The pack's weights overflow. Get a fresh copy, or build it again.")
        return side

    def _keep_untrained_embeddings(self, pack: Pack, side: SideEmbeddings) -> None:
        """Give a base token exactly its old input embedding, if only rounding has changed it."""
        slots = [pack.slots(term).start for term in pack.terms if is_base_token(term)]
        if slots:
            old, new = self.view.embed(side.anchors[slots]), side.inputs[slots]
            typical_norm = self.view.sample_embeddings().norm(dim=1).mean()
            scale = old.norm(dim=1) + typical_norm  # The old embedding may be zeros.
            is_unchanged = (new - old).norm(dim=1) <= _ROUNDING * scale
            side.inputs[slots] = old.where(is_unchanged[:, None], new)

    def _make_trainable(
        self, parts: Sequence[tuple[SideWeights, SubwordViews]], ids: range, trains_head: bool
    ) -> list[TrainablePack]:
        modules = []
        slot = self.router.slots(ids).start
        for weights, subwords in parts:
            modules.append(
                TrainablePack(weights, subwords, slot, self._logit_factor, trains_head=trains_head)
            )
            slot += len(subwords)
        return modules

    def _update_model(self) -> None:
        """Fit the tables, the reported sizes and the active mask to the ids that are in use."""
        stop = self.ranges.stop
        self.router.resize(stop)
        self._selections.clear()
        aliases = (loaded.term_index.aliases for loaded in self.loaded.values())
        self.router.set_aliases(ChainMap(*aliases))
        self._patches.set_width(stop if stop > self.ranges.start else None)
        self._patches.set_trainable(bool(self.router.learners))
        self._switches.select_again(self._select_loaded)


def _form_hashes(term_index: TermIndex) -> dict[int, int]:
    return {token_id: hash(key_of(*entry)) for token_id, entry in term_index.entries.items()}
