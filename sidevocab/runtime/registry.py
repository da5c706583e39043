"""The packs on a model, kept in step with its hooks, its sizes and its tokenizer."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from sidevocab.errors import PackError, SideVocabError
from sidevocab.host.patches import Patches, Processors
from sidevocab.host.quirks import id_readers
from sidevocab.host.self_check import check_clones
from sidevocab.host.view import ModelView
from sidevocab.layers.pieces import Pieces
from sidevocab.layers.rows import Rows
from sidevocab.layers.trainable import TrainablePack
from sidevocab.layers.weights import SideWeights
from sidevocab.pack import Pack
from sidevocab.pack.fingerprint import BaseFingerprint
from sidevocab.runtime.id_ranges import IdRanges
from sidevocab.runtime.loaded_pack import LoadedPack, LoadOptions
from sidevocab.runtime.logit_mask import LogitMask
from sidevocab.runtime.router import Router
from sidevocab.runtime.selection import Selection
from sidevocab.tokenization.tokenizer import PackTokenizer

_CHANGING = threading.RLock()  # One for all models, since a lock can't be copied or pickled.


class PackRegistry:
    """`loaded` and `active` are replaced and never edited, so any thread may read them."""

    def __init__(self, view: ModelView, capacity: int | None) -> None:
        self.view, self.base = view, BaseFingerprint.of(view)
        self.ranges = IdRanges(view.side_start, capacity)
        self.tokenizer = PackTokenizer.over(view.tokenizer, view.side_start)
        self.router = Router(view.side_start, _clones(view, []))
        self.loaded: Mapping[str, LoadedPack] = {}
        self.active = Selection({}, self.router)
        self._scale = view.measure_logit_scale()

    def attach(self, processors: Processors, save: Callable[..., None]) -> None:
        """Hook into the model, or leave it as it was if it fails the self-check."""
        # Bound methods survive pickling and follow a deep copy, as closures would not.
        router, view = self.router, self.view
        self._patches = Patches(view, self.tokenizer, processors, save)
        self._hooks = []
        for embedding in view.embeddings:
            self._hooks += [
                embedding.register_forward_pre_hook(router.before_embedding, with_kwargs=True),
                embedding.register_forward_hook(router.after_embedding, prepend=True),
            ]
        for reader in id_readers(view.model):
            self._hooks.append(reader.register_forward_pre_hook(router.before_id_reader))
        if view.head:
            self._hooks.append(view.head.register_forward_hook(router.after_head, prepend=True))
        if view.head and view.outside_bias:
            self._hooks.append(view.head.register_forward_pre_hook(self._extend_outside_bias))
        if self._scale.cap:
            self._hooks.append(view.model.register_forward_hook(router.after_capped_model))
        try:
            check_clones(view, self._place_clones)
            router.resize(view.side_start)
            self._fit()
        except BaseException:
            self.detach()
            raise

    def detach(self) -> None:
        for name in self.loaded:
            self.remove(name)
        for hook in self._hooks:
            hook.remove()
        self._patches.undo()

    def add(
        self,
        name: str,
        pack: Pack,
        options: LoadOptions,
        first_id: int | None = None,
        exact_states: Sequence[Mapping[str, Tensor]] = (),
    ) -> None:
        """`exact_states` replace the weights of the pack's parts, which are rounded."""
        backend = self.tokenizer.backend_tokenizer
        backend.base_encoder.check_spelled(pack.all_terms)
        parts = pack.unpack(self.view)
        for (weights, _), state in zip(parts, exact_states, strict=False):
            weights.load_state_dict(state)
        rows = Rows.join([weights.fold(pieces) for weights, pieces in parts])
        rows = rows.for_head(self.router.outputs.shape[1], self._scale.factor)
        if not rows.fit_in(self.router.inputs.dtype):
            raise PackError("The pack's weights overflow. Get a fresh copy, or build it again.")
        writes = bool(self.view.head) and not options.read_only
        for weights, _ in parts if options.is_trainable and writes else ():
            if not weights.projected.any():  # The head is blank, so its units are free.
                weights.set_head_units(self.view.sample_states())
            weights.projected.fill_(1)

        with _CHANGING:
            if not isinstance(name, str) or name in self.loaded:
                raise SideVocabError(
                    f"A pack named {name!r} is loaded already. Pass another name, or unload it."
                    if isinstance(name, str)
                    else f"A pack's name must be a string, not {name!r:.60}."
                )
            ids = self.ranges.claim(name, len(rows.bias), first_id)
            learners = list(self._learners(parts, ids, writes)) if options.is_trainable else []
            loaded = LoadedPack(pack, backend.add(pack.all_terms, ids.start), options, learners)
            self.router.resize(self.ranges.stop)
            self.router.place(ids, rows)
            self.loaded = {**self.loaded, name: loaded}
            self._fit()

    def remove(self, name: str) -> None:
        with _CHANGING:
            gone = self.named(name)
            self.use([other for other in self.active.packs if other != name])
            self.loaded = {other: each for other, each in self.loaded.items() if other != name}
            self.tokenizer.backend_tokenizer.remove(gone.term_index)
            for key, learner in list(self.router.learners.items()):
                if learner in gone.learners:
                    del self.router.learners[key]
            self.router.release(gone.ids)
            self.ranges.release(name)
            self._fit()

    def use(self, names: Sequence[str]) -> None:
        with _CHANGING:
            self.active = self.select(names)
            self.tokenizer.backend_tokenizer.active = self.active.term_indexes
            self.router.logit_mask = self.active.logit_mask

    def select(self, names: Sequence[str]) -> Selection:
        return Selection({name: self.named(name) for name in names}, self.router)

    @contextmanager
    def holding(self, stacks: Sequence[tuple[str, ...]]) -> Iterator[list[Selection]]:
        """A selection for each of `stacks`. The block fails if such a pack goes meanwhile."""
        with _CHANGING:
            selections = {stack: self.select(stack) for stack in dict.fromkeys(stacks)}
        yield [selections[stack] for stack in stacks]
        for name, each in (entry for one in selections.values() for entry in one.packs.items()):
            if self.loaded.get(name) is not each:
                raise SideVocabError(f"The pack {name!r} was unloaded during this call. Repeat it.")

    def named(self, name: str) -> LoadedPack:
        loaded = self.loaded
        if not isinstance(name, str) or name not in loaded:
            names = ", ".join(map(repr, loaded)) or "none"
            raise SideVocabError(f"No pack named {name!r} is loaded (loaded: {names}).")
        return loaded[name]

    def _fit(self) -> None:
        stop = self.ranges.stop
        self.router.resize(stop)
        self._patches.set_width(stop if stop > self.ranges.start else None)
        self._patches.set_trainable(bool(self.router.learners))
        self.use(list(self.active.packs))

    def _learners(
        self, parts: Sequence[tuple[SideWeights, Pieces]], ids: range, writes: bool
    ) -> Iterator[TrainablePack]:
        slot = self.router.slots(ids).start
        for weights, pieces in parts:
            learner = TrainablePack(weights, pieces, slot, self._scale.factor, writes=writes)
            self.router.learners[str(slot)] = learner.to(self.router.inputs.device)
            slot += len(pieces)
            yield learner

    def _extend_outside_bias(self, head: nn.Module, args: tuple[Tensor, ...]) -> None:
        """In each pass, so that it follows the bias through training and changes of device."""
        bias = self.view.outside_bias
        assert bias is not None
        bias.extend(self.router.side_part_of(bias.values))

    def _place_clones(self, base_ids: list[int]) -> range:
        ids = range(self.ranges.start, self.ranges.start + len(base_ids))
        self.router.resize(ids.stop)
        self.router.place(ids, _clones(self.view, base_ids))
        self.router.logit_mask = LogitMask(self.router.owned, (self.router.slots(ids),))
        self._patches.set_width(ids.stop)
        return ids


def _clones(view: ModelView, base_ids: list[int]) -> Rows:
    """Side rows that should behave exactly as `base_ids` do."""
    anchors = torch.tensor(base_ids, dtype=torch.long, device=view.device)
    inputs = view.embed(anchors)
    outputs = inputs.new_zeros(len(anchors), view.head_width if view.head else 0)
    return Rows(inputs, outputs, inputs.new_zeros(len(anchors)), anchors, stand_ins=anchors)
