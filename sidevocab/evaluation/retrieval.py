"""How a pack changes what a sentence encoder finds."""

from collections.abc import Sequence

import torch
from torch import Tensor

from sidevocab.evaluation.passages import select_passages
from sidevocab.evaluation.readouts import Pooling
from sidevocab.evaluation.report import Figure
from sidevocab.evaluation.scorers import ReadoutScorer
from sidevocab.evaluation.scoring import evenly_spaced, percent
from sidevocab.terms import Term
from sidevocab.wrapper import SideVocab

_SEARCHED_PER_PASSAGE = 10
_QUERIES_PER_PASSAGE = 4
_TOP = 5


def retrieval_figures(
    vocab: SideVocab, terms: Sequence[Term], texts: Sequence[str], passages: int
) -> dict[str, Figure]:
    """Search passages of `texts` for bare terms, with the base and with the pack."""
    scorer = ReadoutScorer(vocab)
    pooling = scorer.readout
    assert isinstance(pooling, Pooling)

    def embed(strings: Sequence[str]) -> list[Tensor]:
        return [
            torch.cat([pooling.embed([scorer.states(s, with_pack=with_pack)]) for s in strings])
            for with_pack in (False, True)
        ]

    asked = evenly_spaced(terms, _QUERIES_PER_PASSAGE * passages)
    searched = select_passages(vocab, texts, _SEARCHED_PER_PASSAGE * passages)
    base_queries, own_queries = embed([term.text for term in asked])
    base_passages, own_passages = embed([passage.text for passage in searched])
    top = min(_TOP, len(searched))
    expected = (base_queries @ base_passages.T).topk(top).indices

    def kept(label: str, queries: Tensor, index: Tensor) -> Figure:
        found = (queries @ index.T).topk(top).indices
        hits = int((found[:, :, None] == expected[:, None]).sum())
        label = f"The base's top {top} of {len(searched):,} found, {label} (%)"
        return Figure(label=label, base=100, pack=percent(hits, expected.numel()))

    cosine = round(float((base_queries * own_queries).sum(1).mean()), 4)
    return {
        "bare_terms": Figure(label="Cosine to the base's, bare terms", base=1, pack=cosine),
        "retrieval": kept("new index", own_queries, own_passages),
        "retrieval_old_index": kept("the base's index", own_queries, base_passages),
    }
