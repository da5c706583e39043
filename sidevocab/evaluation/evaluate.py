"""Evaluating a pack: every figure is measured for the base too, on the same text."""

import math
from collections.abc import Sequence

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from sidevocab.errors import SideVocabError
from sidevocab.evaluation import checks, fidelity, figures
from sidevocab.evaluation.losses import (
    LONG_PASSAGE_BYTES,
    Passage,
    PassageScore,
    cloze_trials,
    score_passages,
)
from sidevocab.evaluation.meaning import report_meanings
from sidevocab.evaluation.predictor import WrappedPredictor
from sidevocab.evaluation.report import Check, Figure, Report
from sidevocab.evaluation.stats import evenly_spaced, rate_of
from sidevocab.evaluation.synthetic import sample_continuations, sample_out_of_domain
from sidevocab.loading import temporary_pack, unwrapped
from sidevocab.model.view import ModelView
from sidevocab.pack import Pack, history
from sidevocab.pack.manifest import Fidelity
from sidevocab.progress import announce, track
from sidevocab.readers.corpus import cut, sample_documents
from sidevocab.readers.documents import Documents
from sidevocab.readers.sources import source_numbers
from sidevocab.tokenization.decoding import compare_tokens

# `evaluate` has checked the base already. Phrases are measured even on a token classifier.
_AS_CHECKED = {"allow_other_weights": True, "merge_terms": True, "phrases": True}
_SAMPLE_COUNT = 3
_MAX_PASSAGE_TOKENS = 256
_MAX_SENTENCE_TOKENS = 64  # One embedding of a longer text would hide what a term does to it.

# How the size of each measure follows from `passages`.
_PASSAGES_PER_SLOW_CASE = 8  # For long passages, and for prompts that time speculative decoding.
_RECALL_PROMPTS_PER_PASSAGE = 3
_SEARCHED_PER_PASSAGE = 50
_INDEXED_PER_PASSAGE = 10
_QUERIES_PER_PASSAGE = 4


