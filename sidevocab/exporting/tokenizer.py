"""A plain `tokenizer.json` that gives a pack's ids.

Each kind of term becomes an added token:

- A control term, or one that matches anywhere, is added as it is.
- A merged term is put in brackets by the normaliser, and each bracketed "surface" is added. That is
  a form's text as the base's own normaliser leaves it.
- A term with a meaning is replaced before that, while the text has its letter case, by a
  placeholder for each of its side ids. Those are then bracketed as merged terms are.
"""

import copy
import json
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import regex
from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers, pre_tokenizers
from tokenizers.pre_tokenizers import Metaspace, WhitespaceSplit
from transformers import AutoTokenizer, TokenizersBackend
from transformers.tokenization_utils_base import TOKENIZER_CONFIG_FILE

from sidevocab.errors import ExportError
from sidevocab.exporting.patterns import (
    ANY_BRACKET,
    CLOSE,
    NESTED_OPEN,
    OPEN,
    PLACEHOLDER_CLOSE,
    PLACEHOLDER_OPEN,
    TermPatterns,
    literal,
    mention_pattern,
)
from sidevocab.terms import Form, Term, has_unknown
from sidevocab.tokenization.added_tokens import as_added_token
from sidevocab.tokenization.base_encoder import BaseEncoder
from sidevocab.tokenization.matching import VERSIONED, Glossary
from sidevocab.tokenization.saving import PLAIN_SETTINGS
from sidevocab.tokenization.term_index import TermIndex, glossary_of, literal_token
from sidevocab.tokenization.tokenizer import PackTokenizer

if TYPE_CHECKING:
    from transformers import ProcessorMixin

# Each spelling is a pass over every text, and over every added token when the export loads.
_MAX_MEANINGS = 1000

_SPACE = "▁"
_PUNCTUATION = regex.compile(r"[\p{P}!-/:-@\[-`{-~]")
_SPACE_AFTER_BREAK = r"(?<=[\t\n\r]) "
_SPACE_BESIDE_BREAK = rf"{_SPACE_AFTER_BREAK}| (?=[\t\n\r])"

_STUB_MODULE = "tokenization_plain"
_STUB = """from transformers import TokenizersBackend


class PlainTokenizer(TokenizersBackend):
    pass
"""


def save_plain_tokenizer(
    tokenizer: PackTokenizer, processor: "ProcessorMixin | None", folder: Path
) -> None:
    """Save the plain tokenizer beside its model, inside a copy of `processor` if there is one."""
    saved = plain = plain_tokenizer(tokenizer)
    if processor is not None:
        saved = copy.copy(processor)
        saved.tokenizer = plain
    saved.save_pretrained(folder)
    if type(AutoTokenizer.from_pretrained(folder)) is not TokenizersBackend:
        # For Qwen2 and some others, `AutoTokenizer` builds the family's own pipeline, unless an
        # `auto_map` is given. It runs the file only if the user asks for `trust_remote_code`.
        (folder / f"{_STUB_MODULE}.py").write_text(_STUB)
        config_file = folder / TOKENIZER_CONFIG_FILE
        auto_map = {"AutoTokenizer": [None, f"{_STUB_MODULE}.PlainTokenizer"]}
        config = json.loads(config_file.read_bytes()) | {"auto_map": auto_map}
        config_file.write_text(json.dumps(config, indent=2))


def plain_tokenizer(tokenizer: PackTokenizer) -> TokenizersBackend:
    """Return an ordinary tokenizer that gives the ids of the active packs, as far as one can."""
    active, encoder = tokenizer.backend_tokenizer.active, tokenizer.backend_tokenizer.base_encoder
    by_text: dict[str, tuple[int, Term]] = {}
    for index in active:  # A token that several packs have is the first's.
        for token_id, term in index.added_tokens.items():
            by_text.setdefault(term.text, (token_id, term))
    added = dict(by_text.values())
    terms = _BracketedTerms(active, encoder)

    backend = Tokenizer.from_str(tokenizer.backend_tokenizer.base.to_str())
    backend.no_padding()
    backend.no_truncation()
    tokens = _added_tokens(backend, max(index.ids.stop for index in active), added, terms.ids)
    sentencepiece = _SentencePiece(backend)
    spacing: list[normalizers.Normalizer] = []
    if sentencepiece.is_used and (terms.ids or sentencepiece.prefixes_each_stretch):
        tags = {term.text for term in added.values()}
        spacing, tokens = sentencepiece.take_over(backend, tokens, tags)
        backend.normalizer = normalizers.Sequence(spacing)
    if terms.ids:
        backend.normalizer = terms.normalizer(spacing or terms.spacing_steps())
        backend.decoder = terms.decoder(backend, is_sentencepiece=sentencepiece.is_used)
    backend.decoder = _as_written(backend, encoder, added.values())
    backend.add_tokens(tokens)

    settings = {name: getattr(tokenizer, name) for name in PLAIN_SETTINGS}
    settings["extra_special_tokens"] = tokenizer.extra_special_tokens
    return TokenizersBackend(tokenizer_object=backend, **settings, **tokenizer.special_tokens_map)


