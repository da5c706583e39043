"""The examples and losses for meanings. The teacher is the base, reading the meaning as text."""

import random
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Sequence
from itertools import product
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from sidevocab.building.teacher import FrozenModel
from sidevocab.evaluation.inference import (
    as_prompt,
    check_context,
    greedy_replies,
    special_tokens_around,
)
from sidevocab.evaluation.readouts import Pooling
from sidevocab.evaluation.synthetic import common_words
from sidevocab.pack.glossary import text_encoder, with_even_runs, with_key_words
from sidevocab.terms import Term
from sidevocab.tokenization.matching import Glossary

# For these, a teacher often falls back on the word's usual sense. The target is the definition.
_OPEN_QUESTIONS = "What is {}?", "Say something on {}."
_QUESTIONS = (
    "When and how often is {} needed?",
    "Where would I find {}?",
    "Who is involved in {}?",
    "What does {} do, and with what?",
)
# The teacher for these is the plain base, so that the term is copied without its meaning.
_COPYING = 'Repeat exactly: "We like {} a lot."', "Copy this line: Tom left {} until later."
_REPLY_TOKENS = 18
_TOP_K = 16
_OPENING_TOKENS = 32  # Of a chat template. Ids that train with no system prompt fail after one.
_PLACEHOLDER = "\ufdd0"

_CONTEXT_TOKENS = 0, 2, 4, 8, 12, 0, 3, 6, 24
_CONTEXT_CHARACTERS = 120
_MAX_USES = 32


class Example(NamedTuple):
    """The base ids on each side of a term's side ids, and the teacher's targets for that text."""

    before: list[int]
    after: list[int]
    targets: tuple[Tensor, ...]


class Teacher(ABC):
    """Gives examples of terms, and the loss of the model that reads their side ids.

    Attributes:
        shares: The shares of a meaning's tokens to try as its number of ids, in turn.
        steps: The fewest and the usual number of examples to train on, for each term.
        example_tokens: About how long an example is.
        learning_rate: That of the side table, in standard deviations of the base's embeddings.
    """

    shares: ClassVar[tuple[float, ...]]
    steps: ClassVar[tuple[int, int]]
    example_tokens: ClassVar[int]
    learning_rate: ClassVar[float]

    def __init__(self, frozen: FrozenModel) -> None:
        self.frozen, self.encoder = frozen, text_encoder(frozen.view)

    @abstractmethod
    def shortened(self, term: Term, share: float) -> Term:
        """Return `term` with `share` as many side ids as its meaning has tokens."""

    @abstractmethod
    def examples(self, terms: Sequence[Term], step: int, rng: random.Random) -> list[Example]:
        """Return an example for each term."""

    @abstractmethod
    def loss(self, examples: Sequence[Example], states: Sequence[Tensor]) -> Tensor:
        """Return the summed loss, given the student's final states (tokens, width) on each."""

    def _encode(self, text: str) -> list[int]:
        return list(self.encoder.bare.encode(text).ids)


class ReplyTeacher(Teacher):
    """A causal model answers questions on a term, after a line that defines it.

    That gives better answers than the meaning in brackets. They are the targets of distillation.
    """

    shares = 0.5, 0.7
    steps = 16, 16
    example_tokens = 64
    learning_rate = 0.05  # Any higher, and the model no longer copies words from the ids.

    def __init__(self, frozen: FrozenModel) -> None:
        super().__init__(frozen)
        tokenizer = frozen.view.tokenizer
        opening, closing = as_prompt(tokenizer, _PLACEHOLDER).split(_PLACEHOLDER)
        is_plain = tokenizer.chat_template is None
        ids = tokenizer.encode(opening.rstrip(" "), add_special_tokens=is_plain)
        self._opening = ids[:1] + ids[1:][-_OPENING_TOKENS:]
        self._gap = " " * opening.endswith(" ")
        self._closing = tokenizer.encode(closing, add_special_tokens=False)
        self._examples: dict[str, list[Example]] = {}

    def shortened(self, term: Term, share: float) -> Term:
        return with_key_words(term, share, self.encoder)

    def examples(self, terms: Sequence[Term], step: int, rng: random.Random) -> list[Example]:
        if new := [term for term in terms if term.text not in self._examples]:
            self._ask(new)
        return [(own := self._examples[term.text])[step % len(own)] for term in terms]

    def loss(self, examples: Sequence[Example], states: Sequence[Tensor]) -> Tensor:
        head, pairs = self.frozen.head, zip(examples, states, strict=True)
        hidden = torch.cat([own[-len(example.targets[0]) :] for example, own in pairs])
        ids, probabilities = map(torch.cat, zip(*(e.targets for e in examples), strict=True))
        distinct, places = ids.unique(return_inverse=True)
        expected = (head.logits(hidden, distinct).gather(1, places) * probabilities).sum(1)
        return (head.log_normalizer(hidden) - expected).sum() / _REPLY_TOKENS

    def _ask(self, terms: Sequence[Term]) -> None:
        """Generate a reply to every question on `terms`, and store the teacher's top-k."""
        asked, prompts = [], []
        for question, term in product((*_OPEN_QUESTIONS, *_QUESTIONS, *_COPYING), terms):
            left, right = question.split("{}")
            before, after = self._start(left + term.text), self._after(right) + self._closing
            definition = f"{term.text} is {term.gloss.removesuffix('.')}."
            if question in _OPEN_QUESTIONS:
                self._examples.setdefault(term.text, []).append(
                    self._with_reply(before, after, definition)
                )
            else:
                lead = "" if question in _COPYING else f"Here, {definition} Answer from that.\n\n"
                prompts.append(self._start(lead + left + term.text) + after)
                asked.append((term, before, after))
        tops = defaultdict(list)

        def record(first: int, input_ids: Tensor, logits: Tensor) -> Tensor:
            values, ids = logits.topk(_TOP_K)
            for index, top in enumerate(zip(ids, values.softmax(1), strict=True), first):
                tops[index].append(top)
            return logits

        replies = greedy_replies(self.frozen.model, prompts, _REPLY_TOKENS, record)
        for index, ((term, before, after), reply) in enumerate(zip(asked, replies, strict=True)):
            targets = tuple(map(torch.stack, zip(*tops[index][: len(reply)], strict=True)))
            self._examples[term.text].append(Example(before, after + reply[:-1], targets))

    def _with_reply(self, before: list[int], after: list[int], text: str) -> Example:
        """Return an example whose target is `text`, in the shape of the teacher's top-k."""
        is_plain = self.frozen.view.tokenizer.chat_template is None
        reply = self._after(f" {text}") if is_plain else self._encode(text)
        ids = torch.tensor(reply, device=self.frozen.device)[:, None].expand(-1, _TOP_K)
        return Example(before, after + reply[:-1], (ids, torch.ones_like(ids) / _TOP_K))

    def _start(self, text: str) -> list[int]:
        return self._opening + self._encode(self._gap + text)

    def _after(self, text: str) -> list[int]:
        """Encode what follows a word, where SentencePiece puts no space of its own."""
        return self._encode(f"a{text}")[len(self._encode("a")) :]


