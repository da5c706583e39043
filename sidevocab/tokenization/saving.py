"""Saving a pack tokenizer and its settings, so that nothing can load it without its terms.

The base tokenizer and the terms go in a subfolder. The usual files are guards: they have a message
where transformers expects a version, so that it raises an error which quotes the message.
"""

import gzip
import json
import shutil
import tempfile
import zlib
from collections.abc import Container, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import JsonValue, TypeAdapter
from transformers import AutoTokenizer, PreTrainedTokenizerBase

from sidevocab.errors import SideVocabError
from sidevocab.files import OutputKind
from sidevocab.terms import Term

FOLDER = "sidevocab_tokenizer"

ADVICE = "This folder has sidevocab packs. Load it with sidevocab.from_pretrained(folder)"
"""What every guard says, in checkpoints too. Saved guards are recognised by it."""

AUTO_ADVICE = f"{ADVICE}, or with an auto class after: import sidevocab"

# If neither file existed, transformers would silently make an empty tokenizer.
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
_COMPRESSED_BACKEND = f"{_BACKEND}.gz"  # Uncompressed, it is most of a small checkpoint.
_MAX_BACKEND_BYTES = 2**28

PLAIN_SETTINGS = (
    "chat_template",
    "chat_control_tokens",
    "sanitize_control_tokens",
    "response_template",
    "model_max_length",
    "model_input_names",
    "padding_side",
    "truncation_side",
    "clean_up_tokenization_spaces",
    "split_special_tokens",
)
"""The attributes that every tokenizer has, and also takes as arguments."""

LANGUAGES = "src_lang", "tgt_lang"
"""The attributes in which a tokenizer for translation names a language's token."""

_EXTRA = "extra_special_tokens"
_WHISPER_PREFIX = "language", "task", "predict_timestamps"
_ADDED_ENDS = "add_bos_token", "add_eos_token"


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
        _apply_settings(tokenizer, {name: saved[name] for name in saved if name not in except_for})


_SAVED = TypeAdapter(SavedPacks)


def _find_conflict(folder: Path) -> str | None:
    paths = (folder / name for name in _GUARDS)
    is_plain = any(path.exists() and not is_guard(path) for path in paths)
    return "a tokenizer without packs" if is_plain else None


TOKENIZER_FOLDER = OutputKind(
    "a tokenizer",
    SideVocabError,
    find_conflict=_find_conflict,
    advice="It would be loaded instead of this one. Choose another folder.",
    replaces_folder=False,
)


def write(staged: Path, folder: Path, tokenizer: PreTrainedTokenizerBase) -> None:
    """Write the files of a pack tokenizer.

    Args:
        staged: The temporary folder to write in, from `updating(folder)`.
        folder: Their final folder. It may hold other files, such as a checkpoint's.
        tokenizer: The pack tokenizer.
    """
    backend, loaded = tokenizer.backend_tokenizer, []
    for term_index in backend.loaded:
        # Only the pack itself keeps a removed term, so that erasing it there is enough.
        terms = tuple(term.erased() if term.removed else term for term in term_index.terms)
        loaded.append(SavedTermIndex(term_index.ids.start, terms))
    active = [backend.loaded.index(term_index) for term_index in backend.active]
    saved = SavedPacks(backend.side_start, loaded, active, _changed_settings(tokenizer))

    base = tokenizer.without_packs()
    _prepare_for_saving(base)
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
        raise _damaged(folder) from error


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
        raise _damaged(folder) from error
    base.name_or_path = str(folder / FOLDER)
    return base


def is_guard(path: Path) -> bool:
    """Return whether the file at `path` is a guard, and so may be replaced."""
    text = path.read_text(encoding="utf-8", errors="replace") if path.is_file() else ""
    return ADVICE in text or text in _FORMAT_1_GUARDS


def carry_over(source: PreTrainedTokenizerBase, target: PreTrainedTokenizerBase) -> None:
    """If `source` is a pack tokenizer, copy its changed settings, if `target` has their tokens."""
    if hasattr(source, "base_tokenizer"):
        _apply_settings(target, _without_unknown_tokens(_changed_settings(source), target))


def _changed_settings(tokenizer: PreTrainedTokenizerBase) -> dict[str, JsonValue]:
    """Return the settings of a pack tokenizer that aren't those of its base.

    A token whose pack was unloaded is left out, as it would make a saved folder unloadable.
    """
    changed = {
        name: value
        for name in _setting_names(tokenizer)
        if (value := getattr(tokenizer, name, None))
        != getattr(tokenizer.base_tokenizer, name, None)
    }
    return _without_unknown_tokens(changed, tokenizer)


def _apply_settings(tokenizer: PreTrainedTokenizerBase, settings: Mapping[str, JsonValue]) -> None:
    """Give a pack tokenizer, whose packs are loaded, what `_changed_settings` returned."""
    for name in _setting_names(tokenizer):  # A file can set nothing else, and the order matters.
        if name in settings:
            setattr(tokenizer, name, settings[name])
    if settings.keys() & _WHISPER_PREFIX and hasattr(tokenizer, "set_prefix_tokens"):
        tokenizer.set_prefix_tokens()


def _without_unknown_tokens(
    settings: Mapping[str, Any], tokenizer: PreTrainedTokenizerBase
) -> dict[str, JsonValue]:
    def is_known(token: str | None) -> bool:
        return token is None or tokenizer.backend_tokenizer.token_to_id(token) is not None

    roles = {*tokenizer.SPECIAL_TOKENS_ATTRIBUTES, *LANGUAGES}
    return {
        name: [token for token in value if is_known(token)] if name == _EXTRA else value
        for name, value in settings.items()
        if name not in roles or is_known(value)
    }


def _setting_names(tokenizer: PreTrainedTokenizerBase) -> list[str]:
    roles = tokenizer.SPECIAL_TOKENS_ATTRIBUTES
    return [*PLAIN_SETTINGS, *roles, _EXTRA, *_ADDED_ENDS, *_WHISPER_PREFIX, *LANGUAGES]


def _prepare_for_saving(plain: PreTrainedTokenizerBase) -> None:
    """Have `save_pretrained` write all settings of `plain`, but none that names a term.

    A term would load from those files as a new base token.

    Args:
        plain: What `PackTokenizer.without_packs` returned. It is a shallow copy, so its
            collections are replaced and not edited.
    """

    def is_term(token: object) -> bool:
        return token is not None and plain.backend_tokenizer.token_to_id(str(token)) is None

    plain._special_tokens_map = {
        role: None if is_term(token) else token for role, token in plain._special_tokens_map.items()
    }
    plain._extra_special_tokens = [t for t in plain._extra_special_tokens if not is_term(t)]
    # transformers saves the current value of each argument that the tokenizer was made with.
    arguments = dict.fromkeys(name for name in PLAIN_SETTINGS if getattr(plain, name) is not None)
    terms = [name for name in LANGUAGES if is_term(getattr(plain, name, None))]
    kept = {name: value for name, value in plain.init_kwargs.items() if name not in terms}
    plain.init_kwargs = arguments | kept


def _compress_backend(folder: Path) -> None:
    compact = json.dumps(
        json.loads((folder / _BACKEND).read_bytes()), ensure_ascii=False, separators=(",", ":")
    )
    (folder / _COMPRESSED_BACKEND).write_bytes(gzip.compress(compact.encode(), 6, mtime=0))
    (folder / _BACKEND).unlink()


def _damaged(folder: Path) -> SideVocabError:
    return SideVocabError(f"{folder} has no pack tokenizer, or a damaged one. Save it again.")