class _BracketedTerms:
    """The terms that the normaliser finds: merged ones, and those with a meaning.

    Attributes:
        ids: The side id of each surface and each placeholder.
    """

    def __init__(self, active: tuple[TermIndex, ...], base_encoder: BaseEncoder) -> None:
        self.ids: dict[str, int] = {}
        self._base_encoder = base_encoder
        self._letters: set[str] = set()
        self._with_unknown: dict[str, str] = {}  # The listed text, which the base can't decode.
        for term_index in active:
            for token_id, (term, form) in term_index.merged.items():
                self._add_merged(token_id, term, form)

        self._to_placeholders: list[normalizers.Normalizer] = []
        self._from_placeholders: list[decoders.Decoder] = []
        if glossary := glossary_of(active):
            self._add_meanings(glossary)

    def spacing_steps(self) -> list[normalizers.Normalizer]:
        """Return the base's normaliser, with steps that space a text's words as in the surfaces."""
        steps = [normalizers.Replace(Regex(ANY_BRACKET), "")]
        if self._base_encoder.bare.normalizer:
            steps.append(self._base_encoder.bare.normalizer)
        if self._base_encoder.continuation:  # WordPiece splits at punctuation and runs of spaces.
            words = {word for surface in self.ids for word in surface.split()}
            marks = sorted(word for word in words if _PUNCTUATION.fullmatch(word))
            steps += [normalizers.Replace(mark, f" {mark} ") for mark in marks]
            steps += [normalizers.Replace(Regex(r"\s+"), " "), normalizers.Strip()]
        return steps

    def normalizer(self, spacing: list[normalizers.Normalizer]) -> normalizers.Normalizer:
        """Return the normaliser that inserts placeholders, runs `spacing`, and adds brackets."""
        # `Replace` can't refer to what it matched, so each bracket replaces an empty match.
        patterns = TermPatterns(self.ids, self._letters, self._base_encoder)
        bracketing = [
            normalizers.Replace(Regex(patterns.ends), CLOSE),
            normalizers.Replace(Regex(patterns.starts), OPEN),
            normalizers.Replace(Regex(NESTED_OPEN), ""),
        ]
        return normalizers.Sequence([*self._to_placeholders, *spacing, *bracketing])

    def decoder(self, base: Tokenizer, *, is_sentencepiece: bool) -> decoders.Decoder:
        """Return the base's decoder, with steps that remove placeholders and brackets."""
        steps = [base.decoder] if base.decoder else []
        remove_brackets = decoders.Replace(Regex(ANY_BRACKET), "")
        if is_sentencepiece:  # A term's leading space must be cut where a base token's would be.
            steps = [decoders.Replace(f"{OPEN} ", _SPACE), remove_brackets, *steps]
        elif self._base_encoder.continuation:
            as_listed = [
                decoders.Replace(OPEN + surface + CLOSE, text)
                for surface, text in self._with_unknown.items()
            ]
            # WordPiece's clean-up closes up an apostrophe inside a token, but not between tokens.
            hide, restore = decoders.Replace(" ' ", CLOSE), decoders.Replace(CLOSE, " ' ")
            steps = [*as_listed, remove_brackets, hide, *steps, restore]
        else:  # Byte-level decoding leaves a token alone only if it's bracketed.
            steps.append(remove_brackets)
        return decoders.Sequence([*self._from_placeholders, *steps])

    def _add_merged(self, token_id: int, term: Term, form: Form) -> None:
        surface = self._surface(term, form)
        if surface and surface not in self.ids:
            self.ids[surface] = token_id
            if term.is_letter:
                self._letters.add(surface.strip())
            if has_unknown(form) and surface != term.text:
                self._with_unknown[surface] = term.text

    def _add_meanings(self, glossary: Glossary) -> None:
        """Add a step for each spelling, longest first, that replaces it with its placeholders."""
        if len(glossary.ids) > _MAX_MEANINGS:
            raise ExportError(
                f"An export holds the meanings of at most {_MAX_MEANINGS:,} terms, since its "
                "tokenizer slows with each. Split the glossary, or serve the pack with sidevocab."
            )
        versioned = [text for _, text in glossary.spellings if VERSIONED.search(text)]
        for term, text in sorted(glossary.spellings, key=lambda spelling: -len(spelling[1])):
            spelled, (id_of_form, meaning_ids) = replace(term, text=text), glossary.side_ids(term)
            surfaces = {
                surface: id_of_form[form]
                for form in reversed(self._base_encoder.forms(spelled))
                if (surface := self._surface(spelled, form))
            }
            if not surfaces:
                continue
            own = _placeholder(min(surfaces.values()))
            followers = {_placeholder(token_id): token_id for token_id in meaning_ids}
            for surface, token_id in surfaces.items():
                self.ids[f" {own}" if surface.startswith(" ") else own] = token_id
            self.ids |= followers
            pattern = Regex(mention_pattern(term, text, versioned))
            self._to_placeholders.append(normalizers.Replace(pattern, own + "".join(followers)))
            self._from_placeholders.append(decoders.Replace(own, next(iter(surfaces)).strip()))
        # Meaning ids decode to nothing. Without its "##", WordPiece would put a space before each.
        any_other, nothing = Regex(_placeholder("[0-9]+")), self._base_encoder.continuation
        self._from_placeholders.append(decoders.Replace(any_other, nothing))

    def _surface(self, term: Term, form: Form) -> str | None:
        """Return a form's surface, or None if it continues a word, as an added token can't."""
        encoder, base = self._base_encoder, self._base_encoder.bare
        if encoder.continuation:  # WordPiece
            first = base.id_to_token(form[0]) if isinstance(form[0], int) else form[0]
            if first.startswith(encoder.continuation):
                return None
            words = base.pre_tokenizer.pre_tokenize_str(encoder.normalized(term.text))
            return " ".join(word for word, _ in words)
        if has_unknown(form):
            is_spaced = literal_token(term, form, encoder).startswith(_SPACE)
            return " " * is_spaced + encoder.normalized(term.text)
        # Some decoders strip a leading space, so the form is decoded after another word.
        prefix_ids = encoder.known_ids("a")
        prefix, whole = base.decode_batch([prefix_ids, prefix_ids + encoder.base_ids(term, form)])
        return str(whole[len(prefix) :])


