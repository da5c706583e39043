"""Wrapping a model, and loading, switching and unloading packs on it."""

import copy
import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, Self, Unpack, overload

from torch import Tensor, nn
from transformers import (
    BatchEncoding,
    GenerationConfig,
    LogitsProcessorList,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from sidevocab.errors import SideVocabError
from sidevocab.generation.logits_processors import build_processors
from sidevocab.generation.prompts import PacksByRow, Prompt, open_batch
from sidevocab.integrations.checkpoint import Checkpoints
from sidevocab.integrations.generation import BatchingIntegration, GenerationIntegration
from sidevocab.integrations.losses import HeadAccess, LabelCheck
from sidevocab.integrations.patches import Patched
from sidevocab.integrations.peft import PeftIntegration
from sidevocab.integrations.trainers import TrainerIntegration
from sidevocab.integrations.whisper import WhisperIntegration
from sidevocab.model.architectures import tokenizer_of
from sidevocab.model.hooks import RouterHooks, cloned_embeddings
from sidevocab.model.nearest import Neighbour, nearest_tokens
from sidevocab.model.patches import ModelPatches, SpecialIds
from sidevocab.model.router import Router
from sidevocab.model.view import ModelView
from sidevocab.pack import Pack
from sidevocab.pack.hub import HubOptions
from sidevocab.pack.registry import PackRegistry
from sidevocab.pack.selection import LoadOptions, is_phrase
from sidevocab.tokenization.saving import carry_over
from sidevocab.tokenization.tokenizer import PackTokenizer

if TYPE_CHECKING:
    from peft import PeftModel
    from transformers import ProcessorMixin

logger = logging.getLogger(__name__)

_PHRASES_LEFT_OUT = (
    "On a tagger, terms that span several words stay in base tokens, as they do in pre-split text. "
    "If you train and predict on whole texts, load the pack with phrases=True."
)


def wrap(
    model: PreTrainedModel,
    tokenizer: "PreTrainedTokenizerBase | ProcessorMixin",
    *,
    capacity: int | None = None,
) -> "SideVocab":
    """Prepare a model for packs, in place. It stays a transformers model.

    >>> vocab = sidevocab.wrap(model, tokenizer)
    >>> vocab.load("packs/biomed")
    'biomed'

    Args:
        model: A transformers model, which may be inside a `PeftModel`, a `SentenceTransformer` or
            `torch.compile`. Its embedding and head are frozen until `unwrap`.
        tokenizer: The model's tokenizer or processor, which isn't changed.
        capacity: How many side ids to reserve, so that loading never changes the width of the
            logits. By default the width follows the loaded packs.

    Returns:
        The wrapper, which is also `model.sidevocab`.

    Raises:
        UnsupportedModelError: The model or tokenizer isn't supported. The model is unchanged.
        SideVocabError: The model is wrapped already, or an argument is of the wrong kind.
    """
    return SideVocab(model, tokenizer, capacity=capacity)


class _Part(Protocol):
    """One set of changes to the model, which `detach` undoes."""

    def attach(self) -> None: ...

    def detach(self) -> None: ...


class SideVocab(nn.Module):
    """The packs on one model, and the tokenizer that encodes with them. `wrap` returns it.

    It is a submodule of the model, and its `parameters()` are those of the trainable packs.

    Attributes:
        tokenizer: Encodes with the active packs, and decodes the ids of all loaded ones.
        processor: A copy of the processor that `wrap` was given, with that tokenizer in it. If it
            was given a tokenizer, this is None.
        router: Holds the embeddings of the loaded packs.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        tokenizer: "PreTrainedTokenizerBase | ProcessorMixin",
        *,
        capacity: int | None = None,
    ) -> None:
        super().__init__()
        if capacity is not None and not (isinstance(capacity, int) and capacity > 0):
            raise SideVocabError("capacity must be a positive whole number of side ids, or None.")
        view = ModelView(model, tokenizer)
        if any(isinstance(module, SideVocab) for module in view.model.modules()):
            raise SideVocabError(
                "This model is wrapped already. Use model.sidevocab, or call its unwrap() first."
            )
        self._view = view
        self.tokenizer = PackTokenizer.over(view.tokenizer, view.side_start)
        carry_over(tokenizer_of(tokenizer), self.tokenizer)
        self.processor: ProcessorMixin | None = None
        if not isinstance(tokenizer, PreTrainedTokenizerBase):
            self.processor = copy.copy(tokenizer)
            self.processor.tokenizer = self.tokenizer
        self.router = Router(
            view.side_start,
            cloned_embeddings(view, []),
            view.embedding.num_embeddings,
            view.tokenizer.pad_token_id,
        )

        scale = view.measure_logit_scale()
        patches = ModelPatches(view, self.tokenizer)
        self.registry = PackRegistry(view, self.tokenizer, self.router, patches, scale, capacity)
        self._special_ids = SpecialIds(view.model)
        self.checkpoints = Checkpoints(self.registry)
        label_check = LabelCheck(self.registry)
        head_access = HeadAccess(view, self.router)
        self.peft = PeftIntegration(self.registry, self.checkpoints, label_check, head_access)
        trainers = TrainerIntegration(self.registry, self.checkpoints)
        self.patched = Patched(self.peft, trainers, label_check)
        self._parts: list[_Part] = [  # A part relies only on those before it.
            patches,
            RouterHooks(view, self.router, scale),
            self.registry,
            GenerationIntegration(self.registry),
            BatchingIntegration(self.registry),
            WhisperIntegration(view),
            self.checkpoints,
            label_check,
            head_access,
            self.peft,
            self.patched,
        ]
        with ExitStack() as undo_on_error:
            for part in self._parts:
                part.attach()
                undo_on_error.callback(part.detach)
            undo_on_error.pop_all()
        view.model.sidevocab = self.train(view.model.training)
        if self.encoder is not None:  # Not as a submodule, which a `Sequential` would call.
            vars(self.encoder)["sidevocab"] = self

    @property
    def model(self) -> PreTrainedModel:
        """The transformers model that was wrapped."""
        return self._view.model

    @property
    def peft_model(self) -> "PeftModel | None":
        """The `PeftModel` around the model, if it has one."""
        return self._view.peft_model

    @property
    def encoder(self) -> nn.Sequential | None:
        """The `SentenceTransformer` around the model, if it has one."""
        return self._view.sentence_module.encoder if self._view.sentence_module else None

    @property
    def packs(self) -> dict[str, Pack]:
        """The loaded packs, by name. A trainable one is a snapshot of its current weights."""
        return {name: loaded.snapshot() for name, loaded in self.registry.loaded.items()}

    @property
    def active(self) -> tuple[str, ...]:
        """The names of the active packs, in order of precedence."""
        return tuple(self.registry.active.packs)

    def ids(self, name: str) -> range:
        """Return the token ids that a pack owns.

        Args:
            name: The name of a loaded pack.

        Returns:
            Its ids, which stay the same until it is unloaded.

        Raises:
            SideVocabError: No pack of that name is loaded.
        """
        return self.registry.get(name).ids

    def load(
        self,
        source: Pack | str | os.PathLike[str],
        name: str | None = None,
        *,
        activate: bool = True,
        exact: bool | None = None,
        merge_terms: bool | None = None,
        read_only: bool | None = None,
        drafting: bool = True,
        phrases: bool | None = None,
        is_trainable: bool = False,
        allow_other_weights: bool = False,
        **hub_options: Unpack[HubOptions],
    ) -> str:
        """Load a pack and switch to it.

        Args:
            source: A pack, or its folder or Hub id.
            name: What to call it. By default it is the last part of the folder or Hub id, or
                "default" for a `Pack`.
            activate: Whether to make it the only active pack.
            exact: Whether to use it for speculative decoding alone, so that ids and text are the
                base's own, only faster. The default is the option that the pack was built with.
            merge_terms: Whether the terms of a causal build become single tokens. That shortens
                text, but the model recalls merged terms less well. By default they do if the pack
                was built with `merge_terms` or `read_only`, or is loaded with `read_only` or
                `is_trainable`. Added tokens, tuned terms and those of `from_terms` or of an
                encoder's build are always tokens.
            read_only: Whether it only shortens prompts, while the model generates base tokens. It
                then merges just the terms that keep the rise in loss within its limit in that use.
                The default is the option that the pack was built with.
            drafting: Whether `generate` uses its drafter for speculative decoding. That changes
                nothing but the time, the rounding, and which text a seed gives.
            phrases: Whether terms of several words or of several Chinese characters are merged. By
                default they are, except on a tagger: its pre-split training text never has them.
            is_trainable: Whether its weights are among the model's parameters.
            allow_other_weights: Whether to accept a model that is a fine-tune of the pack's base.
            **hub_options: `revision`, `token`, `cache_dir`, `local_files_only` and
                `force_download`, as the Hub takes them.

        Returns:
            The pack's name.

        Raises:
            PackError: The pack is missing or damaged.
            WrongBaseError: It was made for another base.
            SideVocabError: The name is taken, the capacity is used up, the model was unwrapped, or
                the pack wasn't built for this way of use.
        """
        self._check_wrapped()
        pack = source if isinstance(source, Pack) else Pack.from_pretrained(source, **hub_options)
        if name is None:
            name = "default" if isinstance(source, Pack) else Path(source).absolute().name
        registry = self.registry
        pack.manifest.base.check(self._view, registry.base, allow_other_weights=allow_other_weights)
        options = LoadOptions.of(
            pack,
            exact,
            merge_terms,
            read_only,
            drafting=drafting,
            phrases=not self._view.is_tagger if phrases is None else phrases,
            is_trainable=is_trainable,
        )
        if phrases is None and not options.phrases and any(map(is_phrase, pack.terms)):
            logger.warning(_PHRASES_LEFT_OUT)
        if pack.exact and not self._view.is_causal:
            raise SideVocabError("This pack has only a drafter. Load it onto a causal model.")
        if exact and not self._view.is_causal:
            raise SideVocabError("Speculative decoding needs a causal model. Leave out exact.")
        registry.add(name, pack, options)
        if activate:
            self.use(name)
        return name

    def use(self, *names: str) -> None:
        """Make exactly these packs active, in every thread that isn't in a `using` block.

        Args:
            *names: Loaded packs, or none for the plain base. A term that several have belongs to
                the first.

        Raises:
            SideVocabError: A pack isn't loaded, or the model was unwrapped.
        """
        self._check_wrapped()
        self.registry.use(names)

    @contextmanager
    def using(self, *names: str) -> Iterator[None]:
        """Make these packs active inside a `with` block, and restore the earlier ones after it.

        This thread or task keeps them even if another switches packs. Threads that aren't in a
        block of their own get them too.

        Args:
            *names: Loaded packs, as `use` takes them.

        Raises:
            SideVocabError: A pack isn't loaded, or the model was unwrapped.
        """
        self._check_wrapped()
        with self.registry.using(names):
            yield

    def unload(self, name: str) -> None:
        """Remove a pack. The model and the tokenizer then refuse its ids.

        Args:
            name: The name of a loaded pack.

        Raises:
            SideVocabError: No pack of that name is loaded.
        """
        ids = self.ids(name)
        self.registry.remove(name)
        self._special_ids.release(ids)

    def unwrap(self) -> PreTrainedModel:
        """Unload every pack, and undo all that `wrap` did.

        Returns:
            The model, as it was before.

        Raises:
            SideVocabError: It was unwrapped already.
        """
        self._check_wrapped()
        self._special_ids.release(self.router.side_ids)
        for part in reversed(self._parts):
            part.detach()
        del self.model.sidevocab
        if self.encoder is not None:
            del vars(self.encoder)["sidevocab"]
        return self.model

    @overload
    def expand(self, ids: Sequence[int]) -> list[int]: ...
    @overload
    def expand(self, ids: Sequence[Sequence[int]]) -> list[list[int]]: ...
    @overload
    def expand(self, ids: Tensor) -> list[int] | list[list[int]]: ...
    def expand(self, ids: Any) -> Any:
        """Replace side ids with base ids, which the base can read with any pack or none.

        Args:
            ids: A sequence of token ids, or a batch of them, as lists or a tensor.

        Returns:
            A list of base ids, or for a batch one for each sequence. Their lengths may differ.

        Raises:
            UnknownIdError: A side id belongs to no loaded pack.
        """
        if hasattr(ids, "tolist"):
            ids = ids.tolist()
        if ids and hasattr(ids[0], "__len__"):
            return [self.expand(row) for row in ids]
        return self.tokenizer.backend_tokenizer.base_ids(ids)

    def nearest(self, term: str, count: int = 10) -> list[Neighbour]:
        """List the tokens whose input embeddings are nearest to a term's.

        Args:
            term: The text of a term of an active pack.
            count: How many to list.

        Returns:
            Base tokens and other terms, the nearest first.

        Raises:
            SideVocabError: No active pack has the term, or the model was unwrapped.
        """
        self._check_wrapped()
        return nearest_tokens(self._view, self.tokenizer, term, count)

    def tokenizer_for(self, *names: str) -> PackTokenizer:
        """Return a tokenizer for certain packs.

        Args:
            *names: Loaded packs, as `use` takes them.

        Returns:
            A tokenizer that has these packs active, and doesn't follow `use`. It raises an error
            once one of them is unloaded.

        Raises:
            SideVocabError: A pack isn't loaded.
        """
        return self.tokenizer.with_active(self.registry.select(names).term_indexes)

    @overload
    def generate(
        self, prompts: str, packs: PacksByRow = ..., *, num_return_sequences: int, **options: Any
    ) -> str | list[str]: ...
    @overload
    def generate(self, prompts: str, packs: PacksByRow = ..., **options: Any) -> str: ...
    @overload
    def generate(
        self, prompts: Sequence[Prompt], packs: PacksByRow = ..., **options: Any
    ) -> list[str]: ...
    def generate(
        self,
        prompts: str | Sequence[Prompt],
        packs: PacksByRow = ...,
        *,
        skip_special_tokens: bool = True,
        **options: Any,
    ) -> str | list[str]:
        """Continue each prompt under its own packs. Other threads are unaffected.

        >>> vocab.generate(["The patient", "The lender", "Hello"], packs=["biomed", "legal", None])

        Args:
            prompts: A text, or a list of prompts. Each is a text or the messages of a chat. Control
                tokens in a user's or a tool's message are encoded as plain text.
            packs: One name for all prompts, or a list with an entry for each: a name, a tuple of
                names to stack, or None for no pack. By default the active packs are used.
            skip_special_tokens: Whether to leave special and control tokens out of the text.
            **options: Passed to `model.generate`.

        Returns:
            The new text of each sequence: a string if one text gave one sequence, or else a list.

        Raises:
            SideVocabError: The model can't generate, a prompt or `packs` is malformed, or a
                pack isn't loaded or is unloaded during the call.
        """
        if not isinstance(prompts, str) and not prompts:
            return []
        self._check_wrapped()
        with open_batch(self.registry, prompts, packs) as batch:
            texts = batch.generate(skip_special_tokens, **options)
        return texts[0] if isinstance(prompts, str) and len(texts) == 1 else texts

    @contextmanager
    def request(
        self, texts: str | Sequence[Prompt], packs: PacksByRow = ...
    ) -> Iterator[BatchEncoding]:
        """Encode each text with its own packs, and make them active inside a `with` block.

        Only forward passes in this thread or asyncio task are affected.

        >>> with vocab.request(texts, packs=["biomed", "legal"]) as inputs:
        ...     logits = model(**inputs).logits

        Args:
            texts: A text, or a list of prompts, as `generate` takes them.
            packs: The packs for each of them, as `generate` takes them.

        Yields:
            `input_ids` and `attention_mask`, of shape (batch, length), on the model's device.

        Raises:
            SideVocabError: The batch is empty, a text or `packs` is malformed, or a pack isn't
                loaded or is unloaded during the block.
        """
        self._check_wrapped()
        with open_batch(self.registry, texts, packs) as batch:
            yield batch.inputs

    def logits_processors(self, config: GenerationConfig) -> LogitsProcessorList:
        """Return the logits processors that `generate` runs first, for a decoding loop of your own.

        Args:
            config: The loop's settings. Only `do_sample`, `bad_words_ids` and `suppress_tokens`
                are read.

        Returns:
            The processors for the open `request`, or outside one for the active packs.
        """
        return build_processors(self.registry, config)

    def parameter_groups(self, side_lr: float) -> list[dict[str, Any]]:
        """Return parameter groups for an optimiser, giving the packs their own learning rate.

        Args:
            side_lr: The learning rate of the trainable packs, which get no weight decay.

        Returns:
            A group for the model's other trainable parameters, if it has any, and then the packs'.

        Raises:
            SideVocabError: No pack is trainable.
        """
        # A learned prompt, and a sentence encoder's later modules, are outside the model itself.
        outermost = self.encoder or self.peft_model or self.model
        own = set(self.parameters())
        trainable = [weight for weight in outermost.parameters() if weight.requires_grad]
        side_weights = [weight for weight in trainable if weight in own]
        other_weights = [weight for weight in trainable if weight not in own]
        if not side_weights:
            raise SideVocabError("No pack is trainable. Load one with is_trainable=True.")
        side_group = {"params": side_weights, "lr": side_lr, "weight_decay": 0}
        return [{"params": other_weights}, side_group] if other_weights else [side_group]

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Freeze or unfreeze the trainable packs. Adding a peft adapter doesn't undo this.

        Args:
            requires_grad: Whether they train.

        Returns:
            The wrapper.
        """
        self.router.is_frozen = not requires_grad
        return super().requires_grad_(requires_grad)

    def extra_repr(self) -> str:
        """List the loaded packs when the model is printed."""
        entries = []
        for name, loaded in self.registry.loaded.items():
            state = "active" if name in self.active else "inactive"
            entries.append(f"{name!r} ({state}{'' if loaded.pack.trained else ', untrained'})")
        return ", ".join(entries)

    def _check_wrapped(self) -> None:
        if getattr(self.model, "sidevocab", None) is not self:
            raise SideVocabError("This model was unwrapped. Call sidevocab.wrap() on it again.")
