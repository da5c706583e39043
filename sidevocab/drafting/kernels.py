"""Ways to multiply a few rows by a weight in fp32 on a CPU.

A pass over one token is bound by reading the weights, so a few more should be free. With the
default kernel they often double its time. Which kernel avoids that depends on the processor.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from sidevocab.host.patches import MethodOverrides

Kernel = Callable[[Tensor, Tensor, Tensor | None], Tensor]

_MOST_COPIED_BYTES = 2e9
_TYPICAL_ROWS = 16


def kernels_for(layers: Sequence[nn.Linear]) -> list[Kernel]:
    """Return the kernels that are worth timing on `layers`, the most promising first."""
    if not layers:
        return [functional.linear]
    first: list[Kernel] = [_onednn] if torch.backends.mkldnn.is_available() else []
    return [*first, _transposed, functional.linear]


def kernel_for_many_passes(layers: Sequence[nn.Linear]) -> Kernel:
    """Return the best kernel for weights that won't change. It may keep a reordered copy."""
    kernel = kernels_for(layers)[0]
    if kernel is not _onednn or sum(layer.weight.nbytes for layer in layers) > _MOST_COPIED_BYTES:
        return kernel
    reorder = torch.ops.mkldnn._reorder_linear_weight
    packed = {layer.weight: reorder(layer.weight.detach(), _TYPICAL_ROWS) for layer in layers}
    return lambda values, weight, bias: _onednn(values, packed[weight], bias)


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


@contextmanager
def using_kernel(layers: Sequence[nn.Linear], kernel: Kernel) -> Iterator[None]:
    """Have `layers` multiply with `kernel` for a block. Other threads get what they always did."""
    overrides, thread = MethodOverrides(), threading.get_ident()
    for layer in () if kernel is functional.linear else layers:
        if "forward" not in vars(layer):
            overrides.set(layer, "forward", partial(_forward, layer, kernel, thread))
    try:
        yield
    finally:
        overrides.restore()


def _forward(layer: nn.Linear, kernel: Kernel, thread: int, input: Tensor) -> Tensor:
    if threading.get_ident() != thread:
        kernel = functional.linear
    return kernel(input, layer.weight, layer.bias)


def _onednn(values: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    result: Tensor = torch.ops.mkldnn._linear_pointwise.default(
        values, weight, bias, "none", [], ""
    )
    return result


def _transposed(values: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    product = torch.mm(weight, values.reshape(-1, values.shape[-1]).T).T.contiguous()
    return (product if bias is None else product + bias).view(*values.shape[:-1], -1)
