"""Adding listed terms to a pack with initial weights, and no training."""

import logging
import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from sidevocab.config import Table
from sidevocab.errors import TermError
from sidevocab.files import user_path
from sidevocab.model.view import ModelView
from sidevocab.model.weights import SideWeights, nearest_cluster
from sidevocab.pack import glossary, history
from sidevocab.pack.account import (
    AccountEntry,
    Outcome,
    check_any_added,
    spell_listed,
    warn_of_surprises,
)
from sidevocab.pack.fingerprint import BaseFingerprint
from sidevocab.pack.initializers import Sources, quiet_bias
from sidevocab.pack.manifest import Manifest
from sidevocab.pack.mixture import Initializer, Mixture, initial_weights, parse
from sidevocab.pack.weights import Part
from sidevocab.readers.corpus import sample_documents
from sidevocab.readers.documents import Documents
from sidevocab.readers.term_lists import Terms, clean_terms
from sidevocab.terms import Term, count_forms, has_base_rows
from sidevocab.tokenization.base_encoder import BaseEncoder

if TYPE_CHECKING:
    from sidevocab.pack.pack import Pack

logger = logging.getLogger(__name__)

_MAX_COMPACT_TERMS = 64


def empty_manifest(view: ModelView) -> Manifest:
    """Return the manifest from which a new pack starts. With no version yet, it can't be saved."""
    base = BaseFingerprint.of(view)
    return Manifest.model_construct(base=base, anchored=view.writes_in_order, versions=())


def prepare(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    initializer: Initializer,
    documents: Documents | None,
    decomposition: str | os.PathLike[str] | None,
) -> tuple[Mixture | None, Sources]:
    """Check the arguments of `Pack.from_terms`, and return the initialisers and their sources."""
    decomposition = decomposition and user_path(decomposition)
    mixture, view = parse(initializer, decomposition), ModelView(model, tokenizer)
    sample = [] if documents is None else sample_documents(documents)
    return mixture, Sources(view, BaseEncoder(view.tokenizer), sample, decomposition)


def with_terms(
    pack: "Pack", terms: Terms, mixture: Mixture | None, sources: Sources, table: Table = "full"
) -> "Pack":
    """Add listed terms as `Pack.add_terms` describes. Any new part gets this kind of `table`."""
    view = sources.view
    meanings: list[Term] = []
    account: tuple[AccountEntry, ...] = ()
    if any(part.teaches for part in pack.parts):
        listed = clean_terms(terms)
        defined = filter(glossary.has_meaning, listed)
        meanings, account = glossary.spell_meanings(defined, view, pack.terms)
        terms = [term for term in listed if not glossary.has_meaning(term)]
    tokens, entries = spell_listed(
        terms,
        sources.base_encoder,
        pack.terms,
        sources.documents,
        view.token_count,
        may_add_none=True,
    )
    account += entries
    check_any_added(meanings + tokens, account)
    warn_of_surprises(account)

    if meanings:
        pack = glossary.with_untrained(pack, meanings, view)
    # The base's own tokens get a new part, since trained networks would move their embeddings.
    can_join = bool(pack.parts) and not pack.parts[-1].teaches
    if joining := [term for term in tokens if can_join and not has_base_rows(term)]:
        pack = _in_last_part(pack, joining, mixture, sources)
    if apart := [term for term in tokens if not can_join or has_base_rows(term)]:
        compact = table == "full" and len(apart) <= _MAX_COMPACT_TERMS
        weights, description = initial_weights(apart, mixture, sources, table, compact=compact)
        part = _with_low_bias(apart, table, weights, quiet_bias(count_forms(apart), view))
        pack = history.with_part(pack, part, initializer=description)
    return replace(pack, account=account)


def with_glossary(pack: "Pack", terms: Terms, view: ModelView) -> "Pack":
    """Add the listed terms that have a meaning, as `Pack.from_glossary` describes."""
    listed = clean_terms(terms)
    meanings, account = glossary.spell_meanings(filter(glossary.has_meaning, listed), view)
    if not account:
        raise TermError("No term has a definition or a full form. Use Pack.from_terms.")
    check_any_added(meanings, account)
    left_out = (term.text for term in listed if not glossary.has_meaning(term))
    account += tuple(AccountEntry(text, Outcome.NO_MEANING) for text in left_out)
    warn_of_surprises(account)
    return replace(glossary.with_untrained(pack, meanings, view), account=account)


def warn_of_untrained(name: str, pack: "Pack", terms: Iterable[Term]) -> None:
    """Log a warning if any of `terms`, which are in use, replaces subwords with no training."""
    if not all(term.meaning or term in pack.trained_terms for term in terms):
        logger.warning("The pack %s has untrained terms, which lower the model's accuracy.", name)


def _in_last_part(
    pack: "Pack", terms: Sequence[Term], mixture: Mixture | None, sources: Sources
) -> "Pack":
    last, view = pack.parts[-1], sources.view
    # The part's adapter mixes a term's subwords in its own way, whichever way was asked for.
    weights, description = initial_weights(
        terms, mixture, sources, last.table, pieces_label="adapter", compact=last.is_compact
    )
    if last.table == "clusters":  # Each term joins the nearest cluster that the part has.
        old = last.weights(pack.manifest.base)
        members = old.pieces(last.terms, view.embed, anchored=False).by_term()
        new = weights.pieces(terms, view.embed, anchored=False).by_term().cpu()
        center = members.mean(0)
        weights.clusters = nearest_cluster(new - center, members - center, old.clusters)
    bias = quiet_bias(count_forms([*pack.all_terms, *terms]), view)
    part = _with_low_bias(terms, last.table, weights, bias)
    return history.with_last_part_extended(pack, part, description)


def _with_low_bias(terms: Sequence[Term], table: Table, weights: SideWeights, bias: float) -> Part:
    """Return a part whose new tokens have `bias`. A token of the base keeps its logit."""
    biases = [0.0 if has_base_rows(term) else bias for term in terms for _ in term.forms]
    return Part.of(terms, table, weights.state_dict() | {"bias": torch.tensor(biases).float()})
