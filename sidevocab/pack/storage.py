"""A pack's files: writing them, and reading them as untrusted data.

docs/pack-format.md is the specification. Each check raises `ValueError` with a clause, which
`read_pack` puts into its message.
"""

import hashlib
import io
import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import accumulate, islice, pairwise
from pathlib import Path
from typing import TYPE_CHECKING

import safetensors.torch
import torch
from pydantic import JsonValue, TypeAdapter, ValidationError
from torch import Tensor

from sidevocab.errors import PackError, TermError
from sidevocab.files import OutputKind, names_in
from sidevocab.pack.fingerprint import BaseFingerprint
from sidevocab.pack.manifest import MAX_PARTS, Manifest
from sidevocab.pack.weights import Part, StoredDrafter, blank_drafter, fill_in_zeros
from sidevocab.terms import (
    INNER,
    MAX_MEANING_TOKENS,
    MAX_TERM_CHARACTERS,
    MAX_TERMS,
    Form,
    Term,
    check_text,
)

if TYPE_CHECKING:
    from sidevocab.pack.pack import Pack

FORMAT_VERSION = 3

MANIFEST = "pack.json"
TERMS = "terms.jsonl"
WEIGHTS = "weights.safetensors"
CARD = "README.md"
FILES = (MANIFEST, TERMS, WEIGHTS, CARD)

MAX_BYTES = {MANIFEST: 4_000_000, TERMS: 64_000_000, WEIGHTS: 500_000_000, CARD: 4_000_000}
MAX_VALUES = 500_000_000
_MAX_LINE_BYTES = 64_000
_MAX_FORMS = 4
_MAX_SPELLINGS = 8  # Of a term with a meaning: singular or plural, either initial, NFC or NFD.
_MAX_SUBWORDS = 4 * MAX_TERM_CHARACTERS + 1  # A token for each byte, and a space.

# The fields of pack.json that format 1 wrote even when they were at their defaults.
_FORMAT_1_DEFAULTED = frozenset(
    {"head_width", "terms", "ids", "removed", "initializer", "table", "training", "had_corpus"}
    | {"curves", "lead", "size", "max_cost", "max_ordinary_cost", "tokens", "seed", "precision"}
    | {"micro_batch_tokens", "gradient_checkpointing"}
)

_DRAFTER = "drafter"
_TERM_SCHEMA = TypeAdapter(Term)


def pack_folder(disposable: frozenset[str] = frozenset()) -> OutputKind:
    """Describe a pack's folder as a destination, in which the `disposable` files may be lost."""

    def find_conflict(folder: Path) -> str | None:
        names = names_in(folder) - disposable
        foreign = names - set(FILES)
        is_pack = not foreign and {MANIFEST, TERMS} <= names
        return None if is_pack else f"something other than a pack ({min(foreign or names)})"

    return OutputKind("a pack", PackError, find_conflict=find_conflict, disposable=disposable)


PACK_FOLDER = pack_folder()


def to_files(pack: "Pack") -> dict[str, bytes]:
    """Return the bytes of each of a pack's files but the model card, or raise `PackError`."""
    files = _serialise(pack, FORMAT_VERSION, pack.manifest.model_dump(mode="json"))
    for name, data in files.items():
        if len(data) > MAX_BYTES[name]:
            raise PackError(f"The pack's {name} would be too large to open again. Split the terms.")
    return files


def digest(pack: "Pack") -> str:
    """Hash a pack's contents, whichever format they were read from.

    Saved reports hold this hash, so new optional fields must not change it. It is that of pack.json
    as format 1 wrote it, with any later field only where it isn't at its default.
    """
    full = pack.manifest.model_dump(mode="json")
    lean = pack.manifest.model_dump(mode="json", exclude_defaults=True)
    content = _as_format_1(full, lean)
    assert isinstance(content, dict)
    return hashlib.sha256(_serialise(pack, 1, content)[MANIFEST]).hexdigest()


def read_pack(folder: Path) -> tuple[Manifest, tuple[Part, ...], StoredDrafter | None]:
    """Read a pack, and raise `PackError` unless it is whole, consistent and within the limits."""
    if not (folder / MANIFEST).is_file():
        raise PackError(f"{folder} isn't a pack: it has no {MANIFEST}. Check the path.")
    file = MANIFEST  # The one that the error names if the next step fails.
    try:
        content = json.loads(_read(folder, MANIFEST))
        _check_format(folder, content.pop("format_version"))
        recorded = dict(content.pop("sha256"))
        manifest = Manifest.model_validate(content)

        file = TERMS
        records = _term_records(_read(folder, TERMS))
        terms = tuple(map(_TERM_SCHEMA.validate_python, records))

        file = WEIGHTS
        weights = _read(folder, WEIGHTS)
        for name, checksum in _checksums(content, records, weights).items():
            if recorded.get(name) != checksum:
                raise _damaged(folder / name, "it was changed or cut short after it was saved")

        file = TERMS
        for term in terms:
            _check_term(term, manifest.base.vocabulary_size)
        if not _matches_versions(terms, manifest):
            raise ValueError("its terms aren't those that the pack's versions record")

        file = WEIGHTS
        return manifest, *_checked_weights(safetensors.torch.load(weights), terms, manifest)
    except ValidationError as error:
        first = error.errors()[0]
        field = ".".join(map(str, first["loc"]))
        raise _damaged(folder / file, f"{field!r:.80}: {first['msg']}") from error
    except OSError as error:
        raise _damaged(folder / file, str(error.strerror)) from error
    except (AttributeError, LookupError, TypeError, RuntimeError, OverflowError) as error:
        raise _damaged(folder / file, "its entries are missing or of the wrong kind") from error
    except (ValueError, TermError, safetensors.SafetensorError) as error:
        raise _damaged(folder / file, str(error)) from error


