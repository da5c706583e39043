"""Evaluating a pack: every figure is measured for the base too, on the same text."""

from collections.abc import Sequence

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from sidevocab.borrowing import temporary_pack, unwrapped
from sidevocab.errors import SideVocabError, UnsupportedModelError
from sidevocab.evaluation import budget, checks
from sidevocab.evaluation.drafting import measure_drafting
from sidevocab.evaluation.figures import (
    PROMPT_COUNT,
    generation_figures,
    passage_figures,
    token_figures,
)
from sidevocab.evaluation.frozen import FrozenModel
from sidevocab.evaluation.meaning import report_meanings
from sidevocab.evaluation.passages import PassageScore, select_passages
from sidevocab.evaluation.predictor import WrappedPredictor
from sidevocab.evaluation.recall import measure_recall
from sidevocab.evaluation.report import Report
from sidevocab.evaluation.retrieval import retrieval_figures
from sidevocab.evaluation.scorers import scorer_for
from sidevocab.evaluation.scoring import evenly_spaced
from sidevocab.evaluation.synthetic import write_continuations, write_ordinary
from sidevocab.evaluation.terms import report_terms
from sidevocab.model.view import ModelView
from sidevocab.pack import Pack, history
from sidevocab.progress import announce, track
from sidevocab.readers.corpus import sample_documents
from sidevocab.readers.documents import Documents
from sidevocab.tokenization.decoding import compare_tokens
from sidevocab.wrapper import SideVocab

# The base has been checked, and phrases are measured on a tagger too.
_AS_CHECKED = {"allow_other_weights": True, "merge_terms": True, "phrases": True}
_SAMPLE_COUNT = 3
_RECALL_PROMPTS_PER_PASSAGE = 3
_SEARCHED_PER_PASSAGE = 50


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
        ordinary: Text from outside the domain. Without it, a causal or masked base writes some,
            and others have no such check.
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
        SideVocabError: If an argument is invalid or missing, the model's loss isn't finite, or the
            base can't write the ordinary text that wasn't given.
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
    if pack.terms and not (finite_rows := checks.finite_rows(pack, view)).passed:
        return report.model_copy(update={"checks": [finite_rows]})

    if len(taught) < len(pack.terms):
        defined = [term for term in pack.all_terms if term.meaning]
        tokens = Pack(*history.without(pack.contents, defined)) if taught else pack
        report = _evaluate_tokens(
            report, model, tokenizer, tokens, texts, ordinary, passages, progress
        )
    if taught:
        announce("Checking meanings", show=progress)
        with temporary_pack(model, tokenizer, pack, drafting=False, **_AS_CHECKED) as vocab:
            figure, check, unlearned = report_meanings(vocab, taught, passages)
            uses = [f"({term.text}) {term.text}" for term in taught]
            round_trip = checks.round_trip(vocab.tokenizer, texts + uses).check
        others = [other for other in report.checks if other.label != round_trip.label]
        figures = {"meanings": figure} | report.figures
        update = {
            "figures": figures,
            "checks": [check, round_trip, *others],
            "unlearned": unlearned,
        }
        report = report.model_copy(update=update)
    if view.is_causal and texts:
        announce("Drafting", show=progress)
        with temporary_pack(model, tokenizer, pack, exact=True, allow_other_weights=True) as vocab:
            speed, same_text = measure_drafting(vocab, texts, passages)
        figures = report.figures | {"drafting_speed": speed}
        report = report.model_copy(
            update={"figures": figures, "checks": [*report.checks, same_text]}
        )
    return report


