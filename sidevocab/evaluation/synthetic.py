"""Text that the base writes: ordinary text in the corpus's language, and text for listed terms."""

import random
from collections import Counter
from collections.abc import Sequence
from itertools import chain, cycle, islice
from typing import Any

import regex
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import GenerationConfig, LogitsProcessorList

from sidevocab.distributed import Distributed
from sidevocab.evaluation.frozen import FrozenModel
from sidevocab.evaluation.infilling import Seed, write_around
from sidevocab.model.architectures import start_token_id
from sidevocab.model.view import ModelView
from sidevocab.progress import track
from sidevocab.terms import Term, by_importance, has_unknown, starts_unspaced

TEXT_TOKENS = 96
"""The length of an ordinary text."""

OPENING_TOKENS = TEXT_TOKENS // 3
"""The length of the domain's text that the base continues."""

TOP_K = 100
"""Each token is sampled from this many of the likeliest."""

_TEXTS_AT_ONCE = 64
_COMMON_PAIRS = 100
_COMMON_TOKENS = 12_000
_DISTINCT_PROMPTS = 16
_EVALUATION_SEED = 2**32 - 1

_TERM_TEXT_TOKENS = 32
_MOST_TEXTS_FOR_A_TERM = 16
_FEWEST_TEXTS = 40
_LONGEST_DEFINITION = 400

# Two words, or two characters of a script that is written without spaces.
_PAIR = regex.compile(r"\p{Lo}{2}(?![\p{L}\p{M}]* \p{L})|\b[\p{L}\p{M}]{1,12} [\p{L}\p{M}]{1,12}\b")

# Other terms set the topic and the language, so that these need no words of their own.
_PROMPTS = "{other}, {term}", "{other}; {third}, {term}", "{term}", "{other}: {term}"
_UNSPACED_PROMPTS = "{other}、{term}", "{other}，{third}、{term}", "{term}", "{other}：{term}"
_TEMPLATES = (
    "{other}, {term} and {third} were compared in this report.",
    "There was no sign of {term}, although {other} had been noted before.",
    "{term} is often associated with {other}.",
    "We describe a case of {term} in which {third} played a part.",
    "What is known about the {term} ({other})?",
    "The role of {other} in {term} remains unclear.",
    "Those with {term} differed from those with {third}.",
    "{other}; {term}; {third}",
)
_UNSPACED_TEMPLATES = (
    "{other}、{term}和{third}都属于这一类。",
    "关于{term}的问题，与{other}有关。",
    "{term}是常见的，而{third}不是。",
    "这里没有{term}，只有{other}。",
    "{other}，{term}，{third}。",
)


def common_words(view: ModelView) -> list[int]:
    """Return the base ids of whole words. Vocabularies list the common ones first."""
    ids = sorted(set(range(view.token_count)) - set(view.tokenizer.all_special_ids))
    texts = view.tokenizer.batch_decode([[i] for i in ids[:_COMMON_TOKENS]])
    return [i for i, text in zip(ids, texts, strict=False) if text.strip().isalpha()] or ids


def write_ordinary(
    frozen: FrozenModel,
    documents: Sequence[str],
    count: int,
    seed: int = _EVALUATION_SEED,
    distributed: Distributed | None = None,
    *,
    show: bool,
) -> list[str]:
    """Have a causal or masked base write on topics of its own, in the language of `documents`.

    Args:
        frozen: The base.
        documents: Text from the domain.
        count: How many texts to write. A causal base writes `TEXT_TOKENS` for each.
        seed: The default gives texts that builds don't train on.
        distributed: The processes that share the work. By default this one does it all.
        show: Whether to show progress.
    """
    distributed, label = distributed or Distributed(alone=True), "Writing ordinary text"
    if frozen.view.is_causal:
        prompts = _neutral_prompts(frozen, documents, count)
        return _complete(frozen, prompts, seed, distributed, label, show=show)
    tokenizer, pairs = frozen.view.tokenizer, _common_pairs(documents)
    words = (pair[0] if starts_unspaced(pair) else pair.split()[0] for pair in pairs)
    # What the base writes around an unknown token doesn't suit the word that it stood for.
    known = [word for word in words if tokenizer.unk_token_id not in tokenizer.encode(word)]
    seeds = [Seed(word, "") for word in random.Random(seed).choices(known or ["a"], k=count)]
    return write_around(seeds, frozen, seed, distributed, label, show=show)