@torch.no_grad()
def evaluate(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    pack: Pack,
    documents: Documents | None = None,
    *,
    ordinary: Documents | None = None,
    passages: int = 48,
    merge_terms: bool | None = None,
    allow_other_weights: bool = False,
    progress: bool = True,
) -> Report:
    """Measure a pack beside its base, and run the release checks. The model is left as it was.

    >>> report = sidevocab.evaluate(model, tokenizer, pack, documents, ordinary=news)
    >>> report.passed, report.figures["domain"].change
    (True, -0.6)

    Args:
        model: The pack's base, of any kind that `build` takes. If it is wrapped, the packs that it
            has loaded play no part.
        tokenizer: The base's tokenizer.
        pack: The pack to evaluate.
        documents: Text from the domain that the pack wasn't built from. Tokens are counted on
            all of it, or on a sample of 16 MB. A pack that only teaches meanings needs none.
        ordinary: Out-of-domain text. Without it, a causal or masked base generates some, and other
            models have no such check.
        passages: How many passages of each kind of text the model reads. Each has at most 256
            tokens. The numbers of long passages, quotes and terms to ask for follow from it.
        merge_terms: As in `SideVocab.load`.
        allow_other_weights: Whether to accept a fine-tune of the pack's base.
        progress: Whether to show progress on standard error.

    Returns:
        The report. A failed check raises nothing, so look at `report.passed`.

    Raises:
        UnsupportedModelError: If the model is of a kind that `build` doesn't take.
        WrongBaseError: If the pack was built for another model.
        CorpusError: If the text is empty or can't be read.
        SideVocabError: If an argument is invalid or missing, or the model's loss isn't finite.
    """
    model = unwrapped(model, tokenizer)
    view = ModelView(model, tokenizer)
    view.check_is_a_text_model()
    if not (isinstance(pack, Pack) and isinstance(passages, int) and passages > 0):
        raise SideVocabError("Pass evaluate a Pack, and a positive number of passages.")
    texts = [] if documents is None else sample_documents(documents)
    pack.manifest.base.check(view, allow_other_weights=allow_other_weights)
    report = Report(title=str(pack), pack_digest=pack.digest, checks=[])
    pack = pack.as_loaded(merge_terms)
    taught = [term for term in pack.terms if term.meaning]
    if not (texts or (taught and len(taught) == len(pack.terms))):
        raise SideVocabError("Give text from the domain. Only meanings can be checked without it.")
    if not (pack.terms or view.is_causal):
        raise SideVocabError("This pack only speeds up generation. Evaluate it on a causal model.")
    if pack.terms and not (finite := checks.finite_weights(pack, view)).passed:
        return _extended(report, {}, [finite])

    if len(taught) < len(pack.terms):
        defined = [term for term in pack.all_terms if term.meaning]
        tokens = history.without(pack, defined) if taught else pack
        evaluation = _TokenEvaluation(view, tokens, texts, ordinary, passages, progress)
        with temporary_pack(model, tokenizer, tokens, **_AS_CHECKED) as vocab:
            report = evaluation.run(WrappedPredictor(vocab), report)
    if taught:
        announce("Checking meanings", show=progress)
        with temporary_pack(model, tokenizer, pack, drafting=False, **_AS_CHECKED) as vocab:
            figure, check, unlearned = report_meanings(vocab, taught, passages)
            uses = [f"({term.text}) {term.text}" for term in taught]
            round_trip = checks.round_trip(vocab.tokenizer, texts + uses).check
        others = [other for other in report.checks if other.label != round_trip.label]
        update = {
            "figures": {"meanings": figure} | report.figures,
            "checks": [check, round_trip, *others],
            "unlearned": unlearned,
        }
        report = report.model_copy(update=update)
    if view.is_causal and texts:
        announce("Timing speculative decoding", show=progress)
        prompts = evenly_spaced(texts, max(1, passages // _PASSAGES_PER_SLOW_CASE))
        with temporary_pack(model, tokenizer, pack, exact=True, allow_other_weights=True) as vocab:
            speed, same_text = figures.measure_drafting(vocab, prompts)
        report = _extended(report, {"drafting_speed": speed}, [same_text])
    return report


def _extended(report: Report, new_figures: dict[str, Figure], new_checks: list[Check]) -> Report:
    update = {"figures": report.figures | new_figures, "checks": report.checks + new_checks}
    return report.model_copy(update=update)


class _TokenEvaluation:
    """Measures the terms that are single tokens. Make it before the model is wrapped."""

    def __init__(
        self,
        view: ModelView,
        pack: Pack,
        texts: Sequence[str],
        ordinary: Documents | None,
        passages: int,
        show: bool,
    ) -> None:
        self._view, self._pack, self._texts = view, pack, texts
        self._count, self._show = passages, show
        self._plain_logits = checks.sample_logits(view, pack)
        self._is_synthetic = ordinary is None and (view.is_causal or view.is_masked)
        self._ordinary = [] if ordinary is None else sample_documents(ordinary)
        self._continuations: list[str] = []
        count = max(figures.PROMPT_COUNT, passages // 2)
        if self._is_synthetic:
            self._ordinary = sample_out_of_domain(view, texts, count, show=show)
        if view.is_causal and not pack.read_only:
            self._continuations = sample_continuations(view, texts, count, show=show)

    def run(self, predictor: WrappedPredictor, report: Report) -> Report:
        """Return `report` with the figures, checks and terms of the loaded pack."""
        view, pack, vocab, count = self._view, self._pack, predictor.vocab, self._count
        round_trip = checks.round_trip(vocab.tokenizer, self._texts)
        domain = self._domain_passages(predictor)
        ordinary = _passages(predictor, self._ordinary, count)

        # The domain's passes are the ones that are timed, so they come after the warm-up.
        outside = self._score(predictor, ordinary, "Scoring out-of-domain text")
        before = dict(predictor.seconds)
        inside = self._score(predictor, domain, "Scoring in-domain text")
        size = sum(len(passage.text.encode()) for passage in domain)
        speeds = [size / (total - before[side]) for side, total in predictor.seconds.items()]
        scores = {"domain": inside, "ordinary": outside}
        if view.is_causal:
            parts = list(cut(" ".join(self._texts), LONG_PASSAGE_BYTES))
            chosen = evenly_spaced(parts, max(1, count // _PASSAGES_PER_SLOW_CASE))
            long = [Passage(text, number) for number, text in enumerate(chosen)]
            scores["long"] = self._score(predictor, long, "Scoring long passages")

        guesses = [guess for score in inside for guess in score.guesses]
        cloze = rate_of(cloze_trials(predictor, domain) if view.is_masked else guesses)
        found = figures.token_figures(
            vocab.tokenizer, round_trip.base_counts, round_trip.pack_counts
        )
        found |= figures.loss_figures(scores, view) | figures.rate_figures({"cloze": cloze})
        found["reading_speed"] = figures.with_change("Bytes read a second", *speeds)
        budget = checks.BudgetChecks(pack, predictor, scores)
        budget_checks = budget.domain()
        if view.is_causal:
            announce("Copying, recalling and generating", show=self._show)
            rates = self._fidelity(predictor)
            found |= figures.rate_figures(
                {"copied": rates.copied, "recalled": rates.recalled, "terms_sampled": rates.written}
            )
            found |= figures.generation_figures(vocab, domain, ordinary)
            budget_checks += budget.fidelity(rates)
        elif not view.head:
            queries = evenly_spaced(pack.terms, _QUERIES_PER_PASSAGE * count)
            indexed = _passages(predictor, self._texts, _INDEXED_PER_PASSAGE * count)
            found |= figures.retrieval_figures(predictor, queries, indexed)

        uses = [use for score in inside for use in score.uses]
        rise = sum(score.pack_loss - score.base_loss for score in inside)
        terms, landmarks = figures.report_terms(vocab, round_trip.pack_counts, uses)
        return Report(
            title=report.title,
            pack_digest=report.pack_digest,
            figures=found,
            checks=[
                round_trip.check,
                checks.finite_weights(pack, view),
                checks.base_unchanged(self._plain_logits, checks.sample_logits(view, pack)),
                *budget_checks,
                *budget.ordinary(is_synthetic=self._is_synthetic),
                *checks.near_related_words(terms),
            ],
            terms=terms,
            nats_elsewhere=round(rise - sum(use.cost for use in uses), 2),
            landmarks=landmarks,
            samples=[
                [(span.base_tokens, span.term) for span in compare_tokens(vocab.tokenizer, text)]
                for text, _, _ in evenly_spaced(domain, _SAMPLE_COUNT)
            ],
            curves=pack.manifest.training.curves if pack.manifest.training else {},
        )

    def _domain_passages(self, predictor: WrappedPredictor) -> list[Passage]:
        if not self._view.head:
            # A passage with no term has the base's own embedding, and would only dilute the figure.
            encoder = predictor.encoder
            searched = _passages(predictor, self._texts, _SEARCHED_PER_PASSAGE * self._count)
            if with_terms := [p for p in searched if encoder.count_terms(encoder.encode(p.text))]:
                return evenly_spaced(with_terms, self._count)
        return _passages(predictor, self._texts, self._count)

    def _score(
        self, predictor: WrappedPredictor, passages: Sequence[Passage], label: str
    ) -> list[PassageScore]:
        scores = []
        with track(label, len(passages), show=self._show and bool(passages)) as advance:
            for passage in passages:
                predictor.base_scores.clear()  # A cached score would count as no time.
                scores += score_passages(predictor, [passage])
                advance(1)
        return scores

    def _fidelity(self, predictor: WrappedPredictor) -> Fidelity:
        prompts = _RECALL_PROMPTS_PER_PASSAGE * self._count
        return Fidelity(
            copied=rate_of(fidelity.copying_trials(predictor, self._texts, self._count)),
            recalled=fidelity.measure_recall(predictor.vocab, self._pack.terms, prompts),
            written=rate_of(fidelity.term_rate_trials(predictor, self._continuations)),
        )


def _passages(predictor: WrappedPredictor, texts: Sequence[str], count: int) -> list[Passage]:
    """Return up to `count` passages from all over `texts`, each short enough for the model."""
    view = predictor.view
    most = _MAX_PASSAGE_TOKENS if view.is_causal or view.is_masked else _MAX_SENTENCE_TOKENS
    most = min(most, (view.context_length or 2 * most) // 2)
    tokenizers = view.tokenizer, predictor.vocab.tokenizer

    def split_to_fit(text: str) -> list[str]:
        length = max(len(tokenizer.encode(text, verbose=False)) for tokenizer in tokenizers)
        if length <= most or len(text) == 1:
            return [text]
        part_bytes = math.ceil(len(text.encode()) / math.ceil(length / most))
        return [piece for part in cut(text, part_bytes) for piece in split_to_fit(part)]

    numbered = list(zip(texts, source_numbers(texts), strict=True)) if texts else []
    chosen = evenly_spaced(numbered, count)
    passages = [Passage(part, document) for text, document in chosen for part in split_to_fit(text)]
    return evenly_spaced(passages, count)
