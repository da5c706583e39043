"""Dealing with the terms that a report found poor, in ways that can be rolled back."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from sidevocab.building import build
from sidevocab.errors import SideVocabError
from sidevocab.evaluation.report import Report
from sidevocab.evaluation.terms import related_row
from sidevocab.host.view import ModelView
from sidevocab.initializers.sources import Sources
from sidevocab.pack import Pack, history
from sidevocab.pack.part import Part
from sidevocab.terms import Term
from sidevocab.tokenization.base_encoder import BaseEncoder

_FITTING_STEPS = 100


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
    if not poor:
        return pack
    if how == "prune" and len(poor) == len(pack.terms):
        raise SideVocabError("Every term scores badly, so none would be left. Retrain them.")
    rest = Pack(*history.without(pack.contents, poor))
    if how == "prune":
        return rest
    if how == "retrain":
        return build(model, tokenizer, documents, terms=poor, extend=rest, **options)
    view = ModelView(model, tokenizer)
    pack.manifest.base.check(view)
    return Pack.merge([rest, *_pulled(pack, poor, Sources(view, BaseEncoder(view.tokenizer)))])


def _pulled(pack: Pack, poor: list[Term], sources: Sources) -> Iterator[Pack]:
    """A pack for each version that added some of `poor`, so that they keep its record."""
    wanted = set(map(id, poor))
    for version, part in history.additions(pack.contents):
        if indices := [index for index, term in enumerate(part.terms) if id(term) in wanted]:
            moved = _half_way(part.only(indices), pack, sources)
            notes = {"initializer": "pulled", "table": part.table, "training": version.training}
            versions = (history.addition([], moved.terms, **notes),)
            new = history.Contents(
                pack.manifest.model_copy(update={"versions": versions}), (moved,)
            )
            is_tuned = not version.training and part.terms[indices[0]] in pack.trained_terms
            yield Pack(*(history.tuned(new, new.parts) if is_tuned else new))


def _half_way(part: Part, pack: Pack, sources: Sources) -> Part:
    """Refit the input network alone, so that the terms are written as they were."""
    weights = part.weights(pack.manifest.base)
    pieces = weights.pieces(part.terms, sources.view.embed, anchored=False)
    forms = torch.arange(len(pieces))
    targets = weights.input_rows(pieces, forms).detach()
    for index, term in enumerate(part.terms):
        if (related := related_row(term, sources)) is not None:
            own = pieces.terms == index
            targets[own] = targets[own].lerp(related.cpu(), 0.5)

    optimizer = torch.optim.LBFGS(
        weights.inputs.parameters(),
        1,
        _FITTING_STEPS,
        history_size=10,
        line_search_fn="strong_wolfe",
    )

    def misfit() -> Tensor:
        optimizer.zero_grad()
        gaps = (weights.input_rows(pieces, forms) - targets) / weights.embedding_spread
        loss = gaps.square().sum()
        loss.backward()
        return loss.detach()

    optimizer.step(misfit)
    return Part.of(part.terms, part.table, weights.state_dict())
