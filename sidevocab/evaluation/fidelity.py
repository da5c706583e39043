"""How a causal model handles merged terms: its loss, and how it copies, recalls and samples them.

All but `measure_recall` is under teacher forcing, in the distribution that `generate` samples from.
A build chooses terms by `recall_trials`. The recall that is reported is `measure_recall`'s, in free
generation and in wordings on which nothing is trained or pruned.
"""

import math
import random
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate, chain, cycle, islice
from typing import NamedTuple

import regex
import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from sidevocab.evaluation.inference import TOP_K, generate_ids
from sidevocab.evaluation.predictor import Predictor, TokenScores
from sidevocab.evaluation.stats import Trial, evenly_spaced, rate_of
from sidevocab.evaluation.synthetic import OPENING_TOKENS
from sidevocab.model.architectures import start_token_id
from sidevocab.model.pointer_features import Context
from sidevocab.model.view import ModelView
from sidevocab.pack.manifest import Rate
from sidevocab.readers.corpus import cut
from sidevocab.terms import Term, starts_word
from sidevocab.wrapper import SideVocab

POSITIONS_AT_ONCE = 128

_QUOTE_BYTES = 250
_CUE_TOKENS = 8  # The start of a repeat isn't scored, since the model can't yet tell it is one.

# The answer follows other words than the term did, so that n-gram matching can't find it.
_FORCED_PROMPTS = (
    "Item: blue paint\nThe parcel holds blue paint\n\nItem: {}\nThe parcel holds",
    "Mia chose winter. Leo chose {}. So Mia's card says winter, and Leo's card says",
    "name = river\nThe value of name is river\ntitle = {}\nThe value of title is",
    "Entry for tall trees\nIt defines tall trees\nEntry for salt\nIt defines salt\n"
    "Entry for {}\nIt defines",
    "Q: Who wants bread?\nA: I want bread\nQ: Who wants {}?\nA: I want",
    "1. copper\n2. {}\n3. garden\nThe third is garden. The first is copper. The second is",
)

