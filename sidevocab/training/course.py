"""The text that a build learns from and is judged on: choosing and batching its windows."""

import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, zip_longest
from typing import Generic, TypeVar

import numpy as np

from sidevocab.mining.ranking import Usage
from sidevocab.pack.manifest import OrdinaryText
from sidevocab.terms import Term
from sidevocab.tokenization.stream import Ints, Stream

T = TypeVar("T")


@dataclass(frozen=True)
class Course(Generic[T]):
    """This process's share of the lessons. A lesson is a window, as a recipe needs it."""

    train: list[T]
    held_out: list[T]
    ordinary_train: list[T]
    ordinary_held_out: list[T]
    ordinary_text: OrdinaryText


def batches(items: Sequence[T], length: Callable[[T], int], tokens: int) -> Iterator[list[T]]:
    """Items of like length together, up to `tokens` with padding, or alone if longer."""
    batch: list[T] = []
    for item in sorted(items, key=length):
        if batch and (len(batch) + 1) * length(item) > tokens:
            yield batch
            batch = []
        batch.append(item)
    if batch:
        yield batch


def choose_windows(
    stream: Stream, tokens: float, rng: random.Random, favoured: Sequence[Term] = ()
) -> list[int]:
    """Windows at random, up to the one that reaches `tokens`.

    Every second one holds one of the `favoured` terms, which take turns.
    """
    lengths = window_lengths(stream)
    windows = rng.sample(range(len(lengths)), len(lengths))
    if favoured:
        window_of = np.repeat(np.arange(len(lengths)), lengths + 1)
        holders = [window_of[starts].tolist() for starts in Usage(favoured, stream).starts.values()]
        holding = dict.fromkeys(_in_turns(list(filter(None, holders))))
        windows = list(dict.fromkeys(_in_turns([list(holding), windows])))
    return windows[: int(lengths[windows].cumsum().searchsorted(tokens)) + 1]


def window_lengths(stream: Stream) -> Ints:
    return np.diff(stream.text_starts) - 1


def _in_turns(queues: list[list[int]]) -> list[int]:
    return [item for item in chain.from_iterable(zip_longest(*queues)) if item is not None]
