"""Keeping labels that the model can't predict out of its loss."""

from collections.abc import MutableMapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from sidevocab.errors import SideVocabError
from sidevocab.pack.registry import PackRegistry


class LabelCheck:
    """Handles labels whose logits are masked, as their loss would be in the thousands.

    Meaning ids and those of a read-only pack are ignored, as -100 is. A token that was added to
    the tokenizer with no resize is refused.
    """

    def __init__(self, registry: PackRegistry) -> None:
        self._view = registry.view
        self._registry = registry
        self._hooks: list[RemovableHandle] = []

    def attach(self) -> None:
        """Start checking the model's labels."""
        self.watch(self._view.model)

    def detach(self) -> None:
        """Stop checking."""
        for hook in self._hooks:
            hook.remove()

    def watch(self, model: nn.Module) -> None:
        """Check the labels of the model, or of a `PeftModel`, which skips the model's hooks."""
        if self._view.head:
            self._hooks.append(model.register_forward_pre_hook(self._check, with_kwargs=True))

    def ignore_unwritten(self, inputs: MutableMapping[str, Any]) -> None:
        """Replace a batch's labels by ones with -100 for each id that is never generated."""
        for loaded in self._registry.loaded.values() if self._view.head else ():
            if loaded.options.read_only or loaded.term_index.meanings:
                unwritten = (~loaded.is_written).nonzero().flatten() + loaded.ids.start
                for name in "labels", "shift_labels":
                    if isinstance(labels := inputs.get(name), Tensor):
                        is_ignored = torch.isin(labels, unwritten.to(labels))
                        inputs[name] = labels.masked_fill(is_ignored, -100)

    def _check(
        self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
        labels = kwargs.get("labels")
        if not (isinstance(labels, Tensor) or "shift_labels" in kwargs):
            return None
        can_check = isinstance(labels, Tensor) and not torch.compiler.is_compiling()
        if can_check and self._view.token_count < len(self._view.tokenizer):
            self._refuse_added_tokens(kwargs["labels"])
        kwargs = dict(kwargs)
        self.ignore_unwritten(kwargs)
        return args, kwargs

    def _refuse_added_tokens(self, labels: Tensor) -> None:
        ids = self._registry.router.with_aliases(labels)
        added = ids[(ids >= self._view.head_rows) & (ids < self._view.side_start)]
        if len(added):
            token = self._view.tokenizer.convert_ids_to_tokens(int(added[0]))
            raise SideVocabError(
                f"The labels hold {token!r}, for which the model has no logit. Put -100 in its "
                "place, or list it in Pack.from_terms so that the model can learn to generate it."
            )