# A term has one id after a space and another without, so these cover all four combinations.
# A worked example or an n-gram match makes the task too easy, so most have neither.
_FREE_PROMPTS = (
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
_SPARE_TOKENS = 2  # Room for a leading quote, and for the token after the term.
_BATCH_SIZE = 36
_FREE_PROMPT_COUNT = 144


class Comparison(NamedTuple):
    """The base's and the pack's scores on the part of a text that follows its prompt.

    Attributes:
        prompt_ids: The pack's ids of the prompt.
        ids: (tokens,), the pack's ids of the rest.
        lengths: (tokens,), how many base tokens each of those stands for.
        base: The base's scores for them. It is correct on a term if it is on every subword.
        pack: The pack's scores.
    """

    prompt_ids: list[int]
    ids: Tensor
    lengths: Tensor
    base: TokenScores
    pack: TokenScores

    @property
    def starts(self) -> Tensor:
        """(tokens,), how many base tokens lie between the prompt and each token."""
        return self.lengths.cumsum(0) - self.lengths


def compare(
    predictor: Predictor, texts: Sequence[str], prompts: Sequence[str] | None = None
) -> list[Comparison]:
    """Score each text after its prompt, with and without the pack.

    A read-only pack reads the prompt in its own tokens, and the rest in base tokens.

    Args:
        predictor: The base and the pack.
        texts: The whole texts.
        prompts: The start of each text, which isn't scored. By default there is none, or for a
            read-only pack it is the first half.
    """
    encoder, encoded, splits, base_runs, pack_runs = predictor.encoder, [], [], [], []
    for index, text in enumerate(texts):
        ids = encoder.encode(text)
        runs = encoder.expand(ids)
        ends = list(accumulate(map(len, runs)))
        fitting = bisect_right(ends, encoder.max_tokens)
        ids, runs = ids[:fitting], runs[:fitting]
        if prompts is None:
            split = fitting // 2 if predictor.read_only else 0
        else:
            prompt_length = sum(map(len, encoder.expand(encoder.encode(prompts[index]))))
            split = bisect_right(ends, prompt_length, hi=fitting)
        merged = [[token_id] for token_id in ids]
        encoded.append(ids)
        splits.append(split)
        base_runs.append(runs)
        pack_runs.append(merged[:split] + (runs if predictor.read_only else merged)[split:])

    base_ids, cache = [tuple(chain(*runs)) for runs in base_runs], predictor.base_scores
    new = [ids for ids in dict.fromkeys(base_ids) if ids not in cache]
    cache.update(zip(new, _score(predictor, new, [0] * len(new), with_pack=False), strict=True))
    sequences = [tuple(chain(*runs)) for runs in pack_runs]
    pack_scores = _score(predictor, sequences, splits, with_pack=True)

    comparisons = []
    for index, (ids, split, runs) in enumerate(zip(encoded, splits, base_runs, strict=True)):
        base = TokenScores(*(column[split:] for column in _by_run(cache[base_ids[index]], runs)))
        pack = _by_run(pack_scores[index], pack_runs[index][split:])
        scored_ids = torch.tensor(ids[split:], dtype=torch.long)
        comparisons.append(Comparison(ids[:split], scored_ids, _lengths(runs[split:]), base, pack))
    return comparisons


def copying_trials(predictor: Predictor, documents: Sequence[str], count: int) -> list[Trial]:
    """Repeat `count` passages, and return whether greedy search gets each term in them right."""
    quotes = evenly_spaced([part for text in documents for part in cut(text, _QUOTE_BYTES)], count)
    prompts = [f"{quote}\n\n" for quote in quotes]
    texts = [prompt + quote for prompt, quote in zip(prompts, quotes, strict=True)]
    trials = []
    for found in compare(predictor, texts, prompts):
        is_asked = (found.lengths > 1) & (found.starts >= _CUE_TOKENS)
        trials += trials_at(is_asked, found.base.is_correct, found.pack.is_correct)
    return trials


def recall_trials(
    predictor: Predictor, terms: Sequence[Term], first_prompt: int = 0
) -> list[Trial]:
    """Name each term in a prompt, and return whether greedy search then recalls it.

    The prompts' wordings take turns, starting at `first_prompt`.
    """
    wordings = cycle(_FORCED_PROMPTS[first_prompt:] + _FORCED_PROMPTS[:first_prompt])
    prompts = [wording.format(term.text) for term, wording in zip(terms, wordings, strict=False)]
    texts = [f"{prompt} {term.text}" for prompt, term in zip(prompts, terms, strict=True)]

    def is_right(scores: TokenScores) -> bool:
        return len(scores.is_correct) > 0 and bool(scores.is_correct.all())

    return [(is_right(c.base), is_right(c.pack)) for c in compare(predictor, texts, prompts)]


def terms_to_recall(terms: Sequence[Term], count: int) -> list[Term]:
    """Return `count` terms that can stand as an answer, with repeats if there are few."""
    words = [term for term in terms if _can_be_asked_for(term)]
    repeats = min(len(_FORCED_PROMPTS), math.ceil(count / max(1, len(words))))
    return [term for term in evenly_spaced(words, count) for _ in range(repeats)]


def term_rate_trials(predictor: Predictor, continuations: Sequence[str]) -> list[Trial]:
    """Return, for each sampled token, whether it is a term and the pack's probability of one."""
    trials = []
    for found in compare(predictor, continuations, [""] * len(continuations)):
        trials += trials_at(found.starts >= OPENING_TOKENS, found.lengths > 1, found.pack.term_mass)
    return trials


def trials_at(is_counted: Tensor, base: Tensor, pack: Tensor) -> list[Trial]:
    """Pair the base's and the pack's values at some positions. All are (length,)."""
    return list(zip(base[is_counted].tolist(), pack[is_counted].tolist(), strict=True))


def read_after_start(
    predictor: Predictor, sequences: Sequence[Sequence[int]], *, with_pack: bool
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield each sequence with the start token before it, and the outputs that predict it."""
    start = start_token_id(predictor.view.tokenizer)
    rows = [torch.tensor([start, *ids]) for ids in sequences]
    outputs = predictor.run([row[: max(1, len(row) - 1)] for row in rows], with_pack=with_pack)
    return zip((row.to(predictor.view.device) for row in rows), outputs, strict=True)


def _score(
    predictor: Predictor,
    sequences: Sequence[Sequence[int]],
    starts: Sequence[int],
    *,
    with_pack: bool,
) -> list[TokenScores]:
    """Score the ids of each sequence from its index in `starts`."""
    side_start, unknown_id = predictor.view.side_start, predictor.view.tokenizer.unk_token_id
    table, pointer = predictor.copying if with_pack and predictor.copying else (None, None)
    results, read = [], read_after_start(predictor, sequences, with_pack=with_pack)
    for (ids, outputs), start in zip(read, starts, strict=True):
        context = table and Context(table, ids[None])
        scores = torch.zeros(len(TokenScores._fields), len(ids) - 1)
        for first in range(start, len(ids) - 1, POSITIONS_AT_ONCE):
            span = slice(first, min(first + POSITIONS_AT_ONCE, len(ids) - 1))
            positions = torch.arange(span.start, span.stop, device=ids.device)
            targets = ids[positions + 1, None]
            log_probs = predictor.logits(outputs[span], with_pack=with_pack).log_softmax(1)
            base_mass = (1 - log_probs[:, side_start:].exp().sum(1)).clamp(min=1e-6)
            first_subwords = table.subword(targets, 0) if table else targets
            first_subword_nll = base_mass.log() - log_probs.gather(1, first_subwords)[:, 0]
            if pointer and context:
                log_probs = pointer.predict(context, positions, log_probs)
            nll = -log_probs.gather(1, targets)[:, 0]
            top = log_probs.topk(min(TOP_K, log_probs.shape[1]))
            is_correct = (-nll >= top.values[:, 0]) & (targets[:, 0] != unknown_id)
            term_mass = (top.values.softmax(1) * (top.indices >= side_start)).sum(1)
            scores[:, span] = torch.stack([nll, is_correct, first_subword_nll, term_mass])
        results.append(
            TokenScores(scores[0, start:], scores[1, start:].bool(), *scores[2:, start:])
        )
    return results


def _lengths(runs: Sequence[Sequence[int]]) -> Tensor:
    return torch.tensor(list(map(len, runs)), dtype=torch.long)


def _by_run(scores: TokenScores, runs: Sequence[Sequence[int]]) -> TokenScores:
    """Combine the scores of each run of tokens into one."""
    lengths = _lengths(runs)
    owners, starts = torch.repeat_interleave(lengths), lengths.cumsum(0) - lengths

    def sums(values: Tensor) -> Tensor:
        return torch.zeros(len(runs)).index_add_(0, owners, values.float())

    return TokenScores(
        nll=sums(scores.nll),
        is_correct=sums(~scores.is_correct) == 0,
        first_subword_nll=scores.first_subword_nll[starts],
        term_mass=scores.term_mass[starts],
    )


class _Case(NamedTuple):
    """A prompt that names `term` once and then asks for it, with lengths in base tokens."""

    prompt_tokens: int
    answer_tokens: int
    prompt: str
    term: str


def measure_recall(
    vocab: SideVocab,
    terms: Sequence[Term],
    count: int = _FREE_PROMPT_COUNT,
    *,
    export: ModelView | None = None,
) -> Rate:
    """Return how often the base, and the model with its active packs, recall one of `terms`.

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
    measured = export or vocab
    return rate_of(list(zip(base, _answer(measured.model, measured.tokenizer, cases), strict=True)))


def gives_back(prompt: str, text: str, term: str) -> bool:
    """Return whether the `text` after `prompt` opens with `term`, and not with a longer word."""
    text = text if prompt.endswith(_OPENINGS) else _LEAD.sub("", text)
    return text.startswith(term) and not (starts_word(term[-1]) and starts_word(text[len(term) :]))


def _cases(terms: Sequence[Term], count: int, base: ModelView) -> list[_Case]:
    """Return the distinct cases that fit the model's context, shortest first."""
    rng = random.Random(0)
    texts = [term.text for term in terms if _can_be_asked_for(term)]
    asked = rng.sample(texts, min(count, len(texts)))
    cases = set()
    for index, term in enumerate(islice(cycle(asked), count)):
        turn, rank = divmod(index, len(asked))
        other = rng.choice([text for text in (*asked, *_PLAIN_WORDS) if text != term])
        wording = _FREE_PROMPTS[(turn + rank) % len(_FREE_PROMPTS)]
        prompt = wording.format(term=term, other=other)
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


def _can_be_asked_for(term: Term) -> bool:
    """Return whether a term is a word or phrase, and no tag or control token."""
    return term.text[0].isalnum() and not term.control
