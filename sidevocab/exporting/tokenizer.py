"""A plain `tokenizer.json` that gives a pack's ids.

Its normaliser puts brackets around each term, and each bracketed form is an added token. A form's
"surface" is its text as the base's own normaliser leaves it. Control terms and those that match
anywhere are added tokens as they stand.
"""

import copy
import json
from collections.abc import Collection
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import regex
from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers
from transformers import AutoTokenizer, PreTrainedTokenizerBase, TokenizersBackend
from transformers.tokenization_utils_base import TOKENIZER_CONFIG_FILE

from sidevocab.errors import ExportError
from sidevocab.exporting.mentions import Placeholders
from sidevocab.exporting.patterns import ANY_BRACKET, CLOSE, NESTED_OPEN, OPEN, TermPatterns, whole
from sidevocab.exporting.sentencepiece import SPACE, SentencePiece
from sidevocab.terms import Form, Term, has_unknown
from sidevocab.tokenization.added_tokens import as_added_token
from sidevocab.tokenization.base_encoder import BaseEncoder
from sidevocab.tokenization.settings import PLAIN_SETTINGS
from sidevocab.tokenization.term_index import literal_token
from sidevocab.tokenization.tokenizer import PackTokenizer
from sidevocab.tokenization.whisper import is_whisper

if TYPE_CHECKING:
    from transformers import ProcessorMixin

_PUNCTUATION = regex.compile(r"[\p{P}!-/:-@\[-`{-~]")
_SPACE_AFTER_BREAK = r"(?<=[\t\n\r]) "
_SPACE_BESIDE_BREAK = rf"{_SPACE_AFTER_BREAK}| (?=[\t\n\r])"

_STUB_MODULE = "tokenization_plain"
_STUB = """from transformers import TokenizersBackend


class PlainTokenizer(TokenizersBackend):
    pass
"""


def check_exportable(base: PreTrainedTokenizerBase) -> None:
    """Raise `ExportError` for a base whose own code would misread the new ids."""
    if is_whisper(type(base)):
        raise ExportError(
            "Without sidevocab, Whisper takes every new id for a timestamp, and cuts its "
            "transcripts there. Serve the pack with sidevocab."
        )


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
    """Return an ordinary tokenizer that gives the ids of `tokenizer`, as far as one can.

    Args:
        tokenizer: A tokenizer with one or more active packs.
    """
    active = tokenizer.backend_tokenizer.active
    in_use = {token_id: entry for index in active for token_id, entry in index.in_use.items()}
    added = {token_id: term for index in active for token_id, term in index.added_tokens.items()}
    base_encoder = tokenizer.backend_tokenizer.base_encoder
    ids_by_surface: dict[str, int] = {}
    for token_id, (term, form) in in_use.items():
        surface = (
            None if term.is_added_token or term.meaning else _surface(term, form, base_encoder)
        )
        if surface:
            ids_by_surface.setdefault(surface, token_id)
    entries = {surface: in_use[token_id] for surface, token_id in ids_by_surface.items()}
    letters = {surface.strip() for surface, (term, _) in entries.items() if term.is_letter}
    literals = {
        surface: term.text
        for surface, (term, form) in entries.items()
        if has_unknown(form) and surface != term.text
    }

    placeholders = Placeholders.of(
        active, base_encoder, partial(_surface, base_encoder=base_encoder)
    )
    ids_by_surface |= placeholders.ids
    surfaces = ids_by_surface.keys()

    backend = Tokenizer.from_str(tokenizer.backend_tokenizer.base.to_str())
    backend.no_padding()
    backend.no_truncation()
    stop = max(index.ids.stop for index in active)
    tokens = _added_tokens(backend, stop, added, ids_by_surface)
    pieces = SentencePiece.of(backend)
    if pieces and (surfaces or pieces.prefixes_each_stretch):
        tags = {term.text for term in added.values()}
        spacing, tokens = pieces.take_over(backend, tokens, tags)
    else:
        spacing = _spacing_steps(backend, base_encoder, surfaces) if surfaces else []
    if spacing:
        bracketing = _bracketing_steps(base_encoder, surfaces, letters) if surfaces else []
        backend.normalizer = normalizers.Sequence([*placeholders.encoding, *spacing, *bracketing])
    if surfaces:
        decoder = _decoder(backend, base_encoder, literals, pieces)
        steps = placeholders.decoding
        backend.decoder = decoders.Sequence([*steps, decoder]) if steps else decoder
    backend.decoder = _as_written(backend, base_encoder, added.values())
    backend.add_tokens(tokens)
    settings = {name: getattr(tokenizer, name) for name in PLAIN_SETTINGS}
    settings["extra_special_tokens"] = tokenizer.extra_special_tokens
    return TokenizersBackend(tokenizer_object=backend, **settings, **tokenizer.special_tokens_map)


