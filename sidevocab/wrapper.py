"""Loading, switching and unloading packs on a model."""

import copy
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import EllipsisType
from typing import Any, Unpack

from torch import Tensor, nn
from transformers import (
    BatchEncoding,
    GenerationConfig,
    LogitsProcessorList,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from sidevocab.errors import SideVocabError
from sidevocab.host.view import ModelView
from sidevocab.integrations import peft
from sidevocab.integrations.checkpoint import Checkpoints
from sidevocab.pack import Pack
from sidevocab.pack.hub import HubOptions
from sidevocab.runtime.loaded_pack import LoadOptions
from sidevocab.runtime.registry import PackRegistry
from sidevocab.runtime.request import Prompt, Request, Stack, stacks_by_row
from sidevocab.runtime.selection import processors_now, requesting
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


def unwrapped(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> PreTrainedModel:
    """`model` itself, or if it is wrapped, a copy that isn't. The copy shares its weights."""
    vocab = getattr(ModelView(model, tokenizer).model, "sidevocab", None)
    if vocab is None:
        return model
    shared = {  # Parameters of its own, since unwrapping unfreezes some.
        id(each): nn.Parameter(each.data, each.requires_grad)
        if type(each) is nn.Parameter
        else each
        for each in vocab.model.parameters()
    }
    return copy.deepcopy(vocab.model, shared).sidevocab.unwrap()


@contextmanager
def temporary_pack(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, pack: Pack, **options: Any
) -> Iterator["SideVocab"]:
    """The model with `pack` loaded, for a block. `options` are those of `load`."""
    vocab = wrap(model, tokenizer)
    try:
        vocab.load(pack, **options)
        yield vocab
    finally:
        vocab.unwrap()


class SideVocab(nn.Module):
    """The packs on one model, and the tokenizer that follows them. Made by `wrap`."""

    peft_model: Any = None
    """The `PeftModel` around the model, if it has one."""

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
        self._view = view = ModelView(model, tokenizer)
        if any(isinstance(module, SideVocab) for module in view.model.modules()):
            raise SideVocabError(
                "This model is wrapped already. Use model.sidevocab, or call its unwrap() first."
            )
        self._registry = PackRegistry(view, capacity)
        self.tokenizer, self.router = self._registry.tokenizer, self._registry.router
        self.checkpoints = Checkpoints(self._registry)
        self._registry.attach(self.logits_processors, self.checkpoints.save_pretrained)
        self.checkpoints.attach()
        view.model.sidevocab = self.train(view.model.training)
        peft.watch(view.peft_model)

    @property
    def model(self) -> PreTrainedModel:
        return self._view.model

    @property
    def packs(self) -> dict[str, Pack]:
        """The loaded packs, by name. A trainable one has its weights as they are now."""
        return {name: loaded.as_it_is_now() for name, loaded in self._registry.loaded.items()}

    @property
    def active(self) -> tuple[str, ...]:
        return tuple(self._registry.active.packs)

    def ids(self, name: str) -> range:
        """The token ids that a loaded pack owns."""
        return self._registry.named(name).ids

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
        **hub_options: Unpack[HubOptions],
    ) -> str:
        """Load a pack, a folder or a Hub id, switch to it, and return its name.

        A `read_only` pack shortens prompts, but the model writes base tokens only.
        Without `restrain`, sampling uses terms as the domain does, not as the base would.
        With `is_trainable`, the pack's weights are among the model's parameters.
        `allow_other_weights` accepts a fine-tune of the pack's base.
        """
        self._check_wrapped()
        pack = source if isinstance(source, Pack) else Pack.from_pretrained(source, **hub_options)
        if name is None:
            name = "default" if isinstance(source, Pack) else Path(source).absolute().name
        registry = self._registry
        pack.manifest.base.check(self._view, registry.base, allow_other_weights=allow_other_weights)
        options = LoadOptions(read_only=read_only, restrain=restrain, is_trainable=is_trainable)
        registry.add(name, pack, options)
        if activate:
            self.use(name)
        return name

    def use(self, *names: str) -> None:
        """Make exactly these packs active. A term that several have belongs to the first."""
        self._check_wrapped()
        self._registry.use(names)

    @contextmanager
    def using(self, *names: str) -> Iterator[None]:
        """`use` these packs for a block, and then the earlier ones again, in every thread."""
        earlier = self.active
        self.use(*names)
        try:
            yield
        finally:
            self._registry.use([name for name in earlier if name in self._registry.loaded])

    def unload(self, name: str) -> None:
        self._registry.remove(name)

    def unwrap(self) -> PreTrainedModel:
        """Unload every pack and return the model, exactly as it was before `wrap`."""
        self._check_wrapped()
        self.checkpoints.detach()
        self._registry.detach()
        del self.model.sidevocab
        return self.model

    def expand(self, ids: Sequence[Any] | Tensor) -> list[Any]:
        """Base ids for a sequence of ids, or for each row of a batch. Any pack can read those."""
        rows = ids.tolist() if hasattr(ids, "tolist") else ids
        if rows and hasattr(rows[0], "__len__"):
            return [self.expand(row) for row in rows]
        return self.tokenizer.backend_tokenizer.base_ids(rows)

    def tokenizer_for(self, *names: str) -> PackTokenizer:
        """A tokenizer that has these packs active, and doesn't follow `use`."""
        return self.tokenizer.with_active(self._registry.select(names).term_indexes)

    def generate(
        self,
        prompts: str | Sequence[Prompt],
        packs: Stack | Sequence[Stack] | EllipsisType = ...,
        *,
        skip_special_tokens: bool = True,
        **options: Any,
    ) -> Any:
        """The new text for each prompt, under its own packs. `options` go to `model.generate`.

        `None` stands for no pack. If `packs` is left out, the active ones are used.

        >>> vocab.generate(["The patient", "The lender", "Hello"], packs=["biomed", "legal", None])
        """
        if not (isinstance(prompts, str) or prompts):
            return []
        with self._request(prompts, packs) as request:
            texts = request.generate(skip_special_tokens, **options)
        return texts[0] if isinstance(prompts, str) and len(texts) == 1 else texts

    @contextmanager
    def request(
        self, texts: str | Sequence[Prompt], packs: Stack | Sequence[Stack] | EllipsisType = ...
    ) -> Iterator[BatchEncoding]:
        """Encode each text with its own packs. Within the block, this thread's passes follow them.

        >>> with vocab.request(texts, packs=["biomed", "legal"]) as inputs:
        ...     logits = model(**inputs).logits
        """
        with self._request(texts, packs) as request:
            yield request.inputs

    def logits_processors(self, config: GenerationConfig) -> LogitsProcessorList:
        """What `generate` runs first for the active packs. A decoding loop of your own can too."""
        return processors_now(self._registry.active, config, self.tokenizer.backend_tokenizer)

    def parameter_groups(self, side_lr: float) -> list[dict[str, Any]]:
        """For an optimiser: the model's other trainable parameters, and the packs' at `side_lr`."""
        side = set(self.parameters())
        trainable = [each for each in self.model.parameters() if each.requires_grad]
        groups: list[dict[str, Any]] = [
            {"params": [each for each in trainable if each not in side]},
            {
                "params": [each for each in trainable if each in side],
                "lr": side_lr,
                "weight_decay": 0,
            },
        ]
        if not groups[1]["params"]:
            raise SideVocabError("No pack is trainable. Load one with is_trainable=True.")
        return [group for group in groups if group["params"]]

    def extra_repr(self) -> str:
        return ", ".join(
            f"{name!r} ({'active' if name in self.active else 'inactive'}"
            f"{'' if loaded.pack.trained else ', untrained'})"
            for name, loaded in self._registry.loaded.items()
        )

    @contextmanager
    def _request(self, texts: str | Sequence[Prompt], packs: Any) -> Iterator[Request]:
        self._check_wrapped()
        listed = [texts] if isinstance(texts, str) else list(texts)
        if not listed:
            raise SideVocabError("The batch is empty. Give at least one text.")
        stacks = [self.active] * len(listed) if packs is ... else stacks_by_row(texts, packs)
        with self._registry.holding(stacks) as rows, requesting(rows):
            yield Request(self._view, self.tokenizer, listed, rows)

    def _check_wrapped(self) -> None:
        if getattr(self.model, "sidevocab", None) is not self:
            raise SideVocabError("This model was unwrapped. Call sidevocab.wrap() on it again.")