def read_base(folder: Path) -> BaseFingerprint | None:
    """Return the base of the pack in `folder`, or None if that can't be read."""
    try:
        return BaseFingerprint.model_validate(json.loads(_read(folder, MANIFEST))["base"])
    except (OSError, RuntimeError, ValueError, LookupError, TypeError):
        return None


def read_card(folder: Path) -> str:
    """Return the model card in `folder`, or "" if there is none that is safe to read."""
    try:
        return _read(folder, CARD).decode(errors="surrogateescape")
    except (OSError, RuntimeError, ValueError):
        return ""


def _serialise(pack: "Pack", version: int, content: dict[str, JsonValue]) -> dict[str, bytes]:
    groups = {str(number): part.stored for number, part in enumerate(pack.parts)}
    if pack.drafter:
        groups[_DRAFTER] = pack.drafter.stored
    weights = safetensors.torch.save(
        {
            f"{prefix}.{name}": tensor.clone()  # Parts of a merged pack may share memory.
            for prefix, stored in groups.items()
            for name, tensor in stored.items()
            if tensor.any()
        }
    )
    records = [
        _TERM_SCHEMA.dump_python(term, mode="json", exclude_defaults=True)
        for term in pack.all_terms
    ]
    checksums = _checksums(content, records, weights)
    document = {"format_version": version, **content, "sha256": checksums}
    encoder = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"))
    return {
        MANIFEST: (json.dumps(document, indent=2) + "\n").encode(),
        TERMS: "".join(f"{encoder.encode(record)}\n" for record in records).encode(),
        WEIGHTS: weights,
    }


def _checksums(content: JsonValue, records: JsonValue, weights: bytes) -> dict[str, str]:
    """Hash each file: JSON by its values, so that converted line ends do no harm."""
    canonical = {
        MANIFEST: json.dumps(content, sort_keys=True).encode(),
        TERMS: json.dumps(records, sort_keys=True).encode(),
        WEIGHTS: weights,
    }
    return {name: hashlib.sha256(data).hexdigest() for name, data in canonical.items()}


def _as_format_1(full: JsonValue, lean: JsonValue) -> JsonValue:
    """Drop the fields of `full` that format 1 lacked and that `lean`, without defaults, lacks."""
    if isinstance(full, list) and isinstance(lean, list):
        return list(map(_as_format_1, full, lean))
    if isinstance(full, dict) and isinstance(lean, dict):
        return {
            name: _as_format_1(value, lean.get(name))
            for name, value in full.items()
            if name in lean or name in _FORMAT_1_DEFAULTED
        }
    return full


def _damaged(path: Path, cause: str) -> PackError:
    return PackError(
        f"{path} is damaged: {cause}. Get a fresh copy of the pack, or build it again."
    )


def _read(folder: Path, name: str) -> bytes:
    """Read one of a pack's files, unless it is too large or links to a file elsewhere."""
    path, folder = (folder / name).resolve(), folder.resolve()
    # The Hub's cache is the one place where a pack's files are links.
    cache = next((up.parent for up in folder.parents if up.name.startswith("models--")), None)
    if path.parent != folder and not (cache and path.is_relative_to(cache)):
        raise ValueError("it is a link to a file outside the pack")
    if path.stat().st_size > MAX_BYTES[name] or not path.is_file():
        raise ValueError(f"it must be a file of at most {MAX_BYTES[name]:,} bytes")
    return path.read_bytes()


def _check_format(folder: Path, version: int) -> None:
    if version > FORMAT_VERSION:
        raise PackError(
            f"{folder} is in pack format {version}, and this sidevocab reads up to format "
            f"{FORMAT_VERSION}. Upgrade sidevocab."
        )
    if version not in range(1, FORMAT_VERSION + 1):
        raise ValueError(f"there is no format {version}")


def _term_records(data: bytes) -> list[JsonValue]:
    """Parse the lines of terms.jsonl that aren't blank, after checking their number and length."""
    lines = list(islice((line for line in io.BytesIO(data) if line.strip()), MAX_TERMS + 1))
    if len(lines) > MAX_TERMS or max(map(len, lines), default=0) > _MAX_LINE_BYTES:
        raise ValueError(
            f"it must have at most {MAX_TERMS:,} lines, of {_MAX_LINE_BYTES:,} bytes each"
        )
    return list(map(json.loads, lines))


