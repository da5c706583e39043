"""Changes to a pack, and comparing two packs.

Each function takes a pack and returns a new one. A change is recorded as a version, and never
gives an existing id another meaning.
"""

import logging
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import TYPE_CHECKING, Any, NamedTuple

from sidevocab.errors import PackError, TermError
from sidevocab.model.weights import SideWeights
from sidevocab.pack import card
from sidevocab.pack.account import listing
from sidevocab.pack.manifest import MAX_PARTS, Manifest, Version
from sidevocab.pack.weights import Part
from sidevocab.readers.term_fields import visible
from sidevocab.terms import MAX_TERMS, Term, count_forms, keys_of

if TYPE_CHECKING:
    from sidevocab.pack.pack import Pack

logger = logging.getLogger(__name__)


def was_interrupted(pack: "Pack", extended: "Pack | None") -> bool:
    """Return whether the build that made `pack` was stopped. What it `extended` doesn't count."""
    own = pack.versions[len(extended.versions) if extended else 0 :]
    records = (record for v in own for record in (v.training, v.meanings, v.drafting))
    return any(record and not record.completed for record in records)


def addition(before: Sequence[Term], added: Sequence[Term], **fields: Any) -> Version:
    """Return the version that records `added` after `before`, with any other `fields`."""
    _check_term_count(len(before) + len(added))
    first_id = count_forms(before)
    return Version(
        change="added",
        terms=(len(before), len(before) + len(added)),
        ids=(first_id, first_id + count_forms(added)),
        **fields,
    )


def additions(pack: "Pack") -> Iterator[tuple[Version, Part]]:
    """Yield each version that added terms, with a part that holds only those terms."""
    parts = iter(pack.parts)
    for version in pack.versions:
        start, stop = version.terms
        if version.table:  # It begins a part, as the first addition always does.
            part, part_start = next(parts), start
        if version.change == "added":
            yield version, part.only(range(start - part_start, stop - part_start))


def with_part(pack: "Pack", part: Part, **fields: Any) -> "Pack":
    """Append a part, as a version that has these `fields` too."""
    check_can_follow(pack, pack.manifest.anchored, 1)
    version = addition(pack.all_terms, part.terms, table=part.table, **fields)
    return _changed(pack, pack.manifest.after(version), [*pack.parts, part])


def with_last_part_extended(pack: "Pack", new: Part, initializer: str | None = None) -> "Pack":
    """Append the terms of `new` to the last part, whose networks then embed them too."""
    version = addition(pack.all_terms, new.terms, initializer=initializer)
    *earlier, last = pack.parts
    return _changed(pack, pack.manifest.after(version), [*earlier, last.followed_by(new)])


def check_can_follow(first: "Pack", anchored: bool, parts: int) -> None:
    """Raise `PackError` unless `first` has this `anchored`, and room for `parts` more parts."""
    if first.manifest.anchored != anchored:
        raise PackError("Packs made for different heads of the base can't be merged. Stack them.")
    if len(first.parts) + parts > MAX_PARTS:
        raise PackError(f"At most {MAX_PARTS} packs go into one. Stack several packs instead.")


def merged(first: "Pack", second: "Pack") -> "Pack":
    """Append the parts and versions of `second`. Any drafter or card of `first` is kept."""
    first.manifest.base.check_same_base(second.manifest.base)
    check_can_follow(first, second.manifest.anchored, len(second.parts))
    term_offset, id_offset = len(first.all_terms), count_forms(first.all_terms)
    _check_term_count(term_offset + len(second.all_terms))
    versions = [
        version.model_copy(
            update={
                "terms": tuple(term_offset + end for end in version.terms),
                "ids": tuple(id_offset + end for end in version.ids),
                "removed": tuple(term_offset + index for index in version.removed),
                "drafting": None if first.drafter else version.drafting,
                "samples_before": None,
            }
        )
        for version in second.versions
    ]
    # The fingerprint gains any weight samples that only `second` has, until a rollback.
    base = first.manifest.base.with_samples_of(second.manifest.base)
    if base != first.manifest.base:
        count = len(first.manifest.base.weight_samples)
        versions[0] = versions[0].model_copy(update={"samples_before": count})
    return replace(
        first,
        manifest=first.manifest.after(*versions).model_copy(update={"base": base}),
        parts=first.parts + second.parts,
        drafter=first.drafter or second.drafter,
        edited_card=first.edited_card or second.edited_card,
        account=(),
        state_files=first.state_files + second.state_files,
    )


