"""How well a model knows what terms mean: plain, with each meaning pasted in, and with the pack.

`build` and `evaluate` both measure this, each in wordings of its own that training never sees.
"""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from sidevocab.evaluation.inference import encode_question, greedy_replies, padded_inputs
from sidevocab.evaluation.readouts import Pooling
from sidevocab.evaluation.report import Check, Figure
from sidevocab.evaluation.stats import evenly_spaced
from sidevocab.model.view import ModelView, evaluating
from sidevocab.pack.glossary import text_encoder, words_of
from sidevocab.pack.manifest import MIN_CASES, Meanings
from sidevocab.terms import Term
from sidevocab.tokenization.base_encoder import BaseEncoder
from sidevocab.tokenization.tokenizer import PackTokenizer
from sidevocab.wrapper import SideVocab


class Wordings(NamedTuple):
    """Texts with a place for a term: questions for a generative model, queries for an encoder."""

    questions: tuple[str, ...]
    queries: tuple[str, ...]


BUILD_WORDINGS = Wordings(
    # A half-learned term passes a request for its definition, and fails the open questions.
    ("Define {} in one sentence.", "Tell me about {}.", "Why does {} matter?", "Explain {}."),
    ("more about {} please", "We spent most of the morning on {}, and then went home."),
)
_EVAL_WORDINGS = Wordings(
    ("Give a short description of {}, with its details.", "I forgot what {} is. Remind me."),
    ("help with {}", "Is there anything new on {} since the last time that I asked?"),
)
# A small glossary is asked about in more ways, so that there are enough cases.
_OPENINGS = "", "Hi! ", "Sorry. ", "Quick question: ", "Well. ", "Hello. ", "Next: ", "Also: "
_QUERIES_PER_PASSAGE = 20

_SPARE_REPLY_TOKENS = 12
_MAX_REPLY_TOKENS = 56
_MAX_KEY_WORDS = 8
_STEM_CHARACTERS = 4
_MIN_KEY_WORD_SHARE = 0.5
_MIN_SHARE_OF_PASTED = 0.75
_MAX_DISTANCE_SHARE = 0.1
_ROUNDING = 1e-4
_TEXTS_AT_ONCE = 64


class Score(NamedTuple):
    """One term's results, from 0 to 1.

    A generative model scores the share of the meaning's key words in a reply, on average. An
    encoder scores the share of queries that find the term's own meaning among all of them.

    Attributes:
        plain: The base's score.
        pasted: The base's score with the meaning pasted in.
        pack: The score with the pack.
        matches_pasting: Whether the pack does about as well as pasting.
        is_learned: Whether the model's output reflects the meaning, with the pack.
        can_be_learned: The same with the meaning pasted in.
    """

    plain: float
    pasted: float
    pack: float
    matches_pasting: bool
    is_learned: bool
    can_be_learned: bool


def score_meanings(
    view: ModelView, tokenizer: PackTokenizer, terms: Sequence[Term], wordings: Wordings
) -> list[Score]:
    """Return a score for each of `terms`, which have meanings in a wrapped model's active packs."""
    if view.is_autoregressive:
        return _score_replies(view, tokenizer, terms, wordings.questions)
    return _score_embeddings(view, tokenizer, terms, wordings.queries)


def report_meanings(
    vocab: SideVocab, terms: Sequence[Term], passages: int
) -> tuple[Figure, Check, list[str]]:
    """Return the figure and the check of `evaluate`, and the terms that weren't learned."""
    view = vocab.registry.view
    asked = evenly_spaced(terms, passages * (1 if view.is_autoregressive else _QUERIES_PER_PASSAGE))
    openings = _OPENINGS[: math.ceil(MIN_CASES / len(asked) / len(_EVAL_WORDINGS.questions))]
    varied = (tuple(a + b for a in openings for b in texts) for texts in _EVAL_WORDINGS)
    scores = score_meanings(view, vocab.tokenizer, asked, Wordings(*varied))
    mean = summarize(scores)
    unlearned = [t.text for t, score in zip(asked, scores, strict=True) if not score.is_learned]

    what = "Key words in replies" if view.is_autoregressive else "Queries that find the meaning"
    label = f"{what}, {len(asked):,} terms (%)"
    figure = Figure(label=label, base=mean.plain, pack=mean.pack, pasted=mean.pasted)
    # The plain model may score enough too, as it must with only one meaning to find.
    enough, any_learned = _MIN_SHARE_OF_PASTED * mean.pasted, len(unlearned) < len(asked)
    passed: bool | None = mean.pack >= enough and (mean.plain < enough or any_learned)
    detail = f"{len(asked) - len(unlearned):,} of {len(asked):,} terms are learned"
    if not any(score.can_be_learned for score in scores):
        passed, detail = None, "the base misses the meanings even when they are pasted in"
    check = Check(label="Meanings known as if pasted", passed=passed, detail=detail)
    return figure, check, unlearned


