"""Changes to a pack's terms. Each is a version, and none gives an old id another meaning."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from sidevocab.errors import PackError
from sidevocab.pack.limits import MAX_PARTS
from sidevocab.pack.manifest import Manifest, Version
from sidevocab.pack.part import Part
from sidevocab.terms import MAX_TERMS, Term, count_forms


class Contents(NamedTuple):
    manifest: Manifest
    parts: tuple[Part, ...]

    @property
    def terms(self) -> list[Term]:
        return [term for part in self.parts for term in part.terms]


def addition(before: Sequence[Term], added: Sequence[Term], **notes: Any) -> Version:
    if len(before) + len(added) > MAX_TERMS:
        raise PackError(f"A pack holds at most {MAX_TERMS:,} terms. Stack several packs instead.")
    first_id = count_forms(before)
    return Version(
        change="added",
        terms=(len(before), len(before) + len(added)),
        ids=(first_id, first_id + count_forms(added)),
        **notes,
    )


def additions(contents: Contents) -> Iterator[tuple[Version, Part]]:
    """Each version that added terms, and a part with those alone."""
    parts, first = iter(contents.parts), 0
    for version in contents.manifest.versions:
        if version.table:
            part, first = next(parts), version.terms[0]
        if version.change == "added":
            yield version, part.only(range(*(end - first for end in version.terms)))


def extended(old: Contents, new: Part, initializer: str) -> Contents:
    """The terms of `new` join the last part, whose networks then serve them too."""
    used = re.sub(r"(weighted_)?pieces", "adapter", initializer)  # It has its own mix of them.
    version = addition(old.terms, new.terms, initializer=used)
    return Contents(old.manifest.after(version), (*old.parts[:-1], old.parts[-1].followed_by(new)))


def check_can_follow(first: Contents, anchored: bool, parts: int) -> None:
    if first.manifest.anchored != anchored:
        raise PackError("A pack made under another head of the base can't be joined. Stack them.")
    if len(first.parts) + parts > MAX_PARTS:
        raise PackError(f"At most {MAX_PARTS} packs go into one. Stack several packs instead.")


def merged(first: Contents, second: Contents) -> Contents:
    """The parts and versions of `second` follow those of `first`."""
    first.manifest.base.check_same_base(second.manifest.base)
    check_can_follow(first, second.manifest.anchored, len(second.parts))
    shift = addition(first.terms, second.terms)
    terms, ids = shift.terms[0], shift.ids[0]
    versions = (
        version.model_copy(
            update={
                "terms": tuple(terms + end for end in version.terms),
                "ids": tuple(ids + end for end in version.ids),
                "removed": tuple(terms + index for index in version.removed),
            }
        )
        for version in second.manifest.versions
    )
    return Contents(first.manifest.after(*versions), first.parts + second.parts)


def without(old: Contents, terms: Iterable[Term]) -> Contents:
    """A term that two merged packs shared goes from both."""
    gone = {term.forms for term in terms}
    indices = (i for i, term in enumerate(old.terms) if term.forms in gone and not term.removed)
    manifest = old.manifest.after(Version(change="removed", removed=tuple(indices)))
    return Contents(manifest, tuple(_as_recorded(old.parts, manifest.versions)))


def tuned(old: Contents, parts: Sequence[Part]) -> Contents:
    version = addition([], old.terms).model_copy(update={"change": "tuned"})
    manifest = old.manifest if old.manifest.versions[-1] == version else old.manifest.after(version)
    return Contents(manifest, tuple(parts))


def rolled_back(old: Contents, number: int) -> Contents:
    versions = old.manifest.versions
    if not (isinstance(number, int) and 1 <= number <= len(versions)):
        raise PackError(f"There is no version {number!r}. This pack has 1 to {len(versions)}.")
    manifest = old.manifest.model_copy(update={"versions": versions[:number]})
    earlier = Contents(manifest, tuple(_as_recorded(old.parts, manifest.versions)))
    count = len(earlier.terms)
    if any(each.change == "tuned" and each.terms[0] < count for each in versions[number:]):
        raise PackError(f"Training has since changed version {number}'s weights. Use a saved copy.")
    if not all(term.text or term.removed for term in earlier.terms):
        raise PackError(f"Some terms of version {number} were erased since. Use a saved copy.")
    return earlier


def _as_recorded(parts: Sequence[Part], versions: Sequence[Version]) -> Iterator[Part]:
    """The parts with only the terms that `versions` add, and the removals that they record."""
    removed = {index for version in versions for index in version.removed}
    first, stop = 0, max(version.terms[1] for version in versions)
    for part in parts:
        if first < stop:
            part = part.only(range(min(len(part.terms), stop - first)))
            numbered = enumerate(part.terms, first)
            yield replace(part, terms=tuple(replace(t, removed=i in removed) for i, t in numbered))
        first += len(part.terms)
