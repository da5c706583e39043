"""A pack's contents to files and back. docs/pack-format.md is the specification."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import safetensors.torch
from pydantic import TypeAdapter, ValidationError
from torch import Tensor

from sidevocab.errors import PackError, SideVocabError
from sidevocab.pack import tensors
from sidevocab.pack.folder import MANIFEST, TERMS, WEIGHTS
from sidevocab.pack.manifest import Manifest
from sidevocab.terms import Term, clean_terms

FORMAT_VERSION = 1

_MAX_BYTES = {MANIFEST: 1_000_000, TERMS: 200_000_000, WEIGHTS: 500_000_000}
_TERM = TypeAdapter(Term)


def to_files(
    manifest: Manifest, terms: Sequence[Term], stored: Mapping[str, Tensor]
) -> dict[str, bytes]:
    records = [_TERM.dump_python(term, mode="json", exclude_defaults=True) for term in terms]
    weights = safetensors.torch.save({name: t.contiguous() for name, t in stored.items()})
    content = manifest.model_dump(mode="json")
    checksums = _checksums(content, records, weights)
    document = {"format_version": FORMAT_VERSION, **content, "sha256": checksums}
    lines = (json.dumps(record, ensure_ascii=False, separators=(",", ":")) for record in records)
    return {
        MANIFEST: (json.dumps(document, indent=2) + "\n").encode(),
        TERMS: "".join(f"{line}\n" for line in lines).encode(),
        WEIGHTS: weights,
    }


def from_folder(folder: Path) -> tuple[Manifest, tuple[Term, ...], dict[str, Tensor]]:
    if not (folder / MANIFEST).is_file():
        raise PackError(f"{folder} isn't a pack: it has no {MANIFEST}. Check the path.")
    file = MANIFEST
    try:
        content = json.loads(_read(folder, MANIFEST))
        _check_version(folder, content.pop("format_version"))
        recorded = dict(content.pop("sha256"))
        manifest = Manifest.model_validate(content)

        file = TERMS
        records = [json.loads(line) for line in _read(folder, TERMS).splitlines() if line.strip()]
        terms = tuple(map(_TERM.validate_python, records))
        _check_terms(terms, manifest.base.vocabulary_size)

        file = WEIGHTS
        weights = _read(folder, WEIGHTS)
        for name, checksum in _checksums(content, records, weights).items():
            if recorded.get(name) != checksum:
                raise _damaged(folder, name, "it was changed or cut short after it was saved")
        stored = safetensors.torch.load(weights)
        tensors.check(stored, terms, manifest.base)
    except ValidationError as error:
        first = error.errors()[0]
        field = ".".join(map(str, first["loc"]))
        raise _damaged(folder, file, f"{field!r}: {first['msg']}") from error
    except OSError as error:
        raise _damaged(folder, file, str(error.strerror)) from error
    except (AttributeError, KeyError, TypeError, RecursionError) as error:
        raise _damaged(folder, file, "its entries are missing or of the wrong kind") from error
    except (ValueError, safetensors.SafetensorError) as error:
        raise _damaged(folder, file, str(error)) from error
    return manifest, terms, stored


def _read(folder: Path, name: str) -> bytes:
    path = folder / name
    if path.stat().st_size > _MAX_BYTES[name] or not path.is_file():
        raise ValueError(f"it must be a file of at most {_MAX_BYTES[name]:,} bytes")
    return path.read_bytes()


def _check_version(folder: Path, version: Any) -> None:
    if version > FORMAT_VERSION:
        raise PackError(
            f"{folder} is in pack format {version}, and this sidevocab reads up to format "
            f"{FORMAT_VERSION}. Upgrade sidevocab."
        )
    if version != FORMAT_VERSION:
        raise ValueError(f"there is no format {version}")


def _check_terms(terms: Sequence[Term], vocabulary_size: int) -> None:
    try:
        clean_terms(terms)
    except SideVocabError as error:
        raise ValueError(str(error).partition(". ")[0]) from error
    if not terms:
        raise ValueError("it lists no terms")
    for term in terms:
        pieces_fit = all(
            len(piece) == 1 if isinstance(piece, str) else 0 <= piece < vocabulary_size
            for form in term.forms
            for piece in form
        )
        if not (term.forms and all(term.forms) and pieces_fit):
            raise ValueError(f"the base can't spell {term.text!r} as it is listed")


def _checksums(content: Any, records: Any, weights: bytes) -> dict[str, str]:
    """Of what the JSON says, not of its bytes, so that converted line ends do no harm."""
    parts = {
        MANIFEST: json.dumps(content, sort_keys=True).encode(),
        TERMS: json.dumps(records, sort_keys=True).encode(),
        WEIGHTS: weights,
    }
    return {name: hashlib.sha256(part).hexdigest() for name, part in parts.items()}


def _damaged(folder: Path, file: str, cause: str) -> PackError:
    return PackError(
        f"{folder / file} is damaged: {cause}. Get a fresh copy of the pack, or build it again."
    )
