"""Teaching meanings: train a few ids for each term, check them, and add more where they fail.

The terms are a glossary's, or else the abbreviations that a corpus spells out.
"""

import math
import random
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import torch

from sidevocab.building.job import Job, deferred_interrupt
from sidevocab.building.meaning.head import Head, train_head
from sidevocab.building.meaning.teachers import EmbeddingTeacher, ReplyTeacher, Teacher, uses_in
from sidevocab.building.mining.candidates import unambiguous_full_forms, without_rare_forms
from sidevocab.building.teacher import FrozenModel, SideInputs
from sidevocab.config import Table
from sidevocab.evaluation.inference import batch_by_length
from sidevocab.evaluation.meaning import BUILD_WORDINGS, Score, score_meanings, summarize
from sidevocab.loading import temporary_pack
from sidevocab.model.adapter import COMPACT_TABLE_GAIN
from sidevocab.model.weights import SideWeights
from sidevocab.pack import Pack, glossary, history
from sidevocab.pack.manifest import Meanings
from sidevocab.pack.untrained import empty_manifest
from sidevocab.pack.weights import Part
from sidevocab.progress import announce, track
from sidevocab.readers.sources import find_sources
from sidevocab.readers.term_fields import SENSE_SEPARATOR
from sidevocab.terms import Term, by_importance
from sidevocab.tokenization.base_encoder import BaseEncoder

_MAX_TRAINED_TOKENS = 40
_ACCELERATOR_WORK = 30
_TERMS_PER_STEP = 64
# The learning rates of the shared weights, as multiples of the table's.
_MIX_RATE = 0.3
_ADAPTER_RATE = 2.5  # It is divided by a matrix's input width.
_BETAS = 0.8, 0.98

_MAX_ABBREVIATIONS = 1000
_KNOWN_PROBABILITY = 0.2
_BATCH_TOKENS = 1024


def teach_meanings(
    job: Job, earlier: Pack | None, terms: Sequence[Term], documents: Sequence[str]
) -> Pack:
    """Return `earlier`, if there is one, with `terms` added, each with the fewest ids that work.

    After a Ctrl-C, the terms that are left keep an id for each token, which needs no training.

    Args:
        job: The build.
        earlier: What the build extends, or has made so far.
        terms: Terms with one id for each token of their meanings.
        documents: The corpus, which may be empty.
    """
    pack = earlier or Pack(empty_manifest(job.view))
    with deferred_interrupt() as interrupt:
        if earlier and history.was_interrupted(earlier, job.extend):
            interrupt.set()
        for part, record in MeaningRecipe(job, interrupt).teach(terms, documents):
            pack = history.with_part(pack, part, meanings=record)
    return pack


def with_abbreviations(job: Job, pack: Pack, documents: Sequence[str]) -> Pack:
    """Add the corpus's abbreviations. A full form is short, so it keeps all its tokens."""
    with deferred_interrupt():
        found = job.distributed.gather(_unknown_abbreviations(documents, job.frozen))[0]
        taught = {term.text for term in pack.terms}
        terms, _ = glossary.spell_meanings((t for t in found if t.text not in taught), job.view)
        return glossary.with_untrained(pack, terms, job.view, Meanings()) if terms else pack