def without_indices(pack: "Pack", indices: Iterable[int]) -> "Pack":
    """Mark the terms at `indices` of `all_terms` as removed."""
    version = Version(change="removed", removed=tuple(sorted(indices)))
    return _replayed(pack, pack.manifest.after(version))


def without(pack: "Pack", terms: Iterable[Term]) -> "Pack":
    """Mark `terms` as removed. A term that two merged packs shared is removed from both."""
    gone = set(map(keys_of, terms))
    in_use = ((index, term) for index, term in enumerate(pack.all_terms) if not term.removed)
    return without_indices(pack, (index for index, term in in_use if keys_of(term) in gone))


def without_texts(pack: "Pack", texts: set[str]) -> "Pack":
    """Mark the terms that a user named as removed, or raise `TermError`."""

    def name_of(term: Term) -> tuple[str, bool]:
        return (term.text, True) if term.is_added_token else (visible(term.text), False)

    # An added token is named by its exact text, and any other term by how it looks.
    names = {text: {(text, True), (visible(text), False)} for text in texts}
    wanted = set().union(*names.values())
    named = [term for term in pack.all_terms if not term.removed and name_of(term) in wanted]
    found = set(map(name_of, named))
    if missing := [text for text in texts if names[text].isdisjoint(found)]:
        raise TermError(f"The pack has no term {min(missing)!r}. Spell it as pack.terms does.")
    rest = without(pack, named)
    if not texts or not rest.terms:
        raise TermError("Name at least one term to remove, and leave at least one.")
    return rest


def tuned(pack: "Pack", parts: Sequence[Part]) -> "Pack":
    """Replace the parts with fine-tuned ones. Consecutive fine-tunings share one version."""
    terms = pack.all_terms
    version = Version(change="tuned", terms=(0, len(terms)), ids=(0, count_forms(terms)))
    manifest = pack.manifest if pack.versions[-1] == version else pack.manifest.after(version)
    return replace(pack, manifest=manifest, parts=tuple(parts))


def with_weights(pack: "Pack", weights: Sequence[SideWeights]) -> "Pack":
    """Store fine-tuned `weights`, one for each part. Return `pack` itself if none has changed."""
    parts = tuple(
        Part.of(part.terms, part.table, new.state_dict()) if part.differs_from(new) else part
        for part, new in zip(pack.parts, weights, strict=True)
    )
    if parts == pack.parts:
        return pack
    if not all(parameter.isfinite().all() for new in weights for parameter in new.parameters()):
        raise PackError("Training has made the pack's weights NaN. Lower the learning rate.")
    return tuned(pack, parts)


def rolled_back(pack: "Pack", number: int) -> "Pack":
    """Return the pack as it was at version `number`, or raise `PackError`."""
    if not (isinstance(number, int) and 1 <= number <= len(pack.versions)):
        raise PackError(f"There is no version {number!r}. This pack has 1 to {len(pack.versions)}.")
    kept, undone = pack.versions[:number], pack.versions[number:]
    counts = (version.samples_before for version in undone if version.samples_before is not None)
    base = pack.manifest.base.with_first_samples(next(counts, None))
    earlier = _replayed(pack, pack.manifest.model_copy(update={"versions": kept, "base": base}))
    terms = earlier.all_terms
    if any(version.change == "tuned" and version.terms[0] < len(terms) for version in undone):
        raise PackError(f"Training has since changed version {number}'s weights. Use a saved copy.")
    if not all(term.text or term.removed for term in terms):
        raise PackError(f"Some terms of version {number} were erased since. Use a saved copy.")
    drafter = pack.drafter if earlier.manifest.drafting else None
    return replace(earlier, drafter=drafter, state_files=())


def erased(pack: "Pack") -> "Pack":
    """Erase each removed term, and every similar word or full form that contains its text."""
    gone = {term.text for term in pack.all_terms if term.removed}
    in_use = [term for term in pack.all_terms if not term.removed]
    mentions_erased = _substring_finder(gone - {term.text for term in in_use})

    parts, changed = [], []
    for part in map(Part.with_removed_erased, pack.parts):
        terms = tuple(_without_related(term, mentions_erased) for term in part.terms)
        indices = [index for index, term in enumerate(terms) if term != part.terms[index]]
        changed += [terms[index].text for index in indices]
        # A stored initial embedding is a mean of the related words', which can be read from it.
        parts.append(replace(part, terms=terms).without_initial_embeddings(indices))

    if changed:
        logger.warning(
            "Terms that named an erased one lost those related words, and any embedding that was "
            "initialised from them: %s. Evaluate the pack again.",
            listing(changed),
        )
    if holders := [term.text for term in in_use if mentions_erased(f"{term.text}\n{term.gloss}")]:
        logger.warning("Terms in use still contain an erased one's text: %s.", listing(holders))
    if pack.edited_card and any(map(mentions_erased, card.own_lines(pack.edited_card.text))):
        logger.warning("What was written by hand in README.md still has an erased term's text.")
    return _changed(pack, pack.manifest, parts)


