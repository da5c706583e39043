"""Running the model's passes with our kernel, and noticing a user's hook that edits them."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

from torch import Tensor, nn
from torch.nn import functional
from transformers import Cache

from sidevocab.generation.drafting import kernels
from sidevocab.generation.drafting.patching import Patch, run_patched
from sidevocab.generation.drafting.user_hooks import EDITS, MUTED, hook_patches
from sidevocab.model.view import ModelView

T = TypeVar("T")

_HEAD_INPUTS: ContextVar[list[Tensor] | None] = ContextVar("head_inputs", default=None)


class Predictions(NamedTuple):
    """What the model gives after each node: `logits` and its head's input, (rows, nodes, ...)."""

    logits: Tensor
    hidden: Tensor


class Runner:
    """Runs passes of a causal model. Between them, the model is as it was.

    Args:
        view: The model. Its weights must not change while the runner is in use.

    Attributes:
        is_edited: Whether a user's hook has edited a pass.
    """

    def __init__(self, view: ModelView) -> None:
        assert view.head
        self.view, self.model, self.device = view, view.model, view.device
        self.is_edited = False
        self._modules = list(self.model.modules())
        self._head_patch = Patch(view.head._forward_pre_hooks, __name__, lambda _: _record_input)
        layers = kernels.plain_cpu_layers(self.model)
        if not layers:  # It may have been moved or cast since they were made.
            kernels.drop_packed_weights(self.model)
        self._kernel_patches = kernels.kernel_patches(layers)
        self._kernel = kernels.best_kernel(layers)
        self._hooks_seen_in_a_plain_step: set[object] = set()

    def takes_drafts(self) -> bool:
        """Return whether all hooks have only watched. Many edit only a step of one token."""
        hooks = {patch.key for patch in hook_patches(self._modules)}
        return not self.is_edited and hooks <= self._hooks_seen_in_a_plain_step

    def read(self, forward: Callable[[], Any]) -> Predictions:
        """Call `forward`, which runs the model, with the base's own kernels."""
        return self._run(forward, hook_patches(self._modules), functional.linear)

    def predict(self, cache: Cache, input_ids: Tensor, **inputs: Any) -> Predictions:
        """Run one pass over `input_ids` (rows, tokens)."""
        hooks = hook_patches(self._modules)
        predictions = self._run(
            lambda: self.model(
                input_ids=input_ids, **inputs, cache=cache, use_cache=True, return_dict=True
            ),
            hooks + self._kernel_patches,
            functional.linear if self.is_edited else self._kernel,
        )
        if input_ids.shape[1] == 1:
            self._hooks_seen_in_a_plain_step = {patch.key for patch in hooks}
        return predictions

    def without_user_hooks(self, run: Callable[[], T]) -> T:
        """Call `run`, whose use of the embedding or of the drafter is no pass of the model."""

        def muted() -> T:
            MUTED.set(True)
            return run()

        return run_patched(hook_patches([self.view.embedding]), muted)

    def _run(
        self, forward: Callable[[], Any], patches: Sequence[Patch], kernel: kernels.Kernel
    ) -> Predictions:
        hidden: list[Tensor] = []
        edits: list[object] = []

        def watched() -> Any:
            _HEAD_INPUTS.set(hidden)
            EDITS.set(None if self.is_edited else edits)
            kernels.KERNEL.set(kernel)
            return forward()

        logits = run_patched([self._head_patch, *patches], watched).logits
        self.is_edited |= bool(edits)
        return Predictions(logits, hidden[-1])


def _record_input(head: nn.Module, args: tuple[Tensor, ...]) -> None:
    if (inputs := _HEAD_INPUTS.get()) is not None:
        inputs.append(args[0])
