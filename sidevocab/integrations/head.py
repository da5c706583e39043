"""Serving code that reads the head's weight in place of calling the head, as fused losses do.

That weight has the base's rows alone, so such a loss would be wrong and would never train a pack.
Code that is known to add the bias is given `HeadAccess.whole`. Any other is stopped.
"""

import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch
from accelerate.utils import align_module_device
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from sidevocab.errors import SideVocabError
from sidevocab.model.head import LinearHead
from sidevocab.model.router import Router
from sidevocab.model.view import ModelView

# These packages move, tie and save weights, or call the head, so they get the parameter itself.
_WEIGHT_MANAGERS = {"torch", "transformers", "peft", "accelerate", "deepspeed", "sidevocab"}
_PRODUCTS = set(
    "linear linear_cross_entropy matmul __matmul__ __rmatmul__ mm addmm addmm_ bmm baddbmm mv "
    "einsum tensordot inner".split()
)


class HeadAccess:
    """Guards the head's weight from a pass through the body until the head is called."""

    def __init__(self, view: ModelView, router: Router) -> None:
        self._view = view
        self._router = router
        self._hooks: list[RemovableHandle] = []
        self._is_head_due = False
        self._are_states_kept = False
        self._inference_ids: Tensor | None = None

    def attach(self) -> None:
        """Start guarding. A quantised head's weight is no matrix to multiply by in any case."""
        model, head = self._view.model, self._view.head
        if type(head) is not nn.Linear:
            return
        head.__class__ = _GuardedLinear
        vars(head)["sidevocab_access"] = self
        self._hooks = [head.register_forward_pre_hook(self._before_head)]
        for body in {model.base_model, model.get_decoder()} - {model, head, None}:
            self._hooks.append(body.register_forward_hook(self._after_body, with_kwargs=True))

    def detach(self) -> None:
        """Make the head a plain layer again."""
        for hook in self._hooks:
            hook.remove()
        head: Any = self._view.head
        if hasattr(head, "sidevocab_access"):
            del head.sidevocab_access
        is_ours = type(head) is _GuardedLinear  # FSDP, for one, may have subclassed it since.
        if is_ours:
            head.__class__ = nn.Linear

    def whole(self) -> nn.Module:
        """Return a stand-in whose `weight` and `bias` give the logits of the head and its hooks.

        They are computed for one pass, and gradients flow through them to the trainable packs.
        """
        head = self._view.head
        assert head is not None
        self._end_pass()
        if not self._router.side_ids:
            return head
        with align_module_device(head):
            bias = head.weight.new_zeros(len(head.weight)) if head.bias is None else head.bias
            whole = self._router.whole_head(LinearHead(head.weight, bias))
        stand_in = nn.Module()
        vars(stand_in).update(weight=whole.weight, bias=whole.bias)
        return stand_in

    @property
    def is_bypassed(self) -> bool:
        """Whether a product with the weight would now be taken for the logits of a pass."""
        if not (self._is_head_due and self._router.logit_mask.spans):
            return False
        # Where nothing is trained, old inputs go on giving old outputs.
        ids = self._inference_ids
        if ids is None or len(self._router.aliases):
            return True
        return bool((ids >= self._router.side_start).any())

    def _after_body(
        self, body: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any
    ) -> None:
        if torch.compiler.is_compiling():
            return
        states = output[0]
        self._is_head_due = True
        self._are_states_kept = False
        if getattr(states, "requires_grad", False):
            self._inference_ids = None
            self._are_states_kept = body.training and bool(getattr(output, "hidden_states", ()))
            states.register_hook(self._end_pass)
        else:
            self._inference_ids = args[0] if args else kwargs.get("input_ids")

    def _before_head(self, head: nn.Module, args: tuple[Tensor, ...]) -> None:
        if not (torch.compiler.is_compiling() or self._are_states_kept):
            self._end_pass()

    def _end_pass(self, gradient: Tensor | None = None) -> None:
        self._is_head_due, self._inference_ids = False, None


class _GuardedLinear(nn.Linear):
    """The class of a wrapped model's head. It differs only in who is given which `weight`."""

    sidevocab_access: HeadAccess | None = None

    def __getattr__(self, name: str) -> Any:
        value: Any = super().__getattr__(name)
        if name != "weight" or torch.compiler.is_compiling() or type(value) is not nn.Parameter:
            return value
        caller = sys._getframe(1).f_globals.get("__name__", "").partition(".")[0]
        access = self.sidevocab_access
        if caller in _WEIGHT_MANAGERS or not (access and access.is_bypassed):
            return value
        return value.as_subclass(_BaseRows)

    def _get_name(self) -> str:
        return nn.Linear.__name__


class _BaseRows(Tensor):
    """The head's weight, or a slice or cast of it, which can be looked at but not multiplied by."""

    @classmethod
    def __torch_function__(
        cls,
        function: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if getattr(function, "__name__", "") in _PRODUCTS:
            raise SideVocabError(
                "This code multiplies by the output head's weight, which has no rows for "
                "sidevocab's packs, so its logits and loss would be wrong. Call the head instead, "
                "as in model.get_output_embeddings()(hidden_states), or turn the fused loss off."
            )
        return super().__torch_function__(function, types, args, kwargs)
