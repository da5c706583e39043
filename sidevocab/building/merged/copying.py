"""Teaching a causal model to copy terms: synthetic copying tasks, and the copy mechanism."""

import random
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import accumulate, chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from sidevocab.building.merged.causal_data import CausalStudent
from sidevocab.building.merged.stage import Stage
from sidevocab.building.merged.student import StudentPredictor
from sidevocab.building.optimizers import adamw, linear_schedule
from sidevocab.evaluation.fidelity import POSITIONS_AT_ONCE, read_after_start
from sidevocab.evaluation.inference import batch_by_length
from sidevocab.model.pointer import Pointer
from sidevocab.model.pointer_features import Candidates, Context
from sidevocab.tokenization.base_encoder import BaseEncoder

_PAIRS = 16
_RECORDS = 5
_CUES_TRIED = 4000
_OTHER_FORM_WEIGHT = 0.15
_SEPARATORS = ":", " =", " -", ",", " ->"

_REPEAT_SHARE = 0.06  # These two are shares of `BuildConfig.tokens`.
_RECORD_SHARE = 0.04
_REPEATED_TOKENS = 20, 100
_READ_ONLY_PROBABILITY = 0.3
_WHOLE_PASSAGE_PROBABILITY = 0.2
_SHORT_TOKENS = 200
_REPEAT_WEIGHT = 0.25  # Real text repeats itself much less than these passages do.
_SYNTHETIC_WEIGHT = 1.5

_BATCH = 512
_EPOCHS = 30
_STEPS = 40, 1000
_LEARNING_RATE = 1e-2


class Drill(NamedTuple):
    """A copying task: some ids, and the positions of those that repeat an earlier term."""

    ids: list[int]
    answers: list[int]


class Drills:
    """Draws copying tasks, in which a student's new terms follow random words and then come again.

    They have no fixed words, so they suit any language. Frequent terms are drawn more often.
    """

    def __init__(self, student: CausalStudent) -> None:
        terms, uses = student.terms, student.counts.by_form
        base_encoder = student.side.text.base_encoder
        self._forms = [form for term in terms for form in term.forms]
        self._side_start = student.side.side_start
        # A term's first form is the one that follows a space, as it does in most prompts.
        floor = [_OTHER_FORM_WEIGHT if i else 1 for term in terms for i in range(len(term.forms))]
        weights = np.array(floor) + np.sqrt(uses) / (2 * np.sqrt(uses).mean() or 1)
        weights[: sum(len(term.forms) for term in terms[: student.side.inherited_count])] = 0
        self._cumulative_weights = list(accumulate(weights.tolist()))
        self._cues = _word_ids(base_encoder)
        encode = base_encoder.bare.encode
        self._line_end = encode("\n", add_special_tokens=False).ids[-1:]
        self._separators = [encode(text, add_special_tokens=False).ids for text in _SEPARATORS]

    def pairs(self, rng: random.Random) -> Drill:
        """Return pairs of a cue and a term, and then the same pairs in another order.

        Four tokens make a question, so this is the fastest way to teach copying.
        """
        pairs = list(zip(rng.choices(self._cues, k=_PAIRS), self._terms(_PAIRS, rng), strict=True))
        ids = [token_id for pair in pairs + rng.sample(pairs, _PAIRS) for token_id in pair]
        return Drill(ids, list(range(2 * _PAIRS + 1, len(ids), 2)))

    def records(self, rng: random.Random, *, spell_answers: bool) -> Drill:
        """Return records that each name a term after one cue, and then after another.

        With `spell_answers`, the second mention is in base tokens, as with a read-only pack.
        """
        first_cue, second_cue = (
            [rng.choice(self._cues), *rng.choice(self._separators)] for _ in range(2)
        )
        ids: list[int] = []
        answers: list[int] = []
        for index, token_id in enumerate([rng.choice(self._cues), *self._terms(_RECORDS, rng)]):
            ids += [*first_cue, token_id, *self._line_end, *second_cue]
            answer = [token_id]
            if spell_answers and index:
                answer = list(map(int, self._forms[token_id - self._side_start]))
            if index:  # The first record only shows the pattern.
                answers += range(len(ids), len(ids) + len(answer))
            ids += answer + self._line_end
        return Drill(ids, answers)

    def _terms(self, count: int, rng: random.Random) -> list[int]:
        forms = rng.choices(range(len(self._forms)), cum_weights=self._cumulative_weights, k=count)
        return [self._side_start + form for form in forms]


