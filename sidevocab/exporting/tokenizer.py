"""A plain `tokenizer.json` that gives a pack's ids.

Its normaliser puts brackets around each term, and each bracketed form is an added token. A form's
"surface" is its text as the base's own normaliser leaves it.
"""

from collections.abc import Collection

import regex
from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers
from transformers import TokenizersBackend

from sidevocab.exporting.patterns import ANY_BRACKET, CLOSE, NESTED_OPEN, OPEN, TermPatterns
from sidevocab.terms import Form, Term, has_unknown
from sidevocab.tokenization.base_encoder import BaseEncoder
from sidevocab.tokenization.term_index import TermIndex
from sidevocab.tokenization.tokenizer import PackTokenizer

_PUNCTUATION = regex.compile(r"[\p{P}!-/:-@\[-`{-~]")
_KEPT_SETTINGS = (
    "chat_template",
    "model_max_length",
    "model_input_names",
    "padding_side",
    "truncation_side",
    "clean_up_tokenization_spaces",
)


def plain_tokenizer(tokenizer: PackTokenizer) -> TokenizersBackend:
    """Return an ordinary tokenizer that gives the ids of `tokenizer`, as far as one can.

    Args:
        tokenizer: The tokenizer of a pack that is loaded alone.
    """
    (term_index,) = tokenizer.backend_tokenizer.active
    base_encoder = tokenizer.backend_tokenizer.base_encoder
    ids_by_surface: dict[str, int] = {}
    for token_id, (term, form) in term_index.in_use.items():
        surface = None if term.control else _surface(term, form, base_encoder)
        if surface:
            ids_by_surface.setdefault(surface, token_id)
    entries = {surface: term_index.in_use[token_id] for surface, token_id in ids_by_surface.items()}
    letters = {surface.strip() for surface, (term, _) in entries.items() if term.is_letter}
    literals = {
        surface: term.text
        for surface, (term, form) in entries.items()
        if has_unknown(form) and surface != term.text
    }

    backend = Tokenizer.from_str(tokenizer.backend_tokenizer.base.to_str())
    backend.no_padding()
    backend.no_truncation()
    backend.normalizer = _normalizer(backend, base_encoder, entries.keys(), letters)
    backend.decoder = _decoder(backend, base_encoder, literals)
    backend.add_tokens(_added_tokens(backend.get_vocab_size(), term_index, ids_by_surface))
    settings = {name: getattr(tokenizer, name) for name in _KEPT_SETTINGS}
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
    # Some decoders strip a leading space, so the form is decoded after another word.
    prefix_ids = base_encoder.known_ids("a")
    prefix, whole = base.decode_batch([prefix_ids, prefix_ids + base_encoder.base_ids(term, form)])
    return str(whole[len(prefix) :])


def _normalizer(
    base: Tokenizer, base_encoder: BaseEncoder, surfaces: Collection[str], letters: set[str]
) -> normalizers.Normalizer:
    """Return the base's normaliser, followed by steps that bracket each of `surfaces`."""
    steps = [normalizers.Replace(Regex(ANY_BRACKET), "")]
    if base.normalizer:
        steps.append(base.normalizer)
    if base_encoder.continuation:  # WordPiece parts words at punctuation and at any run of spaces.
        words = {word for surface in surfaces for word in surface.split()}
        marks = sorted(word for word in words if _PUNCTUATION.fullmatch(word))
        steps += [normalizers.Replace(mark, f" {mark} ") for mark in marks]
        steps += [normalizers.Replace(Regex(r"\s+"), " "), normalizers.Strip()]
    # `Replace` can't refer to what it matched, so each bracket replaces an empty match.
    patterns = TermPatterns(surfaces, letters, base_encoder)
    steps += [
        normalizers.Replace(Regex(patterns.ends), CLOSE),
        normalizers.Replace(Regex(patterns.starts), OPEN),
        normalizers.Replace(Regex(NESTED_OPEN), ""),
    ]
    return normalizers.Sequence(steps)


def _decoder(
    base: Tokenizer, base_encoder: BaseEncoder, literals: dict[str, str]
) -> decoders.Decoder:
    """Return the base's decoder, with steps that take the brackets away.

    `literals` has, by surface, the text of each term whose characters the base lacks.
    """
    remove_brackets = decoders.Replace(Regex(ANY_BRACKET), "")
    base_steps = [base.decoder] if base.decoder else []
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


def _added_tokens(
    first_id: int, term_index: TermIndex, ids_by_surface: dict[str, int]
) -> list[AddedToken]:
    """Return a token for every id from `first_id` on. Placeholders keep the terms at their ids."""
    tokens = {
        token_id: AddedToken(f"<unused side id {token_id}>", normalized=False, special=True)
        for token_id in range(first_id, term_index.ids.stop)
    }
    for surface, token_id in ids_by_surface.items():
        tokens[token_id] = AddedToken(OPEN + surface + CLOSE, normalized=True)
    for token_id, (term, _) in term_index.in_use.items():
        if term.control:
            tokens[token_id] = AddedToken(term.text, normalized=False, special=True)
    return list(tokens.values())