def _check_term(term: Term, vocabulary_size: int) -> None:
    most = _MAX_FORMS * _MAX_SPELLINGS + len(term.meaning) if term.meaning else _MAX_FORMS
    if not max(1, len(term.meaning)) <= len(term.forms) <= most:
        raise ValueError(f"a term must have 1 to {most} forms, and one for each embedding")
    if not term.text and term == term.erased():
        return
    try:
        check_text(term.text, anywhere=bool(term.anywhere))
    except TermError as error:  # Its advice is for the author of a term list.
        rule = f"1 to {MAX_TERM_CHARACTERS} printable characters"
        raise ValueError(f"a term must have {rule}, unlike {term.text[:40]!r}") from error
    if term.base_id is not None and not (term.is_added_token and len(term.forms) == 1):
        raise ValueError(f"{term.text!r} has a base id, but isn't an added token")

    spellings = term.forms
    if term.meaning:
        spellings = tuple(filter(None, term.forms))
        followers = ((),) * (len(term.meaning) - bool(spellings))
        is_short = sum(map(len, term.meaning)) <= MAX_MEANING_TOKENS
        is_word = term.gloss and not term.is_added_token
        if not (is_word and is_short and term.forms == spellings + followers):
            raise ValueError(f"the meaning of {term.text!r} doesn't fit its ids")
    if not all(_is_valid(form, vocabulary_size) for form in spellings + term.meaning):
        raise ValueError(f"the base can't spell {term.text!r} as it is listed")


def _is_valid(form: Form, vocabulary_size: int) -> bool:
    return 0 < len(form) <= _MAX_SUBWORDS and all(
        len(subword.removeprefix(INNER)) == 1
        if isinstance(subword, str)
        else 0 <= subword < vocabulary_size
        for subword in form
    )


def _matches_versions(terms: Sequence[Term], manifest: Manifest) -> bool:
    """Replay the versions, and return whether they give exactly these terms, ids and removals."""
    first_ids = list(accumulate((len(term.forms) for term in terms), initial=0))
    versions, term_count = manifest.versions, 0
    for version in versions:
        start, stop = version.terms
        if version.change == "added":
            is_valid = term_count == start < stop <= len(terms) and (start or version.table)
            term_count = stop
        else:
            is_build = version.table or version.training or version.meanings
            is_valid = 0 <= start <= stop <= term_count and not is_build
        if not is_valid or version.ids != (first_ids[start], first_ids[stop]):
            return False
    return (
        term_count == len(terms)
        and bool(terms or manifest.drafting)
        and sum(version.drafting is not None for version in versions) <= 1
        and sum(version.table is not None for version in versions) <= MAX_PARTS
        and {index for version in versions for index in version.removed}
        == {index for index, term in enumerate(terms) if term.removed}
    )


def _checked_weights(
    tensors: Mapping[str, Tensor], terms: tuple[Term, ...], manifest: Manifest
) -> tuple[tuple[Part, ...], StoredDrafter | None]:
    """Group the tensors by the prefixes of their keys, as in "0.bias" or "drafter.tokens"."""
    groups: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for key, tensor in tensors.items():
        prefix, _, name = key.partition(".")
        groups[prefix][name] = tensor

    tables = {version.terms[0]: version.table for version in manifest.versions if version.table}
    parts, weight_count = [], 0
    for number, (start, stop) in enumerate(pairwise([*tables, len(terms)])):
        saved = Part(terms[start:stop], tables[start], groups.pop(str(number), {}))
        _check_sizes(saved)
        blank = saved.blank(manifest.base).state_dict()
        weight_count += sum(tensor.numel() for tensor in blank.values())
        if weight_count > MAX_VALUES:
            raise ValueError(f"a pack has at most {MAX_VALUES:,} weights")
        parts.append(Part(saved.terms, saved.table, fill_in_zeros(saved.stored, blank)))

    drafter = None
    if record := manifest.drafting:
        drafter = _checked_drafter(groups.pop(_DRAFTER, {}), record.tokens, manifest.base)
    if groups:
        raise ValueError(f"the pack has no part {min(groups)!r:.60}")
    return tuple(parts), drafter


def _check_sizes(part: Part) -> None:
    """Check what sets the shapes of a part's tensors: its kind of terms, and two of the tensors."""
    if any(bool(term.meaning) != part.teaches for term in part.terms):
        raise ValueError("only some terms of a part have a meaning")
    for name, highest in (("seed_shares", 1), ("clusters", len(part.terms))):
        tensor = part.stored.get(name)
        if tensor is not None and not ((tensor >= 0) & (tensor <= highest)).all():
            raise ValueError(f"the tensor {name!r} is out of range")


def _checked_drafter(
    saved: Mapping[str, Tensor], token_count: int, base: BaseFingerprint
) -> StoredDrafter:
    with torch.device("meta"):
        blank = blank_drafter(base, token_count).state_dict()
    stored = fill_in_zeros(saved, blank)
    tokens = stored["tokens"]
    if tokens[0] < 0 or tokens[-1] >= base.vocabulary_size or (tokens.diff() <= 0).any():
        raise ValueError("the drafter's tokens aren't base ids in ascending order")
    return StoredDrafter(stored)