def _surface(term: Term, form: Form, base_encoder: BaseEncoder) -> str | None:
    """Return a form's surface, or None if it continues a word, which an added token can't do."""
    base = base_encoder.bare
    if base_encoder.continuation:  # WordPiece
        first_piece = base.id_to_token(form[0]) if isinstance(form[0], int) else form[0]
        if first_piece.startswith(base_encoder.continuation):
            return None
        words = base.pre_tokenizer.pre_tokenize_str(base_encoder.normalized(term.text))
        return " ".join(word for word, _ in words)
    if has_unknown(form):
        is_spaced = literal_token(term, form, base_encoder).startswith(SPACE)
        return " " * is_spaced + base_encoder.normalized(term.text)
    # Some decoders strip a leading space, so the form is decoded after another word.
    prefix_ids = base_encoder.known_ids("a")
    prefix, whole = base.decode_batch([prefix_ids, prefix_ids + base_encoder.base_ids(term, form)])
    return str(whole[len(prefix) :])


def _spacing_steps(
    base: Tokenizer, base_encoder: BaseEncoder, surfaces: Collection[str]
) -> list[normalizers.Normalizer]:
    """Return the base's normaliser, with steps that leave a text's words spaced as `surfaces`."""
    steps = [normalizers.Replace(Regex(ANY_BRACKET), "")]
    if base.normalizer:
        steps.append(base.normalizer)
    if base_encoder.continuation:  # WordPiece parts words at punctuation and at any run of spaces.
        words = {word for surface in surfaces for word in surface.split()}
        marks = sorted(word for word in words if _PUNCTUATION.fullmatch(word))
        steps += [normalizers.Replace(mark, f" {mark} ") for mark in marks]
        steps += [normalizers.Replace(Regex(r"\s+"), " "), normalizers.Strip()]
    return steps


def _bracketing_steps(
    base_encoder: BaseEncoder, surfaces: Collection[str], letters: set[str]
) -> list[normalizers.Normalizer]:
    # `Replace` can't refer to what it matched, so each bracket replaces an empty match.
    patterns = TermPatterns(surfaces, letters, base_encoder)
    return [
        normalizers.Replace(Regex(patterns.ends), CLOSE),
        normalizers.Replace(Regex(patterns.starts), OPEN),
        normalizers.Replace(Regex(NESTED_OPEN), ""),
    ]


def _decoder(
    base: Tokenizer,
    base_encoder: BaseEncoder,
    literals: dict[str, str],
    pieces: SentencePiece | None,
) -> decoders.Decoder:
    """Return the base's decoder, with steps that take the brackets away.

    `literals` has, by surface, the text of each term whose characters the base lacks.
    """
    remove_brackets = decoders.Replace(Regex(ANY_BRACKET), "")
    base_steps = [base.decoder] if base.decoder else []
    if pieces:
        return decoders.Sequence([*pieces.unbracketing_steps(), *base_steps])
    if not base_encoder.continuation:
        # Byte-level decoding leaves a token alone only if it's bracketed.
        return decoders.Sequence([*base_steps, remove_brackets])

    restore_literals = [
        decoders.Replace(OPEN + surface + CLOSE, text) for surface, text in literals.items()
    ]
    # WordPiece would close up an apostrophe inside one token, as it doesn't between several.
    hide_apostrophes = decoders.Replace(" ' ", CLOSE)
    restore_apostrophes = decoders.Replace(CLOSE, " ' ")
    return decoders.Sequence(
        [*restore_literals, remove_brackets, hide_apostrophes, *base_steps, restore_apostrophes]
    )


def _as_written(
    base: Tokenizer, base_encoder: BaseEncoder, terms: Collection[Term]
) -> decoders.Decoder | None:
    """Return the decoder of `base`, with any steps that added tokens need to decode as written."""
    if base.decoder is None:
        return None
    # Byte-level decoding would take the "é" in a tag for a byte, unless the tag is bracketed.
    garbled = [term.text for term in terms if base.decoder.decode([term.text]) != term.text]
    before = [decoders.Replace(Regex(whole(text)), OPEN + text + CLOSE) for text in garbled]
    after = [decoders.Replace(Regex(ANY_BRACKET), "")] if garbled else []
    spacing = base_encoder.spacing
    if spacing.collapses and any(term.text != term.text.strip() for term in terms):
        spaces = _SPACE_AFTER_BREAK if spacing.prefix else _SPACE_BESIDE_BREAK
        after += [decoders.Fuse(), decoders.Replace(Regex(spaces), "")]
    return decoders.Sequence([*before, base.decoder, *after]) if after else base.decoder


def _added_tokens(
    base: Tokenizer, stop: int, added: dict[int, Term], ids_by_surface: dict[str, int]
) -> list[AddedToken]:
    """Return a token for every id past the base's. Placeholders keep the terms at their ids."""
    tokens = {
        token_id: AddedToken(f"<unused side id {token_id}>", normalized=False, special=True)
        for token_id in range(base.get_vocab_size(), stop)
    }
    for surface, token_id in ids_by_surface.items():
        tokens[token_id] = AddedToken(OPEN + surface + CLOSE, normalized=True)
    own = base.get_added_tokens_decoder()
    for token_id, term in added.items():
        if token_id not in own:  # One that is in the base's vocabulary keeps its id there.
            tokens[token_id] = as_added_token(term)
        elif term.control:
            tokens[token_id] = own[token_id]
            tokens[token_id].special = True
    return list(tokens.values())
