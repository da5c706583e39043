"""What the students of all encoders share: they read merged text as the base reads it spelled."""

import random
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import ClassVar

import torch
from torch import Tensor

from sidevocab.building.encoder.data import Example, ExampleMaker, TextWindow
from sidevocab.building.outputs import batch_by_length
from sidevocab.building.student import Student
from sidevocab.evaluation.frozen import HiddenStates
from sidevocab.tokenization.base_encoder import BaseEncoder


@dataclass(frozen=True, eq=False)
class EncoderStudent(Student[TextWindow]):
    """A student that sees a whole text at once. A subclass adds what the model makes of it.

    Args:
        base_encoder: The base tokenizer.
        held_out_states: The base's final states on held-out text. All its copies share these.

    Attributes:
        reach: About how many tokens a training example has on each side of its term.
        settled_loss: The `output_loss` below which a term has little left to learn.
        state_weight: How much the loss on the states counts against the `output_loss`.
    """

    reach: ClassVar[int]
    settled_loss: ClassVar[float]
    state_weight: ClassVar[float] = 5.0

    base_encoder: BaseEncoder
    held_out_states: dict[tuple[int, ...], Tensor] = field(default_factory=dict, kw_only=True)

    @cached_property
    def maker(self) -> ExampleMaker:
        terms = [replace(term, removed=i in self.dropped) for i, term in enumerate(self.terms)]
        return ExampleMaker(self.side.frozen, self.base_encoder, terms)

    def states(self, batch: Sequence[Example]) -> HiddenStates:
        """Return the student's states at each of the `ids` of `batch`."""
        windows = [example.ids for example in batch]
        return self.side.frozen.states(windows, self.side.input_rows(torch.cat(windows)))

    @torch.no_grad()
    def teacher_states(self, batch: Sequence[Example]) -> HiddenStates:
        """Return the base's states at each of the `base_ids` of `batch`."""
        return self.side.frozen.states([example.base_ids for example in batch])

    def tie_head(self) -> None:
        """Start any side head from the input rows as they are now."""

    @abstractmethod
    def training_example(
        self, ids: list[int], at: int, is_synthetic: bool, rng: random.Random
    ) -> Example:
        """Return an example of the term at index `at` of a window's `ids`."""

    @abstractmethod
    def output_loss(self, batch: Sequence[Example], teacher: Tensor, own: Tensor) -> Tensor:
        """Return how far each example's output is from the right one, given the final states."""

    def _crop(self, ids: list[int], at: int, rng: random.Random) -> list[int]:
        """Return the tokens around a term. Those further off would cost time and teach little."""
        before = rng.randint(self.reach // 2, 3 * self.reach // 2)
        return ids[max(0, at - before) : at + 1 + 2 * self.reach - before]

    def _final_states(
        self, examples: Sequence[Example], batch_tokens: int
    ) -> Iterator[tuple[list[Example], list[Tensor], list[Tensor]]]:
        """Yield batches of held-out examples, with the base's states and the student's for each."""
        cache, device = self.held_out_states, self.side.frozen.device
        for batch in batch_by_length(examples, len, batch_tokens):
            keys = {example: tuple(example.base_ids.tolist()) for example in batch}
            if new := [example for example in batch if keys[example] not in cache]:
                states = self.teacher_states(new).final.cpu().split(list(map(len, new)))
                cache.update(zip([keys[example] for example in new], states, strict=True))
            base = {example: cache[keys[example]].to(device) for example in batch}
            own = dict(base)
            if merged := [e for e in batch if e.ids.max() >= self.side.side_start]:
                states = self.states(merged).final.split([len(e.ids) for e in merged])
                own.update(zip(merged, states, strict=True))
            yield batch, list(base.values()), list(own.values())