def write_continuations(
    frozen: FrozenModel,
    documents: Sequence[str],
    count: int,
    seed: int = _EVALUATION_SEED,
    distributed: Distributed | None = None,
    *,
    show: bool,
) -> list[str]:
    """Have a causal base go on from the openings of `documents`, which make a third of each text.

    The arguments are as for `write_ordinary`.
    """
    tokenizer, chosen = frozen.view.tokenizer, random.Random(seed).choices(documents, k=count)
    encoded = tokenizer(chosen, add_special_tokens=False, verbose=False).input_ids
    openings = tokenizer.batch_decode([ids[:OPENING_TOKENS] for ids in encoded])
    prompts = [opening.rstrip("\ufffd") for opening in openings]
    distributed = distributed or Distributed(alone=True)
    return _complete(frozen, prompts, seed, distributed, "Writing on in the domain", show=show)


def write_for(
    terms: Sequence[Term],
    frozen: FrozenModel,
    tokens: float,
    seed: int,
    distributed: Distributed,
    *,
    show: bool,
) -> list[str]:
    """Return about `tokens` of short texts in which the terms take turns, and their definitions.

    A causal base continues prompts that end in a term. A masked one writes around each term that it
    can spell. Otherwise templates are filled in.
    """
    rng, is_causal = random.Random(seed), frozen.view.is_causal
    spaced, unspaced = (
        (_PROMPTS, _UNSPACED_PROMPTS) if is_causal else (_TEMPLATES, _UNSPACED_TEMPLATES)
    )
    ordered, texts, seeds = by_importance(terms), [], {}
    for index, term in enumerate(islice(cycle(ordered), _text_count(terms, tokens))):
        templates = unspaced if starts_unspaced(term.text) else spaced
        other, third = (rng.choice([*dict(term.related), rng.choice(terms).text]) for _ in range(2))
        turn, rank = divmod(index, len(terms))
        template = templates[(turn + rank) % len(templates)]
        texts.append(template.format(term=term.text, other=other, third=third))
        if frozen.view.is_masked and not any(map(has_unknown, term.forms)):
            seeds[index] = Seed(term.text, other)
    label = "Writing text for the terms"
    if is_causal:
        texts = _complete(frozen, texts, seed, distributed, label, _TERM_TEXT_TOKENS, show=show)
    elif seeds:
        written = write_around(list(seeds.values()), frozen, seed, distributed, label, show=show)
        for index, text in zip(seeds, written, strict=True):
            texts[index] = text
    explained = ((term.text, term.definition or term.full_form) for term in ordered[: len(texts)])
    texts += [f"{text}: {meaning[:_LONGEST_DEFINITION]}" for text, meaning in explained if meaning]
    return texts


def terms_without_text(terms: Sequence[Term], tokens: float) -> list[Term]:
    """Return the terms whose turn never comes when `write_for` has only `tokens`."""
    return by_importance(terms)[_text_count(terms, tokens) :]


def _text_count(terms: Sequence[Term], tokens: float) -> int:
    most = _MOST_TEXTS_FOR_A_TERM * len(terms)
    return max(_FEWEST_TEXTS, min(int(tokens / _TERM_TEXT_TOKENS), most))


