"""The mappings in which transformers lists added tokens, in Python and in a tokenizer's files."""

from collections.abc import Mapping
from typing import Any

from tokenizers import AddedToken

from sidevocab.errors import TermError
from sidevocab.terms import Term

_ROLES = {f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")}
_ROLES |= {"additional_special_tokens", "extra_special_tokens"}
_OPTIONS = "single_word", "lstrip", "rstrip", "normalized", "special"


def added_tokens_in(mapping: Mapping[Any, Any]) -> list[AddedToken | Term]:
    """Return the tokens of a mapping, or none if it isn't one of these two kinds.

    They are special tokens by role, as `add_special_tokens` takes them and special_tokens_map.json
    has them, and added tokens by id, as in `added_tokens_decoder`.
    """
    if mapping.keys() <= _ROLES:
        lists = (
            value if isinstance(value, list | tuple) else [value] for value in mapping.values()
        )
        return [_token(value, special=True) for values in lists for value in values]
    if all(str(key).isdecimal() and _is_token(value) for key, value in mapping.items()):
        return [_token(mapping[key], special=False) for key in sorted(mapping, key=int)]
    return []


def _is_token(value: Any) -> bool:
    is_record = isinstance(value, Mapping) and {"content", "lstrip"} <= value.keys()
    return isinstance(value, AddedToken) or (is_record and isinstance(value["content"], str))


def _token(value: Any, *, special: bool) -> AddedToken | Term:
    """Return a copy of a token or of its record, which is a control token if `special`."""
    if isinstance(value, str):
        return Term(value, control=special, anywhere=True)
    if not _is_token(value):
        raise TermError(f"A special token is a string or an AddedToken, not {value!r:.60}.")
    record = value.__getstate__() if isinstance(value, AddedToken) else value
    options = {name: bool(record.get(name)) for name in _OPTIONS}
    return AddedToken(record["content"], **options | {"special": special or options["special"]})
