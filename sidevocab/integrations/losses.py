"""Keeping a loss correct: its labels must have logits, and its logits must include the packs."""

import threading
from collections.abc import Callable, Mapping, MutableMapping
from functools import cache
from typing import Any

import torch
from accelerate.utils import align_module_device
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from sidevocab.errors import SideVocabError
from sidevocab.model.head import LinearHead
from sidevocab.model.patches import Attachment
from sidevocab.model.router import Router
from sidevocab.model.view import ModelView
from sidevocab.pack.registry import PackRegistry

_TRL_FUSED_LOSS = "fused_lm_head"  # The keyword with which trl's trainers call the model.
_MATRIX_PRODUCTS = set(
    "linear linear_cross_entropy matmul __matmul__ __rmatmul__ mm addmm addmm_ bmm baddbmm mv "
    "einsum tensordot inner".split()
)


class LabelCheck(Attachment):
    """Handles labels whose logits are masked, as their loss would be in the thousands.

    Meaning ids and those of a read-only pack are replaced by -100. A token that was added to the
    tokenizer without resizing the embeddings is refused.
    """

    def __init__(self, registry: PackRegistry) -> None:
        super().__init__()
        self._view = registry.view
        self._registry = registry

    def attach(self) -> None:
        """Start checking the model's labels."""
        self.watch(self._view.model)

    def watch(self, model: nn.Module) -> None:
        """Check the labels of the model, or of a `PeftModel`, which skips the model's hooks."""
        if self._view.head:
            self._hooks.append(model.register_forward_pre_hook(self._check, with_kwargs=True))

    def mask(self, batch: object) -> None:
        """Replace a batch's labels by ones with -100 for each id that is never generated."""
        if not (self._view.head and isinstance(batch, MutableMapping)):
            return
        for loaded in self._registry.loaded.values():
            if loaded.options.read_only or loaded.term_index.meanings:
                ignored = (~loaded.is_generated).nonzero().flatten() + loaded.ids.start
                for name in "labels", "shift_labels":
                    if isinstance(labels := batch.get(name), Tensor):
                        is_ignored = torch.isin(labels, ignored.to(labels))
                        batch[name] = labels.masked_fill(is_ignored, -100)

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
        self.mask(kwargs)
        return args, kwargs

    def _refuse_added_tokens(self, labels: Tensor) -> None:
        ids = self._registry.router.with_aliases(labels)
        added = ids[(ids >= self._view.head_size) & (ids < self._view.side_start)]
        if len(added):
            token = self._view.tokenizer.convert_ids_to_tokens(int(added[0]))
            raise SideVocabError(
                f"The labels hold {token!r}, for which the model has no logit. Put -100 in its "
                "place, or list it in Pack.from_terms so that the model can learn to generate it."
            )


class HeadAccess(Attachment):
    """Handles code that reads the head's weight and so skips its hooks, as fused losses do.

    That weight covers the base's tokens alone, so such a loss would be wrong and would never train
    a pack. trl's fused loss, which is known to add the bias, gets a weight and a bias that include
    the packs. For other code, the weight is guarded from the end of the backbone's forward pass
    until the head runs: a matrix product with it raises an error.
    """

    def __init__(self, view: ModelView, router: Router) -> None:
        super().__init__()
        self._view = view
        self._router = router
        # trl calls the model, then the backbone, and then gets the head. Each step clears the flag
        # of the one before, since no hook would clear it after a `KeyboardInterrupt`.
        self._trl_called_model = self._trl_called_backbone = False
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
        for backbone in {model.base_model, model.get_decoder()} - {model, head, None}:
            hook = backbone.register_forward_hook(self._after_backbone, with_kwargs=True)
            self._hooks.append(hook)
        self._hooks += [
            head.register_forward_pre_hook(self._before_head),
            head.register_forward_hook(self._after_head),
        ]
        if type(head) is nn.Linear:
            head.__class__ = _GuardedLinear
            vars(head)["sidevocab_access"] = self

    def detach(self) -> None:
        """Make the head a plain layer again."""
        super().detach()
        head: Any = self._view.head
        if hasattr(head, "sidevocab_access"):
            del head.sidevocab_access
        is_ours = type(head) is _GuardedLinear  # FSDP, for one, may have subclassed it since.
        if is_ours:
            head.__class__ = nn.Linear

    def watch(self, model: nn.Module) -> None:
        """Notice when the model, or the `PeftModel` around it, is called for trl's fused loss."""
        if self._view.head is not None:
            hook = model.register_forward_pre_hook(self._before_model, with_kwargs=True)
            self._hooks.append(hook)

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
        is_for_trl, self._trl_called_backbone = self._trl_called_backbone, False
        if not (is_for_trl and self._router.side_ids):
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
            self._trl_called_model = True

    def _after_backbone(
        self, backbone: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any
    ) -> None:
        if self._trl_called_model:
            self._trl_called_model, self._trl_called_backbone = False, True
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
            self._trl_called_backbone = False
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
    """The head's weight, or a tensor computed from it, which allows all but matrix products."""

    parameter: nn.Parameter | None = None

    @classmethod
    def of(cls, parameter: nn.Parameter) -> "_GuardedWeight":
        """Return a view that acts as `parameter`, so that it can be moved, tied or frozen."""
        _register_parameters_for_views()
        view = parameter.as_subclass(cls)
        vars(view).update(parameter=parameter, _is_param=True)
        return view

    def __setattr__(self, name: str, value: object) -> None:
        super().__setattr__(name, value)
        if name == "_is_param":  # `nn.Parameter` keeps a subclass, and the head would then fail.
            self.__class__ = nn.Parameter  # type: ignore[assignment]

    @classmethod
    def __torch_function__(
        cls,
        function: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        name = getattr(function, "__name__", "")
        if name in _MATRIX_PRODUCTS:
            raise SideVocabError(
                "This code multiplies by the output head's weight, which lacks the tokens of "
                "sidevocab's packs, so its logits and loss would be wrong. Call the head instead, "
                "as in model.get_output_embeddings()(hidden_states), or turn the fused loss off."
            )
        if args and type(args[0]) is Tensor:  # As in `states.to(weight)`, which gives no weight.
            return Tensor.__torch_function__(function, (), args, kwargs)
        if args and isinstance(args[0], cls) and args[0].parameter is not None:
            args = args[0].parameter, *args[1:]
            if name in ("__deepcopy__", "__reduce_ex__"):  # `Parameter` has its own.
                return getattr(args[0], name)(*args[1:])
        return super().__torch_function__(function, types, args, kwargs)


@cache
def _register_parameters_for_views() -> None:
    """From now on, have a module that is tied to a guarded view store the parameter itself."""

    def replace(module: nn.Module, name: str, weight: Tensor) -> Any:
        return weight.parameter if isinstance(weight, _GuardedWeight) else None

    register_module_parameter_registration_hook(replace)
