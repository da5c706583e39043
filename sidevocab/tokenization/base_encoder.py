"""How the base tokenizer spells texts and terms."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import regex
from tokenizers import Encoding, Tokenizer, decoders
from transformers import PreTrainedTokenizerBase

from sidevocab.errors import PackError
from sidevocab.terms import INNER, Form, Term, has_unknown
from sidevocab.tokenization.scripts import starts_word
from sidevocab.tokenization.stream import Ints, TokenStream, to_form, to_symbol

SETTINGS_LOCK = threading.RLock()
"""A Rust tokenizer keeps a call's padding and truncation as its state, so calls take turns."""

# What may stand before a term: (an anchor whose tokens are dropped again, a part of the form).
_AFTER_SPACE = ("a", " ")
_ATTACHED = (("a\n", ""), ("(", ""))
_MID_WORD = ("0", "")
_LETTER = regex.compile(r"(?V1)[[\p{L}\p{M}]--\p{Han}]")  # Han matches anywhere as it is.


class Token(NamedTuple):
    symbol: int
    text: str
    start: int
    end: int
    word: int
    resumes_unknown: bool = False
    """Whether this character and the one before it come from the same unknown token."""


@dataclass(frozen=True)
class EncodedTexts:
    """Texts in base tokens. Those that hold control or unknown tokens were `respelled`."""

    stream: TokenStream
    encode: Callable[[int], Encoding]
    """The base's encoding of the text at an index."""
    respelled: dict[int, list[Token]]

    def tokens(self, text_index: int) -> list[Token]:
        return self.respelled.get(text_index) or _tokens_of(self.encode(text_index))


