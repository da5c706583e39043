"""Removing, moving or retraining the terms that a report found poor."""

import os
from collections.abc import Iterator
from typing import Unpack, get_args

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from sidevocab.building.build import build
from sidevocab.config import BuildConfig, BuildOptions
from sidevocab.errors import SideVocabError
from sidevocab.evaluation.figures import related_embedding
from sidevocab.evaluation.report import MendMethod, Report
from sidevocab.model.view import ModelView
from sidevocab.pack import Pack, history
from sidevocab.pack import merged_terms as merging
from sidevocab.pack.initializers import Initializer, Sources
from sidevocab.pack.weights import Part
from sidevocab.readers.documents import Documents
from sidevocab.terms import Term
from sidevocab.tokenization.base_encoder import BaseEncoder

_PULL_FRACTION = 0.5
_LBFGS_ITERATIONS = 100


class RetrainOptions(BuildOptions, total=False):
    """The keyword arguments of `build` that `mend` passes on when it retrains."""

    config: BuildConfig | None
    ordinary: Documents | None
    initializer: Initializer
    decomposition: str | os.PathLike[str] | None
    state_file: str | os.PathLike[str] | None
    progress: bool


def mend(
    model: PreTrainedModel | None,
    tokenizer: PreTrainedTokenizerBase | None,
    pack: Pack,
    report: Report,
    how: MendMethod,
    documents: Documents | None = None,
    **options: Unpack[RetrainOptions],
) -> Pack:
    """Return a new version of a pack, in which `report.poor_terms` are dealt with.

    Pulled and retrained terms get new ids, and all others keep theirs. `Pack.rollback` undoes it.

    >>> report = sidevocab.evaluate(model, tokenizer, pack, new_documents)
    >>> pack = sidevocab.mend(model, tokenizer, pack, report, "retrain", documents)

    Args:
        model: The pack's own base, and not a fine-tune of it. Pruning needs none.
        tokenizer: The base's tokenizer. Pruning needs none.
        pack: The pack to mend.
        report: What `evaluate` returned for this version of the pack.
        how: `"prune"` removes the poor terms. `"pull"` moves their input embeddings half-way to
            their related words, and leaves their output embeddings. `"retrain"` trains them anew
            beside the rest of the pack, apart from control terms.
        documents: The corpus to retrain on. Without it, they train on synthetic text.
        **options: For retraining, the keyword arguments of `build` other than `terms` and
            `extend`. `merge_terms` is implied, unless the pack leaves its terms in base tokens by
            default. The other methods ignore them.

    Returns:
        The mended pack, or `pack` itself if it has no term to mend.

    Raises:
        SideVocabError: If `how` is unknown, the report is of another pack or version, or pruning
            would leave no term. Retraining also raises what `build` does.
        WrongBaseError: If the model isn't the pack's base.
    """
    if how not in get_args(MendMethod):
        raise SideVocabError(f"how is 'prune', 'pull' or 'retrain', not {how!r}.")
    if not (isinstance(pack, Pack) and isinstance(report, Report)):
        raise SideVocabError(
            "Pass mend a Pack and a Report, as from_pretrained and load give them."
        )
    if report.pack_digest != pack.digest:
        raise SideVocabError("The report is of another pack or version. Evaluate this one first.")

    poor_texts = set(report.poor_terms)
    poor_terms = [term for term in pack.terms if term.text in poor_texts and not term.meaning]
    if how == "retrain":  # The base can't teach a control term.
        poor_terms = [term for term in poor_terms if not term.control and term.base_id is None]
    if not poor_terms:
        return pack
    if how == "prune" and len(poor_terms) == len(pack.terms):
        raise SideVocabError("Every term scores badly, so none would be left. Retrain them.")

    pruned = history.without(pack, poor_terms)
    if how == "prune":
        return pruned
    if how == "retrain":
        if not merging.could_merge(pack):
            options["merge_terms"] = True
        return build(model, tokenizer, documents, terms=poor_terms, extend=pruned, **options)
    view = ModelView(model, tokenizer)
    pack.manifest.base.check(view)
    sources = Sources(view, BaseEncoder(view.tokenizer))
    return Pack.merge([pruned, *_pulled_packs(pack, poor_terms, sources)])


def _pulled_packs(pack: Pack, poor_terms: list[Term], sources: Sources) -> Iterator[Pack]:
    """Yield a pack for each version that added poor terms, so that they keep its record."""
    poor_identities = {id(term) for term in poor_terms}  # Merged packs can hold equal terms.
    tuned_terms = {i for v in pack.versions if v.change == "tuned" for i in range(*v.terms)}
    for version, part in history.additions(pack):
        indices = [index for index, term in enumerate(part.terms) if id(term) in poor_identities]
        if not indices:
            continue
        pulled = _pull_embeddings(part.only(indices), pack, sources)
        addition = history.addition(
            [], pulled.terms, initializer="pulled", table=part.table, training=version.training
        )
        manifest = pack.manifest.model_copy(update={"versions": (addition,)})
        new = Pack(manifest, (pulled,))
        yield history.tuned(new, new.parts) if version.terms[0] in tuned_terms else new


def _pull_embeddings(part: Part, pack: Pack, sources: Sources) -> Part:
    """Refit the input network alone, so that the terms are still generated as they were."""
    weights = part.weights(pack.manifest.base)
    subwords = weights.subword_views(part.terms, sources.view.embed, anchored=False)
    all_forms = torch.arange(len(subwords))
    targets = weights.input_embeddings(subwords, all_forms).detach()
    for index, term in enumerate(part.terms):
        related = related_embedding(term, sources)
        if related is not None:
            is_own_form = subwords.terms == index
            targets[is_own_form] = targets[is_own_form].lerp(related.cpu(), _PULL_FRACTION)

    optimizer = torch.optim.LBFGS(
        weights.inputs.parameters(),
        lr=1,
        max_iter=_LBFGS_ITERATIONS,
        history_size=10,
        line_search_fn="strong_wolfe",
    )

    def closure() -> Tensor:
        optimizer.zero_grad()
        errors = weights.input_embeddings(subwords, all_forms) - targets
        loss = (errors / weights.embedding_spread).square().sum()
        loss.backward()
        return loss.detach()

    optimizer.step(closure)
    return Part.of(part.terms, part.table, weights.state_dict())
