"""The figures of a report: token counts, losses, retrieval, speed, generated text, single terms."""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

from sidevocab.evaluation.inference import generate_ids
from sidevocab.evaluation.losses import Passage, PassageScore, TermUse, neighbour_loss, run_examples
from sidevocab.evaluation.predictor import WrappedPredictor
from sidevocab.evaluation.readouts import Pooling
from sidevocab.evaluation.report import MAX_TERM_NATS, Check, Figure, TermReport
from sidevocab.evaluation.stats import PairedLoss, evenly_spaced, percent
from sidevocab.model.architectures import start_token_id
from sidevocab.model.drafter import TEMPERATURE
from sidevocab.model.nearest import centred_directions
from sidevocab.model.view import ModelView, same_draws
from sidevocab.pack.initializers import Sources, blend
from sidevocab.pack.manifest import Rate
from sidevocab.readers.corpus import cut
from sidevocab.terms import Term
from sidevocab.tokenization.tokenizer import PackTokenizer
from sidevocab.wrapper import SideVocab

PROMPT_COUNT = 6
"""How many prompts are generated from, for each kind of text."""

_PROMPT_BYTES = 60
_NEW_TOKENS = 40
_NGRAM_SIZE = 6
_TOP_RESULTS = 5

_DRAFTING_PROMPT_TOKENS = 128
_SAMPLED_TOKENS = 64
_GREEDY_TOKENS = 32
_TIE_STEPS = 4  # How many of the dtype's smallest steps two logits may differ by, and be a tie.
_SMALLEST_TIE = 1e-3

_MAX_TERM_COSINE_DROP = 0.1
_NEIGHBOURS = 5
_BATCH_SIZE = 512
_BASE_TOKENS_ON_MAP = 60
_NEAR_SHARE = 0.1  # A term is near a word if at most this share of the base's tokens is nearer.

Point = tuple[float, float]


def token_figures(
    tokenizer: PackTokenizer, base_counts: Counter[int], pack_counts: Counter[int]
) -> dict[str, Figure]:
    """Return the figures that follow from how often each id occurs, without and with the pack."""
    backend, unknown = tokenizer.backend_tokenizer, tokenizer.unk_token_id
    figures = {"tokens": with_change("Tokens", base_counts.total(), pack_counts.total())}
    if uses := {i: count for i, count in pack_counts.items() if i >= backend.side_start}:
        subwords = sum(count * len(backend.base_ids([i])) for i, count in uses.items())
        figures["per_term"] = _without_change("Tokens per term", subwords / sum(uses.values()), 1)
    figures["unknown"] = with_change("Unknown tokens", base_counts[unknown], pack_counts[unknown])
    return figures


def loss_figures(scores: dict[str, list[PassageScore]], view: ModelView) -> dict[str, Figure]:
    """Return the loss on each kind of text that has `scores`, and on masks beside terms."""
    names = {"domain": "domain", "ordinary": "out-of-domain", "long": "long passages"}
    figures = {
        kind: loss_figure(own, view, names[kind])
        for kind, own in scores.items()
        if any(score.size for score in own)
    }
    if (beside := neighbour_loss(scores["domain"])).masked_tokens:
        label = f"Masked loss, {beside.masked_tokens:,} beside terms"
        figures["neighbours"] = with_change(label, beside.base_loss, beside.pack_loss)
    return figures


def loss_figure(
    scores: Sequence[PassageScore], view: ModelView, name: str, *, untrained_is_free: bool = False
) -> Figure:
    """Return the mean loss on some passages, with a bootstrap interval over their documents.

    With `untrained_is_free`, the rise from the low logits of untrained terms isn't counted.
    """
    loss = PairedLoss(
        base=[score.base_loss for score in scores],
        pack=[score.pack_loss - untrained_is_free * score.untrained_cost for score in scores],
        groups=[score.passage.document for score in scores],
    )
    size = sum(score.size for score in scores) or 1
    base, pack = sum(loss.base) / size, sum(loss.pack) / size
    if view.is_causal:
        measure, base, pack = "Bits per byte", base / math.log(2), pack / math.log(2)
    elif view.head:
        measure = "Masked loss" if view.is_masked else "Loss on the base's output"
    else:
        measure, pack = "Cosine to the base's embedding", 2 - pack
    return Figure(
        label=f"{measure}, {name}",
        base=round(base, 4),
        pack=round(pack, 4),
        change=loss.cost if any(loss.base) else None,
        interval=loss.interval,
    )