class _SentencePiece:
    """The pipeline of a base that may mark spaces with "▁".

    It must put a space before a whole text, but not after each term. Its pre-tokenizer sees each
    stretch between added tokens alone, so in an export the normaliser takes over that job.

    Attributes:
        is_used: Whether the base marks spaces in this way.
        prefixes_each_stretch: Whether it puts a space after every added token.
    """

    def __init__(self, base: Tokenizer) -> None:
        step, self._normalizer = base.pre_tokenizer, base.normalizer
        is_sequence = isinstance(step, pre_tokenizers.Sequence)
        self._steps = list(step) if is_sequence else [step] * bool(step)
        self._metaspace = next((step for step in self._steps if isinstance(step, Metaspace)), None)
        self._scheme = self._metaspace.prepend_scheme if self._metaspace else "never"
        self._normalized = base.normalizer.normalize_str if base.normalizer else str
        self.is_used = bool(self._metaspace) or _SPACE in self._normalized("a b")
        self.prefixes_each_stretch = self._scheme == "always" or self._normalized("a") != "a"

    def take_over(
        self, backend: Tokenizer, tokens: list[AddedToken], tags: Collection[str]
    ) -> tuple[list[normalizers.Normalizer], list[AddedToken]]:
        """Stop the pre-tokenizer of `backend` from adding spaces.

        Args:
            backend: A copy of the base.
            tokens: The tokens that are to be added to it.
            tags: The texts of those that aren't bracketed terms.

        Returns:
            The steps of a normaliser that adds the spaces, and the tokens to add. Those that no
            space may follow are found after normalising, so that they don't end a stretch.
        """
        backend.pre_tokenizer = self._pre_tokenizer()
        own = list(backend.get_added_tokens_decoder().values()) if self._scheme == "first" else []
        inner = set(filter(self._leaves_alone, [*tags, *(token.content for token in own)]))
        tokens = [
            AddedToken(**token.__getstate__() | {"normalized": True})
            if token.content in inner
            else token
            for token in own + tokens
        ]
        return self._spacing_steps(inner), tokens

    def _leaves_alone(self, token: str) -> bool:
        """Return whether `token` can still be found in normalised text."""
        return not any(map(str.isspace, token)) and self._normalized(token).lstrip(_SPACE) == token

    def _spacing_steps(self, tokens: Collection[str]) -> list[normalizers.Normalizer]:
        """Leave plain spaces just where the base would mark one. It puts none before `tokens`."""
        steps = [self._normalizer] if self._normalizer else []
        steps.append(normalizers.Replace(_SPACE, " "))
        if any(isinstance(step, WhitespaceSplit) for step in self._steps):
            steps += [normalizers.Replace(Regex(r"\s+"), " "), normalizers.Strip(left=False)]
        any_token = "|".join([OPEN, *map(literal, sorted(tokens))])
        if self._scheme != "never":
            steps.append(normalizers.Replace(Regex(rf"\A(?! |\z|{any_token})"), " "))
        elif self.prefixes_each_stretch:
            steps.append(normalizers.Replace(Regex(rf"\A (?={any_token})"), ""))
        return [*steps, normalizers.Replace(Regex(ANY_BRACKET), "")]

    def _pre_tokenizer(self) -> pre_tokenizers.PreTokenizer:
        splits = bool(self._metaspace and self._metaspace.split)
        marking = Metaspace(prepend_scheme="never", split=splits)
        steps = [step for step in self._steps if not isinstance(step, WhitespaceSplit)]
        if not self._metaspace:
            return pre_tokenizers.Sequence([marking, *steps])
        return pre_tokenizers.Sequence([marking if isinstance(s, Metaspace) else s for s in steps])