class BaseEncoder:
    """The base tokenizer without its special tokens, truncation and padding."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        base = tokenizer.backend_tokenizer
        added = dict(sorted(base.get_added_tokens_decoder().items()))
        self.bare = Tokenizer(base.model)
        self.bare.normalizer, self.bare.pre_tokenizer = base.normalizer, base.pre_tokenizer
        self.bare.decoder = base.decoder
        self.bare.add_tokens(list(added.values()))
        self.special_ids = [token_id for token_id, token in added.items() if token.special]
        self.added_tokens = {token.content for token in added.values()}
        self.unknown_id: int | None = tokenizer.unk_token_id
        self.continuation: str = getattr(base.model, "continuing_subword_prefix", None) or ""
        self._lacks: dict[str, bool] = {}
        is_plain_bytes = base.normalizer is None and isinstance(base.decoder, decoders.ByteLevel)
        self._byte_counts = _byte_counts(base) if is_plain_bytes else None

    def spell(
        self,
        texts: Sequence[str],
        *,
        unknown_characters: bool = False,
        controls: Mapping[str, tuple[int, Form]] | None = None,
    ) -> EncodedTexts:
        """Encode `texts`, putting in the ids of `controls` and opening unknown tokens if asked."""
        if self._byte_counts is not None and not (unknown_characters or controls):
            # Offsets would take longer than all the rest, and here they follow from the ids.
            ids = [
                each.ids for each in self.bare.encode_batch_fast(texts, add_special_tokens=False)
            ]
            if stream := TokenStream.join_bytes(texts, ids, self._byte_counts):
                encode = partial(self._encode_later, texts, self.bare.encode_special_tokens)
                return EncodedTexts(stream, encode, {})
        encodings = self.bare.encode_batch(texts, add_special_tokens=False)
        symbols = [encoding.ids for encoding in encodings]
        offsets = [encoding.offsets for encoding in encodings]
        pattern = regex.compile(r"\L<texts>", texts=list(controls)) if controls else None
        respelled = {}
        for index, text in enumerate(texts):
            matches = list(pattern.finditer(text)) if pattern else []
            if matches or (unknown_characters and self.unknown_id in symbols[index]):
                tokens = list(self._open_unknown(text, _tokens_of(encodings[index])))
                if controls:
                    tokens = self._insert_controls(tokens, matches, controls)
                respelled[index] = tokens
                symbols[index] = [token.symbol for token in tokens]
                offsets[index] = [(token.start, token.end) for token in tokens]
        return EncodedTexts(
            TokenStream.join(texts, symbols, offsets), encodings.__getitem__, respelled
        )

    def with_forms(self, terms: Iterable[Term], beside: Iterable[Term] = ()) -> list[Term]:
        """Fill in each term's forms, and leave out terms that have none of their own."""
        spelled = []
        taken = {(term.control, form) for term in beside for form in term.forms}
        for term in map(self.spelled, terms):
            forms = tuple(form for form in term.forms if (term.control, form) not in taken)
            taken.update((term.control, form) for form in forms)
            if forms:
                spelled.append(replace(term, forms=forms))
        return spelled

    def spelled(self, term: Term) -> Term:
        forms = self._forms(term)
        is_letter = _LETTER.fullmatch(term.text) and not term.control
        if not (is_letter and self.lacks_character(term.text)):
            return replace(term, forms=forms)
        if self.continuation and len(forms) == len(forms[0]) == 1:
            forms += ((f"{INNER}{forms[0][0]}",),)
        return replace(term, forms=forms, is_letter=True)

    def lacks_character(self, character: str) -> bool:
        """Whether the base reads it as its unknown token, or as bytes."""
        if character not in self._lacks:
            ids = self.bare.encode(character, add_special_tokens=False).ids
            is_bytes = character != "\ufffd" and "\ufffd" in "".join(
                self.bare.decode([i]) for i in ids
            )
            self._lacks[character] = self.unknown_id in ids or is_bytes
        return self._lacks[character]

    def normalized(self, text: str) -> str:
        """With case and accents as the base sees them, and single spaces."""
        text = self.bare.normalizer.normalize_str(text) if self.bare.normalizer else text
        return " ".join(text.replace("▁", " ").split())

    def known_ids(self, text: str, *, spaced: bool = True) -> list[int]:
        """The base's pieces of `text`, less the unknown token and any that is only a space."""
        ids = self.bare.encode(" " * spaced + text, add_special_tokens=False).ids
        return [i for i in ids if self.bare.decode([i]).strip()]

    def base_ids(self, term: Term, form: Form) -> list[int]:
        """What the base itself reads in the place of a form."""
        if not has_unknown(form):
            return [int(piece) for piece in form]
        ids = list(self.bare.encode(term.text, add_special_tokens=False).ids)
        # Unigram puts a space before a text, and this form may have none.
        return ids[ids.index(self.unknown_id) :] if isinstance(form[0], str) else ids

    def check_spelled(self, terms: Iterable[Term]) -> None:
        """A model may have more rows than its tokenizer has tokens. No real form uses those."""
        pieces = {piece for term in terms for form in term.forms for piece in form}
        if any(isinstance(p, int) and self.bare.id_to_token(p) is None for p in pieces):
            raise PackError("The pack spells a term with an id that isn't a token. Build it again.")

    def run_text(self, form: Form) -> str:
        """Pieces joined as the vocabulary writes them, less the marks of continuing subwords."""
        texts = (
            piece if isinstance(piece, str) else self.bare.id_to_token(piece) for piece in form
        )
        return "".join(text.removeprefix(self.continuation) or text for text in texts)

    def _encode_later(self, texts: Sequence[str], splits_special: bool, index: int) -> Encoding:
        with SETTINGS_LOCK:
            self.bare.encode_special_tokens = splits_special  # A later call may have changed it.
            return self.bare.encode(texts[index])

    def _forms(self, term: Term) -> tuple[Form, ...]:
        contexts = [_AFTER_SPACE, *_ATTACHED]
        if term.control or not starts_word(term.text):
            contexts.append(_MID_WORD)
        runs = [self._run_after(anchor, gap + term.text) for anchor, gap in contexts]
        forms = [run for run in runs if run and not any(p in self.special_ids for p in run)]
        if term.control:
            # One id, whatever stands before it: the spelling with no space in it.
            return tuple(sorted(forms, key=lambda form: len(self.run_text(form)))[:1])
        return tuple(
            form for form in dict.fromkeys(forms) if len(form) > 1 or isinstance(form[0], str)
        )

    def _run_after(self, anchor: str, text: str) -> Form:
        """The pieces of `text` when it follows `anchor`, or none if a token spans the two."""
        head = self._symbols(anchor)
        whole = self._symbols(anchor + text)
        return to_form(whole[len(head) :]) if whole[: len(head)] == head else ()

    def _symbols(self, text: str) -> list[int]:
        encoding = self.bare.encode(text, add_special_tokens=False)
        if self.unknown_id not in encoding.ids:
            return list(encoding.ids)
        return [token.symbol for token in self._open_unknown(text, _tokens_of(encoding))]

    def _open_unknown(self, text: str, tokens: list[Token]) -> Iterator[Token]:
        for token in tokens:
            is_unknown = token.symbol == self.unknown_id
            if not is_unknown or text[token.start : token.end] == self.bare.id_to_token(
                token.symbol
            ):
                yield token
                continue
            characters = [
                (character, position)
                for position in range(token.start, token.end)
                for character in self._normalize(text[position])
            ]
            if not characters:
                yield token
            for index, (character, at) in enumerate(characters):
                yield Token(to_symbol(character), character, at, at + 1, token.word, index > 0)

    def _normalize(self, character: str) -> str:
        normalizer = self.bare.normalizer
        return (normalizer.normalize_str(character) if normalizer else character).strip(" ▁")

    def _insert_controls(
        self,
        tokens: list[Token],
        matches: list[regex.Match[str]],
        controls: Mapping[str, tuple[int, Form]],
    ) -> list[Token]:
        """Replace each match with its id, and spell anew what it leaves of a token that it cuts."""
        done: list[Token] = []
        waiting = deque(tokens)
        for match in matches:
            start, end = match.span()
            while waiting and waiting[0].end <= start:
                done.append(waiting.popleft())
            covered = []
            while waiting and waiting[0].start < end:
                covered.append(waiting.popleft())
            if not covered or any(token.symbol in self.special_ids for token in covered):
                waiting.extendleft(reversed(covered))
                continue
            token_id, form = controls[match[0]]
            spelled = self.run_text(to_form([token.symbol for token in covered]))
            before, found, after = spelled.partition(self.run_text(form))
            first, last = covered[0], covered[-1]
            if found:
                done += self._fragment(before, first.start, start, first.word)
                waiting.extendleft(reversed(self._fragment(after, end, last.end, last.word)))
            done.append(Token(token_id, match[0], start, end, first.word))
        return [*done, *waiting]

    def _fragment(self, spelled: str, start: int, end: int, word: int) -> list[Token]:
        pieces = self.bare.model.tokenize(spelled) if spelled else []
        return [Token(piece.id, piece.value, start, end, word) for piece in pieces]


def _byte_counts(base: Tokenizer) -> Ints:
    """By id, for byte-level BPE. The extra last entry answers for `END`."""
    sizes = {token_id: len(token) for token, token_id in base.get_vocab(False).items()}
    sizes |= {i: len(each.content.encode()) for i, each in base.get_added_tokens_decoder().items()}
    counts = np.ones(max(sizes) + 2, dtype=np.int64)
    counts[list(sizes)] = list(sizes.values())
    return counts


def _tokens_of(encoding: Encoding) -> list[Token]:
    columns = encoding.ids, encoding.tokens, encoding.offsets, encoding.word_ids
    return [
        Token(token_id, text, start, end, word)
        for token_id, text, (start, end), word in zip(*columns, strict=True)
    ]
