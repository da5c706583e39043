"""Running the forward passes of speculative decoding, with faster matrix kernels on a CPU.

A pass over one token is bound by reading the weights, so a few more tokens should be nearly free.
With torch's default CPU kernels they aren't: it reorders each weight for oneDNN again in every
call, or uses a kernel that takes twice as long for two tokens as for one.
"""

import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

import psutil
import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import Cache
from transformers.utils import ModelOutput

from sidevocab.generation.patching import EDITS, MUTED, Patch, hook_patches, run_patched
from sidevocab.model.request import Request, open_requests
from sidevocab.model.view import ModelView, has_fast_bfloat16
from sidevocab.pack.registry import PackRegistry
from sidevocab.pack.selection import Selection

T = TypeVar("T")

Kernel = Callable[[Tensor, Tensor, Tensor | None], Tensor]
"""Computes what `functional.linear` does."""

PREPACKING = ContextVar("prepacking", default=True)
"""Whether a call may use a copy of the weights in oneDNN's layout, which takes seconds to make."""

_KERNEL: ContextVar[Kernel] = ContextVar("kernel", default=functional.linear)
_HEAD_INPUTS: ContextVar[list[Tensor] | None] = ContextVar("head_inputs", default=None)

_MEMORY_SHARE = 0.25  # The most of the memory that prepacked weights may take.
_CONTAINER_LIMITS = "/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"
_TYPICAL_TOKENS = 16

# The checksums of each layer's weight, and its prepacked copy.
_prepacked: weakref.WeakKeyDictionary[nn.Module, tuple[Tensor, Tensor]]
_prepacked = weakref.WeakKeyDictionary()


class Predictions(NamedTuple):
    """The output of a forward pass.

    Attributes:
        logits: (rows, tokens, vocabulary)
        hidden: (rows, tokens, head width), the input of the head.
    """

    logits: Tensor
    hidden: Tensor


class Runner:
    """Runs forward passes of a causal model. Between them, the model is unpatched.

    Args:
        registry: The model and its packs. Its weights must not change while the runner is in use.

    Attributes:
        is_edited: Whether a user's hook has edited a pass.
    """

    def __init__(self, registry: PackRegistry) -> None:
        self.view = view = registry.view
        assert view.head
        self.model, self.device = view.model, view.device
        self.is_edited = False
        self._modules = list(self.model.modules())
        self._hooks_seen_in_a_plain_step: set[object] = set()
        self._head_patch = Patch(view.head._forward_pre_hooks, __name__, lambda _: _record_input)

        layers = _plain_cpu_layers(self.model)
        self._kernel_patches = [Patch(vars(x), "forward", partial(_patched, x)) for x in layers]
        if not _can_prepack(layers):  # The model may have been moved or cast since the last call.
            drop_prepacked_weights(self.model)
        elif layers[0] not in _prepacked:
            _drop_with_last_pack(weakref.ref(registry))
        self._kernel = best_kernel(layers)

    def takes_drafts(self) -> bool:
        """Return whether no hook edits. Many edit only a step of one token, so one must be seen."""
        hooks = {patch.key for patch in hook_patches(self._modules)}
        return not self.is_edited and hooks <= self._hooks_seen_in_a_plain_step

    def prefill(self, forward: Callable[[], ModelOutput]) -> Predictions:
        """Call `forward`, which runs the model on a prompt, with torch's default kernels."""
        return self._run(forward, hook_patches(self._modules), functional.linear)

    def predict(self, cache: Cache, input_ids: Tensor, **inputs: object) -> Predictions:
        """Run one pass over `input_ids` (rows, tokens), and add them to `cache`."""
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
        """Call `run`, which uses the embedding or the drafter outside a pass of the model."""

        def muted() -> T:
            MUTED.set(True)
            return run()

        return run_patched(hook_patches([self.view.embedding]), muted)

    def _run(
        self, forward: Callable[[], ModelOutput], patches: Sequence[Patch], kernel: Kernel
    ) -> Predictions:
        hidden: list[Tensor] = []
        edits: list[object] = []

        def watched() -> ModelOutput:
            _HEAD_INPUTS.set(hidden)
            EDITS.set(None if self.is_edited else edits)
            _KERNEL.set(kernel)
            return forward()

        logits = run_patched([self._head_patch, *patches], watched).logits
        self.is_edited |= bool(edits)
        return Predictions(logits, hidden[-1])


def using_packs(registry: PackRegistry, rows: Sequence[Selection]) -> AbstractContextManager[None]:
    """Have the caller's forward passes use these packs, a selection for each row, for a block."""
    return open_requests.open(Request(registry.router, rows))


