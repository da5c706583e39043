"""A pack's weights as they are stored: matrices in 8 bits with a scale for each row."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from sidevocab.layers.weights import SideWeights
from sidevocab.pack.fingerprint import Base
from sidevocab.terms import Term

_SCALE = ".row_scale"


def compress(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    stored = {}
    for name, tensor in state.items():
        if name.endswith((".weight", ".table")):
            scale = tensor.abs().amax(1, keepdim=True).clamp(min=1e-12) / 127
            stored[name], stored[name + _SCALE] = (tensor / scale).round().to(torch.int8), scale
        else:
            stored[name] = tensor
    return stored


def expand(stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {
        name: tensor * stored[name + _SCALE] if name + _SCALE in stored else tensor
        for name, tensor in stored.items()
        if not name.endswith(_SCALE)
    }


def blank_weights(terms: Sequence[Term], base: Base) -> SideWeights:
    """Weights of the right shapes that hold no memory and draw no random numbers."""
    with torch.device("meta"):
        return SideWeights(terms, base.embedding_width, base.head_width or base.embedding_width)


def check(stored: Mapping[str, Tensor], terms: Sequence[Term], base: Base) -> None:
    """Raise ValueError unless `stored` holds exactly the finite weights that `terms` need."""
    expected = compress(blank_weights(terms, base).state_dict())
    for name in sorted(expected.keys() | stored.keys()):
        ours, theirs = expected.get(name), stored.get(name)
        if (
            ours is None
            or theirs is None
            or (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype)
        ):
            raise ValueError(f"the tensor {name!r} doesn't fit the terms")
        if not theirs.isfinite().all():
            raise ValueError(f"the tensor {name!r} isn't finite")
