"""A causal build's data and student. One pass of the teacher serves both mining and training."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sidevocab.building.merged.stage import normalized_std
from sidevocab.building.merged.student import Student
from sidevocab.building.merged.text import (
    HeldOut,
    TrainingText,
    choose_windows,
    take_tokens,
    windows_holding,
)
from sidevocab.building.mining.selection import CostModel
from sidevocab.building.mining.text import Usage, WindowedText
from sidevocab.evaluation.inference import batch_by_length
from sidevocab.evaluation.losses import LONG_PASSAGE_BYTES, SHORT_PASSAGE_BYTES, Passage
from sidevocab.evaluation.synthetic import sample_continuations
from sidevocab.progress import track
from sidevocab.tokenization.matching import merge
from sidevocab.tokenization.tokens import Ints

# Shares of `BuildConfig.tokens`, which come on top of it.
_HELD_OUT_SHARE = 0.15
_LONG_HELD_OUT_SHARE = 0.27
_RESERVED_SHARE = 0.3

_MIN_HELD_OUT_TOKENS = 1500
_LONG_PASSAGES = 7
_FIRST_WINDOWS = 8  # For each listed term.
_WINDOW_FILL = 0.85  # Cutting leaves a window about this full.
_MOST_RESERVED = 0.2  # Of the corpus.
_SAMPLE_WINDOWS = 100
_HEAD_BATCH_TOKENS = 2048

_MAX_INITIAL_BIAS = -0.1
_HIGHEST_INPUT_ONLY_BIAS = -1.0
_NATS_PER_UNSEEN_SUBWORD = 4.0


@dataclass(frozen=True, eq=False)
class Window:
    """A window of text, with what the teacher computed just before each token, on the CPU.

    Attributes:
        text: The text that it is from.
        index: Its index there.
        middle: (tokens, width), the hidden states half-way up.
        final: (tokens, width), the input of the head.
        log_normalizer: (tokens,), the log-sum-exp of the base logits.
        nll: (tokens,), the loss on the token.
    """

    text: WindowedText
    index: int
    middle: Tensor
    final: Tensor
    log_normalizer: Tensor
    nll: Tensor

    @property
    def base_ids(self) -> Tensor:
        return _base_ids(self.text, self.index)


@dataclass(frozen=True, eq=False)
class MergedWindow:
    """A window in merged tokens.

    Attributes:
        teacher: The window in base tokens.
        ids: (tokens,), its base and side ids.
        starts: (tokens,), the position among the base tokens at which each starts. Indexing the
            teacher's tensors with it lines them up with `ids`.
    """

    teacher: Window
    ids: Tensor
    starts: Tensor

    def __len__(self) -> int:
        return len(self.ids)


class CausalData:
    """Divides the text among its uses, and runs the teacher over what is trained on.

    The windows and texts are this process's share. The rest is the same on every process.

    Attributes:
        train: The domain's windows for the first round.
        ordinary: Out-of-domain windows.
        synthetic: Windows of the synthetic text for rare listed terms.
        reserved: Long passages of the training text that only the copy mechanism learns from.
        synthetic_reserved: Generated text that only the copy mechanism learns from.
        continuations: Generated in-domain text, on which the rate of sampled terms is measured.
        held_out: The passages on which the loss is measured.
        cost_model: Predicts how much a term will raise the loss.
        sample_final: (n, width), some of the teacher's final states, to scale the side head by.
        middle_std: (width,), the `normalized_std` of the teacher's middle states.
    """

    def __init__(self, text: TrainingText) -> None:
        self._text, self._job = text, text.job
        job, share, rng = text.job, text.job.distributed.share, random.Random(text.job.config.seed)
        continuations = []
        if not job.config.read_only:
            arguments = text.train.windows, text.causal_text_count, job.config.seed, job.distributed
            continuations = sample_continuations(job.frozen.view, *arguments, show=job.show)
        checked_continuations, continuations = _first_third(continuations)
        self.continuations = share(checked_continuations)

        reserved = self._reserve(rng)
        self.reserved = share([" ".join(text.train.windows[i] for i in run) for run in reserved])
        ordinary = text.sample(text.ordinary, text.causal_ordinary_tokens, rng)
        checked_ordinary, ordinary = _first_third(ordinary)
        quarter = len(ordinary) // 4
        self.synthetic_reserved = share(ordinary[:quarter] + continuations)
        ordinary = ordinary[quarter:]
        self.held_out = self._held_out_passages()
        self.held_out["ordinary"] = list(map(Passage, checked_ordinary))

        self._order = self._window_order(reserved, rng)
        self._round_size = len(take_tokens(self._order, text.stream, text.tokens))
        first_round: Sequence[int] = self._order[: self._round_size]
        splits = [(text.train, first_round)]
        for documents in ordinary, text.synthetic:
            cut = text.cut(documents) if documents else text.train
            splits.append((cut, range(len(cut.windows) if documents else 0)))
        self.train, self.ordinary, self.synthetic = self._run_teacher(splits)

        self.cost_model = self._fit_cost_model(ordinary)
        sample = [
            (w.middle[1::4].clone(), w.final[1::4].clone()) for w in self.train[:_SAMPLE_WINDOWS]
        ]
        middle, self.sample_final = map(torch.cat, zip(*job.distributed.join(sample), strict=True))
        self.middle_std = normalized_std(middle).to(job.frozen.device)

    def windows_of_round(self, number: int) -> list[Window]:
        """Return a round's windows. After the first, the teacher reads on around the corpus."""
        if number == 1:
            return self.train
        start = (number - 1) * self._round_size % len(self._order)
        indices = (self._order[start:] + self._order[:start])[: self._round_size]
        return self._run_teacher([(self._text.train, indices)])[0]

    def _reserve(self, rng: random.Random) -> list[range]:
        """Set aside runs of neighbouring windows, as long passages for the copy mechanism."""
        text = self._text
        if not text.has_corpus:
            return []
        count = len(text.train.windows)
        window_tokens = text.stream.token_count / count
        longest = max(1, int(self._passage_tokens(LONG_PASSAGE_BYTES) / window_tokens))
        left = min(_RESERVED_SHARE * text.tokens / window_tokens, _MOST_RESERVED * count)
        runs, starts = [], range(0, count, longest)
        for start in rng.sample(starts, len(starts)):
            run = range(start, min(start + rng.randint(1 + longest // 3, longest), count))
            left -= len(run)
            if left < 0:
                break
            runs.append(run)
        return runs

    def _window_order(self, reserved: list[range], rng: random.Random) -> list[int]:
        """Return the windows to train on, in turn. A reserved one is only for a listed term."""
        stream, listed = self._text.stream, self._text.given.listed
        taken = set(chain(*reserved))
        taken -= set(windows_holding(listed, stream)[: _FIRST_WINDOWS * len(listed)])
        order = choose_windows(stream, stream.token_count, rng, favoured=listed)
        return [index for index in order if index not in taken]

    def _held_out_passages(self) -> HeldOut:
        """Return short passages, and long ones unless the model's context has no room for them."""
        text, rng = self._text, random.Random(self._job.config.seed)
        short_tokens = self._passage_tokens(SHORT_PASSAGE_BYTES)
        long_tokens = self._passage_tokens(LONG_PASSAGE_BYTES)
        tokens = max(_HELD_OUT_SHARE * text.tokens, _MIN_HELD_OUT_TOKENS)
        short, long = text.sample(text.held_out, tokens, rng, short_tokens), []
        if long_tokens > short_tokens and text.has_corpus:
            tokens = min(_LONG_HELD_OUT_SHARE * text.tokens, _LONG_PASSAGES * long_tokens)
            long = text.sample([" ".join(text.held_out)], tokens, rng, long_tokens)
        return {"held-out": list(map(Passage, short)), "long": list(map(Passage, long))}

    def _passage_tokens(self, size: int) -> int:
        """Return a limit in tokens at which passages come to about `size` bytes, if they fit."""
        byte_count = sum(len(window.encode()) for window in self._text.train.windows)
        tokens = size * self._text.stream.token_count / byte_count / _WINDOW_FILL
        return min(int(tokens), self._job.frozen.max_window_tokens)

    @torch.no_grad()
    def _run_teacher(
        self, splits: Sequence[tuple[WindowedText, Sequence[int]]]
    ) -> list[list[Window]]:
        """Read this process's share of each split, which is a text and indices of its windows."""
        job, frozen, results = self._job, self._job.frozen, []
        shares = [
            [(index, _base_ids(text, index)) for index in job.distributed.share(indices)]
            for text, indices in splits
        ]
        total = sum(len(ids) for _, ids in chain(*shares))
        batch_tokens = job.config.micro_batch_tokens
        with track("Running the teacher", total, show=job.show) as advance:
            for (text, _), share in zip(splits, shares, strict=True):
                windows = {}
                for batch in batch_by_length(share, lambda item: len(item[1]), batch_tokens):
                    indices, inputs = zip(*batch, strict=True)
                    middle, final = frozen.states_before(inputs)
                    log_normalizer = frozen.head.log_normalizer(final)
                    nll = frozen.head.nll(final, torch.cat(inputs), log_normalizer)
                    lengths = list(map(len, inputs))
                    columns = (t.cpu().split(lengths) for t in (middle, final, log_normalizer, nll))
                    for index, *tensors in zip(indices, *columns, strict=True):
                        windows[index] = Window(text, index, *tensors)
                    advance(sum(lengths))
                results.append([windows[index] for index, _ in share])
        return results

    def _fit_cost_model(self, ordinary: Sequence[str]) -> CostModel:
        """Return the cost model of the training text, from every process's windows of it."""
        text, frozen, distributed = self._text.train, self._job.frozen, self._job.distributed
        symbols = text.stream.symbols
        nll = np.full(len(symbols), np.nan)
        for index, losses in distributed.join([(w.index, w.nll.numpy()) for w in self.train]):
            nll[text.span(index)] = losses

        def count_ids(symbols: Ints) -> Ints:
            return np.bincount(symbols[symbols >= 0], minlength=frozen.view.side_start)

        overall, seen = count_ids(symbols), count_ids(symbols[~np.isnan(nll)])
        frequent = np.flatnonzero(seen > 1)
        ids = torch.from_numpy(frequent).to(frozen.device)
        masses = torch.zeros(len(ids), device=frozen.device)
        for batch in batch_by_length(self.train, lambda w: len(w.nll), _HEAD_BATCH_TOKENS):
            hidden = torch.cat([w.final for w in batch]).to(frozen.device)
            log_normalizer = torch.cat([w.log_normalizer for w in batch]).to(frozen.device)
            masses += frozen.head.expected_counts(hidden, log_normalizer, ids)
        # Where the base expected a token half as often as it came, so it will in the unread text.
        expected = np.maximum(overall, 1.0)
        total = sum(distributed.gather(masses.cpu().numpy()))
        expected[frequent] *= (total + 1) / (seen[frequent] + 1)
        encode = frozen.view.tokenizer.encode
        outside = [
            i for part in ordinary for i in encode(part, add_special_tokens=False, verbose=False)
        ]
        return CostModel(text, nll, expected, outside, self._job.config.read_only)


@dataclass(frozen=True, eq=False, kw_only=True)
class CausalStudent(Student):
    """A student that predicts the next token."""

    data: CausalData

    @property
    def trains_head(self) -> bool:
        """Whether the side head is trained. On synthetic text it would learn to overuse terms."""
        return self.side.text.has_corpus and not self.side.job.config.read_only

    def merged(self, windows: Sequence[Window]) -> list[MergedWindow]:
        """Return `windows` with this student's terms merged."""
        results = []
        for window in windows:
            stream, span = window.text.stream, window.text.span(window.index)
            span = slice(span.start, span.stop + 1)  # With its end symbol.
            merged = merge(stream.symbols[span], stream.edges[span], [self.trie])
            ids, starts = torch.from_numpy(merged.ids[:-1]), torch.tensor(merged.starts[:-1])
            results.append(MergedWindow(window, ids, starts))
        return results

    def _bias_for(self, uses: NDArray[np.floating]) -> NDArray[np.floating]:
        cost_model = self.data.cost_model
        if self.trains_head:
            # Compare how often a form is used with how often the base expects its first subword.
            expected = cost_model.expected[self.side.subwords.anchors[: len(uses)].cpu().numpy()]
            return np.log(uses / (expected + 1)).clip(max=_MAX_INITIAL_BIAS)
        # Make a term as likely as the base, on average, finds its subwords.
        starts, bias = Usage(self.side.terms, self.stream).starts, []
        for term in self.terms:
            seen = np.concatenate(
                [cost_model.nll_after_first(starts[form], len(form)) for form in term.forms]
            )
            is_seen = len(seen) and term not in self.side.uncounted
            nll = seen.mean() if is_seen else _NATS_PER_UNSEEN_SUBWORD * (len(term.forms[0]) - 1)
            bias += [min(-nll, _HIGHEST_INPUT_ONLY_BIAS)] * len(term.forms)
        return np.array(bias)


def _base_ids(text: WindowedText, index: int) -> Tensor:
    return torch.from_numpy(text.stream.symbols[text.span(index)])


def _first_third(texts: Sequence[str]) -> tuple[list[str], list[str]]:
    """Split `texts` into a third to validate on, and the rest."""
    third = max(1, len(texts) // 3)
    return list(texts[:third]), list(texts[third:])