@dataclass(frozen=True)
class MeaningRecipe:
    """The steps of `teach_meanings`, which stop once `interrupt` is set."""

    job: Job
    interrupt: threading.Event

    def teach(
        self, terms: Sequence[Term], documents: Sequence[str]
    ) -> Iterator[tuple[Part, Meanings]]:
        """Train more ids for a term in each round, and yield the terms that pass, with scores."""
        frozen, config, view = self.job.frozen, self.job.config, self.job.frozen.view
        teacher: Teacher = (
            ReplyTeacher(frozen)
            if view.is_autoregressive
            else EmbeddingTeacher(frozen, uses_in(documents, terms))
        )
        chosen, steps = self._plan(teacher, terms)
        head = None
        if view.is_masked and not self._is_interrupted():
            announce("Training the side head", show=self.job.show)
            head = train_head(frozen, chosen, config.seed, config.micro_batch_tokens)

        left, scores = {term.text: term for term in terms}, dict[str, Score]()
        trainable = [] if view.is_seq2seq else list(filter(_can_be_shortened, chosen))
        for share in teacher.shares:
            shortened = (teacher.shortened(term, share) for term in trainable if term.text in left)
            tried = [term for term in shortened if len(term.meaning) < len(left[term.text].meaning)]
            if not tried or self._is_interrupted():
                continue
            weights = glossary.initial_weights(tried, view, "full")
            self.train(teacher, tried, weights, steps)
            if self._is_interrupted():
                break
            part = _stored(tried, "full", weights, head)
            scores |= self._check(part, tried)
            passed = [i for i, term in enumerate(tried) if scores[term.text].matches_pasting]
            if passed:
                yield self._with_scores(part.only(passed), scores)
                for index in passed:
                    del left[tried[index].text]

        if rest := list(left.values()):
            table: Table = "full" if head else "none"
            part = _stored(rest, table, glossary.initial_weights(rest, view, table), head)
            # With an id for each token, the model reads just what it does with the meaning pasted.
            scores = {
                text: score._replace(pack=score.pasted, is_learned=score.can_be_learned)
                for text, score in scores.items()
            }
            unchecked = [term for term in chosen if term.text in left and term.text not in scores]
            if unchecked and view.is_autoregressive and not self._is_interrupted():
                scores |= self._check(part, unchecked)
            yield self._with_scores(part, scores)

    def _plan(self, teacher: Teacher, terms: Sequence[Term]) -> tuple[list[Term], int]:
        """Return the terms that fit the training budget, and the number of examples for each."""
        config, (fewest, usual) = self.job.config, teacher.steps
        affordable = (1 if self.job.is_on_cpu else _ACCELERATOR_WORK) * self.job.affordable_tokens
        examples = (config.tokens or affordable) / teacher.example_tokens
        chosen = by_importance(terms)[: max(1, int(examples / fewest))]
        steps = max(1, int(examples / len(chosen)))
        return chosen, steps if config.tokens else min(steps, usual)

    def train(
        self, teacher: Teacher, terms: Sequence[Term], weights: SideWeights, steps: int
    ) -> None:
        """Train the side table and the adapter, on `steps` examples of each term."""
        frozen, network, rng = self.job.frozen, weights.inputs, random.Random(self.job.config.seed)
        network.draw(torch.Generator().manual_seed(self.job.config.seed))
        subwords = weights.subword_views(terms, frozen.view.embed, anchored=False)
        stops = accumulate(len(term.forms) for term in terms)
        # A term's spellings share an embedding, so its last forms have each of its embeddings.
        forms = [range(s - len(t.meaning), s) for t, s in zip(terms, stops, strict=True)]
        sparse, dense = _optimizers(weights, teacher.learning_rate)
        groups = [*sparse.param_groups, *dense.param_groups]
        peaks = [group["lr"] for group in groups]

        def backward(indices: Sequence[int], step: int) -> None:
            examples = teacher.examples([terms[index] for index in indices], step, rng)
            side_id = frozen.view.side_start
            texts = [
                (torch.tensor([*e.before, *[side_id] * len(forms[index]), *e.after]), index, e)
                for index, e in zip(indices, examples, strict=True)
            ]
            limit = self.job.config.micro_batch_tokens
            for batch in batch_by_length(texts, lambda text: len(text[0]), limit):
                ids, owners, own_examples = zip(*batch, strict=True)
                own = torch.tensor([f for i in owners for f in forms[i]], device=frozen.device)
                side = SideInputs(weights.input_embeddings(subwords, own), subwords.stand_ins[own])
                states = frozen.states(ids, side).final.split(list(map(len, ids)))
                teacher.loss(own_examples, states).backward()

        label, count = "Teaching meanings", math.ceil(len(terms) / _TERMS_PER_STEP)
        with track(label, steps * count, show=self.job.show) as advance, torch.enable_grad():
            for step in range(steps):
                for group, peak in zip(groups, peaks, strict=True):
                    group["lr"] = peak * min(1, 1.5 * (1 - step / steps))
                for first in range(count):
                    if indices := self.job.distributed.share(range(first, len(terms), count)):
                        backward(indices, step)
                    self.job.distributed.average_gradients(network.parameters())
                    _step(weights, sparse, dense)
                    advance(1)
                    if self._is_interrupted():
                        return

    def _check(self, part: Part, terms: Sequence[Term]) -> dict[str, Score]:
        """Score `terms` with the weights as they will be saved, and the pack's own tokenizer."""
        announce("Checking meanings", show=self.job.show)
        view, scores = self.job.frozen.view, []
        if self.job.distributed.is_main:
            pack = history.with_part(Pack(empty_manifest(view)), part)
            options = {"allow_other_weights": True, "drafting": False, "phrases": True}
            with temporary_pack(view.model, view.tokenizer, pack, **options) as vocab:
                scores = score_meanings(view, vocab.tokenizer, terms, BUILD_WORDINGS)
        scores = self.job.distributed.gather(scores)[0]
        return {term.text: score for term, score in zip(terms, scores, strict=True)}

    def _with_scores(self, part: Part, scores: dict[str, Score]) -> tuple[Part, Meanings]:
        own = {term.text: scores[term.text] for term in part.terms if term.text in scores}
        terms = tuple(
            replace(term, is_learned=own[term.text].is_learned) if term.text in own else term
            for term in part.terms
        )
        completed = not self._is_interrupted()
        record = summarize(list(own.values()), completed=completed)
        return replace(part, terms=terms), record

    def _is_interrupted(self) -> bool:
        return any(self.job.distributed.gather(self.interrupt.is_set()))


