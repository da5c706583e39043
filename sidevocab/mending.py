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
from sidevocab.initializers.sources import Sources, blend
from sidevocab.pack import Pack
from sidevocab.terms import Term
from sidevocab.wrapper import wrap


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
    if {term.text for term in report.terms} != {term.text for term in pack.terms}:
        raise SideVocabError("The report is of another pack or version. Evaluate this one first.")
    texts = set(report.poor_terms)
    if not (poor := [term for term in pack.terms if term.text in texts]):
        return pack
    rest = pack.remove_terms(poor)
    if how == "prune":
        return rest
    if how == "retrain":
        return build(model, tokenizer, documents, terms=poor, extend=rest, **options)

    rows = _present_rows(model, tokenizer, pack, texts)

    def half_way(term: Term, sources: Sources) -> Tensor | None:
        return blend([(rows[term.text], 1), (related_row(term, sources), 1)])

    return Pack.merge([rest, Pack.from_terms(model, tokenizer, poor, initializer=half_way)])


def _present_rows(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, pack: Pack, texts: set[str]
) -> dict[str, Tensor]:
    vocab = wrap(model, tokenizer)
    try:
        vocab.load(pack)
        in_use = reversed(vocab.tokenizer.backend_tokenizer.active[0].in_use.items())
        slots = {term.text: i - vocab.router.side_start for i, (term, _) in in_use}
        return {text: torch.clone(vocab.router.inputs[slots[text]]) for text in texts}
    finally:
        vocab.unwrap()
