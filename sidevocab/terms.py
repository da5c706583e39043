"""Terms, their tokenizations in base tokens, and the rule for word boundaries."""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import KW_ONLY, dataclass
from numbers import Real
from typing import TYPE_CHECKING, Any

import regex

from sidevocab.errors import TermError

MAX_TERMS = 200_000
MAX_TERM_CHARACTERS = 200
MAX_SIMILAR = 32
MAX_MEANING_TOKENS = 128

Subword = int | str
"""A base token id, or one character that the base turns into its unknown token.

The prefix `INNER` marks a character in the middle of a word, which WordPiece writes differently.
"""

INNER = "##"

Form = tuple[Subword, ...]
"""One tokenization of a term in base tokens, such as with or without a leading space."""

Key = Form | str
"""What a side id matches: its form, an added token's text, or for a meaning, text and form."""

UNSPACED_LETTER = (
    r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}\p{Yi}"
    "\u3031-\u3035\u303c\u30fc\uff70\uff9e\uff9f]"  # Unicode gives kana signs ("ー") no script.
)
"""A pattern for a character of a script that is written without spaces between words."""

# U+200C and U+200D join letters. U+FE0F, which ends many emoji, is a mark but not part of a word.
WORD_CHARACTER = f"[\\w\\p{{N}}\u200c\u200d&&[^{UNSPACED_LETTER}\ufe0f]]"
"""The rule for word boundaries: a term can't start or end between two of these characters.

The pattern means the same to `regex.V1` and to Oniguruma, which runs an export's tokenizer.
"""

TERMINAL_CODE = re.compile(r"\x1b\[[\d;?]*[A-Za-z]")
"""An ANSI escape code, such as a colour, left in text that was saved from a terminal."""

_CONTROL = regex.compile(r"[\p{Cc}\p{Cs}]")  # Cs: lone surrogates, which tokenizers reject.
_WORD_START = regex.compile(WORD_CHARACTER, regex.V1)
_UNSPACED_START = regex.compile(rf"(?=\p{{L}}){UNSPACED_LETTER}")
_WORD = regex.compile(rf"{WORD_CHARACTER}+|\p{{L}}", regex.V1)
_TAG = re.compile(r"<\S(.*\S)?>|\[\S+\]")
_WHITE_SPACE_CONTROLS = re.compile("[\t\n\r]")