def _evaluate_tokens(
    report: Report,
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    pack: Pack,
    domain_texts: Sequence[str],
    ordinary: Documents | None,
    passages: int,
    progress: bool,
) -> Report:
    """Return a report, named as `report` is, on a pack whose terms are single tokens."""
    view = ModelView(model, tokenizer)
    ordinary_texts = [] if ordinary is None else sample_documents(ordinary)
    is_synthetic = ordinary is None and (view.is_causal or view.is_masked)
    writer = _writer(view, is_needed=is_synthetic) if view.is_causal or is_synthetic else None
    count, continuations = max(PROMPT_COUNT, passages // 2), []
    if writer and is_synthetic:
        ordinary_texts = write_ordinary(writer, domain_texts, count, show=progress)
    if writer and view.is_causal and not pack.read_only:
        continuations = write_continuations(writer, domain_texts, count, show=progress)

    with temporary_pack(model, tokenizer, pack, **_AS_CHECKED) as vocab:
        round_trip = checks.round_trip(vocab.tokenizer, domain_texts)
        domain_scores = _score(vocab, domain_texts, passages, is_ordinary=False, show=progress)
        ordinary_scores = _score(vocab, ordinary_texts, passages, is_ordinary=True, show=progress)

        figures = token_figures(vocab.tokenizer, round_trip.base_counts, round_trip.pack_counts)
        figures |= passage_figures(domain_scores, ordinary_scores, view)
        budget_checks = budget.domain_checks(pack, domain_scores)
        if not view.head:
            figures |= retrieval_figures(vocab, pack.terms, domain_texts, passages)
        if view.is_causal:
            announce("Reading long passages, copying and recalling", show=progress)
            predictor = WrappedPredictor(vocab)
            long = budget.long_figure(predictor, domain_texts, passages)
            recalled = measure_recall(vocab, pack.terms, _RECALL_PROMPTS_PER_PASSAGE * passages)
            rates = budget.fidelity_rates(
                predictor, recalled, domain_texts, continuations, passages
            )
            figures |= {"long": long} | budget.fidelity_figures(rates)
            budget_checks += budget.fidelity_checks(pack, domain_scores, long, rates)
            announce("Writing with both", show=progress)
            figures |= generation_figures(vocab, domain_scores, ordinary_scores)

        terms, base_points = report_terms(vocab, round_trip.pack_counts, domain_scores)
        samples = [
            _spans(vocab, score.passage.text)
            for score in evenly_spaced(domain_scores, _SAMPLE_COUNT)
        ]
        wrapped_logits = checks.sample_logits(view, pack)

    training = pack.manifest.training
    return Report(
        title=report.title,
        pack_digest=report.pack_digest,
        figures=figures,
        checks=[
            round_trip.check,
            checks.finite_rows(pack, view),
            checks.base_unchanged(checks.sample_logits(view, pack), wrapped_logits),
            *budget_checks,
            *budget.ordinary_checks(pack, ordinary_scores, is_synthetic=is_synthetic),
            *checks.near_related_words(terms),
        ],
        terms=terms,
        nats_elsewhere=round(sum(score.unattributed_cost for score in domain_scores), 2),
        landmarks=base_points,
        samples=samples,
        curves=training.curves if training else {},
    )


def _writer(view: ModelView, *, is_needed: bool) -> FrozenModel | None:
    """Return the base as it writes text, or None if it can't and ordinary text was given."""
    try:
        return FrozenModel(view, view.model.dtype)
    except UnsupportedModelError as error:
        if is_needed:
            raise SideVocabError(
                "This base can't write ordinary text as it is loaded. Give some with --ordinary."
            ) from error
        return None


def _score(
    vocab: SideVocab, texts: Sequence[str], count: int, *, is_ordinary: bool, show: bool
) -> list[PassageScore]:
    if not texts:
        return []
    scorer = scorer_for(vocab)
    passages = select_passages(vocab, texts, count)
    if not (is_ordinary or ModelView(vocab.model, vocab.tokenizer).head):
        # A passage with no term has the base's own embedding, and would only dilute the figure.
        searched = select_passages(vocab, texts, _SEARCHED_PER_PASSAGE * count)
        passages = (
            evenly_spaced([found for found in searched if found.term_uses], count) or passages
        )
    label = "Reading ordinary text" if is_ordinary else "Reading the domain's text"
    scores = []
    with track(label, len(passages), show=show) as advance:
        for passage in passages:
            scores.append(scorer.score(passage))
            advance(1)
    return scores


def _spans(vocab: SideVocab, text: str) -> list[tuple[list[str], str | None]]:
    return [(span.base_tokens, span.term) for span in compare_tokens(vocab.tokenizer, text)]
