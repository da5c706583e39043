"""Evaluating a pack: every figure is measured for the base too, on the same text."""

from collections.abc import Sequence

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from sidevocab.data.corpus import Documents, sample_documents
from sidevocab.errors import SideVocabError, UnsupportedModelError
from sidevocab.evaluation import checks
from sidevocab.evaluation.figures import (
    PROMPT_COUNT,
    generation_figures,
    passage_figures,
    token_figures,
)
from sidevocab.evaluation.passages import (
    PassageScore,
    PassageScorer,
    evenly_spaced,
    select_passages,
)
from sidevocab.evaluation.report import Report
from sidevocab.evaluation.terms import report_terms
from sidevocab.host.view import ModelView
from sidevocab.pack import Pack
from sidevocab.progress import announce, track
from sidevocab.teacher.frozen import FrozenModel
from sidevocab.teacher.synthetic import write_ordinary
from sidevocab.tokenization.decoding import compare_tokens
from sidevocab.wrapper import SideVocab, temporary_pack, unwrapped

_SAMPLE_COUNT = 3


@torch.no_grad()
def evaluate(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    pack: Pack,
    documents: Documents,
    *,
    ordinary: Documents | None = None,
    passages: int = 48,
    allow_other_weights: bool = False,
    progress: bool = True,
) -> Report:
    """Measure a pack beside its base, and run the release checks. The model is left as it was.

    >>> report = sidevocab.evaluate(model, tokenizer, pack, documents, ordinary=news)
    >>> report.passed, report.figures["domain"].change
    (True, -0.6)

    Args:
        model: The pack's base, as a causal or a masked language model. If it is wrapped, the
            packs that it has loaded play no part.
        tokenizer: The base's tokenizer.
        pack: The pack to evaluate.
        documents: Text from the domain that the pack wasn't built from. Tokens are counted on
            all of it, or on a sample of 16 MB.
        ordinary: Text from outside the domain. Without it, a causal base writes some, and for a
            masked base that check is skipped.
        passages: How many passages of each kind of text the model reads. Each has at most 256
            tokens.
        allow_other_weights: Whether to accept a fine-tune of the pack's base.
        progress: Whether to show progress on standard error.

    Returns:
        The report. A failed check raises nothing, so look at `report.passed`.

    Raises:
        UnsupportedModelError: If the model is neither a causal nor a masked language model.
        WrongBaseError: If the pack was built for another model.
        CorpusError: If the text is empty or can't be read.
        SideVocabError: If `pack` or `passages` is invalid, the model's loss isn't finite, or the
            base can't write the ordinary text that wasn't given.
    """
    model = unwrapped(model, tokenizer)
    view = ModelView(model, tokenizer)
    if not (view.is_causal or (view.is_masked and tokenizer.mask_token)):
        raise UnsupportedModelError(
            "eval needs a causal or a masked language model, with its head."
        )
    if not (isinstance(pack, Pack) and isinstance(passages, int) and passages > 0):
        raise SideVocabError("Pass evaluate a Pack, and a positive number of passages.")
    domain_texts = sample_documents(documents)
    pack.manifest.base.check(view, allow_other_weights=allow_other_weights)
    finite_rows = checks.finite_rows(pack, view)
    if not finite_rows.passed:
        return Report(title=str(pack), pack_digest=pack.digest, checks=[finite_rows])

    ordinary_texts = [] if ordinary is None else sample_documents(ordinary)
    is_synthetic = ordinary is None and view.is_causal
    if is_synthetic:
        count = max(PROMPT_COUNT, passages // 2)
        ordinary_texts = _synthetic_ordinary_text(view, domain_texts, count, show=progress)

    with temporary_pack(model, tokenizer, pack, allow_other_weights=allow_other_weights) as vocab:
        round_trip = checks.round_trip(vocab.tokenizer, domain_texts)
        domain_scores = _score(vocab, domain_texts, passages, is_ordinary=False, show=progress)
        ordinary_scores = _score(vocab, ordinary_texts, passages, is_ordinary=True, show=progress)

        figures = token_figures(vocab.tokenizer, round_trip.base_counts, round_trip.pack_counts)
        figures |= passage_figures(domain_scores, ordinary_scores, is_causal=view.is_causal)
        if view.is_causal:
            announce("Writing with both", show=progress)
            figures |= generation_figures(vocab, domain_scores, ordinary_scores)

        terms, base_points = report_terms(vocab, round_trip.pack_counts, domain_scores)
        samples = [
            _spans(vocab, score.passage.text)
            for score in evenly_spaced(domain_scores, _SAMPLE_COUNT)
        ]
        wrapped_logits = checks.sample_logits(view)

    training = pack.manifest.training
    return Report(
        title=str(pack),
        pack_digest=pack.digest,
        figures=figures,
        checks=[
            round_trip.check,
            finite_rows,
            checks.base_unchanged(checks.sample_logits(view), wrapped_logits),
            checks.ordinary_cost(figures.get("ordinary"), is_synthetic=is_synthetic),
            checks.near_related_words(terms),
        ],
        terms=terms,
        nats_elsewhere=round(sum(score.unattributed_cost for score in domain_scores), 2),
        landmarks=base_points,
        samples=samples,
        curves=training.curves if training else {},
    )


def _synthetic_ordinary_text(
    view: ModelView, domain_texts: Sequence[str], count: int, *, show: bool
) -> list[str]:
    try:
        frozen = FrozenModel(view, view.model.dtype)
    except UnsupportedModelError as error:
        raise SideVocabError(
            "This base can't write ordinary text as it is loaded. Give some with --ordinary."
        ) from error
    return write_ordinary(frozen, domain_texts, count, show=show)


def _score(
    vocab: SideVocab, texts: Sequence[str], count: int, *, is_ordinary: bool, show: bool
) -> list[PassageScore]:
    if not texts:
        return []
    scorer = PassageScorer(vocab)
    passages = select_passages(vocab, texts, count)
    label = "Reading ordinary text" if is_ordinary else "Reading the domain's text"
    scores = []
    with track(label, len(passages), show=show) as advance:
        for passage in passages:
            scores.append(scorer.score(passage, is_ordinary=is_ordinary))
            advance(1)
    return scores


def _spans(vocab: SideVocab, text: str) -> list[tuple[list[str], str | None]]:
    return [(span.base_tokens, span.term) for span in compare_tokens(vocab.tokenizer, text)]