def _can_be_shortened(term: Term) -> bool:
    """Return whether the check's short replies can verify the meaning: short, and in one sense."""
    return len(term.meaning) <= _MAX_TRAINED_TOKENS and SENSE_SEPARATOR not in term.gloss


def _stored(terms: Sequence[Term], table: Table, weights: SideWeights, head: Head | None) -> Part:
    if head:
        head.write_to(weights, terms)
    return Part.of(terms, table, weights.state_dict())


def _optimizers(
    weights: SideWeights, learning_rate: float
) -> tuple[torch.optim.Optimizer, torch.optim.Optimizer]:
    """Return sparse Adam for the side table, and Adam for the adapter."""
    network = weights.inputs
    table = torch.optim.SparseAdam(
        network.tables, learning_rate / COMPACT_TABLE_GAIN, _BETAS, 1e-12
    )
    matrices = network.adapter_in.weight, network.adapter_out.weight
    vectors = [network.mix, network.adapter_in.bias, network.adapter_out.bias]
    groups = [{"params": [m], "lr": learning_rate * _ADAPTER_RATE / m.shape[1]} for m in matrices]
    groups.append({"params": vectors, "lr": learning_rate * _MIX_RATE})
    return table, torch.optim.Adam(groups, betas=_BETAS, eps=1e-12)


def _step(weights: SideWeights, *optimizers: torch.optim.Optimizer) -> None:
    if all(p.grad is None or p.grad.isfinite().all() for p in weights.inputs.parameters()):
        for table in weights.inputs.tables:
            table.grad = table.grad.to_sparse(1) if table.grad is not None else None
        for optimizer in optimizers:
            optimizer.step()
    weights.zero_grad()


@torch.no_grad()
def _unknown_abbreviations(documents: Sequence[str], frozen: FrozenModel) -> list[Term]:
    """Return the abbreviations that `documents` spell out in one sense, and the base can't.

    Both forms must recur across sources, as a mined term must. An abbreviation that is one base
    token, such as "US" or "OR", has a common sense of its own, and is left alone.
    """
    encoder, divisions = BaseEncoder(frozen.view.tokenizer), find_sources(documents)
    found = without_rare_forms(unambiguous_full_forms(documents), documents, divisions)
    found_again = without_rare_forms({short: short for short in found}, documents, divisions)
    shorts = [short for short in found_again if len(encoder.known_ids(short)) > 1]
    # The plural is matched with the singular.
    shorts = [s for s in shorts if not (s.endswith("s") and s[:-1] in found)][:_MAX_ABBREVIATIONS]

    texts = []
    for short in shorts:
        question = encoder.bare.encode(f"{short} stands for").ids
        for form in dict.fromkeys([found[short], found[short].title()]):
            answer = encoder.bare.encode(f"a {form}").ids[len(encoder.bare.encode("a")) :]
            texts.append((torch.tensor(question + answer), len(answer), short))
    known = set()
    for batch in batch_by_length(texts, lambda text: len(text[0]), _BATCH_TOKENS):
        rows = [ids for ids, _, _ in batch]
        nlls = frozen.head.nll(frozen.states_before(rows).final, torch.cat(rows))
        for (_, length, short), nll in zip(batch, nlls.split(list(map(len, rows))), strict=True):
            if nll[-length:].sum() < -math.log(_KNOWN_PROBABILITY):
                known.add(short)
    return [Term(short, full_form=found[short]) for short in shorts if short not in known]
