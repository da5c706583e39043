"""Which of a pack's terms get tokens. Those that a causal build merged do so only on request."""

import logging
from dataclasses import replace

from sidevocab.errors import SideVocabError
from sidevocab.pack.history import Contents
from sidevocab.pack.manifest import CausalMeasure, Manifest
from sidevocab.terms import Term

logger = logging.getLogger(__name__)

NO_TERMS = (
    "This pack was built without --merge-terms, so it has a drafter and no terms. Load it without "
    "other options, or build it again with --merge-terms (merge_terms=True)."
)


def was_built_to_merge(manifest: Manifest) -> bool:
    """Return whether any build in the pack's history asked for merged terms."""
    settings = (version.training.settings for version in manifest.versions if version.training)
    return any(each.merge_terms or each.read_only for each in settings)


def optional_terms(contents: Contents) -> set[int]:
    """Return the indices of the terms that get tokens only with `merge_terms`.

    They are those of causal builds, apart from added tokens and what the user has tuned since.
    """
    indices: set[int] = set()
    for version in contents.manifest.versions:
        if version.change == "tuned":
            indices -= set(range(*version.terms))
        elif version.training and isinstance(version.training.held_out, CausalMeasure):
            indices |= set(range(*version.terms))
    terms = contents.terms
    return {index for index in indices if not (terms[index].is_added_token or terms[index].removed)}


def could_merge(contents: Contents) -> bool:
    """Return whether a pack has terms that it leaves in base tokens by default."""
    return not was_built_to_merge(contents.manifest) and bool(optional_terms(contents))


def resolve(contents: Contents, merge_terms: bool | None) -> bool:
    """Return whether a pack's optional terms are merged. By default it is as it was built.

    Raises:
        SideVocabError: If merging is asked of a pack that has no terms.
    """
    if merge_terms and not contents.parts:
        raise SideVocabError(NO_TERMS)
    if merge_terms is not None:
        return merge_terms
    if could_merge(contents):
        logger.warning(
            "This pack could merge %s terms into single tokens, which shortens text, but the model "
            "then gives them back less well. For that, pass merge_terms=True or --merge-terms.",
            f"{len(optional_terms(contents)):,}",
        )
        return False
    return True


def terms_in_use(contents: Contents, merge_terms: bool) -> list[Term]:
    """Return all of a pack's terms, with those that stay in base tokens marked as removed."""
    unmerged = () if merge_terms else optional_terms(contents)
    return [
        replace(term, removed=True) if index in unmerged else term
        for index, term in enumerate(contents.terms)
    ]
