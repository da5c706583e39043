"""Should this pack ship? Everything that is measured has the base beside it."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from sidevocab.data.corpus import cut, sample_documents, source_numbers
from sidevocab.errors import SideVocabError, UnsupportedModelError
from sidevocab.evaluation import checks
from sidevocab.evaluation.generation import Writing
from sidevocab.evaluation.passages import Passage, Reader, Reading, cost_interval
from sidevocab.evaluation.report import Figure, Report
from sidevocab.evaluation.terms import examine_terms
from sidevocab.host.view import ModelView
from sidevocab.pack import Pack
from sidevocab.progress import announce, track
from sidevocab.teacher.frozen import FrozenModel
from sidevocab.teacher.synthetic import write_ordinary
from sidevocab.tokenization.decoding import compare_tokens
from sidevocab.wrapper import SideVocab, temporary_pack, unwrapped

_PASSAGE_TOKENS = 256
_OPENINGS = 6
_OPENING_CHARACTERS = 60
_SAMPLES = 3


@torch.no_grad()
def evaluate(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    pack: Pack,
    documents: Iterable[Any],
    *,
    ordinary: Iterable[Any] | None = None,
    passages: int = 48,
    allow_other_weights: bool = False,
    progress: bool = True,
) -> Report:
    """Measure a pack on text that it wasn't built from. The model is left as it was.

    Tokens are counted on all of `documents`, and the model reads `passages` of them. Without
    `ordinary` text, a causal base writes some.

    >>> report = sidevocab.evaluate(model, tokenizer, pack, documents, ordinary=news)
    >>> report.passed, report.figures["domain"].change
    (True, -0.6)
    """
    model = unwrapped(model, tokenizer)
    view = ModelView(model, tokenizer)
    if not (view.is_causal or (view.is_masked and tokenizer.mask_token)):
        raise UnsupportedModelError(
            "eval needs a causal or a masked language model, with its head."
        )
    if not (isinstance(pack, Pack) and isinstance(passages, int) and passages > 0):
        raise SideVocabError("Pass evaluate a Pack, and a positive number of passages.")
    texts = sample_documents(documents)
    pack.manifest.base.check(view, allow_other_weights=allow_other_weights)
    title, finite = str(pack), checks.finite_rows(pack, view)
    if not finite.passed:
        return Report(title=title, pack_digest=pack.digest, checks=[finite])
    others = [] if ordinary is None else sample_documents(ordinary)
    if is_written := not others and view.is_causal:
        others = _written(view, texts, max(_OPENINGS, passages // 2), show=progress)
    with temporary_pack(model, tokenizer, pack, allow_other_weights=allow_other_weights) as vocab:
        counts, figures, round_trip = checks.count_tokens(vocab, texts)
        domain = _read(vocab, texts, passages, is_ordinary=False, show=progress)
        outside = _read(vocab, others, passages, is_ordinary=True, show=progress)
        figures |= _reading_figures(domain, outside, view)
        if view.is_causal:
            announce("Writing with both", show=progress)
            figures |= _writing_figures(vocab, domain, outside)
        terms, landmarks = examine_terms(vocab, counts, domain)
        samples = [
            [(each.base_tokens, each.term) for each in compare_tokens(vocab.tokenizer, text)]
            for text in (reading.passage.text for reading in _evenly(domain, _SAMPLES))
        ]
        wrapped_logits = checks.probe(view)
    training = pack.manifest.training
    return Report(
        title=title,
        pack_digest=pack.digest,
        figures=figures,
        checks=[
            round_trip,
            finite,
            checks.base_unchanged(checks.probe(view), wrapped_logits),
            checks.ordinary_cost(figures.get("ordinary"), is_written=is_written),
            checks.near_related_words(terms),
        ],
        terms=terms,
        nats_elsewhere=round(sum(reading.nats_elsewhere for reading in domain), 2),
        landmarks=landmarks,
        samples=samples,
        curves=training.curves if training else {},
    )


def _written(view: ModelView, texts: Sequence[str], count: int, *, show: bool) -> list[str]:
    try:
        frozen = FrozenModel(view, view.model.dtype)
    except UnsupportedModelError as error:
        raise SideVocabError(
            "This base can't write ordinary text as it is loaded. Give some with --ordinary."
        ) from error
    return write_ordinary(frozen, texts, count, show=show)


def _read(
    vocab: SideVocab, texts: Sequence[str], count: int, *, is_ordinary: bool, show: bool
) -> list[Reading]:
    """`count` passages, evenly spaced."""
    if not texts:
        return []
    base, reader = vocab.tokenizer.base_tokenizer, Reader(vocab)
    limit = min(_PASSAGE_TOKENS, (ModelView(vocab.model, base).context_length or 512) // 2)

    def fitting(text: str) -> list[str]:
        length = max(len(each.encode(text, verbose=False)) for each in (base, vocab.tokenizer))
        if length <= limit or len(text) == 1:
            return [text]
        size = math.ceil(len(text.encode()) / math.ceil(length / limit))
        return [part for each in cut(text, size) for part in fitting(each)]

    sources = list(zip(texts, source_numbers(texts), strict=True))
    found = [
        Passage(part, source) for text, source in _evenly(sources, count) for part in fitting(text)
    ]
    chosen, readings = _evenly(found, count), []
    label = "Reading ordinary text" if is_ordinary else "Reading the domain's text"
    with track(label, len(chosen), show=show) as advance:
        for passage in chosen:
            readings.append(reader.read(passage, is_ordinary=is_ordinary))
            advance(1)
    return readings


def _reading_figures(
    domain: list[Reading], outside: list[Reading], view: ModelView
) -> dict[str, Figure]:
    measure, unit = ("Bits per byte", math.log(2)) if view.is_causal else ("Masked loss", 1)
    figures = {}
    for name, readings in {"domain": domain, "ordinary": outside}.items():
        if scored := sum(reading.scored for reading in readings):
            nats = (
                sum(side) / scored / unit for side in zip(*(r.nats for r in readings), strict=True)
            )
            figures[name] = Figure.relative(
                f"{measure}, {name}", *nats, interval=cost_interval(readings)
            )
    if guesses := [guess for reading in domain for guess in reading.guesses]:
        right = (100 * sum(side) / len(guesses) for side in zip(*guesses, strict=True))
        figures["cloze"] = Figure.plain(f"Terms guessed, of {len(guesses):,} (%)", *right)
    timed = domain[1:] or domain  # The first pass warms the model up.
    size = sum(len(reading.passage.text.encode()) for reading in timed)
    speeds = (
        size / sum(side) for side in zip(*(reading.seconds for reading in timed), strict=True)
    )
    return figures | {"reading_speed": Figure.relative("Bytes read a second", *speeds)}


def _writing_figures(
    vocab: SideVocab, domain: list[Reading], outside: list[Reading]
) -> dict[str, Figure]:
    def openings(readings: list[Reading]) -> list[str]:
        starts = _evenly([reading.passage.text for reading in readings], _OPENINGS)
        return [next(cut(text, _OPENING_CHARACTERS)) for text in starts]

    off, on = (  # The runs that are timed come second, once the model is warm.
        [Writing.of(vocab, prompts, packs) for packs in ((), vocab.active)]
        for prompts in (openings(outside), openings(domain))
    )
    return {
        "writing_speed": Figure.relative(
            "Bytes written a second", *(w.bytes_per_second for w in on)
        ),
        "terms_written": Figure.plain("Terms written, domain (%)", *(w.term_share for w in on)),
        "terms_written_outside": Figure.plain(
            "Terms written, ordinary (%)", *(w.term_share for w in off)
        ),
        "repetition": Figure.plain("Repetition (%)", *(w.repetition for w in on)),
    }


def _evenly(items: Sequence[Any], count: int) -> list[Any]:
    count = min(count, len(items))
    return [items[index * len(items) // count] for index in range(count)]