@dataclass(frozen=True)
class Term:
    """A word or phrase that a pack teaches the meaning of, or makes one token.

    >>> Term("AF", full_form="atrial fibrillation", similar={"arrhythmia": 2, "flutter": 1})

    >>> Term("ATG", anywhere=True)

    A pack fills in the fields from `forms` to `is_learned`, and ignores any values that are given.

    Attributes:
        text: The word or phrase, of 1 to 200 characters.
        control: Whether it is a control token, such as `[TRADE]`, which matches wherever its text
            occurs and is dropped by `skip_special_tokens`.
        definition: What it means. `build` teaches this, and `from_terms` initialises from it.
        similar: Words that initialise its embedding: one word, a list of words or of
            `(word, weight)` pairs, or a mapping from words to weights. They are stored as pairs.
        full_form: What an abbreviation stands for. It is used as the definition is.
        frequency: How common or important it is. Higher ones come first in training.
        forms: The base tokens that each of its side ids stands for. There is a form for each of
            its tokenizations, and an empty one for each meaning id that follows it.
        uses: How often it was used in the training text.
        tokens_saved: How many tokens it saved there.
        is_letter: Whether it is a letter that the base lacks, which matches inside words too.
        removed: Whether it was removed from its pack. It keeps its ids, but is never used.
        base_id: The id that it keeps, if it is a base token that was listed in order to train it.
        meaning: If the pack teaches its meaning, that text's base tokens, split into one run for
            each embedding. Its forms share the first embedding, and its meaning ids take the rest.
        is_learned: Whether the build's check found the meaning in the model's output. It is None
            if the term wasn't checked.
        anywhere: Whether it matches wherever its text occurs, even inside a word, and decodes as
            it is written. By default only white space and tags such as `<think>` and `[E1]` do.
        single_word: As in transformers' `AddedToken`, whether it then needs a word boundary on
            both sides. This and the next three fields imply `anywhere`.
        lstrip: Whether its match includes the white space before it.
        rstrip: Whether its match includes the white space after it.
        normalized: Whether its case and accents follow the base's normaliser.

    Raises:
        TermError: If `similar` has another shape, or a weight that is negative or not finite.
    """

    text: str
    control: bool = False
    definition: str = ""
    similar: tuple[tuple[str, float], ...] = ()
    full_form: str = ""
    frequency: float | None = None
    forms: tuple[Form, ...] = ()
    uses: int = 0
    tokens_saved: int = 0
    is_letter: bool = False
    removed: bool = False
    _: KW_ONLY
    base_id: int | None = None
    meaning: tuple[tuple[int, ...], ...] = ()
    is_learned: bool | None = None
    anywhere: bool | None = None
    single_word: bool = False
    lstrip: bool = False
    rstrip: bool = False
    normalized: bool = False

    if TYPE_CHECKING:  # `similar` accepts more shapes than the one that is stored.

        def __init__(
            self,
            text: str,
            control: bool = False,
            definition: str = "",
            similar: str | Iterable[str | tuple[str, float]] | Mapping[str, float] | None = (),
            full_form: str = "",
            frequency: float | None = None,
            forms: tuple[Form, ...] = (),
            uses: int = 0,
            tokens_saved: int = 0,
            is_letter: bool = False,
            removed: bool = False,
            *,
            base_id: int | None = None,
            meaning: tuple[tuple[int, ...], ...] = (),
            is_learned: bool | None = None,
            anywhere: bool | None = None,
            single_word: bool = False,
            lstrip: bool = False,
            rstrip: bool = False,
            normalized: bool = False,
        ) -> None: ...

    def __post_init__(self) -> None:
        if not isinstance(self.similar, tuple) or self.similar:
            object.__setattr__(self, "similar", _weighted_words(self.similar))

    @property
    def related(self) -> tuple[tuple[str, float], ...]:
        """The similar words and the full form, as `(words, weight)` pairs."""
        if self.full_form:
            return (*self.similar, (self.full_form, 1.0))
        return self.similar

    @property
    def gloss(self) -> str:
        """The full form and the definition as one text, which is empty if it has neither."""
        return ", ".join(filter(None, dict.fromkeys([self.full_form, self.definition])))

    @property
    def is_added_token(self) -> bool:
        """Whether it is found in the raw text and has one id, as with `add_tokens`."""
        return bool(self.control or self.anywhere)

    @property
    def cuts(self) -> bool:
        """Whether text is split at it before the base tokenizer runs, as with `add_tokens`."""
        return bool(self.anywhere) or self.base_id is not None

    def erased(self) -> "Term":
        """Return a removed term that takes up as many ids as this one, without its content."""
        forms, meaning = ((),) * len(self.forms), ((),) * len(self.meaning)
        return Term("", forms=forms, removed=True, meaning=meaning)


def key_of(term: Term, form: Form) -> Key:
    """Return what one of a term's forms matches. Of two ids with one key, only one is used."""
    if term.meaning:
        return term.text, term.gloss, *form
    return term.text if term.is_added_token else form


def keys_of(term: Term) -> tuple[Key, ...]:
    """Return the key of each of a term's forms."""
    return tuple(key_of(term, form) for form in term.forms)


def is_base_token(term: Term) -> bool:
    """Return whether a term is a base token, whose base embeddings initialise its side ones."""
    return term.forms == ((term.base_id,),)


def has_unknown(form: Form) -> bool:
    """Return whether a form holds a character that the base reads as its unknown token."""
    return str in map(type, form)


def by_importance(terms: Iterable[Term]) -> list[Term]:
    """Return the terms from the highest frequency down. Equal ones keep their order."""
    return sorted(terms, key=lambda term: -(term.frequency or 0))


def count_forms(terms: Iterable[Term]) -> int:
    """Return the number of side ids that the terms take up."""
    return sum(len(term.forms) for term in terms)


def count_embeddings(term: Term) -> int:
    """Return how many embeddings a term has in the side table."""
    return len(term.meaning) or 1


def embedding_indices(term: Term) -> list[int]:
    """Return which of a term's embeddings each of its side ids has."""
    shared = len(term.forms) - count_embeddings(term)
    return [max(0, index - shared) for index in range(len(term.forms))]


def starts_word(text: str) -> bool:
    """Return whether a letter in front of `text` would make it part of a longer word."""
    return _WORD_START.match(text) is not None


