"""The processes that share one build, under `torchrun` or `accelerate launch`, or just this one."""

import os
from collections.abc import Iterable, Sequence
from itertools import chain, zip_longest
from typing import TypeVar

import torch
from accelerate import PartialState
from accelerate.utils import gather_object, reduce
from torch import nn

T = TypeVar("T")


class Distributed:
    """This process's place among the others. All must make the same calls in the same order.

    Args:
        alone: Ignore any other processes, for work that they take no part in.
    """

    def __init__(self, *, alone: bool = False) -> None:
        self.rank, self.size = 0, 1
        if not alone and int(os.environ.get("WORLD_SIZE", "1")) > 1:
            state = PartialState(cpu=not torch.accelerator.is_available())
            self.rank, self.size = state.process_index, state.num_processes

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def share(self, items: Sequence[T]) -> list[T]:
        """Return this process's part of `items`, which must be the same on every process."""
        return list(items[self.rank :: self.size])

    def gather(self, item: T) -> list[T]:
        """Return every process's `item`, by rank."""
        return [item] if self.size == 1 else list(gather_object([item]))

    def join(self, part: Sequence[T]) -> list[T]:
        """Undo `share`: return every process's `part` together, in the original order."""
        rounds = zip_longest(*self.gather(part))
        return [item for item in chain.from_iterable(rounds) if item is not None]

    def average_gradients(self, parameters: Iterable[nn.Parameter]) -> None:
        """Replace the gradient of each parameter with its mean over all processes."""
        for parameter in parameters:
            if parameter.grad is None:  # This process had no batch, or one with no side token.
                parameter.grad = torch.zeros_like(parameter)
            if self.size > 1:
                parameter.grad = reduce(parameter.grad, "sum") / self.size
