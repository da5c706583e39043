"""Changes to a wrapped model that aren't hooks, and their undoing."""

import copy
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

from torch import Tensor, nn
from transformers import GenerationConfig, LogitsProcessorList, PreTrainedModel

from sidevocab.errors import SideVocabError
from sidevocab.host.view import BASE_ROWS, ModelView

Processors = Callable[[GenerationConfig], LogitsProcessorList]

_REFUSED_METHODS = {
    "push_to_hub": "Upload a pack with pack.push_to_hub(), and the base after vocab.unwrap().",
    "resize_token_embeddings": "Packs need no resizing: vocab.load() makes room for their ids.",
}


class Patches:
    """Freezes the embedding and head, steers `generate`, and keeps reported sizes up to date."""

    def __init__(
        self, view: ModelView, tokenizer: object, processors: Processors, save: Callable[..., None]
    ) -> None:
        self._model = model = view.model
        ends = [view.embedding, *([view.head] if view.head else [])]
        weights: list[Tensor] = [weight for module in ends for weight in module.parameters()]
        weights += [view.outside_bias.values] if view.outside_bias else []
        self._unfrozen = [weight for weight in weights if weight.requires_grad]
        self._hooks = []
        if view.head and view.head.weight.requires_grad:
            self._hooks.append(view.head.register_forward_pre_hook(as_one_matrix))
        for parameter in self._unfrozen:
            parameter.requires_grad_(False)

        # Other models may share this config, so the wrapped one works on a copy.
        self._configs = [(m, m.config) for m in model.modules() if "config" in vars(m)]
        copies: dict[int, Any] = {}
        for module, config in self._configs:
            module.config = copy.deepcopy(config, copies)

        self._head, self._outside_bias = view.head, view.outside_bias
        if self._head:
            vars(self._head)[BASE_ROWS] = view.head_rows

        # Losses and generation reshape logits by one of these.
        text_config = model.config.get_text_config(decoder=True)
        holders = [
            (model.config, "vocab_size"),
            (text_config, "vocab_size"),
            (model.config, "decoder_vocab_size"),
            (model, "vocab_size"),
            (getattr(model, "pred_layer", None), "n_words"),
            (view.head, "out_features"),
        ]
        self._sizes = [
            (holder, name, getattr(holder, name))
            for holder, name in holders
            if view.head and hasattr(holder, name)
        ]
        self._methods: dict[str, Callable[..., Any]] = {"save_pretrained": save}
        self._methods |= {n: partial(_refuse, n, fix) for n, fix in _REFUSED_METHODS.items()}
        if hasattr(model, "_get_logits_processor"):
            self._methods["_get_logits_processor"] = partial(_processors, model, processors)
        vars(model).update(self._methods)

        self._is_quantized = getattr(model, "is_quantized", False)
        _forget_compiled_graphs()

        self._sentence_module = view.sentence_module
        if self._sentence_module:
            self._its_tokenizer = self._sentence_module.swap_tokenizer(tokenizer)

    def set_width(self, width: int | None) -> None:
        """Report `width` logits, or with None as many as the base has."""
        for holder, name, original in self._sizes:
            setattr(holder, name, width or original)

    def set_trainable(self, has_trainable_packs: bool) -> None:
        """`Trainer` turns a quantised model away, on the view that nothing in it can learn."""
        if self._is_quantized:
            self._model.is_quantized = not has_trainable_packs

    def undo(self) -> None:
        self.set_width(None)
        _forget_compiled_graphs()
        if self._head:
            delattr(self._head, BASE_ROWS)
        if self._sentence_module:
            self._sentence_module.swap_tokenizer(self._its_tokenizer)
        if self._outside_bias:
            self._outside_bias.restore()
        for hook in self._hooks:
            hook.remove()
        for method in self._methods:
            delattr(self._model, method)
        for module, config in self._configs:
            module.config = config
        for parameter in self._unfrozen:
            parameter.requires_grad_(True)


def as_one_matrix(head: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """A hook that has a frozen head multiply as a trainable one does.

    Given the last position of a batch, torch would copy a frozen weight once for each row. That is
    far slower, and rounds differently.
    """
    return tuple(each.flatten().view(each.shape) for each in args)


def _forget_compiled_graphs() -> None:
    """A graph that was compiled earlier would go on without the hooks, or with them."""
    if dynamo := sys.modules.get("torch._dynamo"):
        dynamo.reset_code_caches()


def _processors(
    model: PreTrainedModel, ours: Processors, generation_config: GenerationConfig, **kwargs: Any
) -> LogitsProcessorList:
    """Ours go first, so that the user's penalties and temperature have the last word."""
    theirs = type(model)._get_logits_processor(model, generation_config, **kwargs)
    return LogitsProcessorList([*ours(generation_config), *theirs])


def _refuse(method: str, advice: str, *args: Any, **kwargs: Any) -> NoReturn:
    raise SideVocabError(f"{method}() would give a broken model while it is wrapped. {advice}")
