"""A causal teacher's pass over the text. It is made once, and serves mining and training."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

from sidevocab.evaluation.frozen import FrozenModel

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class TeacherOutput:
    """What the base computed just before each token of one window. All of it is on the CPU.

    Attributes:
        middle: (tokens, width), the hidden states half-way up.
        final: (tokens, width), the input of the head.
        log_normalizer: (tokens,), the log-sum-exp of the base logits.
        nll: (tokens,), the loss on the token.
    """

    middle: Tensor
    final: Tensor
    log_normalizer: Tensor
    nll: Tensor


@torch.no_grad()
def read_windows(
    frozen: FrozenModel,
    windows: Sequence[Tensor],
    batch_tokens: int,
    advance: Callable[[int], None],
) -> list[TeacherOutput]:
    """Run the base over `windows` of base ids, and return its output for each, in order.

    `advance` is called with the number of tokens in each finished batch.
    """
    outputs = {}
    for batch in batch_by_length(range(len(windows)), lambda i: len(windows[i]), batch_tokens):
        inputs = [windows[index] for index in batch]
        middle, final = frozen.states_before(inputs)
        log_normalizer = frozen.head.log_normalizer(final)
        nll = frozen.head.nll(final, torch.cat(inputs), log_normalizer)
        lengths = [len(ids) for ids in inputs]
        columns = (tensor.cpu().split(lengths) for tensor in (middle, final, log_normalizer, nll))
        for index, *tensors in zip(batch, *columns, strict=True):
            outputs[index] = TeacherOutput(*tensors)
        advance(sum(lengths))
    return [outputs[index] for index in range(len(windows))]


def batch_by_length(
    items: Sequence[T], length: Callable[[T], int], max_tokens: int
) -> Iterator[list[T]]:
    """Yield batches of items of like length, each of at most `max_tokens` once it is padded.

    An item that is longer than that makes a batch by itself.
    """
    batch: list[T] = []
    for item in sorted(items, key=length):
        if batch and (len(batch) + 1) * length(item) > max_tokens:
            yield batch
            batch = []
        batch.append(item)
    if batch:
        yield batch