def _word_ids(base_encoder: BaseEncoder) -> list[int]:
    """Return some base ids that are whole words after a space, or else any plain ones."""
    size = base_encoder.bare.get_vocab_size(with_added_tokens=False)
    ids = [i for i in range(0, size, 1 + size // _CUES_TRIED) if i not in base_encoder.special_ids]
    texts = base_encoder.bare.decode_batch([[token_id] for token_id in ids])
    words = [
        token_id
        for token_id, text in zip(ids, texts, strict=True)
        if text.strip().isalpha() and base_encoder.known_ids(text.strip()) == [token_id]
    ]
    return words if len(words) >= _PAIRS else ids


@dataclass(frozen=True, eq=False)
class _Sequence:
    """Ids to read, the positions among them to learn from, and how much each of those counts."""

    ids: list[int]
    targets: list[int]
    read_only: bool
    weight: float = 1.0


class PointerFit(Stage[CausalStudent]):
    """Stores the copy mechanism's candidates on text that no other stage has seen, then fits it.

    The text is long passages, passages that are repeated, records to recall, and generated text,
    from which it learns to predict terms no more often than the base does. A share of it is read
    as a read-only pack would read it.
    """

    label = "Teaching the model to copy terms"
    is_validated = False  # The held-out loss doesn't measure copying or recall.
    saved = "stored", "filled"

    def prepare(self) -> int:
        config, distributed = self.config, self.distributed
        self._predictors = {
            read_only: StudentPredictor(replace(self.student, read_only=read_only))
            for read_only in (False, True)
        }
        rng = random.Random(f"{config.seed} {distributed.rank} {self.label}")
        sequences = [sequence for sequence in self._sequences(rng) if sequence.targets]
        self._batches = list(
            batch_by_length(sequences, lambda item: len(item.ids), config.micro_batch_tokens)
        )
        self._storing_steps = max(distributed.gather(len(self._batches)))
        self._target_count = sum(len(sequence.targets) for sequence in sequences)
        self._stored: list[Tensor] = []
        self._filled = 0

        self._pointer = Pointer(*(nn.Parameter(m.clone()) for m in self.side.weights.pointer))
        if not self._pointer.hidden.any():
            generator = torch.Generator().manual_seed(config.seed)
            draws = torch.randn(self._pointer.hidden.shape, generator=generator)
            self._pointer.hidden.data.copy_(draws / draws.shape[1] ** 0.5)
        group = {"params": list(self._pointer), "lr": _LEARNING_RATE, "weight_decay": 0.1}
        self.optimizers = [adamw(group)]
        (fewest, most), targets = _STEPS, sum(distributed.gather(self._target_count))
        return self._storing_steps + min(max(fewest, _EPOCHS * targets // _BATCH), most)

    def step(self, index: int) -> None:
        if index >= self._storing_steps:
            self._fit(index - self._storing_steps)
        elif index < len(self._batches):
            self._store_candidates(self._batches[index])

    def _sequences(self, rng: random.Random) -> Iterator[_Sequence]:
        encoder, data = self.student.encoder, self.student.data
        tokens = self.side.text.tokens / self.distributed.size

        def draw_read_only() -> bool:
            return self.config.read_only or rng.random() < _READ_ONLY_PROBABILITY

        def continued(prompt: list[int], rest: list[int], read_only: bool) -> _Sequence:
            if read_only:
                rest = list(chain(*encoder.expand(rest)))
            ids = (prompt + rest)[: encoder.max_tokens]
            return _Sequence(ids, list(range(len(prompt), len(ids))), read_only)

        passages = [encoder.encode(text) for text in data.reserved]
        for ids in passages:
            if not self.config.read_only:
                yield continued([], ids, False)
            is_whole = self.config.read_only and rng.random() < _WHOLE_PASSAGE_PROBABILITY
            size = len(ids) if is_whole else _SHORT_TOKENS
            for part in (ids[start : start + size] for start in range(0, len(ids), size)):
                split = rng.randint(len(part) // 3, 2 * len(part) // 3)
                if draw_read_only():
                    yield continued(part[:split], part[split:], True)

        line_ends, left = encoder.encode("\n\n"), _REPEAT_SHARE * tokens
        sources = passages or [window.ids.tolist() for window in self.student.merged(data.train)]
        while sources and left > 0:
            ids, length = rng.choice(sources), rng.randint(*_REPEATED_TOKENS)
            start = rng.randrange(max(1, len(ids) - length))
            quote = ids[start : start + length]
            repeat = quote[rng.randint(0, length // 3) :]
            sequence = continued(quote + line_ends, repeat, draw_read_only())
            yield replace(sequence, weight=_REPEAT_WEIGHT)
            left -= 2 * len(quote)

        drills, left = Drills(self.student), _RECORD_SHARE * tokens
        while left > 0:
            read_only = draw_read_only()
            ids, answers = drills.records(rng, spell_answers=read_only)
            targets = [answer for answer in answers if answer < encoder.max_tokens]
            # These have few targets. At a lower weight, recall depends on the seed.
            yield _Sequence(ids[: encoder.max_tokens], targets, read_only)
            left -= len(ids)

        for ids in map(encoder.encode, data.synthetic_reserved):
            split = len(ids) // 3  # After the base's prompt.
            # With no corpus, read-only use would otherwise be learned from copying tasks alone.
            for read_only in sorted({self.config.read_only, self.config.read_only or not passages}):
                sequence = continued(ids[:split], ids[split:], read_only)
                yield replace(sequence, weight=_SYNTHETIC_WEIGHT)

    @torch.no_grad()
    def _store_candidates(self, batch: list[_Sequence]) -> None:
        sequences = [item.ids for item in batch]
        read = read_after_start(self._predictors[False], sequences, with_pack=True)
        for item, (ids, states) in zip(batch, read, strict=True):
            predictor = self._predictors[item.read_only]
            assert predictor.copying
            context = Context(predictor.copying[0], ids[None])
            for positions in ids.new_tensor(item.targets).split(POSITIONS_AT_ONCE):
                log_probs = predictor.logits(states[positions], with_pack=True).log_softmax(1)
                found, targets = context.candidates(positions, log_probs), ids[positions + 1]
                self._store(
                    *vars(replace(found, features=found.features.half())).values(),
                    targets,
                    log_probs.gather(1, targets[:, None])[:, 0],
                    context.table.is_generated(targets),
                    log_probs.new_full((len(targets),), item.weight),
                )

    def _store(self, *columns: Tensor) -> None:
        # One allocation, since small ones that outlive the logits fragment the heap by gigabytes.
        self._stored = self._stored or [
            column.new_zeros(self._target_count, *column.shape[1:], device="cpu")
            for column in columns
        ]
        for store, column in zip(self._stored, columns, strict=True):
            store[self._filled : self._filled + len(column)] = column
        self._filled += len(columns[0])

    def _fit(self, index: int) -> None:
        if self._filled:
            chosen = torch.randint(self._filled, (_BATCH,), generator=self._generator(index))
            *found, targets, log_probs, is_term, weights = (
                column[chosen].to(self.side.frozen.device) for column in self._stored
            )
            nll = self._pointer.nll(Candidates(*found), targets, log_probs, is_term)
            self._backward((nll * weights).mean())
        self._optimizer_step(linear_schedule(index, self.steps - self._storing_steps))
        for saved, trained in zip(self.side.weights.pointer, self._pointer, strict=True):
            saved.copy_(trained.detach())