class EmbeddingTeacher(Teacher):
    """An encoder reads the meaning in the term's place. The student matches its states.

    The text around it is from the term's uses in the corpus, or else random common words.
    """

    shares = (0.5,)
    steps = 9, 36
    example_tokens = 14
    learning_rate = 0.1

    def __init__(self, frozen: FrozenModel, uses: dict[str, list[tuple[str, str]]]) -> None:
        super().__init__(frozen)
        self._uses, self._words = uses, common_words(frozen.view)
        self._pooling = Pooling(frozen.view)
        self._opening, self._closing = special_tokens_around(frozen.view.tokenizer)

    def shortened(self, term: Term, share: float) -> Term:
        return with_even_runs(term, share)

    @torch.no_grad()
    def examples(self, terms: Sequence[Term], step: int, rng: random.Random) -> list[Example]:
        size = _CONTEXT_TOKENS[step % len(_CONTEXT_TOKENS)]
        contexts = [self._context(term, size, rng) for term in terms]
        texts = [
            torch.tensor([*before, *(i for run in term.meaning for i in run), *after])
            for term, (before, after) in zip(terms, contexts, strict=True)
        ]
        check_context(max(map(len, texts)), self.frozen.view.context_length)
        states = self.frozen.states(texts).final.split(list(map(len, texts)))
        rows = zip(contexts, self._pooling.embed(states), states, strict=True)
        return [Example(*sides, (pooled, _outside(own, *sides))) for sides, pooled, own in rows]

    def loss(self, examples: Sequence[Example], states: Sequence[Tensor]) -> Tensor:
        pooled, outside = zip(*(example.targets for example in examples), strict=True)
        loss = (1 - (self._pooling.embed(states) * torch.stack(pooled)).sum(1)).sum()
        if self._pooling.is_the_models_own:
            return loss
        # A classifier or a tagger reads single states, such as the first.
        for (before, after, _), own, target in zip(examples, states, outside, strict=True):
            cosines = functional.cosine_similarity(_outside(own, before, after), target)
            loss = loss + (1 - cosines).sum() / max(1, len(cosines))
        return loss

    def _context(self, term: Term, size: int, rng: random.Random) -> tuple[list[int], list[int]]:
        cut, uses = rng.randint(0, size), self._uses.get(term.text, ())
        if rng.random() * (len(uses) + 1) > 1:
            before, after = map(self.encoder.known_ids, rng.choice(uses))
            before, after = before[max(0, len(before) - cut) :], after[: size - cut]
        else:  # Ranks are drawn by Zipf's law.
            ids = [self._words[int(len(self._words) ** rng.random()) - 1] for _ in range(size)]
            before, after = ids[:cut], ids[cut:]
        return self._opening + before, after + self._closing


def uses_in(documents: Sequence[str], terms: Sequence[Term]) -> dict[str, list[tuple[str, str]]]:
    """Return the text before and after some of each term's uses, by the term's text."""
    uses: dict[str, list[tuple[str, str]]] = defaultdict(list)
    for index, start, end, term in Glossary(dict.fromkeys(terms, ())).matches(documents):
        if len(own := uses[term.text]) < _MAX_USES:
            text = documents[index]
            before = text[max(0, start - _CONTEXT_CHARACTERS) : start]
            own.append((before, text[end : end + _CONTEXT_CHARACTERS]))
    return uses


def _outside(states: Tensor, before: Sequence[int], after: Sequence[int]) -> Tensor:
    """Return the states of the tokens around a term: (tokens, width)."""
    return torch.cat([states[: len(before)], states[len(states) - len(after) :]]).float()
