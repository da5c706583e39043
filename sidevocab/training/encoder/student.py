"""The frozen masked model with side weights."""

import zlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sidevocab.distributed import Distributed
from sidevocab.layers.pieces import VIEWS
from sidevocab.pack.manifest import MaskedMeasure
from sidevocab.terms import Term, has_unknown
from sidevocab.tokenization.stream import TokenStream
from sidevocab.tokenization.tokenizer import PackTokenizer
from sidevocab.training.brief import Brief
from sidevocab.training.course import batches
from sidevocab.training.encoder.cloze import Cloze, near
from sidevocab.training.scores import MaskedScore, summarise_masked
from sidevocab.training.student import SideHead, Student


class Lesson(NamedTuple):
    text: str
    base_tokens: int
    is_ordinary: bool = False
    is_written: bool = False


class Odds(NamedTuple):
    """How likely a token is to be masked: a term, a neighbour of one that isn't, or any other."""

    term: float
    neighbour: float
    other: float


SPARE_POSITIONS = 4  # For the special tokens, and RoBERTa's offset.
USUAL_ODDS = Odds(0.15, 0.15, 0.15)
_UNTAUGHT_SHARE = 0.01
_FEWEST_STATES = 16
_WRITTEN_ODDS = Odds(0, 0, 0.15)  # A term's neighbours in a frame say nothing of the term.
_EXAM_ODDS = Odds(0.15, 1, 0)


