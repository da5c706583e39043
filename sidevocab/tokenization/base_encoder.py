"""Encoding texts and terms with the base tokenizer."""

import copy
import threading
import unicodedata
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import chain

import numpy as np
import regex
from tokenizers import Tokenizer, decoders, normalizers
from transformers import PreTrainedTokenizerBase

from sidevocab.errors import PackError
from sidevocab.terms import INNER, Form, Term, has_unknown, key_of, keys_of, starts_word
from sidevocab.tokenization.added_tokens import AddedTokens, Spacing, bare_copy
from sidevocab.tokenization.matching import Glossary, spellings_of
from sidevocab.tokenization.tokens import (
    END,
    Bools,
    Ints,
    Token,
    TokenStream,
    splice,
    split_unknown,
    to_form,
    to_symbol,
    token_string,
    tokens_of,
)

# The contexts in which a term is tokenized: (a prefix whose tokens are dropped, one that is kept).
_AFTER_SPACE = ("a", " ")
_ATTACHED = (("a\n", ""), ("(", ""))
_MID_WORD = ("0", "")
_LETTER = regex.compile(r"(?V1)[[\p{L}\p{M}]--\p{Han}]")  # Han matches anywhere already.


class SettingsLock:
    """A reentrant lock that pickles and copies as a new one, so datasets can hash a tokenizer."""

    def __init__(self) -> None:
        self._lock = threading.RLock()

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *exception: object) -> None:
        self._lock.release()

    def __reduce__(self) -> tuple[type["SettingsLock"], tuple[()]]:
        return SettingsLock, ()


@dataclass(frozen=True)
class EncodedTexts:
    """A batch of texts in base tokens.

    Attributes:
        stream: The tokens of all the texts.
        tokens: Returns the tokens of the text at an index, as they are in the stream.
        resumes: For each unknown character in the stream, its `Token.resumes_unknown`.
    """

    stream: TokenStream
    tokens: Callable[[int], list[Token]]
    resumes: Sequence[bool] = ()


