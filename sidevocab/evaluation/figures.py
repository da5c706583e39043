"""The figures of a report: token counts, loss, speed, and statistics of generated text."""

import math
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from sidevocab.evaluation.passages import PassageScore
from sidevocab.evaluation.report import Figure
from sidevocab.evaluation.scoring import PairedLoss, evenly_spaced, percent
from sidevocab.model.architectures import start_token_id
from sidevocab.model.view import ModelView, evaluating
from sidevocab.readers.corpus import cut
from sidevocab.tokenization.tokenizer import PackTokenizer
from sidevocab.wrapper import SideVocab

PROMPT_COUNT = 6
"""How many prompts are generated from, for each kind of text."""

_PROMPT_BYTES = 60
_NEW_TOKENS = 40
_NGRAM_SIZE = 6


@dataclass(frozen=True)
class _GenerationStats:
    """Statistics of the text that greedy search wrote.

    Attributes:
        term_share: The percentage of side tokens. The base's text is counted as the pack would
            encode it.
        repetition: The percentage of n-grams of base tokens that came earlier in the same text.
    """

    term_share: float
    repetition: float
    bytes_per_second: float


def token_figures(
    tokenizer: PackTokenizer, base_counts: Counter[int], pack_counts: Counter[int]
) -> dict[str, Figure]:
    """Return the figures that follow from how often each id occurs, without and with the pack."""
    backend = tokenizer.backend_tokenizer
    figures = {"tokens": _with_change("Tokens", base_counts.total(), pack_counts.total())}
    side_ids = [token_id for token_id in pack_counts if token_id >= backend.side_start]
    if side_ids:
        uses = sum(pack_counts[token_id] for token_id in side_ids)
        pieces = sum(
            pack_counts[token_id] * len(backend.base_ids([token_id])) for token_id in side_ids
        )
        figures["per_term"] = _without_change("Tokens per term", pieces / uses, 1)
    unknown = tokenizer.unk_token_id
    figures["unknown"] = _with_change("Unknown tokens", base_counts[unknown], pack_counts[unknown])
    return figures


def passage_figures(
    domain: Sequence[PassageScore], ordinary: Sequence[PassageScore], view: ModelView
) -> dict[str, Figure]:
    """Return the loss on both kinds of text, and the accuracy and speed on the domain's."""
    figures = {}
    for name, scores in {"domain": domain, "ordinary": ordinary}.items():
        if any(score.size for score in scores):
            figures[name] = _loss_figure(name, scores, view)

    if neighbours := sum(score.neighbours for score in domain):
        figures["neighbours"] = _with_change(
            f"Masked loss, {neighbours:,} beside terms",
            sum(score.base.neighbour_nll for score in domain) / neighbours,
            sum(score.pack.neighbour_nll for score in domain) / neighbours,
        )

    terms_asked = sum(score.terms_asked for score in domain)
    if terms_asked:
        figures["cloze"] = _without_change(
            f"Terms guessed, of {terms_asked:,} (%)",
            100 * sum(score.base.terms_guessed for score in domain) / terms_asked,
            100 * sum(score.pack.terms_guessed for score in domain) / terms_asked,
        )

    timed = domain[1:] or domain  # The first pass warms the model up.
    byte_count = sum(len(score.passage.text.encode()) for score in timed)
    figures["reading_speed"] = _with_change(
        "Bytes read a second",
        byte_count / sum(score.base.seconds for score in timed),
        byte_count / sum(score.pack.seconds for score in timed),
    )
    return figures


