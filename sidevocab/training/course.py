"""The text that a build learns from and is judged on: choosing and batching its windows."""

import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np

from sidevocab.mining.usage import Usage
from sidevocab.pack.manifest import OrdinaryText
from sidevocab.terms import Term, by_importance
from sidevocab.tokenization.stream import Ints, TokenStream

T = TypeVar("T")


@dataclass(frozen=True)
class Course(Generic[T]):
    """This process's share of the lessons. A lesson is a window, as a recipe needs it."""

    train: list[T]
    held_out: list[T]
    ordinary_train: list[T]
    ordinary_held_out: list[T]
    ordinary_text: OrdinaryText
    written: list[T]
    """For rare terms. It teaches the model to read them, but not when to write them."""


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


def in_epochs(
    epochs: Iterable[Sequence[list[T]]],
    length: Callable[[T], int],
    tokens: float,
    rng: random.Random,
) -> Iterator[list[T]]:
    """Each epoch's batches in a new order, until they have made up `tokens`."""
    for epoch in epochs:
        for batch in rng.sample(epoch, len(epoch)):
            if tokens <= 0:
                return
            yield batch
            tokens -= sum(map(length, batch))


def choose_windows(
    stream: TokenStream, tokens: float, rng: random.Random, favoured: Sequence[Term] = ()
) -> list[int]:
    """Windows at random. Every second one holds one of the `favoured` terms."""
    count = len(window_lengths(stream))
    queues = [windows_holding(favoured, stream), rng.sample(range(count), count)]
    return enough(_in_turns(queues), stream, tokens)


def windows_holding(terms: Sequence[Term], stream: TokenStream) -> list[int]:
    """The terms take turns, so that any leading part has examples of the rare ones too."""
    if not terms:
        return []
    lengths = window_lengths(stream)
    window_of = np.repeat(np.arange(len(lengths)), lengths + 1)
    starts = Usage(terms, stream).starts
    forms = (form for term in by_importance(terms) for form in term.forms)
    return _in_turns([window_of[starts[form]].tolist() for form in forms])


def enough(windows: list[int], stream: TokenStream, tokens: float) -> list[int]:
    """The first of `windows`, up to the one that reaches `tokens`."""
    return windows[: int(window_lengths(stream)[windows].cumsum().searchsorted(tokens)) + 1]


def window_lengths(stream: TokenStream) -> Ints:
    return np.diff(stream.text_starts) - 1


def _in_turns(queues: list[list[int]]) -> list[int]:
    """One from each queue in turn, without repeats."""
    turns = sorted((turn, at) for at, queue in enumerate(queues) for turn in range(len(queue)))
    return list(dict.fromkeys(queues[at][turn] for turn, at in turns))
