"""Saving and copying a pack tokenizer's settings, of which transformers saves only some."""

from collections.abc import Mapping
from typing import Any

from pydantic import JsonValue
from transformers import PreTrainedTokenizerBase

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


def changes(tokenizer: PreTrainedTokenizerBase) -> dict[str, JsonValue]:
    """Return the settings of a pack tokenizer that aren't those of its base.

    A token whose pack was unloaded is left out, as it would make a saved folder unloadable.
    """
    changed = {
        name: value
        for name in _names(tokenizer)
        if (value := getattr(tokenizer, name, None))
        != getattr(tokenizer.base_tokenizer, name, None)
    }
    return _without_unknown_tokens(changed, tokenizer)


def carry_over(source: PreTrainedTokenizerBase, target: PreTrainedTokenizerBase) -> None:
    """If `source` is a pack tokenizer, give `target` its changes, as far as it has their tokens."""
    if hasattr(source, "base_tokenizer"):
        apply(target, _without_unknown_tokens(changes(source), target))


def apply(tokenizer: PreTrainedTokenizerBase, settings: Mapping[str, JsonValue]) -> None:
    """Give a pack tokenizer, whose packs are loaded, the settings that `changes` returned."""
    for name in _names(tokenizer):  # A file can set nothing else, and the order matters.
        if name in settings:
            setattr(tokenizer, name, settings[name])
    if settings.keys() & _WHISPER_PREFIX and hasattr(tokenizer, "set_prefix_tokens"):
        tokenizer.set_prefix_tokens()


def prepare_for_saving(plain: PreTrainedTokenizerBase) -> None:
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
    # transformers saves the present value of each argument that the tokenizer was made with.
    arguments = dict.fromkeys(name for name in PLAIN_SETTINGS if getattr(plain, name) is not None)
    terms = [name for name in LANGUAGES if is_term(getattr(plain, name, None))]
    kept = {name: value for name, value in plain.init_kwargs.items() if name not in terms}
    plain.init_kwargs = arguments | kept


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


def _names(tokenizer: PreTrainedTokenizerBase) -> list[str]:
    roles = tokenizer.SPECIAL_TOKENS_ATTRIBUTES
    return [*PLAIN_SETTINGS, *roles, _EXTRA, *_ADDED_ENDS, *_WHISPER_PREFIX, *LANGUAGES]
