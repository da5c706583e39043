"""A pack tokenizer on disk, laid out so that nothing can load it without its terms."""

import gzip
import json
import shutil
import tempfile
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter
from transformers import AutoTokenizer, PreTrainedTokenizerBase

from sidevocab import guards
from sidevocab.errors import SideVocabError
from sidevocab.files import OutputKind
from sidevocab.terms import Term
from sidevocab.tokenization.backend import MergingBackend

FOLDER = "sidevocab_tokenizer"

_PACKS = "packs.json"
_BACKEND = "tokenizer.json"
_COMPRESSED_BACKEND = f"{_BACKEND}.gz"  # It would be most of a small checkpoint.
_MAX_BACKEND_BYTES = 2**28


@dataclass(frozen=True)
class SavedTermIndex:
    """One pack's terms, and the id of their first form."""

    start: int
    terms: tuple[Term, ...]


@dataclass(frozen=True)
class SavedPacks:
    """The contents of packs.json. The field names are the file format.

    Attributes:
        side_start: The first id that can belong to a pack.
        loaded: The loaded packs.
        active: The indices in `loaded` of the active packs, in order.
        special_terms: The terms that serve as special tokens, by role, such as "eos_token". They
            are kept out of the base's files, where they would load as new base tokens.
    """

    side_start: int
    loaded: list[SavedTermIndex]
    active: list[int]
    special_terms: dict[str, str]


_SAVED = TypeAdapter(SavedPacks)


def _find_conflict(folder: Path) -> str | None:
    return "a tokenizer that knows no packs" if _has_plain_tokenizer(folder) else None


TOKENIZER_FOLDER = OutputKind(
    "a tokenizer",
    SideVocabError,
    find_conflict=_find_conflict,
    advice="That one would load in this one's place. Choose another folder.",
    replaces_folder=False,
)


def write(
    staged: Path, folder: Path, base: PreTrainedTokenizerBase, backend: MergingBackend
) -> None:
    """Write the files of a pack tokenizer.

    Args:
        staged: The place to write in, from `updating(folder)`.
        folder: Where they are to go. It may hold other files, such as a checkpoint's.
        base: What `PackTokenizer.without_packs` returned. It loses special tokens that are terms.
        backend: The pack tokenizer's backend.
    """
    loaded = []
    for term_index in backend.loaded:
        # A removed term stays behind only in the pack, where its owner can erase it.
        terms = tuple(term.erased() if term.removed else term for term in term_index.terms)
        loaded.append(SavedTermIndex(term_index.ids.start, terms))
    active = [backend.loaded.index(term_index) for term_index in backend.active]
    saved = SavedPacks(backend.side_start, loaded, active, _take_special_terms(base, backend))

    base.save_pretrained(staged / FOLDER)
    _compress_backend(staged / FOLDER)
    (staged / FOLDER / _PACKS).write_bytes(_SAVED.dump_json(saved, exclude_defaults=True))
    if not _has_plain_tokenizer(folder):
        for name, guard in guards.TOKENIZER_FILES.items():
            (staged / name).write_text(guard)


def read_terms(folder: Path) -> SavedPacks:
    """Read the packs of the tokenizer that was saved in `folder`."""
    try:
        return _SAVED.validate_json((folder / FOLDER / _PACKS).read_bytes())
    except (OSError, ValueError) as error:
        raise _not_whole(folder) from error


def read_base(folder: Path, **options: Any) -> PreTrainedTokenizerBase:
    """Load the base of the tokenizer that was saved in `folder`, without running code from it."""
    try:
        with tempfile.TemporaryDirectory() as scratch:
            plain = Path(shutil.copytree(folder / FOLDER, Path(scratch, FOLDER)))
            if (plain / _COMPRESSED_BACKEND).exists():
                with gzip.open(plain / _COMPRESSED_BACKEND) as file:
                    (plain / _BACKEND).write_bytes(file.read(_MAX_BACKEND_BYTES))
            base = AutoTokenizer.from_pretrained(plain, **options | {"trust_remote_code": False})
    except (OSError, ValueError, EOFError, zlib.error) as error:
        raise _not_whole(folder) from error
    base.name_or_path = str(folder / FOLDER)
    return base


def _compress_backend(folder: Path) -> None:
    compact = json.dumps(
        json.loads((folder / _BACKEND).read_bytes()), ensure_ascii=False, separators=(",", ":")
    )
    (folder / _COMPRESSED_BACKEND).write_bytes(gzip.compress(compact.encode(), 6, mtime=0))
    (folder / _BACKEND).unlink()


def _not_whole(folder: Path) -> SideVocabError:
    return SideVocabError(f"{folder} holds no whole pack tokenizer. Save one there again.")


def _take_special_terms(base: PreTrainedTokenizerBase, backend: MergingBackend) -> dict[str, str]:
    """Remove the special tokens that are terms from `base`, and return the named ones by role."""

    def is_term(token: object) -> bool:
        return token is not None and backend.base.token_to_id(str(token)) is None

    # `base` is a shallow copy, so its two collections are replaced and not edited.
    named, extra = base._special_tokens_map, base._extra_special_tokens
    base._special_tokens_map = {
        role: None if is_term(token) else token for role, token in named.items()
    }
    base._extra_special_tokens = [token for token in extra if not is_term(token)]
    # A role whose pack was unloaded is left unset, as it would make the folder unloadable.
    return {
        role: str(token)
        for role, token in named.items()
        if is_term(token) and backend.token_to_id(str(token)) is not None
    }


def _has_plain_tokenizer(folder: Path) -> bool:
    paths = (folder / name for name in guards.TOKENIZER_FILES)
    return any(path.exists() and not guards.is_guard(path) for path in paths)
