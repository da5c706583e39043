"""Refusing labels that the model can't predict, since their tokens have no row."""

from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from sidevocab.errors import SideVocabError
from sidevocab.host.view import ModelView
from sidevocab.runtime.router import Router


class LabelCheck:
    """Stops a pass whose labels hold a token that was added to the tokenizer with no resize.

    Its logit is masked, so the loss would be in the thousands, and would teach nothing.
    """

    def __init__(self, view: ModelView, router: Router) -> None:
        self._view = view
        self._router = router
        self._hooks: list[RemovableHandle] = []

    def attach(self) -> None:
        """Start checking the model's labels."""
        self.watch(self._view.model)

    def detach(self) -> None:
        """Stop checking."""
        for hook in self._hooks:
            hook.remove()

    def watch(self, model: nn.Module) -> None:
        """Check the labels of the model, or of a `PeftModel`, which calls it past its hooks."""
        if self._view.head and self._view.token_count < len(self._view.tokenizer):
            self._hooks.append(model.register_forward_pre_hook(self._check, with_kwargs=True))

    def _check(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        labels = kwargs.get("labels")
        if torch.compiler.is_compiling() or not isinstance(labels, torch.Tensor):
            return
        ids = self._router.with_aliases(labels)
        rowless = ids[(ids >= self._view.head_rows) & (ids < self._view.side_start)]
        if len(rowless):
            token = self._view.tokenizer.convert_ids_to_tokens(int(rowless[0]))
            raise SideVocabError(
                f"The labels hold {token!r}, for which the model has no row. Put -100 in its "
                "place, or list it in Pack.from_terms so that the model can learn to write it."
            )
