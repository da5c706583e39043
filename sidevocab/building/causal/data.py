"""Windows of text with the teacher's output, and the same windows in merged tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from sidevocab.building.data import TrainingData
from sidevocab.building.mining.selection import CostModel
from sidevocab.building.mining.text import WindowedText
from sidevocab.building.outputs import TeacherOutput, batch_by_length, read_windows
from sidevocab.distributed import Distributed
from sidevocab.evaluation.frozen import FrozenModel
from sidevocab.progress import track
from sidevocab.tokenization.matching import Trie, merge
from sidevocab.tokenization.tokens import Ints

READING_LABEL = "Reading with the base model"

_SAMPLE_WINDOWS = 100
_HEAD_BATCH_TOKENS = 2048


@dataclass(frozen=True, eq=False)
class Window:
    """The window of `text` with this `index`, and what the teacher made of it."""

    text: WindowedText
    index: int
    teacher: TeacherOutput

    @property
    def span(self) -> slice:
        """Where its tokens are in the stream of `text`."""
        return self.text.span(self.index)

    @property
    def base_ids(self) -> Tensor:
        return base_ids(self.text, self.index)


@dataclass(frozen=True, eq=False)
class Example:
    """A window in merged tokens.

    Attributes:
        window: The window.
        ids: (tokens,), its base and side ids.
        starts: (tokens,), the position among the base tokens at which each starts. Indexing the
            teacher's output with it lines that up with `ids`.
    """

    window: Window
    ids: Tensor
    starts: Tensor

    @classmethod
    def of(cls, window: Window, trie: Trie) -> "Example":
        """Merge the terms of `trie` in `window`."""
        stream, span = window.text.stream, slice(window.span.start, window.span.stop + 1)
        merged = merge(stream.symbols[span], stream.edges[span], [trie])  # With its end symbol.
        return cls(window, torch.from_numpy(merged.ids[:-1]), torch.tensor(merged.starts[:-1]))

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def teacher_middle(self) -> Tensor:
        return self.window.teacher.middle[self.starts]

    @property
    def teacher_final(self) -> Tensor:
        return self.window.teacher.final[self.starts]

    @property
    def teacher_log_normalizer(self) -> Tensor:
        return self.window.teacher.log_normalizer[self.starts]


@dataclass(frozen=True, kw_only=True)
class CausalData(TrainingData[Window, str]):
    """This process's windows, and statistics over all processes' that are the same on each.

    Attributes:
        window_order: The indices of all windows that may be trained on, in the order of their use.
        windows_per_round: How many of them a round takes.
        reserved: Long passages of the training text that only the pointer learns from.
        synthetic_reserved: Text that the base wrote, which only the pointer learns from.
        continuations: Text that the base wrote in the domain, which nothing learns from.
        cost_model: Predicts what a term will cost.
        sample_final: (n, width), some of the teacher's final states, to set the head's units by.
        middle_std: (width,), the `normalized_std` of the teacher's middle states.
    """

    window_order: list[int]
    windows_per_round: int
    reserved: list[str]
    synthetic_reserved: list[str]
    continuations: list[str]
    cost_model: CostModel
    sample_final: Tensor
    middle_std: Tensor


def read_splits(
    frozen: FrozenModel,
    splits: Sequence[tuple[WindowedText, Sequence[int]]],
    batch_tokens: int,
    distributed: Distributed,
    *,
    show: bool,
) -> list[list[Window]]:
    """Run the teacher over this process's share of each split: a text, and indices of windows."""
    shares = [(text, distributed.share(indices)) for text, indices in splits]
    ids = [[base_ids(text, index) for index in indices] for text, indices in shares]
    total = sum(map(len, chain.from_iterable(ids)))
    with track(READING_LABEL, total, show=show) as advance:
        outputs = [read_windows(frozen, split, batch_tokens, advance) for split in ids]
    return [
        [Window(text, index, output) for index, output in zip(indices, split, strict=True)]
        for (text, indices), split in zip(shares, outputs, strict=True)
    ]


def sample_states(windows: Sequence[Window], distributed: Distributed) -> tuple[Tensor, Tensor]:
    """Return some of the teacher's middle and final states, from every process's `windows`."""
    outputs = [window.teacher for window in windows[:_SAMPLE_WINDOWS]]
    sample = [(output.middle[1::4].clone(), output.final[1::4].clone()) for output in outputs]
    middle, final = map(torch.cat, zip(*distributed.join(sample), strict=True))
    return middle, final


def fit_cost_model(
    frozen: FrozenModel,
    text: WindowedText,
    windows: Sequence[Window],
    ordinary: Sequence[str],
    distributed: Distributed,
) -> CostModel:
    """Return the cost model of `text`, from every process's `windows` of it."""
    symbols = text.stream.symbols
    nll = np.full(len(symbols), np.nan)
    own_losses = [(window.span, window.teacher.nll.numpy()) for window in windows]
    for span, losses in distributed.join(own_losses):
        nll[span] = losses

    def count_ids(symbols: Ints) -> Ints:
        return np.bincount(symbols[symbols >= 0], minlength=frozen.view.side_start)

    overall, seen = count_ids(symbols), count_ids(symbols[~np.isnan(nll)])
    frequent = np.flatnonzero(seen > 1)
    masses = sum(distributed.gather(_expected_counts(frozen, windows, frequent).cpu().numpy()))
    # Where the base expected a token half as often as it came, so it will in the unread text.
    expected = np.maximum(overall, 1.0)
    expected[frequent] *= (masses + 1) / (seen[frequent] + 1)
    encode = partial(frozen.view.tokenizer.encode, add_special_tokens=False, verbose=False)
    return CostModel(text, nll, expected, list(chain.from_iterable(map(encode, ordinary))))


def _expected_counts(frozen: FrozenModel, windows: Sequence[Window], ids: Ints) -> Tensor:
    """Return how often the teacher expected each of `ids` in `windows`."""
    columns = torch.from_numpy(ids).to(frozen.device)
    counts = torch.zeros(len(ids), device=frozen.device)
    outputs = [window.teacher for window in windows]
    for batch in batch_by_length(outputs, lambda output: len(output.nll), _HEAD_BATCH_TOKENS):
        hidden = torch.cat([output.final for output in batch]).to(frozen.device)
        log_normalizer = torch.cat([output.log_normalizer for output in batch]).to(frozen.device)
        counts += frozen.head.expected_counts(hidden, log_normalizer, columns)
    return counts


def base_ids(text: WindowedText, index: int) -> Tensor:
    """Return the ids of one window of `text`."""
    return torch.from_numpy(text.stream.symbols[text.span(index)])