def generation_figures(
    vocab: SideVocab, domain: Sequence[PassageScore], ordinary: Sequence[PassageScore]
) -> dict[str, Figure]:
    """Have the base and the pack continue the starts of some passages, and compare their text."""
    # The domain's runs are the ones that are timed, so they come once the model is warm.
    base_outside = _generate(vocab, _prompts(ordinary), packs=())
    pack_outside = _generate(vocab, _prompts(ordinary), packs=vocab.active)
    base = _generate(vocab, _prompts(domain), packs=())
    pack = _generate(vocab, _prompts(domain), packs=vocab.active)
    return {
        "writing_speed": _with_change(
            "Bytes written a second", base.bytes_per_second, pack.bytes_per_second
        ),
        "terms_written": _without_change(
            "Terms written, domain (%)", base.term_share, pack.term_share
        ),
        "terms_written_outside": _without_change(
            "Terms written, ordinary (%)", base_outside.term_share, pack_outside.term_share
        ),
        "repetition": _without_change("Repetition (%)", base.repetition, pack.repetition),
    }


def paired_loss(scores: Sequence[PassageScore], *, with_quiet_cost: bool = True) -> PairedLoss:
    """Return both sides' losses on some passages, grouped by their documents."""
    return PairedLoss(
        base=[score.base.nll for score in scores],
        pack=[score.pack.nll - (0 if with_quiet_cost else score.quiet_cost) for score in scores],
        groups=[score.passage.document for score in scores],
    )


def _loss_figure(name: str, scores: Sequence[PassageScore], view: ModelView) -> Figure:
    loss, size = paired_loss(scores), sum(score.size for score in scores)
    base, pack = sum(loss.base) / size, sum(loss.pack) / size
    if view.is_causal:
        measure, base, pack = "Bits per byte", base / math.log(2), pack / math.log(2)
    elif view.head:
        measure = "Masked loss" if view.is_masked else "Nats on the base's output"
    else:
        measure, pack = "Cosine to the base's", 2 - pack
    return Figure(
        label=f"{measure}, {name}",
        base=round(base, 4),
        pack=round(pack, 4),
        change=loss.cost if any(loss.base) else None,
        interval=loss.interval,
    )


def _with_change(label: str, base: float, pack: float) -> Figure:
    digits = 0 if base > 100 else 4
    change = percent(pack - base, base) if base else None
    return Figure(label=label, base=round(base, digits), pack=round(pack, digits), change=change)


def _without_change(label: str, base: float, pack: float) -> Figure:
    return Figure(label=label, base=round(base, 1), pack=round(pack, 1))


def _prompts(scores: Sequence[PassageScore]) -> list[str]:
    chosen = evenly_spaced(scores, PROMPT_COUNT)
    return [next(cut(score.passage.text, _PROMPT_BYTES)) for score in chosen]


def _generate(vocab: SideVocab, prompts: Sequence[str], packs: tuple[str, ...]) -> _GenerationStats:
    tokenizer = vocab.tokenizer
    started = time.perf_counter()
    with vocab.request(prompts, [packs] * len(prompts)) as inputs, evaluating(vocab.model):
        output = vocab.model.generate(
            **inputs,
            min_new_tokens=_NEW_TOKENS,
            max_new_tokens=_NEW_TOKENS,
            do_sample=False,
            num_beams=1,
            repetition_penalty=1.0,
            pad_token_id=start_token_id(tokenizer),
        )
    seconds = time.perf_counter() - started

    rows = output[:, -_NEW_TOKENS:].tolist()
    texts = tokenizer.batch_decode(rows)
    if not packs:
        rows = tokenizer(texts, add_special_tokens=False).input_ids
    is_term = [token_id >= vocab.router.side_start for row in rows for token_id in row]
    # The pack writes more text in as many steps, so both are cut to one length in base tokens.
    base_rows = [row[:_NEW_TOKENS] for row in vocab.expand(rows)]
    return _GenerationStats(
        term_share=100 * sum(is_term) / max(1, len(is_term)),
        repetition=_repetition(base_rows),
        bytes_per_second=len("".join(texts).encode()) / seconds,
    )


def _repetition(rows: Sequence[Sequence[int]]) -> float:
    total = repeated = 0
    for row in rows:
        starts = range(len(row) - _NGRAM_SIZE + 1)
        ngrams = [tuple(row[start : start + _NGRAM_SIZE]) for start in starts]
        total += len(ngrams)
        repeated += len(ngrams) - len(set(ngrams))
    return 100 * repeated / max(1, total)
