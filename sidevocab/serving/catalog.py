"""The models that requests may name: the plain base, and each pack."""

import itertools
import time
import warnings
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import llguidance.hf

from sidevocab.pack import Pack
from sidevocab.pack.selection import Selection
from sidevocab.serving.config import ServerConfig
from sidevocab.serving.errors import ApiError
from sidevocab.serving.rules import BASE, model_named, warn_if_untrained
from sidevocab.tokenization.tokenizer import PackTokenizer
from sidevocab.wrapper import SideVocab


@dataclass(frozen=True)
class ServedModel:
    """The base with one pack, or with none. The pack stays loaded while anything refers to this."""

    name: str
    selection: Selection
    tokenizer: PackTokenizer
    end_ids: list[int]
    created: int = field(default_factory=lambda: int(time.time()))

    @cached_property
    def hidden_tokens(self) -> dict[int, str]:
        """The special tokens, control terms and end tokens by id. No reply shows them."""
        backend = self.tokenizer.backend_tokenizer
        ids = [*backend.base_encoder.special_ids, *self.end_ids]
        names = {token_id: backend.id_to_token(token_id) or "" for token_id in ids}
        for index in backend.active:
            names |= {i: term.text for i, term in index.added_tokens.items() if term.control}
        return names

    @cached_property
    def control_ids(self) -> dict[str, int]:
        """The ids of those, and of tags such as `<think>`, by name."""
        added = self.tokenizer.backend_tokenizer.base.get_added_tokens_decoder()
        tags = {t.content: i for i, t in added.items() if t.content[0] + t.content[-1] == "<>"}
        return tags | {name: token_id for token_id, name in self.hidden_tokens.items() if name}

    @cached_property
    def token_table(self) -> llguidance.LLTokenizer:
        """The bytes of each id that can be written, for grammars."""
        try:
            return llguidance.hf.from_tokenizer(self.tokenizer, eos_token=self.end_ids or None)
        except ValueError as error:
            message = "llguidance can't read this base's tokenizer, so no schema can be enforced."
            raise ApiError(400, message, param="model") from error

    @property
    def card(self) -> dict[str, Any]:
        """What the API says of it."""
        return {
            "id": self.name,
            "object": "model",
            "created": self.created,
            "owned_by": "sidevocab",
        }


class Catalog:
    """Keeps the models by name. A request keeps the one it began with, whatever replaces it.

    Args:
        vocab: The wrapped model.
        config: The server's settings.
        call: Runs a function with some arguments on the model's thread.
    """

    def __init__(self, vocab: SideVocab, config: ServerConfig, call: Callable[..., object]) -> None:
        self._vocab, self._config, self._call = vocab, config, call
        self._versions = itertools.count()
        self.models = {BASE: self._served(BASE)}

    def get(self, name: str) -> ServedModel:
        """Return a model, or raise an error that lists the others."""
        return model_named(name, self.models)

    def offer_only(self, name: str) -> None:
        """Offer only the model as it is, with its active packs. It may no longer be the base."""
        self.models = {name: self._served(name, *self._vocab.registry.active.packs)}

    def put(self, name: str, pack: Pack) -> ServedModel:
        """Load a pack in the place of any of that name. Call it on the model's thread."""
        key = f"{name}#{next(self._versions)}"
        options: dict[str, Any] = self._config.load_options
        with warnings.catch_warnings():  # No id outlives its request, so ids are safe to reuse.
            warnings.filterwarnings("ignore", "This pack takes ids that an unloaded pack had")
            self._vocab.load(pack, key, activate=False, **options)
        model = self._served(name, key)
        warn_if_untrained(name, pack, model.selection.term_indexes)
        weakref.finalize(model, self._call, self._vocab.unload, key)
        self.models = self.models | {name: model}
        return model

    def remove(self, name: str) -> None:
        """Take a pack away from new requests. Call it on the model's thread."""
        if self.get(name).name == BASE:
            raise ApiError(400, "The base can't be unloaded.", param="model")
        self.models = {other: model for other, model in self.models.items() if other != name}

    def _served(self, name: str, *keys: str) -> ServedModel:
        vocab = self._vocab
        ends = getattr(getattr(vocab.model, "generation_config", None), "eos_token_id", None)
        ends = vocab.tokenizer.eos_token_id if ends is None else ends
        end_ids = [ends] if isinstance(ends, int) else list(ends or ())
        return ServedModel(name, vocab.registry.select(keys), vocab.tokenizer_for(*keys), end_ids)
