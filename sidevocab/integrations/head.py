"""Serving or stopping code that reads the head's weight and skips its hooks, as fused losses do.

That weight covers the base's tokens alone, so such a loss would be wrong and would never train a
pack. trl's fused loss, which is known to add the bias, gets a weight and a bias that include the
packs. Any other gets an error.
"""

import threading
from collections.abc import Callable, Mapping
from typing import Any

import torch
from accelerate.utils import align_module_device
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from sidevocab.errors import SideVocabError
from sidevocab.model.head import LinearHead
from sidevocab.model.patches import MethodOverrides
from sidevocab.model.router import Router
from sidevocab.model.view import ModelView

_TRL_FUSED_LOSS = "fused_lm_head"  # The keyword with which trl's trainers call the model.
_PRODUCTS = set(
    "linear linear_cross_entropy matmul __matmul__ __rmatmul__ mm addmm addmm_ bmm baddbmm mv "
    "einsum tensordot inner".split()
)


class HeadAccess:
    """Guards the head's weight from the end of the backbone's forward pass until the head runs."""

    def __init__(self, view: ModelView, router: Router) -> None:
        self._view = view
        self._router = router
        self._hooks: list[RemovableHandle] = []
        self._overrides = MethodOverrides()
        self._is_in_trl_loss = False
        self._guarded_thread: int | None = None  # Where the backbone has run, and the head hasn't.
        self._returns_states = False  # A loss may be computed from them after the head has run.
        self._inference_ids: Tensor | None = None  # The input ids, if there are no gradients.

    def attach(self) -> None:
        """Start guarding. A quantised head needs no guard, as its weight can't be multiplied by."""
        model, head = self._view.model, self._view.head
        if head is None:
            return
        self._overrides.set(model, "get_output_embeddings", self._get_output_embeddings)
        self.watch(model)
        if type(head) is not nn.Linear:
            return
        head.__class__ = _GuardedLinear
        vars(head)["sidevocab_access"] = self
        self._hooks += [
            head.register_forward_pre_hook(self._before_head),
            head.register_forward_hook(self._after_head),
        ]
        for backbone in {model.base_model, model.get_decoder()} - {model, head, None}:
            hook = backbone.register_forward_hook(self._after_backbone, with_kwargs=True)
            self._hooks.append(hook)

    def detach(self) -> None:
        """Make the head a plain layer again."""
        self._overrides.restore()
        for hook in self._hooks:
            hook.remove()
        head: Any = self._view.head
        if hasattr(head, "sidevocab_access"):
            del head.sidevocab_access
        is_ours = type(head) is _GuardedLinear  # FSDP, for one, may have subclassed it since.
        if is_ours:
            head.__class__ = nn.Linear

    def watch(self, model: nn.Module) -> None:
        """Notice when the model, or the `PeftModel` around it, is called for trl's fused loss."""
        if self._view.head is not None:
            self._hooks += [
                model.register_forward_pre_hook(self._before_model, with_kwargs=True),
                model.register_forward_hook(self._after_model, with_kwargs=True, always_call=True),
            ]

    @property
    def is_bypassed(self) -> bool:
        """Whether a product with the weight would now be taken for the model's logits."""
        if self._guarded_thread != threading.get_ident() or not self._router.logit_mask.spans:
            return False
        # In inference, input with no side id must go on giving the base's logits.
        ids = self._inference_ids
        if ids is None or len(self._router.aliases):
            return True
        return bool((ids >= self._router.side_start).any())

    def _get_output_embeddings(self) -> nn.Module:
        """Return the head, or for trl's loss a module whose `weight` and `bias` include the packs.

        Their shapes are (vocab_size, hidden) and (vocab_size,). They are computed for one forward
        pass, and gradients flow through them to the trainable packs.
        """
        model = self._view.model
        head = type(model).get_output_embeddings(model)
        if not (self._is_in_trl_loss and self._router.side_ids):
            return head
        self._stop_guarding()
        with align_module_device(head):
            bias = head.weight.new_zeros(len(head.weight)) if head.bias is None else head.bias
            whole = self._router.whole_head(LinearHead(head.weight, bias))
        with_packs = nn.Module()
        vars(with_packs).update(weight=whole.weight, bias=whole.bias)
        return with_packs

    def _before_model(self, model: nn.Module, args: object, kwargs: dict[str, Any]) -> None:
        if kwargs.get(_TRL_FUSED_LOSS):
            self._is_in_trl_loss = True

    def _after_model(
        self, model: nn.Module, args: object, kwargs: dict[str, Any], output: object
    ) -> None:
        if kwargs.get(_TRL_FUSED_LOSS):
            self._is_in_trl_loss = False

    def _after_backbone(
        self, backbone: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any
    ) -> None:
        if torch.compiler.is_compiling():
            return
        self._stop_guarding()
        self._guarded_thread = threading.get_ident()
        if getattr(output[0], "requires_grad", False):
            self._returns_states = backbone.training and bool(getattr(output, "hidden_states", ()))
            output[0].register_hook(self._stop_guarding)  # In the backward pass.
        else:
            self._inference_ids = args[0] if args else kwargs.get("input_ids")

    def _before_head(self, head: nn.Module, args: object) -> None:
        if not torch.compiler.is_compiling():
            self._guarded_thread = self._inference_ids = None

    def _after_head(self, head: nn.Module, args: object, logits: Tensor) -> None:
        if not torch.compiler.is_compiling() and self._returns_states:
            self._guarded_thread = threading.get_ident()

    def _stop_guarding(self, gradient: Tensor | None = None) -> None:
        self._guarded_thread = self._inference_ids = None
        self._returns_states = False


class _GuardedLinear(nn.Linear):
    """The class of a wrapped model's head. It differs only in its `weight` while it is bypassed."""

    sidevocab_access: HeadAccess | None = None

    def __getattr__(self, name: str) -> Any:
        value: Any = super().__getattr__(name)
        if name != "weight" or torch.compiler.is_compiling() or type(value) is not nn.Parameter:
            return value
        access = self.sidevocab_access
        return _GuardedWeight.of(value) if access and access.is_bypassed else value

    def _get_name(self) -> str:
        return nn.Linear.__name__


class _GuardedWeight(Tensor):
    """The head's weight, or a slice or cast of it, which allows all but matrix products."""

    parameter: nn.Parameter | None = None

    @classmethod
    def of(cls, parameter: nn.Parameter) -> "_GuardedWeight":
        """Return a view that passes for `parameter`, so that it can be moved, tied or frozen."""
        view = parameter.as_subclass(cls)
        vars(view).update(parameter=parameter, _is_param=True)
        return view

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
                "This code multiplies by the output head's weight, which lacks the tokens of "
                "sidevocab's packs, so its logits and loss would be wrong. Call the head instead, "
                "as in model.get_output_embeddings()(hidden_states), or turn the fused loss off."
            )
        if args and isinstance(args[0], cls) and args[0].parameter is not None:
            args = args[0].parameter, *args[1:]
        return super().__torch_function__(function, types, args, kwargs)
