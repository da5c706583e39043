"""Giving side ids and initial weights to listed terms, without training them."""

import math
import os
from collections.abc import Sequence
from dataclasses import replace

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from sidevocab.config import Table
from sidevocab.model.view import ModelView
from sidevocab.model.weights import SideWeights, nearest_cluster
from sidevocab.pack import history
from sidevocab.pack.account import AccountEntry, spell_listed, warn_of_surprises
from sidevocab.pack.fingerprint import BaseFingerprint
from sidevocab.pack.initializers.mixture import Mixture, start_for
from sidevocab.pack.initializers.sources import Sources
from sidevocab.pack.manifest import Manifest
from sidevocab.pack.part import Part
from sidevocab.readers.corpus import sample_documents
from sidevocab.readers.documents import Documents
from sidevocab.readers.term_lists import Terms
from sidevocab.terms import Term, count_forms, has_base_rows
from sidevocab.tokenization.base_encoder import BaseEncoder

_UNTRAINED_PROBABILITY = 1e-5  # The most that all untrained side ids take together.
_MAX_COMPACT_TERMS = 64


def gather_sources(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    documents: Documents | None,
    decomposition: str | os.PathLike[str] | None,
) -> Sources:
    """Collect what initialisers draw on, from the arguments of `Pack.from_terms`."""
    view = ModelView(model, tokenizer)
    sample = [] if documents is None else sample_documents(documents)
    return Sources(view, BaseEncoder(view.tokenizer), sample, decomposition)


def spell(terms: Terms, sources: Sources) -> tuple[list[Term], tuple[AccountEntry, ...]]:
    """Return the listed terms with their forms, and the account of all."""
    rows = sources.view.token_count
    spelled, account = spell_listed(terms, sources.base_encoder, (), sources.documents, rows)
    warn_of_surprises(account)
    return spelled, account


def new_contents(
    terms: Sequence[Term], mixture: Mixture | None, sources: Sources, table: Table
) -> history.Contents:
    """Make the contents of an untrained pack. The arguments are as for `initial_weights`."""
    compact = table == "full" and len(terms) <= _MAX_COMPACT_TERMS
    weights, description = initial_weights(terms, mixture, sources, table, compact=compact)
    manifest = Manifest(
        base=BaseFingerprint.of(sources.view),
        anchored=sources.view.writes_in_order,
        versions=(history.addition([], terms, initializer=description, table=table),),
    )
    _set_quiet_bias(weights, terms, count_forms(terms), sources.view)
    return history.Contents(manifest, (Part.of(terms, table, weights.state_dict()),))


def extended_contents(
    old: history.Contents, terms: Sequence[Term], mixture: Mixture | None, sources: Sources
) -> history.Contents:
    """Add untrained `terms` to `old`. The rest are as for `initial_weights`.

    New tokens join its last part, unless that teaches meanings. The base's tokens get a part of
    their own, since networks that were trained would move them off their old rows.
    """
    can_join = bool(old.parts) and not old.parts[-1].teaches
    joining = [term for term in terms if can_join and not has_base_rows(term)]
    apart = [term for term in terms if not can_join or has_base_rows(term)]
    if joining:
        old = _joined_to_last_part(old, joining, mixture, sources)
    if apart:
        new = new_contents(apart, mixture, sources, "full")
        # The model may be a fine-tune, or have another head, and the pack stays the base's.
        kept = {"base": old.manifest.base, "anchored": old.manifest.anchored}
        old = history.merged(old, new._replace(manifest=new.manifest.model_copy(update=kept)))
    return old


def _joined_to_last_part(
    old: history.Contents, terms: Sequence[Term], mixture: Mixture | None, sources: Sources
) -> history.Contents:
    last = old.parts[-1]
    # The part's networks have their own mix of a term's pieces, whichever one was asked for.
    weights, description = initial_weights(
        terms, mixture, sources, last.table, pieces_label="adapter", compact=last.is_compact
    )
    if last.table == "clusters":
        _join_clusters(terms, weights, last, old.manifest.base, sources.view)
    _set_quiet_bias(weights, terms, count_forms([*old.terms, *terms]), sources.view)
    return history.extended(old, Part.of(terms, last.table, weights.state_dict()), description)


def initial_weights(
    terms: Sequence[Term],
    mixture: Mixture | None,
    sources: Sources,
    table: Table,
    seed: int = 0,
    skipped: int = 0,
    *,
    pieces_label: str | None = None,
    copying: bool = False,
    compact: bool = False,
) -> tuple[SideWeights, str]:
    """Run the initialisers, and create weights that give their rows.

    Args:
        terms: The terms, with their forms.
        mixture: The user's mixture of initialisers, or None for the default.
        sources: What the initialisers draw on.
        table: What each term has for itself.
        seed: Seeds the clustering and the random initialisation.
        skipped: How many of the first terms need no initialiser, because they have rows already.
        pieces_label: What the description calls any mix of pieces, in place of its own name.
        copying: Whether the weights have a contrast and a pointer.
        compact: Whether each term has whole rows of its own, beside narrow adapters.

    Returns:
        The weights, and a description of the initialisers for `Version.initializer`.
    """
    start, description = start_for(terms[skipped:], mixture, sources, pieces_label=pieces_label)
    start = replace(start, shares=torch.nn.functional.pad(start.shares, (skipped, 0)))
    view = sources.view
    weights = SideWeights.starting(
        terms,
        start,
        sources.table,
        view.embed,
        view.head_width,
        table,
        seed,
        copying=copying,
        compact=compact,
    )
    return weights, description


def quiet_bias(id_count: int, view: ModelView) -> float:
    """Return a bias so low that `id_count` untrained ids together are hardly ever predicted."""
    # No side logit exceeds a base one by more than the bias, so their sum is bounded.
    bias = math.log(_UNTRAINED_PROBABILITY / id_count)
    # A cap squeezes the logits together, which a lower bias makes up for.
    return 3 * bias if view.measure_logit_scale().cap else bias


def _set_quiet_bias(
    weights: SideWeights, terms: Sequence[Term], id_count: int, view: ModelView
) -> None:
    """Give terms the `quiet_bias`. A token with rows in the base keeps the logit that it has."""
    bias = quiet_bias(id_count, view)
    biases = [0.0 if has_base_rows(term) else bias for term in terms for _ in term.forms]
    weights.bias.data.copy_(torch.tensor(biases))


def _join_clusters(
    terms: Sequence[Term], weights: SideWeights, part: Part, base: BaseFingerprint, view: ModelView
) -> None:
    """Put each of `terms` in the nearest cluster of `part`, in place of a cluster of their own."""
    old = part.weights(base)
    members = old.pieces(part.terms, view.embed, anchored=False).by_term()
    rows = weights.pieces(terms, view.embed, anchored=False).by_term().cpu()
    center = members.mean(0)
    weights.clusters = nearest_cluster(rows - center, members - center, old.clusters)
