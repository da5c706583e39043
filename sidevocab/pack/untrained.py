"""Initial weights for new tokens, and adding listed terms to a pack with no training.

Embeddings initialised from a term's subwords are recomputed on load, so they aren't stored. The
other initialisers are blended into one stored embedding, which the pack format calls a seed.
"""

import logging
import os
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from sidevocab.config import Table
from sidevocab.errors import SideVocabError, TermError
from sidevocab.files import user_path
from sidevocab.model.adapter import InitialEmbeddings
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
from sidevocab.pack.initializers import (
    FROM_SUBWORDS,
    NEEDS,
    Embedder,
    Initializer,
    Mixture,
    Sources,
    blend,
    noise,
    parse,
    run_initializer,
    untrained_bias,
)
from sidevocab.pack.manifest import Manifest
from sidevocab.pack.weights import Part
from sidevocab.readers.corpus import sample_documents
from sidevocab.readers.documents import Documents
from sidevocab.readers.term_lists import Terms, clean_terms
from sidevocab.terms import Term, count_forms, has_unknown, is_base_token
from sidevocab.tokenization.base_encoder import BaseEncoder

if TYPE_CHECKING:
    from sidevocab.pack.pack import Pack

logger = logging.getLogger(__name__)

_MAX_COMPACT_TERMS = 64

# What "auto" mixes. A masked model's predictions beat the subwords, and a causal model's don't.
_DEFAULT: Mixture = {"weighted_pieces": 1, "full_form": 1, "similar": 0.3, "unicode_name": 1}
_DEFAULT_MASKED: Mixture = _DEFAULT | {"similar": 1, "definition": 4, "context": 4}
_DEFAULT_BASE_TOKEN: Mixture = {"weighted_pieces": 1, "full_form": 4, "similar": 4}
_DEFAULT_UNKNOWN: Mixture = {
    **_DEFAULT_BASE_TOKEN,
    "definition": 2,
    "context": 2,
    "components": 1,
    "unicode_name": 1,
}
_ENOUGH_USES = 8  # A term that occurs this often in training needs no predicted embedding.


def empty_manifest(view: ModelView) -> Manifest:
    """Return the manifest from which a new pack starts. With no version yet, it can't be saved."""
    base = BaseFingerprint.of(view)
    return Manifest.model_construct(base=base, anchored=view.is_autoregressive, versions=())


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
    only_drafts = pack.drafter is not None and not pack.parts
    if any(part.teaches for part in pack.parts) or (only_drafts and mixture is None):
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
    if joining := [term for term in tokens if can_join and not is_base_token(term)]:
        pack = _in_last_part(pack, joining, mixture, sources)
    if apart := [term for term in tokens if not can_join or is_base_token(term)]:
        compact = table == "full" and len(apart) <= _MAX_COMPACT_TERMS
        weights, description = initial_weights(apart, mixture, sources, table, compact=compact)
        part = _with_low_bias(apart, table, weights, untrained_bias(count_forms(apart), view))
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


def initial_weights(
    terms: Sequence[Term],
    mixture: Mixture | None,
    sources: Sources,
    table: Table,
    seed: int = 0,
    skipped: int = 0,
    *,
    copying: bool = False,
    compact: bool = False,
) -> tuple[SideWeights, str]:
    """Run the initialisers, and create side weights that give their embeddings.

    An initialiser that doesn't apply to a term is left out of that term's mixture. If none applies,
    the term is initialised from its subwords.

    Args:
        terms: The terms, with their forms.
        mixture: The user's mixture, or None to give each term its default.
        sources: What the initialisers can use.
        table: The kind of side table.
        seed: Seeds the clustering and the random initialisation.
        skipped: How many of the first terms need no initialiser, because they are trained already.
        copying: Whether the weights include the copy mechanism.
        compact: Whether each term has full-width embeddings of its own, beside narrow adapters.

    Returns:
        The weights, and a description such as "weighted_pieces (40), similar (3)", which counts the
        terms that each initialiser applied to.

    Raises:
        SideVocabError: If no initialiser in `mixture` applies, or one gives a bad embedding.
    """
    initial, counts = _initial_embeddings(terms[skipped:], mixture, sources)
    initial = replace(initial, shares=torch.nn.functional.pad(initial.shares, (skipped, 0)))
    view = sources.view
    weights = SideWeights.initial(
        terms,
        initial,
        sources.table,
        view.embed,
        view.head_width,
        table,
        seed,
        copying=copying,
        compact=compact,
    )
    entries = []
    for name, count in counts.most_common():
        weight = f"={mixture[name]:.3f}" if mixture and len(mixture) > 1 and name in mixture else ""
        entries.append(f"{name}{weight} ({count})")
    return weights, ", ".join(entries)


