"""The changes that wrapping makes to a model's own attributes, and the tools to undo them."""

import copy
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from sidevocab.errors import SideVocabError
from sidevocab.model.view import BASE_HEAD_SIZE, ModelView

_REFUSED_METHODS = {
    "push_to_hub": "Upload a pack with pack.push_to_hub(), and the base after vocab.unwrap().",
    "resize_token_embeddings": "Packs need no resizing: vocab.load() makes room for their ids.",
}


class _Override:
    """One overridden method. Once undone it calls the original, as a later patch may hold it."""

    def __init__(self, target: object, name: str, method: Callable[..., object]) -> None:
        self._target, self._name = target, name
        self._earlier = vars(target).get(name)
        self.__wrapped__ = method

    def __call__(self, *args: object, **kwargs: object) -> object:
        return self.__wrapped__(*args, **kwargs)

    def undo(self) -> None:
        attributes, name = vars(self._target), self._name
        current = attributes.pop(name, self)
        if self._earlier is not None:
            attributes[name] = self._earlier
        self.__wrapped__ = getattr(self._target, name, self.__wrapped__)
        if current is not self:
            attributes[name] = current


class MethodOverrides:
    """Replaces methods on single objects, leaving their classes alone, until `restore`."""

    def __init__(self) -> None:
        self._overrides: list[_Override] = []

    def set(self, target: object, name: str, method: Callable[..., object]) -> None:
        """Override `target.name`. Give a bound method or a `partial`: closures can't be copied."""
        self._overrides.append(_Override(target, name, method))
        vars(target)[name] = self._overrides[-1]

    def restore(self) -> None:
        """Undo the overrides, and keep what other code has patched before or since."""
        while self._overrides:
            self._overrides.pop().undo()


class Attachment:
    """Hooks and overridden methods that a subclass's `attach` puts on a model."""

    def __init__(self) -> None:
        self._hooks: list[RemovableHandle] = []
        self._overrides = MethodOverrides()

    def detach(self) -> None:
        """Remove the hooks, and restore the methods."""
        self._overrides.restore()
        for hook in self._hooks:
            hook.remove()


class ModelPatches(Attachment):
    """Freezes the embedding and head, and keeps the model's `vocab_size` at the logits' width.

    Args:
        view: The model to patch.
        tokenizer: What a sentence-transformers model is to encode with while it is wrapped.
    """

    def __init__(self, view: ModelView, tokenizer: PreTrainedTokenizerBase) -> None:
        super().__init__()
        self._view = view
        self._tokenizer = tokenizer
        self._is_quantized = getattr(view.model, "is_quantized", False)
        self._weights_to_unfreeze: list[Tensor] = []
        self._original_configs: list[tuple[nn.Module, PreTrainedConfig]] = []
        self._original_sizes: list[tuple[object, str, int]] = []
        self._original_tokenizer: object = None

    def attach(self) -> None:
        """Patch the model."""
        view = self._view
        self._freeze_embedding_and_head()
        self._copy_configs()
        if view.head:
            vars(view.head)[BASE_HEAD_SIZE] = view.head_size
            self._original_sizes = _reported_sizes(view)
        for name, advice in _REFUSED_METHODS.items():
            self._overrides.set(view.model, name, partial(_refuse, name, advice))
        if view.sentence_module:
            self._original_tokenizer = view.sentence_module.swap_tokenizer(self._tokenizer)

    def detach(self) -> None:
        """Undo every patch."""
        view = self._view
        self.set_width(None)
        if view.head:
            delattr(view.head, BASE_HEAD_SIZE)
        if view.sentence_module:
            view.sentence_module.swap_tokenizer(self._original_tokenizer)
        super().detach()
        for module, config in self._original_configs:
            module.config = config
        for weight in self._weights_to_unfreeze:
            weight.requires_grad_(True)

    def set_width(self, width: int | None) -> None:
        """Have the model report `width` logits, or with None as many as the base has."""
        for holder, name, original in self._original_sizes:
            setattr(holder, name, width or original)

    def set_trainable(self, has_trainable_packs: bool) -> None:
        """Hide quantisation while a pack is trainable, since `Trainer` would refuse the model."""
        if self._is_quantized:
            self._view.model.is_quantized = not has_trainable_packs

    def _freeze_embedding_and_head(self) -> None:
        view = self._view
        weights: list[Tensor] = list(view.embedding.parameters())
        if view.decoder_embedding:
            weights += view.decoder_embedding.parameters()
        if view.head:
            weights += view.head.parameters()
            if view.head.weight.requires_grad:
                self._hooks.append(view.head.register_forward_pre_hook(as_one_matrix))
        if view.outside_bias:
            weights.append(view.outside_bias.values)
        self._weights_to_unfreeze = [weight for weight in weights if weight.requires_grad]
        for weight in self._weights_to_unfreeze:
            weight.requires_grad_(False)

    def _copy_configs(self) -> None:
        """Give the model its own configs, since other models may share the present ones."""
        self._original_configs = [
            (module, module.config)
            for module in self._view.model.modules()
            if "config" in vars(module)
        ]
        memo: dict[int, Any] = {}  # Modules that share a config go on sharing its copy.
        for module, config in self._original_configs:
            module.config = copy.deepcopy(config, memo)


class SpecialIds:
    """Restores settings such as `eos_token_id` when they name a side id that is unloaded."""

    def __init__(self, model: PreTrainedModel) -> None:
        self._model = model
        self._originals = self._settings()

    def release(self, ids: range) -> None:
        """Take freed `ids` out of the configs, where they would come to mean other terms."""
        changed = []
        for (config, name), value in self._settings().items():
            kept = _without(value, ids)
            original = self._originals.get((config, name))
            if value not in (kept, original):
                setattr(getattr(self._model, config), name, kept or original)
                changed.append(f"{config}.{name}")
        if changed:
            warnings.warn(
                f"The unloaded pack's ids were taken out of the model's {' and '.join(changed)}. "
                "If you load it again, set that again.",
                stacklevel=3,
            )

    def _settings(self) -> dict[tuple[str, str], object]:
        return {
            (config, name): list(value) if isinstance(value, list | tuple) else value
            for config in ("config", "generation_config")
            if getattr(self._model, config, None) is not None
            for name, value in vars(getattr(self._model, config)).items()
            if name.endswith("_token_id")
        }


def as_one_matrix(head: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """Have a frozen head multiply as a trainable one does. This is a forward pre-hook.

    For a slice such as the last position of a batch, torch would copy a frozen weight once for
    each row. That is far slower, and rounds differently.
    """
    return tuple(states.flatten().view(states.shape) for states in args)


def _reported_sizes(view: ModelView) -> list[tuple[object, str, int]]:
    """Return (holder, attribute, value) for each size by which a loss or `generate` reshapes."""
    model = view.model
    places = [
        (model.config, "vocab_size"),
        (model.config.get_text_config(decoder=True), "vocab_size"),
        (model.config, "decoder_vocab_size"),
        (model, "vocab_size"),
        (getattr(model, "pred_layer", None), "n_words"),
        (view.head, "out_features"),
    ]
    return [
        (holder, name, getattr(holder, name)) for holder, name in places if hasattr(holder, name)
    ]


def _refuse(method: str, advice: str, *args: object, **kwargs: object) -> NoReturn:
    raise SideVocabError(f"{method}() would give a broken model while it is wrapped. {advice}")


def _without(value: object, ids: range) -> object:
    if isinstance(value, list):
        return [token_id for token_id in value if token_id not in ids]
    return None if isinstance(value, int) and int(value) in ids else value
