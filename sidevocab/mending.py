"""Dealing with the terms that a report found poor, in ways that can be rolled back."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from sidevocab.building import build
from sidevocab.errors import SideVocabError
from sidevocab.evaluation.report import Report
from sidevocab.evaluation.terms import related_row
from sidevocab.host.anatomy import Host
from sidevocab.initializers.sources import Sources, blend
from sidevocab.pack import Pack
from sidevocab.terms import Term


def mend(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    pack: Pack,
    report: Report,
    how: str,
    documents: Iterable[Any] | None = None,
    **options: Any,
) -> Pack:
    """The pack with `report.poor_terms` dealt with. Those that stay get new ids.

    `how` is "prune" to remove them, "pull" to move their rows half-way to their related words, or
    "retrain" to train them anew on `documents`, with the `options` of `build`.
    """
    if how not in ("prune", "pull", "retrain"):
        raise SideVocabError(f"how is 'prune', 'pull' or 'retrain', not {how!r}.")
    if not (isinstance(pack, Pack) and isinstance(report, Report)):
        raise SideVocabError(
            "Pass mend a Pack and a Report, as from_pretrained and load give them."
        )
    if report.pack_digest != pack.digest:
        raise SideVocabError("The report is of another pack or version. Evaluate this one first.")
    texts = set(report.poor_terms)
    poor = [t for t in pack.terms if t.text in texts and not (t.control and how == "retrain")]
    if len(poor) == len(pack.terms):
        raise SideVocabError("Every term scores badly. Build the pack anew, on more text.")
    if not poor:
        return pack
    rest = pack.remove_terms(poor)
    if how == "retrain":
        return build(model, tokenizer, documents, terms=poor, extend=rest, **options)
    return rest if how == "prune" else Pack.merge([rest, _pulled(model, tokenizer, pack, poor)])


@torch.no_grad()
def _pulled(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, pack: Pack, poor: list[Term]
) -> Pack:
    host = Host(model, tokenizer)
    rows = pack.rows(host).inputs
    slots = {term.text: pack.slots(term) for term in poor}

    def half_way(term: Term, sources: Sources) -> Tensor | None:
        return blend([(rows[slots[term.text][0]], 1), (related_row(term, sources), 1)])

    pulled = Pack.from_terms(model, tokenizer, poor, initializer=half_way)
    if not pack.trained:
        return pulled
    # With its bias, each term is still written about as often as it was.
    bias = torch.cat([part.stored["bias"] for part in pack.parts])
    ((weights, _),) = pulled.unpack(host)
    means = [bias[slots[term.text]].mean() for term in pulled.terms for _ in term.forms]
    weights.bias.copy_(torch.stack(means))
    return pulled.with_weights([weights])