def rate_figures(rates: dict[str, Rate]) -> dict[str, Figure]:
    """Return a figure for each of the named `rates` that had any trials."""
    labels = {
        "cloze": "Terms predicted, of {:,} (%)",
        "copied": "Terms copied, of {:,} (%)",
        "recalled": "Terms recalled, of {:,} (%)",
        "terms_sampled": "Terms sampled, of {:,} tokens (%)",
    }
    return {
        name: Figure(label=labels[name].format(rate.trials), base=rate.base, pack=rate.pack)
        for name, rate in rates.items()
        if rate.trials
    }


def retrieval_figures(
    predictor: WrappedPredictor, terms: Sequence[Term], passages: Sequence[Passage]
) -> dict[str, Figure]:
    """Search `passages` for bare terms, and compare the pack's results with the base's."""
    encoder, pooling = predictor.encoder, Pooling(predictor.view)

    def embed(texts: Sequence[str]) -> Tensor:
        examples = [encoder.example(encoder.encode(text)) for text in texts]
        return torch.stack([pooling.embed(pair) for pair in run_examples(predictor, examples)], 1)

    base_queries, own_queries = embed([term.text for term in terms])
    base_index, own_index = embed([passage.text for passage in passages])
    top = min(_TOP_RESULTS, len(passages))
    expected = (base_queries @ base_index.T).topk(top).indices

    def kept(index: Tensor, name: str) -> Figure:
        found = (own_queries @ index.T).topk(top).indices
        hits = int((found[:, :, None] == expected[:, None]).sum())
        label = f"The base's top {top} of {len(passages):,} found, {name} (%)"
        return Figure(label=label, base=100, pack=percent(hits, expected.numel()))

    cosine = round(float((base_queries * own_queries).sum(1).mean()), 4)
    label = "Cosine to the base's embedding, bare terms"
    return {
        "bare_terms": Figure(label=label, base=1, pack=cosine),
        "retrieval": kept(own_index, "new index"),
        "retrieval_old_index": kept(base_index, "the base's index"),
    }


def generation_figures(
    vocab: SideVocab, domain: Sequence[Passage], ordinary: Sequence[Passage]
) -> dict[str, Figure]:
    """Continue the starts of some passages without and with the pack, and compare the texts."""
    # The domain's runs are the ones that are timed, so they come after the warm-up.
    base_outside, pack_outside, base, pack = (
        _generate(vocab, passages, packs)
        for passages in (ordinary, domain)
        for packs in ((), vocab.active)
    )
    return {
        "writing_speed": with_change("Bytes generated a second", base.speed, pack.speed),
        "terms_written": _without_change("Terms generated, domain (%)", base.terms, pack.terms),
        "terms_written_outside": _without_change(
            "Terms generated, out-of-domain (%)", base_outside.terms, pack_outside.terms
        ),
        "repetition": _without_change("Repetition (%)", base.repetition, pack.repetition),
    }


