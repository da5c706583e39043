"""Reports on single terms: their uses, their cost, and where their rows lie among the base's."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
from einops import einsum
from torch import Tensor
from torch.nn import functional

from sidevocab.evaluation.passages import PassageScore
from sidevocab.evaluation.readouts import readout_of
from sidevocab.evaluation.report import MAX_TERM_NATS, TermReport
from sidevocab.model.view import ModelView
from sidevocab.pack.initializers import Sources, blend
from sidevocab.terms import Term
from sidevocab.wrapper import SideVocab

_NEIGHBOURS = 5
_BATCH_SIZE = 512
_BASE_TOKENS_ON_MAP = 60
_NEAR_SHARE = 0.1  # A term is near a word if at most this share of the base's tokens is nearer.

Point = tuple[float, float]


class _Neighbourhood(NamedTuple):
    nearest_ids: list[int]
    is_near_related: bool | None


def related_row(term: Term, sources: Sources) -> Tensor | None:
    """Return the mean input row (width,) of a term's related words, or else of its own pieces.

    It is None if the base knows none of these.
    """
    listed = blend((sources.row(word), weight) for word, weight in term.related)
    return sources.row(term.text) if listed is None else listed


@torch.no_grad()
def report_terms(
    vocab: SideVocab, counts: Counter[int], scores: Sequence[PassageScore]
) -> tuple[list[TermReport], dict[str, Point]]:
    """Report on each term of the active pack, and map the terms among nearby base tokens.

    Args:
        vocab: A wrapped model with one pack, which is active.
        counts: How often each id occurs in the documents.
        scores: The domain's passages, as they were scored.

    Returns:
        The reports, and the places on the map of the base tokens that are most often nearest.
    """
    view = ModelView(vocab.model, vocab.tokenizer)
    backend = vocab.tokenizer.backend_tokenizer
    sources = Sources(view, backend.base_encoder)
    ids_by_term: dict[Term, list[int]] = defaultdict(list)
    for token_id, (term, _) in backend.active[0].in_use.items():
        ids_by_term[term].append(token_id)
    costs_by_id: dict[int, list[float]] = defaultdict(list)
    for score in scores:
        for use in score.uses:
            costs_by_id[use.token_id].append(use.cost)

    base_size = min(len(view.tokenizer), view.embedding.num_embeddings)
    base_rows = _unit_rows(torch.arange(base_size), sources)
    term_rows = _unit_rows(torch.tensor([ids[0] for ids in ids_by_term.values()]), sources)
    neighbourhoods = _neighbourhoods(list(ids_by_term), term_rows, base_rows, sources)
    times_nearest = Counter(neighbourhood.nearest_ids[0] for neighbourhood in neighbourhoods)
    mapped_ids = [base_id for base_id, _ in times_nearest.most_common(_BASE_TOKENS_ON_MAP)]
    points = _project_to_plane(torch.cat([term_rows, base_rows[mapped_ids]]))

    def token_text(base_id: int) -> str:
        return str(backend.base_encoder.bare.decode([base_id], skip_special_tokens=False)).strip()

    reports, max_cost = [], MAX_TERM_NATS if view.head else readout_of(view).max_harm
    for index, (term, ids) in enumerate(ids_by_term.items()):
        savings = {token_id: len(backend.base_ids([token_id])) - 1 for token_id in ids}
        costs = [cost for token_id in ids for cost in costs_by_id[token_id]]
        report = TermReport(
            text=term.text,
            pieces=savings[ids[0]] + 1,
            uses=sum(counts[token_id] for token_id in ids),
            tokens_saved=sum(counts[token_id] * savings[token_id] for token_id in ids),
            scored_uses=len(costs),
            scored_tokens_saved=sum(
                len(costs_by_id[token_id]) * savings[token_id] for token_id in ids
            ),
            cost=round(sum(costs) / len(costs), 3) if costs else None,
            max_cost=max_cost,
            nearest=[token_text(base_id) for base_id in neighbourhoods[index].nearest_ids],
            is_near_related=neighbourhoods[index].is_near_related,
            place=points[index],
        )
        reports.append(report)
    base_points = dict(zip(map(token_text, mapped_ids), points[len(term_rows) :], strict=True))
    return reports, base_points


def _unit_rows(ids: Tensor, sources: Sources) -> Tensor:
    """Return the input rows of `ids`, centred and of unit length: (ids, width)."""
    return functional.normalize(sources.view.embed(ids) - sources.table_mean, dim=-1)


def _neighbourhoods(
    terms: Sequence[Term], term_rows: Tensor, base_rows: Tensor, sources: Sources
) -> list[_Neighbourhood]:
    neighbourhoods = []
    for start in range(0, len(terms), _BATCH_SIZE):
        batch = slice(start, start + _BATCH_SIZE)
        similarities = einsum(term_rows[batch], base_rows, "term width, base width -> term base")
        nearest_ids = similarities.topk(min(_NEIGHBOURS, len(base_rows))).indices.tolist()
        for index, (term, row) in enumerate(zip(terms[batch], term_rows[batch], strict=True)):
            is_near = _is_near_related(term, row, similarities[index], sources)
            neighbourhoods.append(_Neighbourhood(nearest_ids[index], is_near))
    return neighbourhoods


def _is_near_related(
    term: Term, row: Tensor, base_similarities: Tensor, sources: Sources
) -> bool | None:
    related = None if term.control else related_row(term, sources)
    if related is None:
        return None
    similarity = functional.cosine_similarity(row, related - sources.table_mean, dim=0)
    nearer_tokens = int((base_similarities > similarity).sum())
    return nearer_tokens <= _NEAR_SHARE * len(base_similarities)


def _project_to_plane(rows: Tensor) -> list[Point]:
    """Project `rows` (count, width) onto their first two principal components."""
    centred = (rows - rows.mean(0)).cpu()
    axes = torch.linalg.eigh(centred.T @ centred).eigenvectors[:, -2:]  # The largest comes last.
    return [(round(x, 3), round(y, 3)) for y, x in (centred @ axes).tolist()]