class MaskedStudent(Student):
    """`sample` is some of the training text, by which the units and starting biases are set."""

    def __init__(
        self, brief: Brief, terms: Sequence[Term], stream: TokenStream, sample: Sequence[Lesson]
    ) -> None:
        super().__init__(brief, terms, stream)
        self._tokenizer = PackTokenizer.over(self.frozen.view.tokenizer, self.side_start)
        self._special = torch.tensor(self._tokenizer.all_special_ids)
        entries = [(term, form) for term in terms for form in term.forms]
        self._spellings = [brief.base_encoder.base_ids(term, form) for term, form in entries]
        self._is_unknown = torch.tensor([has_unknown(form) for _, form in entries])

        plain = self.clozes(sample, USUAL_ODDS, torch.Generator().manual_seed(brief.settings.seed))
        parts = list(batches(plain, len, brief.settings.micro_batch_tokens))
        with torch.no_grad():
            states = [self.frozen.states([each.ids for each in part]) for part in parts]
            self.sample_middle, final = map(torch.cat, zip(*states, strict=True))
            masked = final[torch.cat([each.is_masked for part in parts for each in part])]
            self._start_head(masked if len(masked) >= _FEWEST_STATES else final)
        self.keep(len(terms))

    def keep(self, count: int) -> None:
        super().keep(count)
        self._tokenizer.backend_tokenizer.use_only(self.terms[:count])

    def clozes(
        self, lessons: Sequence[Lesson], odds: Odds, generator: torch.Generator
    ) -> list[Cloze]:
        return [
            self._cloze(
                self._encode(each),
                _WRITTEN_ODDS if each.is_written else odds,
                generator,
            )
            for each in lessons
        ]

    def states(self, batch: Sequence[Cloze], *, final: bool = True) -> tuple[Tensor, Tensor]:
        windows = [each.ids for each in batch]
        return self.frozen.states(windows, self.rows_for(torch.cat(windows)), final=final)

    @torch.no_grad()
    def teacher_states(self, batch: Sequence[Cloze], *, final: bool = True) -> Tensor:
        """The base's final or middle states on the original tokens, by token of the pack."""
        _, states = self.frozen.states([each.spelled for each in batch], final=final)
        parts = zip(batch, states.split(list(map(len, batch))), strict=True)
        return torch.cat([cloze.by_token(part) for cloze, part in parts])

    def is_unknown_term(self, ids: Tensor) -> Tensor:
        return (ids >= self.side_start) & self._is_unknown[(ids - self.side_start).clamp(min=0)]

    @torch.no_grad()
    def measure(
        self, lessons: Sequence[Lesson], batch_tokens: int, distributed: Distributed
    ) -> MaskedMeasure:
        """Ordinary text is masked all over: what counts there is how seldom a term intrudes."""
        clozes = [
            self.clozes([each], USUAL_ODDS if each.is_ordinary else _EXAM_ODDS, _seeded_by(each))[0]
            for each in lessons
        ]
        head, scores = self.side_head(), {}
        for batch in batches(list(zip(lessons, clozes, strict=True)), _length, batch_tokens):
            _, these = zip(*batch, strict=True)
            lengths = [len(each.ids) for each in these]
            states = self.teacher_states(these).split(lengths), self.states(these)[1].split(lengths)
            for (lesson, cloze), taught, own in zip(batch, *states, strict=True):
                scores[cloze] = self._score(head, lesson, cloze, taught, own)
        return summarise_masked(distributed.join([scores[each] for each in clozes]))

    def _encode(self, lesson: Lesson) -> Tensor:
        """One unknown token may become a long run of letters, which has to fit when spelled too."""
        context = (self.frozen.view.context_length or 512) - lesson.base_tokens
        room = max(context - SPARE_POSITIONS, lesson.base_tokens + 2)
        return torch.tensor(self._tokenizer.encode(lesson.text, truncation=True, max_length=room))

    def _score(
        self, head: SideHead, lesson: Lesson, cloze: Cloze, taught: Tensor, own: Tensor
    ) -> MaskedScore:
        is_term = cloze.answers >= self.side_start
        plain, terms = cloze.is_masked & ~is_term, cloze.is_masked & is_term
        answers = cloze.answers[plain].to(own.device)
        normalizer = self.frozen.head.log_normalizer(own[plain])
        base_nats = float(self.frozen.head.nll(taught[plain], answers).sum())
        reading_nats = float(self.frozen.head.nll(own[plain], answers, normalizer).sum())
        best = self.side_logits(head, own[terms]).max(-1)
        is_right = best.indices.cpu() + self.side_start == cloze.answers[terms]
        is_first = best.values > self.frozen.head.logits(own[terms]).amax(-1)
        base_ids = self._tokenizer.base_tokenizer.encode(lesson.text, verbose=False)
        frame, unknown = self._tokenizer.num_special_tokens_to_add(), self._tokenizer.unk_token_id
        return MaskedScore(
            bytes=len(lesson.text.encode()),
            base_tokens=lesson.base_tokens,
            pack_tokens=len(cloze.ids) - frame,
            term_uses=int(is_term.sum()),
            base_nats=base_nats,
            pack_nats=float(self.losses(head, own[plain], normalizer, answers).sum()),
            reading_nats=reading_nats - base_nats,
            masked_tokens=len(answers),
            masked_terms=len(is_right),
            terms_guessed=int((is_right & is_first.cpu()).sum()),
            base_unknowns=base_ids.count(unknown),
            pack_unknowns=cloze.answers.tolist().count(unknown),
        )

    def _cloze(self, answers: Tensor, odds: Odds, generator: torch.Generator) -> Cloze:
        draws, is_term = torch.rand(len(answers), generator=generator), answers >= self.side_start
        is_neighbour = near(is_term & (draws >= odds.term), 1)
        chance = torch.where(
            is_term, odds.term, torch.where(is_neighbour, odds.neighbour, odds.other)
        )
        is_masked = (draws < chance) & ~torch.isin(answers, self._special)
        ids = answers.masked_fill(is_masked, self._tokenizer.mask_token_id)
        start = self.side_start
        runs = [self._spellings[i - start] if i >= start else [i] for i in ids.tolist()]
        spelled = torch.tensor([piece for run in runs for piece in run])
        return Cloze(answers, is_masked, ids, spelled, torch.tensor(list(map(len, runs))))

    def _start_head(self, masked_states: Tensor) -> None:
        """Start each head row as the mean of its pieces' rows, and see how loud that makes it."""
        weights = self.weights
        weights.set_head_units(masked_states)
        if weights.outputs.mix.numel():
            mean = weights.embedding_spread * weights.hidden_spread
            weights.outputs.mix[VIEWS.index("mean")] = mean
        weights.projected.fill_(1)
        self._starting_bias = torch.zeros_like(weights.bias)
        head = self.side_head()
        self.starting_rows, logits = head.rows, self.side_logits(head, masked_states)
        odds = logits - self.frozen.head.log_normalizer(masked_states)[:, None]
        self._loudness = (odds.logsumexp(0) - np.log(len(odds))).cpu().numpy()

    def _bias_for(self, uses: NDArray[np.floating]) -> NDArray[np.floating]:
        return np.log(uses / self.stream.token_count) - self._loudness[: len(uses)]


class UntaughtGuesser(MaskedStudent):
    """Its head isn't trained. Terms share a small probability, by their frequencies."""

    def _bias_for(self, uses: NDArray[np.floating]) -> NDArray[np.floating]:
        given = [term.frequency for term in self.terms if term.frequency]
        usual = float(np.median(given)) if given else 1.0
        shares = np.array([term.frequency or usual for term in self.terms for _ in term.forms])
        return (np.log(_UNTAUGHT_SHARE * shares / shares.sum()) - self._loudness)[: len(uses)]


def _length(pair: tuple[Lesson, Cloze]) -> int:
    return len(pair[1])


def _seeded_by(lesson: Lesson) -> torch.Generator:
    """The same masks each time, so that two states of a pack are compared fairly."""
    return torch.Generator().manual_seed(zlib.crc32(lesson.text.encode()))
