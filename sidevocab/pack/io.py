"""A pack's contents to files and back. docs/pack-format.md is the specification."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import safetensors.torch
from pydantic import JsonValue, TypeAdapter, ValidationError
from torch import Tensor

from sidevocab.errors import PackError, TermError
from sidevocab.files import OutputKind, names_in
from sidevocab.pack import limits
from sidevocab.pack.drafter import StoredDrafter
from sidevocab.pack.history import Contents
from sidevocab.pack.manifest import CARD, FILES, MANIFEST, TERMS, WEIGHTS, Manifest
from sidevocab.pack.part import Part, fill_in_zeros
from sidevocab.terms import Term

FORMAT_VERSION = 3

# The fields of pack.json that had defaults in format 1, which wrote them all the same.
_FORMAT_1_DEFAULTED = frozenset(
    {"head_width", "terms", "ids", "removed", "initializer", "table", "training", "had_corpus"}
    | {"curves", "lead", "size", "max_cost", "max_ordinary_cost", "tokens", "seed", "precision"}
    | {"micro_batch_tokens", "gradient_checkpointing"}
)

_DRAFTER = "drafter"
_TERM_SCHEMA = TypeAdapter(Term)


def pack_folder(disposable: frozenset[str] = frozenset()) -> OutputKind:
    """Describe a pack's folder as a destination, in which the `disposable` files may be lost."""
    find_conflict = partial(_find_conflict, disposable)
    return OutputKind("a pack", PackError, find_conflict=find_conflict, disposable=disposable)


def _find_conflict(disposable: frozenset[str], folder: Path) -> str | None:
    names = names_in(folder) - disposable
    if names <= set(FILES) and {MANIFEST, TERMS} <= names:
        return None
    foreign = names - set(FILES)
    return f"something other than a pack ({min(foreign or names)})"


PACK_FOLDER = pack_folder()


def to_files(contents: Contents) -> dict[str, bytes]:
    """Serialise a pack to the bytes of each of its files, apart from the card."""
    files = _serialise(FORMAT_VERSION, contents.manifest.model_dump(mode="json"), contents)
    for name, data in files.items():
        if len(data) > limits.MAX_BYTES[name]:
            raise PackError(f"The pack's {name} would be too large to open again. Split the terms.")
    return files


def digest(contents: Contents) -> str:
    """Hash a pack's contents, whichever format they were read from.

    Saved reports hold this hash, so it must outlast new optional fields. It is that of pack.json
    as format 1 wrote it, with any later field only where it isn't at its default.
    """
    manifest = contents.manifest
    content = _without_later_defaults(
        manifest.model_dump(mode="json"), manifest.model_dump(mode="json", exclude_defaults=True)
    )
    return hashlib.sha256(_serialise(1, content, contents)[MANIFEST]).hexdigest()


def from_folder(folder: Path) -> Contents:
    """Read a pack, and raise `PackError` unless it is whole, consistent and within the limits."""
    if not (folder / MANIFEST).is_file():
        raise PackError(f"{folder} isn't a pack: it has no {MANIFEST}. Check the path.")
    file = MANIFEST  # The one to blame if the next step fails.
    try:
        content = json.loads(limits.read(folder, MANIFEST))
        _check_version(folder, content.pop("format_version"))
        recorded = dict(content.pop("sha256"))
        manifest = Manifest.model_validate(content)

        file = TERMS
        records = list(map(json.loads, limits.term_lines(limits.read(folder, TERMS))))
        terms = tuple(map(_TERM_SCHEMA.validate_python, records))

        file = WEIGHTS
        weights = limits.read(folder, WEIGHTS)
        for name, checksum in _checksums(content, records, weights).items():
            if recorded.get(name) != checksum:
                raise _damaged(folder, name, "it was changed or cut short after it was saved")

        file = TERMS
        limits.check_terms(terms, manifest)
        file = WEIGHTS
        return _contents(manifest, terms, safetensors.torch.load(weights))
    except ValidationError as error:
        first = error.errors()[0]
        field = ".".join(map(str, first["loc"]))
        raise _damaged(folder, file, f"{field!r:.80}: {first['msg']}") from error
    except OSError as error:
        raise _damaged(folder, file, str(error.strerror)) from error
    except (AttributeError, LookupError, TypeError, RuntimeError, OverflowError) as error:
        raise _damaged(folder, file, "its entries are missing or of the wrong kind") from error
    except (ValueError, TermError, safetensors.SafetensorError) as error:
        raise _damaged(folder, file, str(error)) from error


