"""Each term on its own: its uses, its cost, and where its row lies among the base's."""

from collections import Counter, defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from sidevocab.evaluation.passages import Reading
from sidevocab.evaluation.report import TermReport
from sidevocab.host.view import ModelView
from sidevocab.initializers.sources import Sources, blend
from sidevocab.terms import Term
from sidevocab.wrapper import SideVocab

_NEAREST = 5
_TERMS_AT_ONCE = 512
_LANDMARKS = 60
_NEAR_SHARE = 0.1  # A term is near a word if at most this share of the base's tokens is nearer.

Place = tuple[float, float]


def related_row(term: Term, sources: Sources) -> Tensor | None:
    """Of the words that were listed for it, or else of its own pieces."""
    listed = blend((sources.row(word), weight) for word, weight in term.related)
    return sources.row(term.text) if listed is None else listed


@torch.no_grad()
def examine_terms(
    vocab: SideVocab, counts: Counter[int], readings: Sequence[Reading]
) -> tuple[list[TermReport], dict[str, Place]]:
    """`counts` has the uses of each id. Also gives some base tokens' places on the terms' map."""
    view, backend = ModelView(vocab.model, vocab.tokenizer), vocab.tokenizer.backend_tokenizer
    sources, ids_of, costs = (
        Sources(view, backend.base_encoder),
        defaultdict(list),
        defaultdict(list),
    )
    for token_id, (term, _) in backend.active[0].in_use.items():
        ids_of[term].append(token_id)
    for use in (use for reading in readings for use in reading.uses):
        costs[use.token_id].append(use.nats)

    def direction(rows: Tensor) -> Tensor:
        return functional.normalize(rows - sources.table_mean, dim=-1)

    size = min(len(view.tokenizer), view.embedding.num_embeddings)
    table = direction(view.embed(torch.arange(size)))
    rows = direction(view.embed(torch.tensor([ids[0] for ids in ids_of.values()])))
    nearest, is_near = _neighbourhoods(list(ids_of), rows, table, sources)
    landmarks = [i for i, _ in Counter(each[0] for each in nearest).most_common(_LANDMARKS)]
    places = _flattened(torch.cat([rows, table[landmarks]]))
    names = backend.base_encoder.bare.decode_batch([[i] for i in range(size)], False)

    reports = []
    for index, (term, ids) in enumerate(ids_of.items()):
        saved = {token_id: len(backend.base_ids([token_id])) - 1 for token_id in ids}
        nats = [each for token_id in ids for each in costs[token_id]]
        report = TermReport(
            text=term.text,
            pieces=saved[ids[0]] + 1,
            uses=sum(counts[token_id] for token_id in ids),
            tokens_saved=sum(counts[token_id] * saved[token_id] for token_id in ids),
            scored_uses=len(nats),
            scored_tokens_saved=sum(len(costs[token_id]) * saved[token_id] for token_id in ids),
            cost=round(sum(nats) / len(nats), 2) if nats else None,
            nearest=[names[token_id].strip() for token_id in nearest[index]],
            is_near_related=is_near[index],
            place=places[index],
        )
        reports.append(report)
    return reports, {
        names[i].strip(): at for i, at in zip(landmarks, places[len(rows) :], strict=True)
    }


def _neighbourhoods(
    terms: Sequence[Term], rows: Tensor, table: Tensor, sources: Sources
) -> tuple[list[list[int]], list[bool | None]]:
    """By term: its nearest base ids, and whether it is near its related words, if it has any."""
    nearest: list[list[int]] = []
    is_near: list[bool | None] = []
    for first in range(0, len(terms), _TERMS_AT_ONCE):
        part = slice(first, first + _TERMS_AT_ONCE)
        cosines = rows[part] @ table.T
        nearest += cosines.topk(min(_NEAREST, len(table))).indices.tolist()
        for term, row, own in zip(terms[part], rows[part], cosines, strict=True):
            related = None if term.control else related_row(term, sources)
            if related is None:
                is_near.append(None)
                continue
            cosine = functional.cosine_similarity(row, related - sources.table_mean, dim=0)
            is_near.append(int((own > cosine).sum()) <= _NEAR_SHARE * len(own))
    return nearest, is_near


def _flattened(rows: Tensor) -> list[Place]:
    """Along their two principal components."""
    centred = (rows - rows.mean(0)).cpu()
    axes = torch.linalg.eigh(centred.T @ centred).eigenvectors[:, -2:]
    return [(round(x, 3), round(y, 3)) for y, x in (centred @ axes).tolist()]
