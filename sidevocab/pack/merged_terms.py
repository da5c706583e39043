"""The `merge_terms` option. The terms of a causal build become single tokens only on request."""

import logging
from typing import TYPE_CHECKING

from sidevocab.errors import SideVocabError
from sidevocab.pack.manifest import CausalMeasure

if TYPE_CHECKING:
    from sidevocab.pack.pack import Pack

logger = logging.getLogger(__name__)

NO_TERMS = (
    "This pack was built without --merge-terms, so it has a drafter and no terms. Load it without "
    "other options, or build it again with --merge-terms (merge_terms=True)."
)


def optional_terms(pack: "Pack") -> set[int]:
    """Return the indices in `all_terms` of the terms that become tokens only with `merge_terms`.

    They are those of causal builds, apart from added tokens and what the user has fine-tuned since.
    """
    indices: set[int] = set()
    for version in pack.versions:
        if version.change == "tuned":
            indices -= set(range(*version.terms))
        elif version.training and isinstance(version.training.held_out, CausalMeasure):
            indices |= set(range(*version.terms))
    terms = pack.all_terms
    return {index for index in indices if not (terms[index].is_added_token or terms[index].removed)}


def could_merge(pack: "Pack") -> bool:
    """Return whether a pack has terms that it leaves as subwords by default."""
    return not pack.merge_terms and bool(optional_terms(pack))


def resolve(pack: "Pack", merge_terms: bool | None) -> bool:
    """Return whether a pack's optional terms are merged. By default that follows its build.

    Raises:
        SideVocabError: If merging is asked of a pack that has no terms.
    """
    if merge_terms and pack.exact:
        raise SideVocabError(NO_TERMS)
    if merge_terms is not None:
        return merge_terms
    if could_merge(pack):
        logger.warning(
            "This pack could merge %s terms into single tokens, which shortens text, but the model "
            "then reproduces them less reliably. For that, pass merge_terms=True or --merge-terms.",
            f"{len(optional_terms(pack)):,}",
        )
        return False
    return True
