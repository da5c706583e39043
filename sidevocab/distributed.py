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
    def __init__(self) -> None:
        self.rank, self.size = 0, 1
        if int(os.environ.get("WORLD_SIZE", "1")) > 1:
            state = PartialState(cpu=not torch.accelerator.is_available())
            self.rank, self.size = state.process_index, state.num_processes

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def share(self, items: Sequence[T]) -> Sequence[T]:
        """This process's part of `items`, which are the same on all."""
        return items[self.rank :: self.size]

    def gather(self, item: T) -> list[T]:
        """Every process's `item`, by rank."""
        return [item] if self.size == 1 else list(gather_object([item]))

    def join(self, part: Sequence[T]) -> list[T]:
        """The reverse of `share`: all parts together, in their first order."""
        rounds = zip_longest(*self.gather(part))
        return [item for item in chain.from_iterable(rounds) if item is not None]

    def average_gradients(self, parameters: Iterable[nn.Parameter]) -> None:
        for parameter in parameters:
            if parameter.grad is None:  # This process had no batch, or one with no side token.
                parameter.grad = torch.zeros_like(parameter)
            if self.size > 1:
                parameter.grad = reduce(parameter.grad, "sum") / self.size
