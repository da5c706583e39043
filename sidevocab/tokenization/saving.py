"""A pack tokenizer on disk, laid out so that nothing can load it without its terms."""

import gzip
import json
import shutil
import tempfile
import zlib
from collections.abc import Container
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import JsonValue, TypeAdapter
from transformers import AutoTokenizer, PreTrainedTokenizerBase

from sidevocab import guards
from sidevocab.errors import SideVocabError
from sidevocab.files import OutputKind
from sidevocab.terms import Term
from sidevocab.tokenization import settings

if TYPE_CHECKING:
    from sidevocab.tokenization.tokenizer import PackTokenizer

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
        settings: What was set on the pack tokenizer, and not on its base. A setting that names a
            term is here alone, since from the base's files it would load as a new base token.
        special_terms: The terms that serve as special tokens, by role. Only format 1 has them here.
    """

    side_start: int
    loaded: list[SavedTermIndex]
    active: list[int]
    settings: dict[str, JsonValue] = field(default_factory=dict)
    special_terms: dict[str, str] = field(default_factory=dict)

    def apply_settings(
        self, tokenizer: PreTrainedTokenizerBase, except_for: Container[str] = ()
    ) -> None:
        """Set up a pack tokenizer, which has these packs loaded, as the saved one was."""
        saved = self.special_terms | self.settings
        settings.apply(tokenizer, {name: saved[name] for name in saved if name not in except_for})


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


def write(staged: Path, folder: Path, tokenizer: "PackTokenizer") -> None:
    """Write the files of a pack tokenizer.

    Args:
        staged: The place to write in, from `updating(folder)`.
        folder: Where they are to go. It may hold other files, such as a checkpoint's.
        tokenizer: The pack tokenizer.
    """
    backend, loaded = tokenizer.backend_tokenizer, []
    for term_index in backend.loaded:
        # A removed term stays behind only in the pack, where its owner can erase it.
        terms = tuple(term.erased() if term.removed else term for term in term_index.terms)
        loaded.append(SavedTermIndex(term_index.ids.start, terms))
    active = [backend.loaded.index(term_index) for term_index in backend.active]
    saved = SavedPacks(backend.side_start, loaded, active, settings.changes(tokenizer))

    base = tokenizer.without_packs()
    settings.prepare_for_saving(base)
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


def _has_plain_tokenizer(folder: Path) -> bool:
    paths = (folder / name for name in guards.TOKENIZER_FILES)
    return any(path.exists() and not guards.is_guard(path) for path in paths)
