"""Ways to multiply a few rows by a weight in fp32 on a CPU.

A pass over one token is bound by reading the weights, so a few more should be free. With the
default kernel they often double its time. Which kernel avoids that depends on the processor.
"""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from sidevocab.drafting.patching import Patch

Kernel = Callable[[Tensor, Tensor, Tensor | None], Tensor]

KERNEL: ContextVar[Kernel] = ContextVar("kernel", default=functional.linear)
"""What patched layers multiply with."""

_MOST_COPIED_BYTES = 2e9
_TYPICAL_ROWS = 16


def best_kernel() -> Kernel:
    """Return the kernel for this processor. They round differently, so none is chosen by timing."""
    return _onednn if has_avx512() and torch.backends.mkldnn.is_available() else _transposed


def has_avx512() -> bool:
    """Return whether torch uses AVX-512 here. Without it, oneDNN is no faster than the default."""
    return torch.backends.cpu.get_cpu_capability() == "AVX512"


def kernel_for_many_passes(layers: Sequence[nn.Linear]) -> Kernel:
    """Return the best kernel for weights that won't change. It may keep a reordered copy."""
    kernel = best_kernel()
    if kernel is not _onednn or sum(layer.weight.nbytes for layer in layers) > _MOST_COPIED_BYTES:
        return kernel
    reorder = torch.ops.mkldnn._reorder_linear_weight
    packed = {layer.weight: reorder(layer.weight.detach(), _TYPICAL_ROWS) for layer in layers}
    return lambda values, weight, bias: _onednn(values, packed.get(weight, weight), bias)


def plain_cpu_layers(model: nn.Module) -> list[nn.Linear]:
    """Return the linear layers that any kernel can serve."""
    if torch.is_autocast_enabled("cpu"):
        return []
    return [
        module
        for module in model.modules()
        if isinstance(module, nn.Linear)
        and type(module).forward is nn.Linear.forward
        and type(module.weight) is nn.Parameter
        and module.weight.is_cpu
        and module.weight.dtype == torch.float32
        and not hasattr(module, "_hf_hook")
    ]


def kernel_patches(layers: Sequence[nn.Linear]) -> list[Patch]:
    """Return the patches that have `layers` multiply with `KERNEL`."""
    return [Patch(vars(layer), "forward", partial(_unless_replaced, layer)) for layer in layers]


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
    product = torch.mm(weight, values.reshape(-1, values.shape[-1]).T).T.contiguous()
    return (product if bias is None else product + bias).view(*values.shape[:-1], -1)