def _in_last_part(
    pack: "Pack", terms: Sequence[Term], mixture: Mixture | None, sources: Sources
) -> "Pack":
    last, view = pack.parts[-1], sources.view
    weights, description = initial_weights(
        terms, mixture, sources, last.table, compact=last.is_compact
    )
    # The part's adapter has its own weights on subwords, whichever initialiser was chosen.
    description = re.sub("|".join(FROM_SUBWORDS), "adapter", description)
    if last.table == "clusters":  # Each term joins the nearest cluster that the part has.
        old = last.weights(pack.manifest.base)
        members = old.subword_views(last.terms, view.embed, anchored=False).by_term()
        new = weights.subword_views(terms, view.embed, anchored=False).by_term().cpu()
        center = members.mean(0)
        weights.clusters = nearest_cluster(new - center, members - center, old.clusters)
    bias = untrained_bias(count_forms([*pack.all_terms, *terms]), view)
    part = _with_low_bias(terms, last.table, weights, bias)
    return history.with_last_part_extended(pack, part, description)


def _with_low_bias(terms: Sequence[Term], table: Table, weights: SideWeights, bias: float) -> Part:
    """Return a part whose new tokens have `bias`. A token of the base keeps its logit."""
    biases = [0.0 if is_base_token(term) else bias for term in terms for _ in term.forms]
    return Part.of(terms, table, weights.state_dict() | {"bias": torch.tensor(biases).float()})


def _initial_embeddings(
    terms: Sequence[Term], mixture: Mixture | None, sources: Sources
) -> tuple[InitialEmbeddings, Counter[str]]:
    """Return the initial embeddings, and how many terms each initialiser applied to."""
    is_masked = sources.view.is_masked
    mixtures = [mixture or _default_mixture(term, is_masked) for term in terms]
    found, counts = _run_initializers(terms, mixtures, sources)
    if mixture:
        _check_applied(mixture, counts)
    subword_weights = _subword_weights(mixture or _DEFAULT) or {"weighted_pieces": 1}

    stored, shares = [], []
    for term, embeddings, term_mixture in zip(terms, found, mixtures, strict=True):
        # Beside unknown characters, a form may have only Unigram's mark for a space.
        has_unknowns = any(map(has_unknown, term.forms))
        is_known = not has_unknowns or sources.base_encoder.known_ids(term.text)
        if not (embeddings or is_known or mixture):
            embeddings.append((noise(term, sources), 1))
            counts["noise"] += 1
        share = 0.0
        if (blended := blend(embeddings)) is not None:
            stored_weight = sum(weight for _, weight in embeddings)
            subword_weight = sum(_subword_weights(term_mixture).values()) if is_known else 0
            share = stored_weight / (stored_weight + subword_weight)
            stored.append(blended)
        shares.append(share)
        if share < 1:
            counts.update(subword_weights.keys())

    mix = blend((torch.tensor(FROM_SUBWORDS[name]), w) for name, w in subword_weights.items())
    assert mix is not None
    stacked = torch.stack(stored) if stored else sources.table[:0]
    seed_shares = torch.tensor(shares, dtype=torch.float32)
    return InitialEmbeddings(stacked.cpu(), seed_shares, mix.tolist()), counts


def _default_mixture(term: Term, is_masked: bool) -> Mixture:
    if is_base_token(term):  # Its one subword is itself, whose embedding may well be trained.
        return _DEFAULT_BASE_TOKEN
    if any(map(has_unknown, term.forms)):
        return _DEFAULT_UNKNOWN
    return _DEFAULT_MASKED if is_masked and term.uses < _ENOUGH_USES else _DEFAULT


def _subword_weights(mixture: Mixture) -> dict[str, float]:
    return {name: mixture[name] for name in FROM_SUBWORDS if name in mixture}


def _run_initializers(
    terms: Sequence[Term], mixtures: Sequence[Mixture], sources: Sources
) -> tuple[list[list[tuple[Tensor, float]]], Counter[str]]:
    """Return each term's embeddings with their weights, and how many each initialiser gave."""
    found: list[list[tuple[Tensor, float]]] = [[] for _ in terms]
    counts = Counter[str]()
    for name in dict.fromkeys(name for mixture in mixtures for name in mixture):
        if name in FROM_SUBWORDS:
            continue
        indices = [index for index, mixture in enumerate(mixtures) if name in mixture]
        embeddings = run_initializer(name, [terms[index] for index in indices], sources)
        for index, embedding in zip(indices, embeddings, strict=True):
            if embedding is not None:
                checked = _checked(embedding, terms[index], sources.table_mean)
                found[index].append((checked, mixtures[index][name]))
                counts[_label(name)] += 1
    return found, counts


def _checked(result: object, term: Term, like: Tensor) -> Tensor:
    if not (isinstance(result, Tensor) and result.shape == like.shape and result.isfinite().all()):
        raise SideVocabError(
            f"An initializer must give None or a tensor of {len(like)} finite values, and for "
            f"{term.text!r} it gave {result!r:.60}."
        )
    return result.detach().to(like)


def _check_applied(mixture: Mixture, counts: Counter[str]) -> None:
    """Warn of each initialiser that applied to no term, or raise if none applied."""
    messages = [
        f"The initializer {label!r} gave no embedding. "
        f"It needs {NEEDS.get(label, 'terms that it applies to')}."
        for label in map(_label, mixture)
        if not (label in FROM_SUBWORDS or counts[label])
    ]
    if len(messages) == len(mixture):
        raise SideVocabError(" ".join(messages))
    for message in messages:
        logger.warning(message)


def _label(name: str | Embedder) -> str:
    return name if isinstance(name, str) else "function"