def read_card(folder: Path) -> str:
    """Return the model card in `folder`, or "" if there is none that is safe to read."""
    try:
        return limits.read(folder, CARD).decode(errors="surrogateescape")
    except (OSError, RuntimeError, ValueError):
        return ""


def _serialise(version: int, content: Any, contents: Contents) -> dict[str, bytes]:
    terms = contents.terms
    groups = {str(number): part.stored for number, part in enumerate(contents.parts)}
    groups |= {_DRAFTER: contents.drafter.stored} if contents.drafter else {}
    records = [_TERM_SCHEMA.dump_python(term, mode="json", exclude_defaults=True) for term in terms]
    weights = safetensors.torch.save(
        {
            f"{prefix}.{name}": tensor.clone()  # Parts of a merged pack may share memory.
            for prefix, stored in groups.items()
            for name, tensor in stored.items()
            if tensor.any()  # A tensor of zeros is left out.
        }
    )
    checksums = _checksums(content, records, weights)
    document = {"format_version": version, **content, "sha256": checksums}
    lines = (json.dumps(record, ensure_ascii=False, separators=(",", ":")) for record in records)
    return {
        MANIFEST: (json.dumps(document, indent=2) + "\n").encode(),
        TERMS: "".join(f"{line}\n" for line in lines).encode(),
        WEIGHTS: weights,
    }


def _without_later_defaults(full: JsonValue, lean: JsonValue) -> JsonValue:
    """Drop the fields of `full` that format 1 lacked and that `lean`, without defaults, lacks."""
    if isinstance(full, list) and isinstance(lean, list):
        return list(map(_without_later_defaults, full, lean))
    if isinstance(full, dict) and isinstance(lean, dict):
        return {
            name: _without_later_defaults(value, lean.get(name))
            for name, value in full.items()
            if name in lean or name in _FORMAT_1_DEFAULTED
        }
    return full


def _contents(
    manifest: Manifest, terms: tuple[Term, ...], tensors: Mapping[str, Tensor]
) -> Contents:
    """Give each part its terms, and share out the tensors by keys such as "0.bias"."""
    beginnings = [
        (version.terms[0], version.table) for version in manifest.versions if version.table
    ]
    stops = [*(start for start, _ in beginnings), len(terms)][1:]
    prefixes = [*map(str, range(len(stops))), *([_DRAFTER] if manifest.drafting else [])]
    groups: dict[str, dict[str, Tensor]] = {prefix: {} for prefix in prefixes}
    for key, tensor in tensors.items():
        prefix, _, name = key.partition(".")
        groups[prefix][name] = tensor

    drafter = None
    if record := manifest.drafting:
        drafter = StoredDrafter.checked(groups.pop(_DRAFTER), record.tokens, manifest.base)
    parts, weight_count = [], 0
    for (start, table), stop, saved in zip(beginnings, stops, groups.values(), strict=True):
        part = Part(terms[start:stop], table, saved)
        limits.check_indices(part)
        blank = part.blank(manifest.base).state_dict()
        weight_count += sum(tensor.numel() for tensor in blank.values())
        if weight_count > limits.MAX_VALUES:
            raise ValueError(f"a pack has at most {limits.MAX_VALUES:,} weights")
        parts.append(replace(part, stored=fill_in_zeros(saved, blank)))
    return Contents(manifest, tuple(parts), drafter)


def _check_version(folder: Path, version: Any) -> None:
    if version > FORMAT_VERSION:
        raise PackError(
            f"{folder} is in pack format {version}, and this sidevocab reads up to format "
            f"{FORMAT_VERSION}. Upgrade sidevocab."
        )
    if version not in range(1, FORMAT_VERSION + 1):
        raise ValueError(f"there is no format {version}")


def _checksums(content: Any, records: Any, weights: bytes) -> dict[str, str]:
    """Hash each file: JSON by its values, so that converted line ends do no harm."""
    canonical = {
        MANIFEST: json.dumps(content, sort_keys=True).encode(),
        TERMS: json.dumps(records, sort_keys=True).encode(),
        WEIGHTS: weights,
    }
    return {name: hashlib.sha256(data).hexdigest() for name, data in canonical.items()}


def _damaged(folder: Path, file: str, cause: str) -> PackError:
    return PackError(
        f"{folder / file} is damaged: {cause}. Get a fresh copy of the pack, or build it again."
    )