def measure_drafting(vocab: SideVocab, texts: Sequence[str]) -> tuple[Figure, Check]:
    """Continue the openings of `texts` without and with speculative decoding, in turn.

    Returns:
        The speeds of sampling, since greedy text loops and is too easy to draft; and whether the
        greedy texts are the same.
    """
    view, start = ModelView(vocab.model, vocab.tokenizer), start_token_id(vocab.tokenizer)
    room = (view.context_length or 2 * _DRAFTING_PROMPT_TOKENS) // 2
    sampled, greedy = min(_SAMPLED_TOKENS, room), min(_GREEDY_TOKENS, room)
    encoded = view.tokenizer(texts, truncation=True, max_length=min(_DRAFTING_PROMPT_TOKENS, room))
    prompts, sides = [ids or [start] for ids in encoded.input_ids], ((), vocab.active)

    def generate(packs: Sequence[str], prompt: list[int], tokens: int, **options: object) -> Tensor:
        options |= {"min_new_tokens": tokens, "max_new_tokens": tokens}
        with vocab.using(*packs):
            return generate_ids(vocab.model, [prompt], start, **options)[0].cpu()

    # Greedy search goes first, as the warm-up for the timed runs.
    pairs = [[generate(side, ids, greedy) for side in sides] for ids in prompts]
    same = sum(torch.equal(*pair) for pair in pairs)
    ties = sum(_differ_at_a_tie(view, *pair) for pair in pairs if not torch.equal(*pair))
    detail = f"{same} of {len(pairs)} greedy texts" + (f", and {ties} up to a tie" if ties else "")
    check = Check(
        label="Drafted text is the base's", passed=same + ties == len(pairs), detail=detail
    )

    seconds = [0.0, 0.0]
    with same_draws():
        for ids in prompts:
            for index, side in enumerate(sides):
                started = time.perf_counter()
                generate(side, ids, sampled, do_sample=True, temperature=TEMPERATURE)
                seconds[index] += time.perf_counter() - started
    base, pack = (len(prompts) * sampled / total for total in seconds)
    return with_change("Tokens sampled a second, exact", base, pack, digits=1), check


@torch.no_grad()
def report_terms(
    vocab: SideVocab, counts: Counter[int], uses: Sequence[TermUse]
) -> tuple[list[TermReport], dict[str, Point]]:
    """Report on each term of the active pack, and project it and nearby base tokens to 2D.

    Args:
        vocab: A wrapped model with one pack, which is active.
        counts: How often each id occurs in the documents.
        uses: The uses of terms in the passages that were scored.

    Returns:
        The reports, and the 2D positions of the base tokens that are most often nearest.
    """
    view, backend = ModelView(vocab.model, vocab.tokenizer), vocab.tokenizer.backend_tokenizer
    sources = Sources(view, backend.base_encoder)
    ids_by_term: dict[Term, list[int]] = defaultdict(list)
    for token_id, (term, _) in backend.active[0].in_use.items():
        ids_by_term[term].append(token_id)
    costs_by_id: dict[int, list[float]] = defaultdict(list)
    for token_id, cost in uses:
        costs_by_id[token_id].append(cost)

    def directions(embeddings: Tensor) -> Tensor:
        return centred_directions(embeddings, sources.table_mean)

    base_size = min(len(view.tokenizer), view.embedding.num_embeddings)
    base = directions(view.embed(torch.arange(base_size)))
    own = directions(view.embed(torch.tensor([ids[0] for ids in ids_by_term.values()])))
    similarities = chain.from_iterable(batch @ base.T for batch in own.split(_BATCH_SIZE))
    nearest, is_near = [], []
    for term, direction, to_base in zip(ids_by_term, own, similarities, strict=True):
        nearest.append(to_base.topk(min(_NEIGHBOURS, base_size)).indices.tolist())
        related = None if term.control else related_embedding(term, sources)
        nearer = None if related is None else (to_base > direction @ directions(related)).sum()
        is_near.append(None if nearer is None else int(nearer) <= _NEAR_SHARE * base_size)
    mapped = [i for i, _ in Counter(ids[0] for ids in nearest).most_common(_BASE_TOKENS_ON_MAP)]
    points = _project_to_plane(torch.cat([own, base[mapped]]))

    def token_text(base_id: int) -> str:
        return str(backend.base_encoder.bare.decode([base_id], skip_special_tokens=False)).strip()

    reports, max_cost = [], max_term_cost(view)
    for index, (term, ids) in enumerate(ids_by_term.items()):
        savings = {i: len(backend.base_ids([i])) - 1 for i in ids}
        costs = [cost for i in ids for cost in costs_by_id[i]]
        report = TermReport(
            text=term.text,
            pieces=savings[ids[0]] + 1,
            uses=sum(counts[i] for i in ids),
            tokens_saved=sum(counts[i] * savings[i] for i in ids),
            scored_uses=len(costs),
            scored_tokens_saved=sum(len(costs_by_id[i]) * savings[i] for i in ids),
            cost=round(sum(costs) / len(costs), 3) if costs else None,
            max_cost=max_cost,
            nearest=list(map(token_text, nearest[index])),
            is_near_related=is_near[index],
            place=points[index],
        )
        reports.append(report)
    return reports, dict(zip(map(token_text, mapped), points[len(own) :], strict=True))


