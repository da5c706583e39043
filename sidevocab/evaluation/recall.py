"""Whether a causal model gives a merged term back, when it generates freely by greedy search.

`build`, `evaluate` and `export` all report this. Nothing is trained or pruned on these wordings.
"""

import random
from collections.abc import Sequence
from itertools import cycle, islice
from typing import NamedTuple

import regex
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from sidevocab.evaluation.fidelity import can_be_asked_for
from sidevocab.evaluation.inference import generate_ids
from sidevocab.evaluation.stats import rate_of
from sidevocab.model.architectures import start_token_id
from sidevocab.model.view import ModelView
from sidevocab.pack.manifest import Rate
from sidevocab.terms import Term, starts_word
from sidevocab.wrapper import SideVocab

PROMPT_COUNT = 144

# A term has one id after a space and another without, so these ask for each after each.
# Examples with another term, and n-gram matches, make the task too easy, so most have neither.
_WORDINGS = (
    "Kim drew {other}, so her essay is on {other}. Sam drew {term}, so his essay is on",
    'Label: {other}\n{{"label": "{other}"}}\nLabel: {term}\n{{"label": "',
    "Topic: {other}\nThe lecture covered {other}\nTopic: {term}\nThe lecture covered",
    "User: Explain {other}.\nBot: Let me cover {other}.\nUser: Explain {term}.\nBot: Let me cover",
    "Copy each line.\nIn: {other}\nOut:\n{other}\nIn: {term}\nOut:\n",
    '{{"query": "{other}"}} searches for {other}\n{{"query": "{term}"}} searches for',
    '{{"id": 7, "topic": "{term}"}}\n{{"id": 8, "topic": "{other}"}}\nRecord 7 has the topic "',
    "keyword = '{term}'\nprint(keyword)\n# Output:",
    'She typed {term} into the search box. The page said: No results for "',
    'The crossword answer was {term} this week. I wrote down the answer, which was "',
    'Search term: {term}\nAs JSON: {{"search_term": "',
    'Set the title to {term} and save it.\nsave(title="',
    "Page title: {term}\nIn HTML that is <title>",
    "Lena's talk dealt with parks.\nTheme: parks\n\nOmar's talk dealt with {term} mostly.\nTheme:",
    'Shelf 2 holds jam only.\n- holds: "jam"\nShelf 5 holds {term} only.\n- holds: "',
    "He asked about fares twice.\nAbout what? fares\nHe asked about {term} twice.\nAbout what?",
    "The quiz on coins was hard.\n<quiz>coins</quiz>\nThe quiz on {term} was hard.\n<quiz>",
    'A note on owls came in.\n{{"note": "owls"}}\nA note on {term} came in.\n{{"note": "',
)
_PLAIN_WORDS = "apples weather music history trains coffee football painting".split()
_LEAD = regex.compile(r"""^\s*["'“‘`*]*""")  # What may come before the term in running text.
_OPENINGS = '"', ">", "\n"  # After these, the term must follow at once.
_SPARE_TOKENS = 2  # For those, and to see that the term ends.
_BATCH_SIZE = 36


class _Case(NamedTuple):
    """A prompt that names `term` once and then asks for it, with lengths in base tokens."""

    prompt_tokens: int
    answer_tokens: int
    prompt: str
    term: str


def measure_recall(
    vocab: SideVocab,
    terms: Sequence[Term],
    count: int = PROMPT_COUNT,
    *,
    export: ModelView | None = None,
) -> Rate:
    """Return how often the base, and the model with its active packs, give back one of `terms`.

    Args:
        vocab: A wrapped causal model.
        terms: The terms to ask for. Those that start with no letter or digit are left out.
        count: The most prompts.
        export: A plain model and its tokenizer, to measure in place of the packs.
    """
    wrapped = ModelView(vocab.model, vocab.tokenizer)
    cases = _cases(terms, count, wrapped)
    with vocab.using():
        base = _answer(vocab.model, vocab.tokenizer, cases)
    writer = export or vocab
    return rate_of(list(zip(base, _answer(writer.model, writer.tokenizer, cases), strict=True)))


def gives_back(prompt: str, text: str, term: str) -> bool:
    """Return whether the `text` after `prompt` opens with `term`, and not with a longer word."""
    text = text if prompt.endswith(_OPENINGS) else _LEAD.sub("", text)
    return text.startswith(term) and not (starts_word(term[-1]) and starts_word(text[len(term) :]))


def _cases(terms: Sequence[Term], count: int, base: ModelView) -> list[_Case]:
    """Return the distinct cases that fit the model's context, shortest first."""
    rng = random.Random(0)
    texts = [term.text for term in terms if can_be_asked_for(term)]
    asked = rng.sample(texts, min(count, len(texts)))
    cases = set()
    for index, term in enumerate(islice(cycle(asked), count)):
        turn, rank = divmod(index, len(asked))
        other = rng.choice([text for text in (*asked, *_PLAIN_WORDS) if text != term])
        prompt = _WORDINGS[(turn + rank) % len(_WORDINGS)].format(term=term, other=other)
        encoded = base.tokenizer([prompt, term, f" {term}"], add_special_tokens=False).input_ids
        prompt_tokens, *spellings = map(len, encoded)
        cases.add(_Case(prompt_tokens, max(spellings) + _SPARE_TOKENS, prompt, term))
    limit = base.context_length
    return sorted(case for case in cases if not limit or 2 * max(case[:2]) < limit)


def _answer(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, cases: Sequence[_Case]
) -> list[bool]:
    pad_id, is_right = start_token_id(tokenizer), []
    for first in range(0, len(cases), _BATCH_SIZE):
        batch = cases[first : first + _BATCH_SIZE]
        rows = [tokenizer.encode(case.prompt) for case in batch]
        tokens = max(case.answer_tokens for case in batch)
        output = generate_ids(model, rows, pad_id, max_new_tokens=tokens)[:, max(map(len, rows)) :]
        for case, row, new_ids in zip(batch, rows, output.tolist(), strict=True):
            # A decoder may strip a leading space, so the new ids are decoded after their prompt.
            before, whole = tokenizer.batch_decode([row, row + new_ids])
            is_right.append(gives_back(case.prompt, whole[len(before) :], case.term))
    return is_right