def summarize(scores: Sequence[Score], *, completed: bool = True) -> Meanings:
    """Return the mean of `scores`, in percent."""
    plain, pasted, pack = (100 * fmean([s[side] for s in scores] or [0]) for side in range(3))
    return Meanings(
        checked=len(scores),
        plain=round(plain, 1),
        pasted=round(pasted, 1),
        pack=round(pack, 1),
        completed=completed,
    )


def _score_replies(
    view: ModelView, own: PackTokenizer, terms: Sequence[Term], questions: Sequence[str]
) -> list[Score]:
    encoder, base = text_encoder(view), own.without_packs()
    sides = [
        (base, [term.text for term in terms]),
        (base, [f"{term.text} ({term.gloss})" for term in terms]),
        (own, [term.text for term in terms]),
    ]
    longest = max(len(encoder.known_ids(term.gloss)) for term in terms)
    length = min(_MAX_REPLY_TOKENS, longest + _SPARE_REPLY_TOKENS)
    keys = [_key_stems(term, encoder) for term in terms]
    said = []
    for tokenizer, texts in sides:
        asked = [encode_question(tokenizer, q.format(text)) for text in texts for q in questions]
        replies = iter(own.batch_decode(greedy_replies(view.model, asked, length)))
        said.append([[next(replies).casefold() for _ in questions] for _ in terms])
    return list(map(score_key_words, keys, *said))


def score_key_words(
    stems: Sequence[str], plain: Sequence[str], pasted: Sequence[str], pack: Sequence[str]
) -> Score:
    """Score each side's replies about one term. A right reply doesn't make up for a wrong one."""

    def share(replies: Sequence[str]) -> float:
        return fmean(stem in reply for reply in replies for stem in stems)

    is_learned, can_be_learned = (
        share([" ".join(replies)]) >= _MIN_KEY_WORD_SHARE for replies in (pack, pasted)
    )
    matches = is_learned and share(pack) >= _MIN_SHARE_OF_PASTED * share(pasted)
    return Score(share(plain), share(pasted), share(pack), matches, is_learned, can_be_learned)


def _key_stems(term: Term, encoder: BaseEncoder) -> list[str]:
    """Return the stems of the rarer half of a meaning's words, less any that the term has."""
    words = sorted(words_of(term, encoder), key=lambda word: -word.weight)
    stems = [word.text.casefold()[:_STEM_CHARACTERS] for word in words if word.weight]
    own = [stem for stem in stems if stem not in term.text.casefold()] or [term.gloss.casefold()]
    return own[: min(_MAX_KEY_WORDS, (len(own) + 1) // 2)]


def _score_embeddings(
    view: ModelView, own: PackTokenizer, terms: Sequence[Term], queries: Sequence[str]
) -> list[Score]:
    base = own.without_packs()
    options = {"truncation": True, "max_length": view.context_length or 512}
    meanings = _embed(view, base([term.gloss for term in terms], **options).input_ids)

    def embed(tokenizer: PreTrainedTokenizerBase, texts: list[str]) -> Tensor:
        asked = [query.format(text) for text in texts for query in queries]
        return _embed(view, tokenizer(asked, **options).input_ids).unflatten(0, (len(texts), -1))

    plain = embed(base, [term.text for term in terms])
    pasted = embed(base, [term.gloss for term in terms])
    pack = embed(own, [term.text for term in terms])

    def found(embeddings: Tensor) -> list[float]:
        right = (embeddings * meanings[:, None]).sum(2)
        best = torch.cat([(part @ meanings.T).amax(2) for part in embeddings.split(_TEXTS_AT_ONCE)])
        return (right >= best - _ROUNDING).float().mean(1).tolist()

    # Cosines are all near 1 on some models, so the plain model's distance sets the scale.
    plain_distance, pack_distance = (1 - (side * pasted).sum(2).mean(1) for side in (plain, pack))
    is_near = (pack_distance <= _MAX_DISTANCE_SHARE * plain_distance + _ROUNDING).tolist()
    results = zip(found(plain), found(pasted), found(pack), is_near, strict=True)
    return [Score(a, b, c, near and c >= b, near, True) for a, b, c, near in results]


@torch.no_grad()
def _embed(view: ModelView, texts: Sequence[Sequence[int]]) -> Tensor:
    """Return an embedding of unit length for the ids of each text: (texts, width)."""
    pooling, embeddings = Pooling(view), []
    for first in range(0, len(texts), _TEXTS_AT_ONCE):
        rows = texts[first : first + _TEXTS_AT_ONCE]
        inputs = padded_inputs(rows, view.tokenizer.pad_token_id or 0, view.device)
        with evaluating(view.model):
            states = view.encoder(**inputs)[0]
        embeddings.append(pooling.embed([s[: len(r)] for s, r in zip(states, rows, strict=True)]))
    return torch.cat(embeddings)