@dataclass(frozen=True)
class PackDiff:
    """The texts of the terms in which two packs differ.

    Attributes:
        added: Those that only the new pack has.
        removed: Those that only the old pack has.
        renumbered: Those whose ids differ, so that one pack misreads what the other encoded.
        retrained: Those whose weights differ.
    """

    added: list[str]
    removed: list[str]
    renumbered: list[str]
    retrained: list[str]

    @classmethod
    def between(cls, old: "Pack", new: "Pack") -> "PackDiff":
        """Compare the terms that `old` and `new` have in use."""
        before, after = _stored_terms(old), _stored_terms(new)
        alike = {(a, b) for a, b in product(old.parts, new.parts) if a.shares_networks_with(b)}
        diff = cls([], [term.text for key, term in before.items() if key not in after], [], [])
        for key, term in after.items():
            if (was := before.get(key)) is None:
                diff.added.append(term.text)
                continue
            if term.ids != was.ids:
                diff.renumbered.append(term.text)
            if term.weights != was.weights or (was.part, term.part) not in alike:
                diff.retrained.append(term.text)
        return diff


def _changed(pack: "Pack", manifest: Manifest, parts: Iterable[Part]) -> "Pack":
    return replace(pack, manifest=manifest, parts=tuple(parts), account=())


def _check_term_count(count: int) -> None:
    if count > MAX_TERMS:
        raise PackError(f"A pack holds at most {MAX_TERMS:,} terms. Stack several packs instead.")


def _replayed(pack: "Pack", manifest: Manifest) -> "Pack":
    """Keep the terms that the manifest's versions add, and mark those that they remove."""
    removed = {index for version in manifest.versions for index in version.removed}
    term_count = max(version.terms[1] for version in manifest.versions)
    parts, start = [], 0
    for part in pack.parts:
        if start < term_count:
            kept = part.only(range(min(len(part.terms), term_count - start)))
            terms = tuple(
                term if term.removed == (i in removed) else replace(term, removed=i in removed)
                for i, term in enumerate(kept.terms, start)
            )
            parts.append(replace(kept, terms=terms))
            start += len(terms)
    return _changed(pack, manifest, parts)


def _substring_finder(texts: Iterable[str]) -> Callable[[str], bool]:
    """Return a test of whether a text contains any of `texts`, in any case or Unicode form."""

    def fold(text: str) -> str:
        return " ".join(unicodedata.normalize("NFKC", text).casefold().split())

    folded = set(map(fold, texts)) - {""}
    # "AF" isn't mentioned by "caffeine", so short ones must be whole words.
    words = {text for text in folded if re.fullmatch("[a-z0-9]{1,3}", text)}
    substrings = folded - words
    lengths = set(map(len, substrings))

    def contains_any(text: str) -> bool:
        text = fold(text)
        return not words.isdisjoint(re.findall("[a-z0-9]+", text)) or any(
            text[start : start + length] in substrings
            for length in lengths
            for start in range(len(text) - length + 1)
        )

    return contains_any


def _without_related(term: Term, is_unwanted: Callable[[str], bool]) -> Term:
    if term.meaning or not term.related:  # A term would be useless without its meaning.
        return term
    similar = tuple(pair for pair in term.similar if not is_unwanted(pair[0]))
    full_form = "" if is_unwanted(term.full_form) else term.full_form
    return replace(term, similar=similar, full_form=full_form)


class _StoredTerm(NamedTuple):
    text: str
    ids: range
    part: Part
    weights: object


def _stored_terms(pack: "Pack") -> dict[tuple[str, bool], _StoredTerm]:
    """Return the terms in use by text and kind, since a text may be a token and have a meaning."""
    stored: dict[tuple[str, bool], _StoredTerm] = {}
    for part in pack.parts:
        for term, weights in zip(part.terms, part.own_weights(), strict=True):
            if not term.removed:  # Of two that merged packs shared, the first is in use.
                entry = _StoredTerm(term.text, pack.slots(term), part, weights)
                stored.setdefault((term.text, bool(term.meaning)), entry)
    return stored
