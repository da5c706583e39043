"""Weights as they are stored: matrices in 8 bits with a scale for each row."""

from collections.abc import Mapping

import torch
from torch import Tensor

SCALE = ".row_scale"

_MATRICES = (".weight", "table", "seeds")


def compress(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    stored = dict(state)
    for name, tensor in state.items():
        if name.endswith(_MATRICES):
            stored[name + SCALE] = scale = tensor.abs().amax(1, keepdim=True) / 127
            stored[name] = (tensor / scale.clamp(min=1e-30)).round().to(torch.int8)
    return stored


def expand(stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {
        name: tensor * stored[name + SCALE] if name + SCALE in stored else tensor
        for name, tensor in stored.items()
        if not name.endswith(SCALE)
    }


def completed(saved: Mapping[str, Tensor], blank: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """`saved`, with the zeros that a file leaves out. Raises ValueError unless it fits `blank`."""
    expected = {name: (tuple(tensor.shape), tensor.dtype) for name, tensor in blank.items()}
    for name in filter(lambda name: name.endswith(_MATRICES), blank):
        shape, dtype = expected[name]
        expected |= {name: (shape, torch.int8), name + SCALE: ((shape[0], 1), dtype)}
    for name, tensor in saved.items():
        if expected.get(name) != (tuple(tensor.shape), tensor.dtype):
            raise ValueError(f"the tensor {name!r:.60} doesn't fit the terms")
        if not tensor.isfinite().all():
            raise ValueError(f"the tensor {name!r} isn't finite")
    zeros = {name: torch.zeros((), dtype=d).expand(shape) for name, (shape, d) in expected.items()}
    return zeros | dict(saved)