class BaseEncoder:
    """Encodes texts and terms as the base does, without special tokens, truncation or padding.

    Attributes:
        bare: A Rust tokenizer with the base's pipeline and added tokens, but no post-processor.
        special_ids: The ids of the base's special tokens.
        added_tokens: The strings of its added tokens, special or not.
        unknown_id: The id of its unknown token, if it has one.
        continuation: WordPiece's prefix for a subword inside a word ("##"), or else "".
        spacing: How it treats white space.
        tags_as_text: The added tokens that it encodes as plain text, from `reading_as_text`.
        settings_lock: Guards `bare` and the pack tokenizer's Rust tokenizer, as each keeps the
            options of a call as its state.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        base = tokenizer.backend_tokenizer
        added = dict(sorted(base.get_added_tokens_decoder().items()))
        self.bare = bare_copy(base, added.values())

        self.special_ids = [token_id for token_id, token in added.items() if token.special]
        self.added_tokens = {token.content for token in added.values()}
        self.unknown_id: int | None = tokenizer.unk_token_id
        self.continuation: str = getattr(base.model, "continuing_subword_prefix", None) or ""
        self.spacing = Spacing.of(self.bare)
        self.tags_as_text: Collection[str] = ()
        self.settings_lock = SettingsLock()
        self._cuts: AddedTokens | None = None
        self._lacks: dict[str, bool] = {}
        self._composes = isinstance(base.normalizer, normalizers.NFC)
        is_unchanged = base.normalizer is None or self._composes
        is_byte_level = is_unchanged and isinstance(base.decoder, decoders.ByteLevel)
        self._byte_counts = _byte_counts(base) if is_byte_level else None

    def reading_as_text(self, tags: Collection[str]) -> "BaseEncoder":
        """Return a copy that reads special tokens, control terms and added `tags` as text."""
        added = [token for _, token in sorted(self.bare.get_added_tokens_decoder().items())]
        for token in added:
            token.special = token.special or token.content in tags
        encoder = copy.copy(self)
        encoder.bare = bare_copy(self.bare, added)
        encoder.bare.encode_special_tokens = True
        encoder.tags_as_text = tags
        encoder._byte_counts = None  # So that tokens may be added to the copy.
        return encoder

    def cutting_at(self, terms: Iterable[Term]) -> "BaseEncoder":
        """Return a copy whose streams hold each added token among `terms` as its form.

        A build merges such a stream, and so gets the ids that the pack's tokenizer will give.
        """
        added = [(tuple(map(to_symbol, term.forms[0])), term) for term in terms if term.cuts]
        encoder = copy.copy(self)
        if added:
            encoder._cuts = AddedTokens(self.bare, added)
        return encoder

    # Encoding texts

    def spell(
        self,
        texts: Sequence[str],
        *,
        unknown_characters: bool = False,
        added: AddedTokens | None = None,
        glossary: Glossary | None = None,
    ) -> EncodedTexts:
        """Encode a batch of texts, ready for matching.

        Args:
            texts: The texts.
            unknown_characters: Whether to split each unknown token into its characters.
            added: The terms that are found in the raw text, and put in as their ids.
            glossary: The terms with a meaning, which get their ids too.
        """
        added = added or self._cuts
        finders = [finder for finder in (added, glossary) if finder]
        segments = added.cut(texts) if added else None
        if not (added and segments):
            return self._encode_unsplit(self.bare, texts, unknown_characters, finders)
        encoded = self._encode_unsplit(added.tokenizer, segments.texts, unknown_characters, finders)
        tokens = partial(segments.tokens, encoded.tokens)
        return EncodedTexts(segments.join(encoded.stream), tokens, encoded.resumes)

    def token_counts(self, texts: Sequence[str]) -> list[int]:
        """Return how many tokens each text has in the stream that `spell` gives."""
        if self._cuts:
            return (np.diff(self.spell(texts).stream.text_starts) - 1).tolist()
        return list(map(len, self.bare.encode_batch_fast(texts, add_special_tokens=False)))

    def offsets(self, text: str) -> list[tuple[int, int]]:
        """Return where in `text` each token of the stream that `spell` gives starts and ends."""
        if self._cuts:
            return [(token.start, token.end) for token in self.spell([text]).tokens(0)]
        return list(self.bare.encode(text, add_special_tokens=False).offsets)

    def _encode_unsplit(
        self,
        tokenizer: Tokenizer,
        texts: Sequence[str],
        unknown_characters: bool,
        finders: Sequence[AddedTokens | Glossary],
    ) -> EncodedTexts:
        """Encode texts without splitting them, with side ids for what `finders` find."""
        found = [finder.find(texts) for finder in finders]
        if not (unknown_characters or any(found)):
            encoded = self._encode_without_offsets(tokenizer, texts)
            if encoded is not None:
                return encoded

        encodings = tokenizer.encode_batch(texts, add_special_tokens=False)
        symbols = [encoding.ids for encoding in encodings]
        offsets = [encoding.offsets for encoding in encodings]
        spliced = {}
        for index, text in enumerate(texts):
            mentions = [by_text[index] for by_text in found if index in by_text]
            if mentions or (unknown_characters and self.unknown_id in symbols[index]):
                tokens = split_unknown(tokenizer, self.unknown_id, text, encodings[index])
                for of_one_kind in mentions:
                    tokens = splice(tokenizer, self.special_ids, tokens, of_one_kind)
                spliced[index] = tokens
                symbols[index] = [token.symbol for token in tokens]
                offsets[index] = [(token.start, token.end) for token in tokens]
        unknown = (token for token in chain(*spliced.values()) if token.symbol < END)
        return EncodedTexts(
            TokenStream.join(texts, symbols, offsets),
            lambda index: spliced.get(index) or tokens_of(encodings[index]),
            [token.resumes_unknown for token in unknown],
        )

    def _encode_without_offsets(
        self, tokenizer: Tokenizer, texts: Sequence[str]
    ) -> EncodedTexts | None:
        """Take the fast path of byte-level BPE, or return None where it doesn't apply.

        Here offsets follow from the ids. Tracking them would add a third of the base's time.
        """
        if self._byte_counts is None:
            return None
        if self._composes and not all(unicodedata.is_normalized("NFC", text) for text in texts):
            return None
        distinct = list(dict.fromkeys(texts))  # Most segments between tags are short, or empty.
        encodings = tokenizer.encode_batch_fast(distinct, add_special_tokens=False)
        ids = {text: encoding.ids for text, encoding in zip(distinct, encodings, strict=True)}
        stream = TokenStream.join_bytes(texts, [ids[text] for text in texts], self._byte_counts)
        if stream is None:
            return None
        splits_special = tokenizer.encode_special_tokens

        def tokens(index: int) -> list[Token]:
            with self.settings_lock:
                tokenizer.encode_special_tokens = splits_special  # A later call may change it.
                return tokens_of(tokenizer.encode(texts[index]))

        return EncodedTexts(stream, tokens)

    # Tokenizing terms

    def with_forms(self, terms: Iterable[Term], beside: Iterable[Term] = ()) -> list[Term]:
        """Return `terms` with their forms filled in, except those that have no form of their own.

        Args:
            terms: The terms to tokenize. A form that several share goes to the first.
            beside: Terms that have forms already, which no other term may then get.
        """
        kept = []
        taken = {key for term in beside for key in keys_of(term)}
        for term in map(self.spelled, terms):
            forms = tuple(form for form in term.forms if key_of(term, form) not in taken)
            taken.update(keys_of(term))
            if forms:
                kept.append(replace(term, forms=forms))
        return kept

    def spelled(self, term: Term, table_size: int | None = None) -> Term:
        """Return `term` with its `forms`, `is_letter` and `base_id` filled in.

        Args:
            term: The term.
            table_size: How many ids the model has embeddings for. With it, a base token gets
                side embeddings under its old id. Without it, such a token gets no form.
        """
        if term.is_added_token or term.text in self.added_tokens:
            return self._as_added_token(term, table_size)
        if self._cuts and self._cuts.cut([term.text]):  # It would never be found whole.
            return replace(term, forms=())
        # A form that is one base token already needs no side id.
        forms = tuple(form for form in self.forms(term) if len(form) > 1 or has_unknown(form))
        if not (_LETTER.fullmatch(term.text) and self.lacks_character(term.text)):
            return replace(term, forms=forms)
        if self.continuation and len(forms) == 1 and len(forms[0]) == 1:
            inside_a_word = (f"{INNER}{forms[0][0]}",)
            forms += (inside_a_word,)
        return replace(term, forms=forms, is_letter=True)

    def forms_of_mentions(self, term: Term) -> tuple[Form, ...]:
        """Return the forms of all the `spellings_of` a term with a meaning, such as its plural."""
        terms = (replace(term, text=text) for text in spellings_of(term.text))
        return tuple(dict.fromkeys(form for each in terms for form in self.forms(each)))

    def check_spelled(self, terms: Sequence[Term]) -> None:
        """Raise `PackError` if a term has an id that the base lacks, or a wrong `base_id`."""
        for term in terms:
            if term.base_id not in (None, self.bare.token_to_id(term.text)):
                raise PackError(f"The pack has the wrong id for {term.text!r}. Build it again.")
        forms = (form for term in terms for form in term.forms + term.meaning)
        ids = {subword for form in forms for subword in form if isinstance(subword, int)}
        if None in map(self.bare.id_to_token, ids):
            raise PackError("The pack spells a term with an id that isn't a token. Build it again.")

    def _as_added_token(self, term: Term, table_size: int | None) -> Term:
        """Give an added token one form, and the base's id for it if there is one."""
        term = replace(term, normalized=term.normalized and self._normalizes_alike(term.text))
        base_id = self._id_of(term.text)
        if base_id is None:
            return self._with_one_form(term)
        if table_size is None:
            return replace(term, forms=(), base_id=base_id)
        term = replace(term, base_id=base_id, anywhere=term.anywhere if term.control else True)
        if base_id < table_size:
            return replace(term, forms=((base_id,),))
        # It was added to the tokenizer and the model wasn't resized, so it has no embedding yet.
        encoder = copy.copy(self)
        encoder.bare = bare_copy(self.bare, [])
        return encoder._with_one_form(term)

    def _id_of(self, text: str) -> int | None:
        """Return the id of the token that is written as `text`. Byte-level "é" is only a byte."""
        token_id: int | None = self.bare.token_to_id(text)
        if token_id is None or text in self.added_tokens:
            return token_id
        return token_id if self.bare.decode([token_id]) == text else None

    def _normalizes_alike(self, text: str) -> bool:
        """Return whether the normaliser treats `text` alike everywhere, and keeps its spaces."""
        normalize = self.bare.normalizer.normalize_str if self.bare.normalizer else str
        alone = normalize(text)
        return text == text.strip() and bool(alone.strip()) and alone in normalize(f"a{text}")

    def _with_one_form(self, term: Term) -> Term:
        """Give an added token its shortest form, which has no leading space if there is one."""
        forms = self.forms(term)
        if not (forms or self.bare.decode(self.bare.encode(term.text).ids, False)):
            return replace(term, forms=(tuple(term.text),), anywhere=True)  # The base drops it.
        shortest = sorted(forms, key=lambda form: len(token_string(self.bare, form)))[:1]
        return replace(term, forms=tuple(shortest))

    def forms(self, term: Term) -> tuple[Form, ...]:
        """Return the distinct tokenizations of a term, after a space and after other text."""
        contexts = [_AFTER_SPACE, *_ATTACHED]
        if term.is_added_token or not starts_word(term.text):
            contexts.append(_MID_WORD)
        forms = []
        for anchor, gap in contexts:
            form = self._form_after(anchor, gap + term.text)
            if form and form not in forms and set(form).isdisjoint(self.special_ids):
                forms.append(form)
        return tuple(forms)

    def _form_after(self, anchor: str, text: str) -> Form:
        """Return the subwords of `text` after `anchor`, or none if a token spans both."""
        head = self._symbols(anchor)
        whole = self._symbols(anchor + text)
        return to_form(whole[len(head) :]) if whole[: len(head)] == head else ()

    def _symbols(self, text: str) -> list[int]:
        encoding = self.bare.encode(text, add_special_tokens=False)
        if self.unknown_id not in encoding.ids:
            return list(encoding.ids)
        return [token.symbol for token in split_unknown(self.bare, self.unknown_id, text, encoding)]

    # Looking up subwords and characters

    def base_ids(self, term: Term, form: Form) -> list[int]:
        """Return the ids that the base itself reads in the place of one of a term's forms."""
        if not has_unknown(form):
            return [int(subword) for subword in form]
        ids = list(self.bare.encode(term.text, add_special_tokens=False).ids)
        starts_unknown = isinstance(form[0], str) and self.unknown_id in ids
        # Unigram puts a space before a text, and this form may have none.
        return ids[ids.index(self.unknown_id) :] if starts_unknown else ids

    def known_ids(self, text: str, *, spaced: bool = True) -> list[int]:
        """Return the base ids of `text`, without special tokens or tokens that are only a space.

        Args:
            text: A word or phrase.
            spaced: Whether to encode it after a space, as it would be in a sentence.
        """
        ids = self.bare.encode(" " + text if spaced else text, add_special_tokens=False).ids
        return [token_id for token_id in ids if self.bare.decode([token_id]).strip()]

    def lacks_character(self, character: str) -> bool:
        """Return whether the base reads a character as its unknown token, or as several bytes."""
        if character not in self._lacks:
            ids = self.bare.encode(character, add_special_tokens=False).ids
            # A part of a character decodes as the replacement character.
            decoded = "".join(self.bare.decode([token_id]) for token_id in ids)
            is_bytes = "\ufffd" in decoded and character != "\ufffd"
            self._lacks[character] = self.unknown_id in ids or is_bytes
        return self._lacks[character]

    def normalized(self, text: str) -> str:
        """Return `text` with case and accents as the base sees them, and with single spaces."""
        if self.bare.normalizer:
            text = self.bare.normalizer.normalize_str(text)
        return " ".join(text.replace("▁", " ").split())