def max_term_cost(view: ModelView) -> float:
    """Return the most that one use of a term should add to the loss, in that loss's units."""
    return MAX_TERM_NATS if view.head else _MAX_TERM_COSINE_DROP


def related_embedding(term: Term, sources: Sources) -> Tensor | None:
    """Return the mean embedding (width,) of a term's related words, or else of its own subwords.

    It is None if the base knows none of these.
    """
    listed = blend((sources.row(word), weight) for word, weight in term.related)
    return sources.row(term.text) if listed is None else listed


def with_change(label: str, base: float, pack: float, *, digits: int = 4) -> Figure:
    """Return a figure with the pack's relative change. One over 100 is a whole number."""
    digits = 0 if base > 100 else digits
    change = percent(pack - base, base) if base else None
    return Figure(label=label, base=round(base, digits), pack=round(pack, digits), change=change)


def _without_change(label: str, base: float, pack: float) -> Figure:
    return Figure(label=label, base=round(base, 1), pack=round(pack, 1))


class _Generated(NamedTuple):
    """Statistics of the text that greedy search gave.

    Attributes:
        terms: The percentage of side ids. The base's text is counted as the pack would encode it.
        repetition: The percentage of n-grams of base tokens that came earlier in the same text.
        speed: In bytes a second.
    """

    terms: float
    repetition: float
    speed: float


def _generate(vocab: SideVocab, passages: Sequence[Passage], packs: tuple[str, ...]) -> _Generated:
    tokenizer, chosen = vocab.tokenizer, evenly_spaced(passages, PROMPT_COUNT)
    prompts = [next(cut(passage.text, _PROMPT_BYTES)) for passage in chosen]
    lengths = {"min_new_tokens": _NEW_TOKENS, "max_new_tokens": _NEW_TOKENS}
    started = time.perf_counter()
    with vocab.using(*packs):
        encoded = tokenizer(prompts).input_ids
        output = generate_ids(vocab.model, encoded, start_token_id(tokenizer), **lengths)
    seconds = time.perf_counter() - started

    rows = output[:, -_NEW_TOKENS:].tolist()
    texts = tokenizer.batch_decode(rows)
    if not packs:
        rows = tokenizer(texts, add_special_tokens=False).input_ids
    is_term = [token_id >= vocab.router.side_start for row in rows for token_id in row]
    # The pack generates more text in as many steps, so both are cut to one length in base tokens.
    ngrams = [
        (index, *row[start : start + _NGRAM_SIZE])
        for index, row in enumerate(vocab.expand(rows))
        for start in range(len(row[:_NEW_TOKENS]) - _NGRAM_SIZE + 1)
    ]
    return _Generated(
        terms=percent(sum(is_term), len(is_term)),
        repetition=percent(len(ngrams) - len(set(ngrams)), len(ngrams)),
        speed=len("".join(texts).encode()) / seconds,
    )


def _differ_at_a_tie(view: ModelView, first: Tensor, second: Tensor) -> bool:
    """Return whether, where two texts first differ, their tokens' logits tie within rounding."""
    position = int((first != second).nonzero()[0])
    logits = view.run(first[None, :position]).logits[0, -1].float()
    gap = (logits[first[position]] - logits[second[position]]).abs()
    rounding = _TIE_STEPS * torch.finfo(view.model.dtype).eps * logits.abs().max()
    return bool(gap <= rounding.clamp(min=_SMALLEST_TIE))


def _project_to_plane(vectors: Tensor) -> list[Point]:
    """Project `vectors` (count, width) onto their first two principal components."""
    centred = (vectors - vectors.mean(0)).cpu()
    axes = torch.linalg.eigh(centred.T @ centred).eigenvectors[:, -2:]  # The largest comes last.
    return [(round(x, 3), round(y, 3)) for y, x in (centred @ axes).tolist()]
