"""The base's own reading of the text: done once, then used to price, teach and judge."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sidevocab.distributed import Distributed
from sidevocab.mining.cost_model import CostModel
from sidevocab.mining.text import WindowedText
from sidevocab.teacher.frozen import FrozenModel
from sidevocab.training.course import batches


@dataclass(frozen=True, eq=False)
class Lesson:
    """One window as the base read it. Each tensor has a row for each token, on the CPU."""

    text: WindowedText
    window: int
    middle: Tensor
    final: Tensor
    log_normalizer: Tensor
    nll: Tensor

    @property
    def span(self) -> slice:
        return self.text.span(self.window)

    @property
    def ids(self) -> Tensor:
        return torch.from_numpy(self.text.stream.symbols[self.span])


@torch.no_grad()
def read(
    frozen: FrozenModel,
    text: WindowedText,
    windows: Sequence[int],
    batch_tokens: int,
    on_read: Callable[[int], None],
) -> list[Lesson]:
    """A lesson for each of `windows`, in order. `on_read` is told each batch's token count."""
    ids = {window: torch.from_numpy(text.stream.symbols[text.span(window)]) for window in windows}
    lessons = {}
    for batch in batches(windows, lambda window: len(ids[window]), batch_tokens):
        inputs = [ids[window] for window in batch]
        middle, final = frozen.states_before(inputs)
        normalizer = frozen.head.log_normalizer(final)
        nll = frozen.head.nll(final, torch.cat(inputs), normalizer)
        lengths = [len(each) for each in inputs]
        columns = (each.cpu().split(lengths) for each in (middle, final, normalizer, nll))
        for window, *tensors in zip(batch, *columns, strict=True):
            lessons[window] = Lesson(text, window, *tensors)
        on_read(sum(lengths))
    return [lessons[window] for window in windows]


def measure_prices(
    frozen: FrozenModel,
    text: WindowedText,
    lessons: Sequence[Lesson],
    ordinary_lessons: Sequence[Lesson],
    distributed: Distributed,
) -> CostModel:
    """Prices from every process's `lessons` of `text`. They are the same on all."""
    nll = np.full(len(text.stream.symbols), np.nan)
    for span, values in distributed.join([(each.span, each.nll.numpy()) for each in lessons]):
        nll[span] = values

    def counts(symbols: NDArray[np.int64]) -> NDArray[np.int64]:
        return np.bincount(symbols[symbols >= 0], minlength=frozen.view.side_start)

    overall, seen = counts(text.stream.symbols), counts(text.stream.symbols[~np.isnan(nll)])
    frequent = np.flatnonzero(seen > 1)
    columns = torch.from_numpy(frequent).to(frozen.device)
    masses = torch.zeros(len(frequent), device=frozen.device)
    for batch in batches(lessons, lambda lesson: len(lesson.final), 2048):
        hidden = torch.cat([lesson.final for lesson in batch]).to(frozen.device)
        normalizer = torch.cat([lesson.log_normalizer for lesson in batch]).to(frozen.device)
        masses += frozen.head.expected_counts(hidden, normalizer, columns)

    # Where the base expected a token half as often as it came, so it will in the unread text.
    expected = np.maximum(overall, 1.0)
    expected[frequent] *= (sum(distributed.gather(masses.cpu().numpy())) + 1) / (seen[frequent] + 1)
    ordinary = distributed.join([lesson.ids.tolist() for lesson in ordinary_lessons])
    return CostModel(text, nll, expected, list(chain.from_iterable(ordinary)))
