"""Changes to a pack's terms. Each is a version, and none gives an old id another meaning."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from sidevocab.errors import PackError, TermError
from sidevocab.model.weights import SideWeights
from sidevocab.pack.card_edits import EditedCard
from sidevocab.pack.drafter import StoredDrafter
from sidevocab.pack.limits import MAX_PARTS
from sidevocab.pack.manifest import Manifest, Version
from sidevocab.pack.part import Part
from sidevocab.readers.term_fields import visible
from sidevocab.terms import MAX_TERMS, Term, count_forms, keys_of


class Contents(NamedTuple):
    """Everything that a pack saves. `Pack(*contents)` makes a pack of it."""

    manifest: Manifest
    parts: tuple[Part, ...]
    drafter: StoredDrafter | None = None
    card: EditedCard | None = None

    @property
    def terms(self) -> list[Term]:
        """All terms in the order of their ids, with those that were removed."""
        return [term for part in self.parts for term in part.terms]


def addition(before: Sequence[Term], added: Sequence[Term], **fields: Any) -> Version:
    """Return the version that records `added` after `before`, with any other `fields` of its."""
    _check_room(len(before) + len(added))
    first_id = count_forms(before)
    return Version(
        change="added",
        terms=(len(before), len(before) + len(added)),
        ids=(first_id, first_id + count_forms(added)),
        **fields,
    )


def additions(contents: Contents) -> Iterator[tuple[Version, Part]]:
    """Yield each version that added terms, with a part that holds those terms alone."""
    parts = iter(contents.parts)
    for version in contents.manifest.versions:
        start, stop = version.terms
        if version.table:  # It begins a part, as the first version always does.
            part, part_start = next(parts), start
        if version.change == "added":
            yield version, part.only(range(start - part_start, stop - part_start))


def extended(old: Contents, new: Part, initializer: str | None) -> Contents:
    """Append the terms of `new` to the last part, whose networks then serve them too."""
    version = addition(old.terms, new.terms, initializer=initializer)
    *earlier, last = old.parts
    return old._replace(
        manifest=old.manifest.after(version), parts=(*earlier, last.followed_by(new))
    )


def check_can_follow(first: Contents, anchored: bool, parts: int) -> None:
    """Raise `PackError` unless so many more `parts`, `anchored` or not, can follow `first`."""
    if first.manifest.anchored != anchored:
        raise PackError("A pack made under another head of the base can't be joined. Stack them.")
    if len(first.parts) + parts > MAX_PARTS:
        raise PackError(f"At most {MAX_PARTS} packs go into one. Stack several packs instead.")


def merged(first: Contents, second: Contents) -> Contents:
    """Append the parts and versions of `second` to those of `first`, whose drafter prevails."""
    first.manifest.base.check_same_base(second.manifest.base)
    check_can_follow(first, second.manifest.anchored, len(second.parts))
    term_offset, id_offset = len(first.terms), count_forms(first.terms)
    _check_room(term_offset + len(second.terms))
    versions = [_shifted(version, term_offset, id_offset) for version in second.manifest.versions]
    if first.drafter:
        versions = [version.model_copy(update={"drafting": None}) for version in versions]

    # The merged pack knows its base as well as either did. `second` may have sampled more of it.
    base = first.manifest.base.with_samples_of(second.manifest.base)
    if base != first.manifest.base:
        count = len(first.manifest.base.weight_samples)
        versions[0] = versions[0].model_copy(update={"samples_before": count})
    manifest = first.manifest.after(*versions).model_copy(update={"base": base})
    parts, drafter = first.parts + second.parts, first.drafter or second.drafter
    return Contents(manifest, parts, drafter, first.card or second.card)


def without(old: Contents, terms: Iterable[Term]) -> Contents:
    """Mark `terms` as removed. A term that two merged packs shared goes from both."""
    gone = set(map(keys_of, terms))
    return without_indices(
        old, (i for i, term in enumerate(old.terms) if keys_of(term) in gone and not term.removed)
    )


def without_indices(old: Contents, indices: Iterable[int]) -> Contents:
    """Mark the terms at `indices` as removed."""
    manifest = old.manifest.after(Version(change="removed", removed=tuple(sorted(indices))))
    return _as_recorded(manifest, old)


def without_texts(old: Contents, texts: set[str]) -> Contents:
    """Mark the terms that a user named as removed. Raise `TermError` unless that can be done."""
    in_use = [term for term in old.terms if not term.removed]
    exact = {term.text for term in in_use if term.is_added_token}
    others = {visible(term.text) for term in in_use if not term.is_added_token}
    missing = {text for text in texts - exact if visible(text) not in others}
    if missing:
        raise TermError(f"The pack has no term {min(missing)!r}. Spell it as pack.terms does.")
    looks = set(map(visible, texts))
    named = [
        term
        for term in in_use
        if (term.text in texts if term.is_added_token else visible(term.text) in looks)
    ]
    rest = without(old, named)
    if not texts or all(term.removed for term in rest.terms):
        raise TermError("Name at least one term to remove, and leave at least one.")
    return rest


def tuned(old: Contents, parts: Sequence[Part]) -> Contents:
    """Put `parts` in place of the old ones, as tuned. Tunings in a row share one version."""
    version = Version(change="tuned", terms=(0, len(old.terms)), ids=(0, count_forms(old.terms)))
    manifest = old.manifest if old.manifest.versions[-1] == version else old.manifest.after(version)
    return old._replace(manifest=manifest, parts=tuple(parts))


def with_weights(old: Contents, weights: Sequence[SideWeights]) -> Contents | None:
    """Store `weights`, one for each part, as tuned. Return None if none of them has changed."""
    parts = tuple(
        Part.of(part.terms, part.table, new.state_dict()) if part.differs_from(new) else part
        for part, new in zip(old.parts, weights, strict=True)
    )
    if parts == old.parts:
        return None
    if not all(parameter.isfinite().all() for new in weights for parameter in new.parameters()):
        raise PackError("Training has made the pack's weights NaN. Lower the learning rate.")
    return tuned(old, parts)


def rolled_back(old: Contents, number: int) -> Contents:
    """Return the contents at version `number`. Raise `PackError` if they can't be recovered."""
    versions = old.manifest.versions
    if not (isinstance(number, int) and 1 <= number <= len(versions)):
        raise PackError(f"There is no version {number!r}. This pack has 1 to {len(versions)}.")
    kept, undone = versions[:number], versions[number:]
    counts = (version.samples_before for version in undone if version.samples_before is not None)
    base = old.manifest.base.with_first_samples(next(counts, None))
    earlier = _as_recorded(old.manifest.model_copy(update={"versions": kept, "base": base}), old)
    term_count = len(earlier.terms)
    if any(version.change == "tuned" and version.terms[0] < term_count for version in undone):
        raise PackError(f"Training has since changed version {number}'s weights. Use a saved copy.")
    if not all(term.text or term.removed for term in earlier.terms):
        raise PackError(f"Some terms of version {number} were erased since. Use a saved copy.")
    return earlier


def _check_room(term_count: int) -> None:
    if term_count > MAX_TERMS:
        raise PackError(f"A pack holds at most {MAX_TERMS:,} terms. Stack several packs instead.")


def _shifted(version: Version, term_offset: int, id_offset: int) -> Version:
    return version.model_copy(
        update={
            "terms": tuple(term_offset + end for end in version.terms),
            "ids": tuple(id_offset + end for end in version.ids),
            "removed": tuple(term_offset + index for index in version.removed),
            "samples_before": None,
        }
    )


def _as_recorded(manifest: Manifest, old: Contents) -> Contents:
    """Cut `old` to the terms that the manifest's versions add, and mark those they remove."""
    removed = {index for version in manifest.versions for index in version.removed}
    term_count = max(version.terms[1] for version in manifest.versions)
    recorded, start = [], 0
    for part in old.parts:
        if start >= term_count:
            break
        kept = part.only(range(min(len(part.terms), term_count - start)))
        terms = tuple(
            replace(term, removed=index in removed) for index, term in enumerate(kept.terms, start)
        )
        recorded.append(replace(kept, terms=terms))
        start += len(terms)
    return Contents(manifest, tuple(recorded), old.drafter if manifest.drafting else None, old.card)