def starts_unspaced(text: str) -> bool:
    """Return whether `text` starts with a letter of a script that is written without spaces."""
    return _UNSPACED_START.match(text) is not None


def words_in(text: str) -> list[str]:
    """Return the words of `text`. In a script without spaces, each letter counts as one."""
    return _WORD.findall(text)


def checked(term: Term) -> Term:
    """Validate a user's term, normalise its white space, and drop the fields that a pack fills in.

    Raises:
        TermError: If a field has the wrong type, or is out of range.
    """
    texts = [term.text, term.definition, term.full_form]
    if not all(isinstance(text, str) for text in texts):
        raise TermError(f"A term, its definition and its full form are text, unlike {texts}.")
    text, anywhere = _text_and_anywhere(term)
    check_text(text, anywhere=bool(anywhere))
    if term.frequency is not None and not _is_non_negative(term.frequency):
        raise TermError(f"The frequency of {text!r} must be a number, and not negative.")
    if len(term.similar) > MAX_SIMILAR:
        raise TermError(f"{text!r} has over {MAX_SIMILAR} similar words. Keep the best.")
    term = Term(
        text,
        control=bool(term.control),
        definition=_printable(term.definition),
        similar=term.similar,
        full_form=_printable(term.full_form),
        frequency=None if term.frequency is None else float(term.frequency),
        anywhere=anywhere,
        single_word=bool(term.single_word),
        lstrip=bool(term.lstrip),
        rstrip=bool(term.rstrip),
        normalized=bool(term.normalized),
    )
    for words, _ in term.related:
        check_text(words)
    return term


def check_text(text: str, *, anywhere: bool = False) -> None:
    """Raise `TermError` if a term's text is empty, too long, or holds a control character.

    A term that matches `anywhere` may hold tabs and line breaks.
    """
    if not 0 < len(text) <= MAX_TERM_CHARACTERS:
        raise TermError(
            f"A term must have 1 to {MAX_TERM_CHARACTERS} characters, but {text[:40]!r} "
            f"has {len(text)}. Change or remove it."
        )
    rest = _WHITE_SPACE_CONTROLS.sub("", text) if anywhere else text
    if _CONTROL.search(rest):
        raise TermError(
            f"The term {text!r} holds a tab, line break or other unprintable character. "
            "List each term alone, as plain text."
        )


def _text_and_anywhere(term: Term) -> tuple[str, bool | None]:
    """Return a term's text and `anywhere`. White space is normalised unless `anywhere` is set."""
    has_options = term.single_word or term.lstrip or term.rstrip or term.normalized
    if has_options and term.anywhere is False:
        raise TermError(f"{term.text!r} has options of an added token. Leave out anywhere=False.")
    # One space alone is more likely a blank entry, and would split every word from its space.
    is_white_space = term.text.isspace() and term.text != " " and term.anywhere is None
    if term.anywhere or has_options or is_white_space:
        return term.text, True
    text = re.sub("[ \u00a0\u202f\u3000]+", " ", term.text.replace("\ufeff", "").strip())
    if term.anywhere is None:
        return text, True if _TAG.fullmatch(text) and not term.control else None
    return text, False


def _weighted_words(words: Any) -> tuple[tuple[str, float], ...]:
    """Return any accepted shape of `Term.similar` as pairs, without those of weight 0."""
    if words is None:
        return ()
    entries = [words] if isinstance(words, str) else words
    if isinstance(entries, Mapping):
        entries = entries.items()
    try:
        pairs = [(entry, 1.0) if isinstance(entry, str) else tuple(entry) for entry in entries]
        if all(isinstance(word, str) and _is_non_negative(weight) for word, weight in pairs):
            return tuple((_single_spaced(word), float(weight)) for word, weight in pairs if weight)
    except (TypeError, ValueError):
        pass
    raise TermError(
        f"Give similar words as a list, or as a mapping to positive weights, not as {words!r:.60}."
    )


def _printable(meaning: str) -> str:
    """Return a definition or a full form without terminal codes and control characters."""
    if not meaning.isprintable():
        meaning = _CONTROL.sub(" ", TERMINAL_CODE.sub("", meaning))
    return _single_spaced(meaning)


def _single_spaced(text: str) -> str:
    return " ".join(text.split())


def _is_non_negative(value: object) -> bool:
    return isinstance(value, Real) and 0 <= float(value) < math.inf
