"""Loading, switching and unloading packs on a model."""

import os
from pathlib import Path

import torch
from torch import Tensor, nn
from transformers import (
    GenerationConfig,
    LogitsProcessorList,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from sidevocab.errors import SideVocabError
from sidevocab.host.anatomy import Host
from sidevocab.host.patches import Patches
from sidevocab.host.quirks import id_readers
from sidevocab.host.self_check import check_clones
from sidevocab.id_ranges import IdRanges
from sidevocab.layers.bans import SpelledBans
from sidevocab.layers.learner import Learner
from sidevocab.layers.pieces import Pieces
from sidevocab.layers.router import Router
from sidevocab.layers.rows import Rows
from sidevocab.layers.steering import TermSteering
from sidevocab.layers.weights import SideWeights
from sidevocab.loaded_pack import LoadedPack
from sidevocab.pack import Pack
from sidevocab.pack.fingerprint import Base
from sidevocab.tokenization.tokenizer import PackTokenizer


def wrap(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, *, capacity: int | None = None
) -> "SideVocab":
    """Make `model` ready for packs, in place. It stays a transformers model.

    `capacity` reserves that many side ids, so that loading never changes the width of the logits.

    >>> vocab = sidevocab.wrap(model, tokenizer)
    >>> vocab.load("packs/biomed")
    'biomed'
    """
    return SideVocab(model, tokenizer, capacity=capacity)


class SideVocab(nn.Module):
    """The packs on one model, and the tokenizer that follows them. Made by `wrap`."""

    def __init__(
        self,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        *,
        capacity: int | None = None,
    ) -> None:
        super().__init__()
        if capacity is not None and not (isinstance(capacity, int) and capacity > 0):
            raise SideVocabError("capacity must be a positive whole number of side ids, or None.")
        self._host = host = Host(model, tokenizer)
        if any(isinstance(module, SideVocab) for module in model.modules()):
            raise SideVocabError(
                "This model is wrapped already. Use model.sidevocab, or call its unwrap() first."
            )
        self._base = Base.of(host)
        self._scale = host.measure_logit_scale()
        self._ranges = IdRanges(host.side_start, capacity)
        self._loaded: dict[str, LoadedPack] = {}
        self._active: tuple[str, ...] = ()
        self.tokenizer = PackTokenizer.over(host.tokenizer, host.side_start)
        self.router = Router(host.side_start, _clones(host, []), fixed_shapes=capacity is not None)
        self._attach()
        try:
            check_clones(host, self._place_clones)
            self._place()
        except BaseException:
            self.unwrap()
            raise
        self.use()

    @property
    def model(self) -> PreTrainedModel:
        return self._host.model

    @property
    def packs(self) -> dict[str, Pack]:
        """The loaded packs, by name. A trainable one has its weights as they are now."""
        return {name: loaded.as_it_is_now() for name, loaded in self._loaded.items()}

    @property
    def active(self) -> tuple[str, ...]:
        return self._active

    def ids(self, name: str) -> range:
        """The token ids that a loaded pack owns."""
        return self._named(name).lexicon.ids

    def load(
        self,
        source: Pack | str | os.PathLike[str],
        name: str | None = None,
        *,
        activate: bool = True,
        read_only: bool = False,
        restrain: bool = True,
        is_trainable: bool = False,
        allow_other_weights: bool = False,
    ) -> str:
        """Load a pack, a folder or a Hub id, switch to it, and return its name.

        A `read_only` pack shortens prompts, but the model writes base tokens only.
        Without `restrain`, sampling uses terms as the domain does, not as the base would.
        With `is_trainable`, the pack's weights are among the model's parameters.
        `allow_other_weights` accepts a fine-tune of the pack's base.
        """
        self._check_wrapped()
        pack = source if isinstance(source, Pack) else Pack.from_pretrained(source)
        if name is None:
            name = "default" if isinstance(source, Pack) else Path(source).absolute().name
        if name in self._loaded:
            raise SideVocabError(
                f"A pack named {name!r} is loaded already. Pass another name, or unload it first."
            )
        pack.manifest.base.check_shape(self._base)
        if not allow_other_weights:
            pack.manifest.base.check_weights(self._host)

        weights, pieces = pack.unpack(self._host)
        rows = weights.fold(pieces).for_head(self.router.outputs.shape[1], self._scale.factor)
        ids = self._ranges.claim(name, len(pieces))
        learner = self._add_learner(weights, pieces, ids, read_only) if is_trainable else None
        lexicon = self.tokenizer.backend_tokenizer.add(pack.terms, ids.start)
        self._loaded[name] = LoadedPack(pack, lexicon, read_only, restrain, learner)
        self._place({ids: rows})
        self.use(*([name] if activate else self._active))
        return name

    def use(self, *names: str) -> None:
        """Make exactly these packs active. A term that two have is encoded by the first."""
        self._check_wrapped()
        chosen = {name: self._named(name) for name in names}
        self._active = tuple(chosen)
        self.tokenizer.backend_tokenizer.active = tuple(each.lexicon for each in chosen.values())
        self.router.emit(each.lexicon.ids for each in chosen.values() if not each.read_only)

    def unload(self, name: str) -> None:
        self.tokenizer.backend_tokenizer.remove(self._named(name).lexicon)
        if self._loaded.pop(name).learner:
            del self.router.learners[str(self._ranges.owned[name].start)]
        self._ranges.release(name)
        self._place()
        self.use(*(other for other in self._active if other != name))

    def unwrap(self) -> PreTrainedModel:
        """Unload every pack and return the model, exactly as it was before `wrap`."""
        self._check_wrapped()
        for name in list(self._loaded):
            self.unload(name)
        for hook in self._hooks:
            hook.remove()
        self._patches.undo()
        del self.model.sidevocab
        return self.model

    def logits_processors(self, config: GenerationConfig) -> LogitsProcessorList:
        """What `generate` runs first for the active packs. A decoding loop of your own can too."""
        active = [self._loaded[name] for name in self._active]
        spell, processors = self.tokenizer.backend_tokenizer.expand, LogitsProcessorList()
        restraints: dict[int, float] = {}
        for each in active:
            restraints |= each.restraints(sampling=bool(config.do_sample))
        if restraints:
            processors.append(TermSteering(self.router, restraints, spell))
        banned = [*(config.bad_words_ids or []), *([i] for i in config.suppress_tokens or [])]
        if active and banned:
            forms = {i: form for each in active for i, (_, form) in each.lexicon.entries.items()}
            processors.append(SpelledBans(banned, forms, spell))
        return processors

    def extra_repr(self) -> str:
        return ", ".join(
            f"{name!r} ({'active' if name in self._active else 'inactive'}"
            f"{'' if loaded.pack.trained else ', untrained'})"
            for name, loaded in self._loaded.items()
        )

    def _attach(self) -> None:
        # Bound methods survive pickling and follow a deep copy, as closures would not.
        router, host = self.router, self._host
        self._patches = Patches(host, self.tokenizer, self.logits_processors)
        self._hooks = []
        for embedding in host.embeddings:
            self._hooks += [
                embedding.register_forward_pre_hook(router.before_embedding, with_kwargs=True),
                embedding.register_forward_hook(router.after_embedding, prepend=True),
            ]
        for reader in id_readers(host.model):
            self._hooks.append(reader.register_forward_pre_hook(router.before_id_reader))
        if host.head:
            self._hooks.append(host.head.register_forward_hook(router.after_head, prepend=True))
        if host.head and host.outside_bias:
            self._hooks.append(host.head.register_forward_pre_hook(self._extend_outside_bias))
        if self._scale.cap:
            self._hooks.append(host.model.register_forward_hook(router.after_capped_model))
        host.model.sidevocab = self.train(host.model.training)

    def _add_learner(
        self, weights: SideWeights, pieces: Pieces, ids: range, read_only: bool
    ) -> Learner:
        writes = self._host.head is not None and not read_only
        for part in (weights.outputs, weights.bias):
            part.requires_grad_(writes)
        if writes and not weights.projected.any():  # The head is blank, so its units are free.
            weights.set_head_units(self._host.sample_states())
            weights.projected.fill_(1)
        learner = Learner(weights, pieces, ids.start - self._ranges.start, self._scale.factor)
        self.router.learners[str(ids.start)] = learner.to(self.router.inputs.device)
        return learner

    def _extend_outside_bias(self, head: nn.Module, args: tuple[Tensor, ...]) -> None:
        """In each pass, so that it follows the bias through training and changes of device."""
        bias = self._host.outside_bias
        assert bias is not None
        bias.extend(self.router.side_part_of(bias.values))

    def _place(self, new: dict[range, Rows] | None = None) -> None:
        kept: dict[range, Rows | None] = dict.fromkeys(self._ranges.owned.values())
        self.router.place(kept | (new or {}), self._ranges.stop)
        has_side_ids = self._ranges.stop > self._ranges.start
        self._patches.set_width(self._ranges.stop if has_side_ids else None)

    def _place_clones(self, base_ids: list[int]) -> range:
        ids = range(self._ranges.start, self._ranges.start + len(base_ids))
        self.router.place({ids: _clones(self._host, base_ids)}, ids.stop)
        self.router.emit([ids])
        self._patches.set_width(ids.stop)
        return ids

    def _named(self, name: str) -> LoadedPack:
        if not isinstance(name, str) or name not in self._loaded:
            loaded = ", ".join(map(repr, self._loaded)) or "none"
            raise SideVocabError(f"No pack named {name!r} is loaded (loaded: {loaded}).")
        return self._loaded[name]

    def _check_wrapped(self) -> None:
        if getattr(self.model, "sidevocab", None) is not self:
            raise SideVocabError("This model was unwrapped. Call sidevocab.wrap() on it again.")


def _clones(host: Host, base_ids: list[int]) -> Rows:
    """Side rows that should behave exactly as `base_ids` do."""
    anchors = torch.tensor(base_ids, dtype=torch.long, device=host.device)
    inputs = host.embed(anchors)
    outputs = inputs.new_zeros(len(anchors), host.head_width if host.head else 0)
    return Rows(inputs, outputs, inputs.new_zeros(len(anchors)), anchors, stand_ins=anchors)
