"""Saving a pack tokenizer so that nothing can load it without its terms.

The base tokenizer and the terms go in a subfolder. The usual files are guards: they have a message
where transformers expects a version, so that it stops and quotes the message.
"""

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

from sidevocab.errors import SideVocabError
from sidevocab.files import OutputKind
from sidevocab.terms import Term
from sidevocab.tokenization import settings

if TYPE_CHECKING:
    from sidevocab.tokenization.tokenizer import PackTokenizer

FOLDER = "sidevocab_tokenizer"

ADVICE = "This folder has sidevocab packs. Load it with sidevocab.from_pretrained(folder)"
"""What every guard says, in checkpoints too. Saved guards are recognised by it."""

AUTO_ADVICE = f"{ADVICE}, or with an auto class after: import sidevocab"

# Finding neither file, transformers would make an empty tokenizer.
_GUARDS = {
    "tokenizer.json": {"version": ADVICE},
    "tokenizer_config.json": {
        "tokenizer_class": "AutoPackTokenizer",
        "processor_class": "AutoTokenizer",  # Or `AutoProcessor` would swallow the message.
        "fast_tokenizer_files": [f"tokenizer.{AUTO_ADVICE}.json"],
    },
}
_FORMAT_1_GUARDS = (
    '{"model_type": "sidevocab", "transformers_weights": "Use sidevocab.from_pretrained(folder)"}',
    '{"version": "sidevocab: use sidevocab.PackTokenizer.from_pretrained"}',
)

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
            term is saved only here: in the base's files it would load as a new base token.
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
    paths = (folder / name for name in _GUARDS)
    is_plain = any(path.exists() and not is_guard(path) for path in paths)
    return "a tokenizer without packs" if is_plain else None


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
        # Only the pack itself keeps a removed term, so that erasing it there is enough.
        terms = tuple(term.erased() if term.removed else term for term in term_index.terms)
        loaded.append(SavedTermIndex(term_index.ids.start, terms))
    active = [backend.loaded.index(term_index) for term_index in backend.active]
    saved = SavedPacks(backend.side_start, loaded, active, settings.changes(tokenizer))

    base = tokenizer.without_packs()
    settings.prepare_for_saving(base)
    base.save_pretrained(staged / FOLDER)
    _compress_backend(staged / FOLDER)
    (staged / FOLDER / _PACKS).write_bytes(_SAVED.dump_json(saved, exclude_defaults=True))
    if not _find_conflict(folder):
        for name, guard in _GUARDS.items():
            (staged / name).write_text(json.dumps(guard))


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


def is_guard(path: Path) -> bool:
    """Return whether the file at `path` is a guard, and so may be replaced."""
    text = path.read_text(encoding="utf-8", errors="replace") if path.is_file() else ""
    return ADVICE in text or text in _FORMAT_1_GUARDS


def _compress_backend(folder: Path) -> None:
    compact = json.dumps(
        json.loads((folder / _BACKEND).read_bytes()), ensure_ascii=False, separators=(",", ":")
    )
    (folder / _COMPRESSED_BACKEND).write_bytes(gzip.compress(compact.encode(), 6, mtime=0))
    (folder / _BACKEND).unlink()


def _not_whole(folder: Path) -> SideVocabError:
    return SideVocabError(f"{folder} holds no whole pack tokenizer. Save one there again.")