def _placeholder(number: int | str) -> str:
    return f"{PLACEHOLDER_OPEN}{number}{PLACEHOLDER_CLOSE}"


def _as_written(
    base: Tokenizer, base_encoder: BaseEncoder, terms: Collection[Term]
) -> decoders.Decoder | None:
    """Return the decoder of `base`, with any steps that added tokens need to decode as written."""
    if base.decoder is None:
        return None
    # Byte-level decoding would take the "é" in a tag for a byte, unless the tag is bracketed.
    garbled = [term.text for term in terms if base.decoder.decode([term.text]) != term.text]
    before = [
        decoders.Replace(Regex(rf"\A{literal(text)}\z"), OPEN + text + CLOSE) for text in garbled
    ]
    after = [decoders.Replace(Regex(ANY_BRACKET), "")] if garbled else []
    spacing = base_encoder.spacing
    if spacing.collapses and any(term.text != term.text.strip() for term in terms):
        spaces = _SPACE_AFTER_BREAK if spacing.prefix else _SPACE_BESIDE_BREAK
        after += [decoders.Fuse(), decoders.Replace(Regex(spaces), "")]
    return decoders.Sequence([*before, base.decoder, *after]) if after else base.decoder


def _added_tokens(
    base: Tokenizer, stop: int, added: dict[int, Term], ids_by_surface: dict[str, int]
) -> list[AddedToken]:
    """Return a token for every id past the base's. Unused ones keep the terms at their ids."""
    tokens = {
        token_id: AddedToken(f"<unused side id {token_id}>", normalized=False, special=True)
        for token_id in range(base.get_vocab_size(), stop)
    }
    for surface, token_id in ids_by_surface.items():
        tokens[token_id] = AddedToken(OPEN + surface + CLOSE, normalized=True)
    own = base.get_added_tokens_decoder()
    for token_id, term in added.items():
        if base.token_to_id(term.text) not in (None, token_id):  # Later ids would all shift.
            raise ExportError(
                f"A plain tokenizer can't add {term.text!r}, since the base has another token of "
                "that name. Remove that term, or serve the pack with sidevocab."
            )
        if token_id not in own:  # One that is in the base's vocabulary keeps its id there.
            tokens[token_id] = as_added_token(term)
        elif term.control:
            tokens[token_id] = own[token_id]
            tokens[token_id].special = True
    return list(tokens.values())