def _common_pairs(texts: Sequence[str]) -> list[str]:
    sample = texts[:: 1 + len(texts) // 2000]
    counts = Counter(pair for text in sample for pair in dict.fromkeys(_PAIR.findall(text)))
    return [pair for pair, _ in counts.most_common(_COMMON_PAIRS)]


@torch.no_grad()
def _neutral_prompts(frozen: FrozenModel, texts: Sequence[str], count: int) -> list[str]:
    """Return word pairs that fix the language and hardly the topic.

    They are common all over the corpus, and of those, the ones that the base expects most anyway.
    """
    pairs = sorted({pair[0].upper() + pair[1:] for pair in _common_pairs(texts)})
    if not pairs:
        return [""] * count
    encoded = frozen.view.tokenizer(pairs, add_special_tokens=False).input_ids
    hidden = frozen.states_before(list(map(torch.tensor, encoded))).final
    nll = frozen.head.nll(hidden, torch.tensor(list(chain.from_iterable(encoded))))
    pair_nll = torch.stack([part.sum() for part in nll.split(list(map(len, encoded)))])
    likeliest = [pairs[index] for index in pair_nll.argsort()[:_DISTINCT_PROMPTS]]
    return list(islice(cycle(likeliest), count))


def _complete(
    frozen: FrozenModel,
    prompts: Sequence[str],
    seed: int,
    distributed: Distributed,
    label: str,
    new_tokens: int | None = None,
    *,
    show: bool,
) -> list[str]:
    """Return every prompt with a sampled continuation. Each process writes a share of them."""
    own_prompts = distributed.share(prompts)
    generator = torch.Generator().manual_seed(seed + distributed.rank)
    texts: list[str] = []
    with track(label, len(own_prompts), show=show) as advance:
        for first in range(0, len(own_prompts), _TEXTS_AT_ONCE):
            batch = own_prompts[first : first + _TEXTS_AT_ONCE]
            texts += _sample(frozen, batch, generator, new_tokens)
            advance(len(batch))
    return distributed.join(texts)


def _sample(
    frozen: FrozenModel, prompts: list[str], generator: torch.Generator, new_tokens: int | None
) -> list[str]:
    tokenizer, start = frozen.view.tokenizer, start_token_id(frozen.view.tokenizer)
    length = min(TEXT_TOKENS, frozen.view.context_length or TEXT_TOKENS)
    encoded = tokenizer(prompts, add_special_tokens=False).input_ids
    rows = [[start, *row][: length // 2] for row in encoded]
    count = min(new_tokens, length // 2) if new_tokens else length - max(map(len, rows))
    generated = sample_ids(frozen, rows, count, generator, tokenizer.all_special_ids)
    texts = tokenizer.batch_decode(generated, skip_special_tokens=True)
    return [text.replace("\ufffd", "") for text in texts]


@torch.no_grad()
def sample_ids(
    frozen: FrozenModel,
    prompts: Sequence[Sequence[int]],
    tokens: int,
    generator: torch.Generator,
    suppressed: Sequence[int],
    temperature: float = 1.0,
    **model_kwargs: Any,
) -> Tensor:
    """Return the prompts, padded on the left, each with `tokens` ids that a causal base drew."""
    start = start_token_id(frozen.view.tokenizer)
    config = GenerationConfig(pad_token_id=start, max_new_tokens=tokens, disable_compile=True)
    frozen.model.generation_config = config
    suppressed = [id_ for id_ in suppressed if id_ < frozen.view.head_rows]

    def draw_from_top_k(input_ids: Tensor, scores: Tensor) -> Tensor:
        """Leave one drawn token for greedy search, which is much quicker than `do_sample`."""
        scores[:, suppressed] = -torch.inf
        top = scores.topk(min(TOP_K, scores.shape[1]))
        drawn = (top.values / temperature).softmax(-1).cpu().multinomial(1, generator=generator)
        return scores.scatter_(1, top.indices.gather(1, drawn.to(scores.device)), torch.inf)

    rows = list(map(torch.tensor, prompts))
    ids = pad_sequence(rows, batch_first=True, padding_value=-1, padding_side="left")
    ids = ids.to(frozen.device)
    generated: Tensor = frozen.model.generate(
        input_ids=ids.masked_fill(ids < 0, start),
        attention_mask=(ids >= 0).long(),
        logits_processor=LogitsProcessorList([draw_from_top_k]),
        **model_kwargs,
    )
    return generated