@lru_cache(maxsize=1)  # A build asks for this many times, and it decodes the whole vocabulary.
def word_edges(base_encoder: BaseEncoder) -> tuple[Ints, Bools, Bools]:
    """Describe how each base token joins its neighbours, in three arrays (vocabulary,).

    Returns:
        The id of the same text with no leading space, or else its own; whether it continues a word
        that it follows; and whether it ends in a letter or digit, so that a word could go on.
    """
    bare = base_encoder.bare
    anchor = bare.encode("a", add_special_tokens=False).ids  # A decoder may strip a first space.
    skipped = len(bare.decode(anchor))
    anchored = [[*anchor, token_id] for token_id in range(bare.get_vocab_size())]
    texts = [text[skipped:] for text in bare.decode_batch(anchored)]
    ids = {text: token_id for token_id, text in enumerate(texts) if text}
    unspaced = [
        ids.get(text[1:], token_id) if text.startswith(" ") else token_id
        for token_id, text in enumerate(texts)
    ]
    continues, ends = list(map(starts_word, texts)), [starts_word(text[-1:]) for text in texts]
    return np.array(unspaced), np.array(continues), np.array(ends)


def _byte_counts(base: Tokenizer) -> Ints:
    """Return the length in bytes of each token of a byte-level BPE, and a last entry for `END`."""
    vocabulary = base.get_vocab(with_added_tokens=False)
    sizes = {token_id: len(token) for token, token_id in vocabulary.items()}
    for token_id, added in base.get_added_tokens_decoder().items():
        sizes[token_id] = len(added.content.encode())
    counts = np.ones(max(sizes) + 2, dtype=np.int64)
    counts[list(sizes)] = list(sizes.values())
    return counts
