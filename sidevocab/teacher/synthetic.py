"""Ordinary text in the corpus's language, written by the base itself."""

import random
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import chain, cycle, islice

import regex
import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList

from sidevocab.distributed import Distributed
from sidevocab.host.view import start_token_id
from sidevocab.progress import track
from sidevocab.teacher.frozen import FrozenModel
from sidevocab.terms import Term, by_importance
from sidevocab.tokenization.scripts import starts_unspaced

TEXT_TOKENS = 96
_TEXTS_AT_ONCE = 64
_SHORTLIST = 100
_COMMON_PAIRS = 100
_DISTINCT_OPENINGS = 16
_UNUSED_SEED = 2**32 - 1

# Two words, or two characters of a script that is written without spaces.
_PAIR = regex.compile(r"\p{Lo}{2}(?![\p{L}\p{M}]* \p{L})|\b[\p{L}\p{M}]{1,12} [\p{L}\p{M}]{1,12}\b")


def write_ordinary(
    frozen: FrozenModel, documents: Sequence[str], count: int, *, show: bool
) -> list[str]:
    """In the language of `documents`. No build has trained on these texts."""
    openings = plain_openings(frozen, documents, count)
    with track("Writing ordinary text", count, show=show) as advance:
        return write_on(frozen, openings, _UNUSED_SEED, advance)


@torch.no_grad()
def plain_openings(frozen: FrozenModel, texts: Sequence[str], count: int) -> list[str]:
    """Word pairs that fix the language and hardly the topic.

    They are common all over the corpus, and of those, the ones that the base expects most anyway.
    """
    sample = texts[:: 1 + len(texts) // 2000]
    spread = Counter(pair for text in sample for pair in dict.fromkeys(_PAIR.findall(text)))
    pairs = sorted({pair[0].upper() + pair[1:] for pair, _ in spread.most_common(_COMMON_PAIRS)})
    if not pairs:
        return [""] * count
    encoded = frozen.view.tokenizer(pairs, add_special_tokens=False).input_ids
    _, hidden = frozen.states_before(list(map(torch.tensor, encoded)))
    ids = torch.tensor(list(chain.from_iterable(encoded)), device=hidden.device)
    nll = frozen.head.nll(hidden, ids)
    nats = torch.stack([part.sum() for part in nll.split(list(map(len, encoded)))])
    return list(islice(cycle(pairs[i] for i in nats.argsort()[:_DISTINCT_OPENINGS]), count))


@torch.no_grad()
def write_on(
    frozen: FrozenModel,
    openings: list[str],
    seed: int,
    on_written: Callable[[int], None],
    new_tokens: int | None = None,
) -> list[str]:
    """A sampled text for each opening. `on_written` is told each batch's size."""
    tokenizer, start = frozen.view.tokenizer, start_token_id(frozen.view.tokenizer)
    length = min(TEXT_TOKENS, frozen.view.context_length or TEXT_TOKENS)
    limit = (
        {"max_new_tokens": min(new_tokens, length // 2)} if new_tokens else {"max_length": length}
    )
    frozen.model.generation_config = GenerationConfig(pad_token_id=start, **limit)
    special = [i for i in tokenizer.all_special_ids if i < frozen.view.head_rows]
    generator = torch.Generator().manual_seed(seed)

    def sample(ids: Tensor, scores: Tensor) -> Tensor:
        """Leave one drawn token for greedy search. Drawing from a shortlist is much quicker."""
        scores[:, special] = -torch.inf
        best = scores.topk(min(_SHORTLIST, scores.shape[1]))
        drawn = best.values.softmax(-1).cpu().multinomial(1, generator=generator)
        return scores.scatter_(1, best.indices.gather(1, drawn.to(scores.device)), torch.inf)

    texts: list[str] = []
    for first in range(0, len(openings), _TEXTS_AT_ONCE):
        encoded = tokenizer(openings[first : first + _TEXTS_AT_ONCE], add_special_tokens=False)
        prompts = [torch.tensor([start, *ids][: length // 2]) for ids in encoded.input_ids]
        ids = torch.nn.utils.rnn.pad_sequence(prompts, True, -1, "left").to(frozen.device)
        written = frozen.model.generate(
            input_ids=ids.masked_fill(ids < 0, start),
            attention_mask=(ids >= 0).long(),
            logits_processor=LogitsProcessorList([sample]),
        )
        texts += tokenizer.batch_decode(written, skip_special_tokens=True)
        on_written(len(prompts))
    return [text.replace("\ufffd", "") for text in texts]


_TEXT_TOKENS = 32
_MOST_TEXTS_FOR_A_TERM = 12
_FEWEST_TEXTS = 40
_LONGEST_DEFINITION = 400

# Other terms set the topic and the language, so that these need no words of their own.
_OPENINGS = "{other}, {term}", "{other}; {third}, {term}", "{term}", "{other}: {term}"
_UNSPACED_OPENINGS = "{other}、{term}", "{other}，{third}、{term}", "{term}", "{other}：{term}"
_FRAMES = (
    "{other}, {term} and {third} were compared in this report.",
    "There was no sign of {term}, although {other} had been noted before.",
    "{term} is often associated with {other}.",
    "We describe a case of {term} in which {third} played a part.",
    "What is known about the {term} ({other})?",
    "The role of {other} in {term} remains unclear.",
    "Those with {term} differed from those with {third}.",
    "{other}; {term}; {third}",
)
_UNSPACED_FRAMES = (
    "{other}、{term}和{third}都属于这一类。",
    "关于{term}的问题，与{other}有关。",
    "{term}是常见的，而{third}不是。",
    "这里没有{term}，只有{other}。",
    "{other}，{term}，{third}。",
)


def text_count(terms: Sequence[Term], tokens: float) -> int:
    return max(_FEWEST_TEXTS, min(int(tokens / _TEXT_TOKENS), _MOST_TEXTS_FOR_A_TERM * len(terms)))


def write_for(
    terms: Sequence[Term],
    frozen: FrozenModel,
    tokens: float,
    seed: int,
    distributed: Distributed,
    *,
    show: bool,
) -> list[str]:
    """About `tokens` of text in which the terms take turns, and their definitions."""
    rng, is_causal = random.Random(seed), frozen.view.is_causal
    ordered, texts = by_importance(terms), []
    for index, term in enumerate(islice(cycle(ordered), text_count(terms, tokens))):
        spaced, unspaced = (
            (_OPENINGS, _UNSPACED_OPENINGS) if is_causal else (_FRAMES, _UNSPACED_FRAMES)
        )
        frames = unspaced if starts_unspaced(term.text) else spaced
        other, third = (rng.choice([*dict(term.related), rng.choice(terms).text]) for _ in range(2))
        frame = frames[(index // len(terms) + index % len(terms)) % len(frames)]
        texts.append(frame.format(term=term.text, other=other, third=third))
    if is_causal:
        own = list(distributed.share(texts))
        with track("Writing text for the terms", len(own), show=show) as advance:
            texts = distributed.join(
                write_on(frozen, own, seed + distributed.rank, advance, _TEXT_TOKENS)
            )
    explained = ((term.text, term.definition or term.full_form) for term in ordered[: len(texts)])
    texts += [f"{text}: {meaning[:_LONGEST_DEFINITION]}" for text, meaning in explained if meaning]
    return rng.sample(texts, len(texts))
