"""Multiplying a few rows by a weight on a CPU.

A pass over one token is bound by reading the weights, so a few more should be nearly free. With
torch's default kernels they aren't: it reorders each weight for oneDNN again in every call, or uses
a kernel that takes twice as long for two rows as for one.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from weakref import WeakKeyDictionary

import psutil
import torch
from torch import Tensor, nn
from torch.nn import functional

from sidevocab.generation.drafting.patching import Patch
from sidevocab.model.view import has_fast_bfloat16

Kernel = Callable[[Tensor, Tensor, Tensor | None], Tensor]

KERNEL: ContextVar[Kernel] = ContextVar("kernel", default=functional.linear)
"""What patched layers multiply with."""

_MEMORY_SHARE = 0.25
_CONTAINER_LIMITS = "/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"
_TYPICAL_ROWS = 16

_packed: WeakKeyDictionary[nn.Linear, tuple[Tensor, Tensor]] = WeakKeyDictionary()


def best_kernel(layers: Sequence[nn.Linear]) -> Kernel:
    """Return the kernel for these layers' weights as they are now.

    Kernels round differently, so none is chosen by timing. Where there is room, each layer gets a
    packed copy of its weight, in oneDNN's own layout, which is kept until `drop_packed_weights`.
    """
    if not (has_avx512() and torch.backends.mkldnn.is_available()):
        return _transposed
    if sum(layer.weight.nbytes for layer in layers) > _MEMORY_SHARE * _memory_limit():
        for layer in layers:
            _packed.pop(layer, None)
        return _onednn
    copies = {layer.weight: _packed_weight(layer) for layer in layers}
    return lambda values, weight, bias: _onednn(values, copies.get(weight, weight), bias)


def drop_packed_weights(model: nn.Module) -> None:
    """Free the copies that `best_kernel` has made for a model."""
    for module in model.modules():
        _packed.pop(module, None)  # type: ignore[call-overload]


def has_avx512() -> bool:
    """Return whether torch uses AVX-512 here. Without it, oneDNN is no faster than the default."""
    return torch.backends.cpu.get_cpu_capability() == "AVX512"


def plain_cpu_layers(model: nn.Module) -> list[nn.Linear]:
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


def kernel_patches(layers: Sequence[nn.Linear]) -> list[Patch]:
    """Return the patches that have `layers` multiply with `KERNEL`."""
    return [Patch(vars(layer), "forward", partial(_unless_replaced, layer)) for layer in layers]


def _packed_weight(layer: nn.Linear) -> Tensor:
    """Return the layer's packed copy, which is made again if its weight has changed."""
    weight = layer.weight.detach()
    # Values are compared, since an edit through `.data`, such as merging LoRA, leaves no trace.
    bits = weight.contiguous().view(torch.int16)
    is_aligned = bits.shape[1] % 4 == bits.storage_offset() % 4 == 0
    words = bits.view(torch.int64) if is_aligned else bits.long()
    checksums = torch.cat([words.sum(1), words[0], words[-1]])  # A sum ignores the columns' order.
    known = _packed.get(layer)
    if known is None or not torch.equal(known[0], checksums):
        known = checksums, torch.ops.mkldnn._reorder_linear_weight(weight, _TYPICAL_ROWS)
        _packed[layer] = known
    return known[1]


def _memory_limit() -> int:
    limits = [psutil.virtual_memory().total]
    for path in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text(encoding="ascii")))
    return int(min(limits))


def _unless_replaced(layer: nn.Linear, forward: object) -> object:
    return forward or partial(_forward, layer)


def _forward(layer: nn.Linear, input: Tensor) -> Tensor:
    return KERNEL.get()(input, layer.weight, layer.bias)


def _onednn(values: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    result: Tensor = torch.ops.mkldnn._linear_pointwise.default(
        values, weight, bias, "none", [], ""
    )
    return result


def _transposed(values: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    rows = values.reshape(-1, values.shape[-1])
    if len(rows) == 1:
        return functional.linear(values, weight, bias)
    product = torch.mm(weight, rows.T).T.contiguous()
    return (product if bias is None else product + bias).view(*values.shape[:-1], -1)
