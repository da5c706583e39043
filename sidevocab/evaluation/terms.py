"""Reports on single terms: their uses, their loss, and their embeddings' nearest base tokens."""

from collections import Counter, defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from sidevocab.evaluation.losses import TermUse
from sidevocab.evaluation.report import MAX_TERM_NATS, TermReport
from sidevocab.model.nearest import centred_directions
from sidevocab.model.view import ModelView
from sidevocab.pack.initializers import Sources, blend
from sidevocab.terms import Term
from sidevocab.wrapper import SideVocab

_MAX_TERM_COSINE_DROP = 0.1
_NEIGHBOURS = 5
_BATCH_SIZE = 512
_BASE_TOKENS_ON_MAP = 60
_NEAR_SHARE = 0.1  # A term is near a word if at most this share of the base's tokens is nearer.

Point = tuple[float, float]


def max_term_cost(view: ModelView) -> float:
    """Return the most that one use of a term should add to the loss, in that loss's units."""
    return MAX_TERM_NATS if view.head else _MAX_TERM_COSINE_DROP


def related_row(term: Term, sources: Sources) -> Tensor | None:
    """Return the mean embedding (width,) of a term's related words, or else of its own subwords.

    It is None if the base knows none of these.
    """
    listed = blend((sources.row(word), weight) for word, weight in term.related)
    return sources.row(term.text) if listed is None else listed


@torch.no_grad()
def report_terms(
    vocab: SideVocab, counts: Counter[int], uses: Sequence[TermUse]
) -> tuple[list[TermReport], dict[str, Point]]:
    """Report on each term of the active pack, and map the terms among nearby base tokens.

    Args:
        vocab: A wrapped model with one pack, which is active.
        counts: How often each id occurs in the documents.
        uses: The uses of terms in the passages that were scored.

    Returns:
        The reports, and the places on the map of the base tokens that are most often nearest.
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
    similarities = (row for batch in own.split(_BATCH_SIZE) for row in batch @ base.T)
    nearest, is_near = [], []
    for term, direction, to_base in zip(ids_by_term, own, similarities, strict=True):
        nearest.append(to_base.topk(min(_NEIGHBOURS, base_size)).indices.tolist())
        related = None if term.control else related_row(term, sources)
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


def _project_to_plane(vectors: Tensor) -> list[Point]:
    """Project `vectors` (count, width) onto their first two principal components."""
    centred = (vectors - vectors.mean(0)).cpu()
    axes = torch.linalg.eigh(centred.T @ centred).eigenvectors[:, -2:]  # The largest comes last.
    return [(round(x, 3), round(y, 3)) for y, x in (centred @ axes).tolist()]
