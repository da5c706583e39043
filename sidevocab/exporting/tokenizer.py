"""A plain `tokenizer.json` that gives a pack's ids.

Its normaliser puts brackets around each term, and each bracketed form is an added token.
"""

import regex
from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers
from transformers import TokenizersBackend

from sidevocab.exporting.patterns import CLOSE, NESTED_OPEN, OPEN, Patterns
from sidevocab.terms import Form, Term, has_unknown
from sidevocab.tokenization.base_encoder import BaseEncoder
from sidevocab.tokenization.tokenizer import PackTokenizer

_MARK = regex.compile(r"[\p{P}!-/:-@\[-`{-~]")
_KEPT_SETTINGS = (
    "chat_template model_max_length model_input_names padding_side truncation_side "
    "clean_up_tokenization_spaces"
).split()


def plain_tokenizer(merging: PackTokenizer) -> TokenizersBackend:
    """From the tokenizer of a pack that is loaded alone."""
    (term_index,), base_encoder = (
        merging.backend_tokenizer.active,
        merging.backend_tokenizer.base_encoder,
    )
    backend = Tokenizer.from_str(merging.backend_tokenizer.base.to_str())
    backend.no_padding(), backend.no_truncation()
    ids: dict[str, int] = {}
    for token_id, (term, form) in term_index.in_use.items():
        if not term.control and (surface := _surface(term, form, base_encoder)):
            ids.setdefault(surface, token_id)
    letters = {surface.strip() for surface, i in ids.items() if term_index.in_use[i][0].is_letter}
    patterns, brackets = Patterns(ids, letters, base_encoder), Regex(f"[{OPEN}{CLOSE}]")

    steps = [normalizers.Replace(brackets, ""), *filter(None, [backend.normalizer])]
    if base_encoder.continuation:  # WordPiece parts words at punctuation, and at any run of spaces.
        marks = sorted(
            {word for surface in ids for word in surface.split() if _MARK.fullmatch(word)}
        )
        steps += [normalizers.Replace(mark, f" {mark} ") for mark in marks]
        steps.append(normalizers.Replace(Regex(r"\s+"), " "))
        steps.append(normalizers.Strip())
    steps.append(normalizers.Replace(Regex(patterns.ends), CLOSE))
    steps.append(normalizers.Replace(Regex(patterns.starts), OPEN))
    steps.append(normalizers.Replace(Regex(NESTED_OPEN), ""))
    backend.normalizer = normalizers.Sequence(steps)
    entries = {surface: term_index.in_use[token_id] for surface, token_id in ids.items()}
    literals = {s: t.text for s, (t, form) in entries.items() if has_unknown(form) and s != t.text}
    backend.decoder = _decoder(backend, base_encoder, literals)

    surfaces = {token_id: surface for surface, token_id in ids.items()}
    tokens = []
    for token_id in range(backend.get_vocab_size(), term_index.ids.stop):
        term = term_index.in_use[token_id][0] if token_id in term_index.in_use else None
        if term and term.control:
            tokens.append(AddedToken(term.text, normalized=False, special=True))
        elif token_id in surfaces:
            tokens.append(AddedToken(OPEN + surfaces[token_id] + CLOSE, normalized=True))
        else:
            tokens.append(
                AddedToken(f"<unused side id {token_id}>", normalized=False, special=True)
            )
    backend.add_tokens(tokens)
    settings = {name: getattr(merging, name) for name in _KEPT_SETTINGS}
    return TokenizersBackend(tokenizer_object=backend, **settings, **merging.special_tokens_map)


def _surface(term: Term, form: Form, base_encoder: BaseEncoder) -> str | None:
    """None for a form that goes on from the middle of a word, which added tokens can't do."""
    if base_encoder.continuation:
        first = base_encoder.bare.id_to_token(form[0]) if isinstance(form[0], int) else form[0]
        words = base_encoder.bare.pre_tokenizer.pre_tokenize_str(base_encoder.normalized(term.text))
        return (
            None if first.startswith(base_encoder.continuation) else " ".join(w for w, _ in words)
        )
    anchor = base_encoder.known_ids("a")
    before, whole = base_encoder.bare.decode_batch(
        [anchor, anchor + base_encoder.base_ids(term, form)]
    )
    return str(whole[len(before) :])


def _decoder(
    backend: Tokenizer, base_encoder: BaseEncoder, literals: dict[str, str]
) -> decoders.Decoder:
    """`literals` are terms that the base can't spell, which decode to their own text."""
    unbracket = decoders.Replace(Regex(f"[{OPEN}{CLOSE}]"), "")
    own = list(filter(None, [backend.decoder]))
    if (
        not base_encoder.continuation
    ):  # Byte-level decoding leaves a token alone only if it's bracketed.
        return decoders.Sequence([*own, unbracket])
    # WordPiece would close up an apostrophe inside one token, as it doesn't between several.
    hide, show = decoders.Replace(" ' ", CLOSE), decoders.Replace(CLOSE, " ' ")
    spelled = [decoders.Replace(OPEN + surface + CLOSE, text) for surface, text in literals.items()]
    return decoders.Sequence([*spelled, unbracket, hide, *own, show])