def keeping_logits(view: ModelView, count: int) -> dict[str, int]:
    """Return the argument that limits the logits to the last positions, if the model takes it."""
    return {"logits_to_keep": count} if view.model._supports_logits_to_keep() else {}


def has_avx512() -> bool:
    """Return whether torch uses AVX-512 here. Without it, oneDNN is no faster than the default."""
    return torch.backends.cpu.get_cpu_capability() == "AVX512"


def best_kernel(layers: Sequence[nn.Linear]) -> Kernel:
    """Return the kernel for these layers' weights as they are now.

    Kernels round differently, so the choice depends neither on timing nor on earlier calls.
    """
    if not _has_onednn():
        return _transposed
    if not _can_prepack(layers):
        return _onednn
    copies = {layer.weight: _prepacked_weight(layer) for layer in layers}
    return lambda values, weight, bias: _onednn(values, copies.get(weight, weight), bias)


def drop_prepacked_weights(model: nn.Module) -> None:
    """Free the second copy of a model's weights, if it has one."""
    for module in model.modules():
        _prepacked.pop(module, None)


def _drop_with_last_pack(reference: weakref.ref[PackRegistry]) -> None:
    """Drop the prepacked weights if no pack is loaded, or else look again when one is freed."""
    if (registry := reference()) is None:
        return
    if loaded := next(iter(registry.loaded.values()), None):
        weakref.finalize(loaded, _drop_with_last_pack, reference).atexit = False
    else:
        drop_prepacked_weights(registry.view.model)


def _can_prepack(layers: Sequence[nn.Linear]) -> bool:
    """Return whether this call keeps a second copy of these layers' weights."""
    if not (layers and PREPACKING.get() and _has_onednn()):
        return False
    limits = [psutil.virtual_memory().total]
    for path in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text(encoding="ascii")))
    return sum(layer.weight.nbytes for layer in layers) <= _MEMORY_SHARE * min(limits)


def _prepacked_weight(layer: nn.Linear) -> Tensor:
    """Return the layer's prepacked weight, which is made again if the weight has changed."""
    weight = layer.weight.detach()
    # Values are compared, since an edit through `.data`, such as merging LoRA, leaves no trace.
    bits = weight.contiguous().view(torch.int16)
    is_aligned = bits.shape[1] % 4 == bits.storage_offset() % 4 == 0
    words = bits.view(torch.int64) if is_aligned else bits.long()
    checksums = torch.cat([words.sum(1), words[0], words[-1]])  # A sum ignores the columns' order.
    known = _prepacked.get(layer)
    if known is None or not torch.equal(known[0], checksums):
        known = checksums, torch.ops.mkldnn._reorder_linear_weight(weight, _TYPICAL_TOKENS)
        _prepacked[layer] = known
    return known[1]


def _has_onednn() -> bool:
    return has_avx512() and torch.backends.mkldnn.is_available()


def _plain_cpu_layers(model: nn.Module) -> list[nn.Linear]:
    """Return the linear layers that our kernels can serve."""
    if torch.is_autocast_enabled("cpu"):
        return []
    dtypes = [torch.float32, *[torch.bfloat16] * has_fast_bfloat16(torch.device("cpu"))]
    return [
        module
        for module in model.modules()
        if isinstance(module, nn.Linear)
        and type(module).forward is nn.Linear.forward
        and type(module.weight) is nn.Parameter
        and module.weight.is_cpu
        and module.weight.dtype in dtypes
        and not hasattr(module, "_hf_hook")
    ]


def _patched(layer: nn.Linear, own_forward: object) -> object:
    """Return a `forward` that uses the caller's kernel, unless other code has replaced it."""
    return own_forward or partial(_forward, layer)


def _forward(layer: nn.Linear, input: Tensor) -> Tensor:
    return _KERNEL.get()(input, layer.weight, layer.bias)


def _onednn(values: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    linear = torch.ops.mkldnn._linear_pointwise.default
    result: Tensor = linear(values, weight, bias, "none", [], "")
    return result


def _transposed(values: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    rows = values.reshape(-1, values.shape[-1])
    if len(rows) == 1:
        return functional.linear(values, weight, bias)
    product = torch.mm(weight, rows.T).T.contiguous()
    return (product if bias is None else product + bias).view(*values.shape[:-1], -1)


def _record_input(head: nn.Module, args: tuple[Tensor, ...]) -> None:
    if (inputs := _HEAD_INPUTS.get()) is not None:
        inputs.append(args[0])
