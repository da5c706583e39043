"""Synthetic text from the base: out-of-domain text, continuations, and contexts for terms.

A causal model continues prompts. A masked model fills masks outwards from a few words.
"""

import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle, islice

import regex
import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedTokenizerBase

from sidevocab.distributed import Distributed
from sidevocab.evaluation.inference import batch_by_length, padded_inputs, sample_ids, sample_top_k
from sidevocab.model.architectures import start_token_id
from sidevocab.model.view import ModelView, evaluating
from sidevocab.progress import track
from sidevocab.terms import Term, by_importance, has_unknown, starts_unspaced

TEXT_TOKENS = 96
"""The length of an out-of-domain text or a continuation."""

OPENING_TOKENS = TEXT_TOKENS // 3
"""How much of a continuation is its prompt."""

_EVALUATION_SEED = 2**32 - 1  # It gives texts that builds don't train on.
_TEXTS_AT_ONCE = 64
_COMMON_PAIRS = 100
_COMMON_TOKENS = 12_000
_DISTINCT_PROMPTS = 16
_PROMPTS_AT_ONCE = 16  # All their logits are in memory.

_TERM_TEXT_TOKENS = 32
_MOST_TEXTS_FOR_A_TERM = 16
_FEWEST_TEXTS = 40
_LONGEST_DEFINITION = 400

_INFILLED_ON_EACH_SIDE = 6
_PENDING_MASKS = 3  # With fewer the model ends the text too soon, and with more it is incoherent.
_INFILL_TOP_K = 40
_INFILL_TEMPERATURE = 0.9
_INFILL_REPEAT_PENALTY = 1.0
_INFILL_BATCH_TOKENS = 1024

# Two words, or two caseless letters that no further word follows.
_PAIR = regex.compile(r"\p{Lo}{2}(?![\p{L}\p{M}]* \p{L})|\b[\p{L}\p{M}]{1,12} [\p{L}\p{M}]{1,12}\b")

# Other terms set the topic and the language, so these prompts have no fixed words.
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


def sample_out_of_domain(
    view: ModelView,
    documents: Sequence[str],
    count: int,
    seed: int = _EVALUATION_SEED,
    distributed: Distributed | None = None,
    *,
    show: bool,
) -> list[str]:
    """Return `count` out-of-domain texts in the language of `documents`.

    Args:
        view: A causal or masked model.
        documents: Text from the domain.
        count: How many texts to generate.
        seed: Seeds the sampling.
        distributed: The processes that share the work. By default this one does it all.
        show: Whether to show progress.
    """
    pairs = _common_pairs(documents)
    sampler = _Sampler(view, seed, distributed, "Generating out-of-domain text", show)
    if view.is_causal:
        return sampler.complete(list(islice(cycle(_neutral_prompts(view, pairs)), count)))
    words = (pair[0] if starts_unspaced(pair) else pair.split()[0] for pair in pairs)
    # The context that the base gives an unknown token doesn't suit the word that it stood for.
    unknown_id = view.tokenizer.unk_token_id
    known = [word for word in words if unknown_id not in view.tokenizer.encode(word)] or ["a"]
    return sampler.infill([(word, "") for word in random.Random(seed).choices(known, k=count)])


def sample_continuations(
    view: ModelView,
    documents: Sequence[str],
    count: int,
    seed: int = _EVALUATION_SEED,
    distributed: Distributed | None = None,
    *,
    show: bool,
) -> list[str]:
    """Return a causal model's continuations of the openings of `documents`, with the openings."""
    chosen = random.Random(seed).choices(documents, k=count)
    encoded = view.tokenizer(chosen, add_special_tokens=False, verbose=False).input_ids
    openings = view.tokenizer.batch_decode([ids[:OPENING_TOKENS] for ids in encoded])
    sampler = _Sampler(view, seed, distributed, "Generating in-domain text", show)
    return sampler.complete([opening.rstrip("\ufffd") for opening in openings])


def sample_for_terms(
    terms: Sequence[Term],
    view: ModelView,
    tokens: float,
    seed: int,
    distributed: Distributed,
    *,
    show: bool,
) -> list[str]:
    """Return about `tokens` of short texts in which the terms take turns, and their definitions.

    A causal model continues prompts that end in a term. A masked one fills in a context for each
    term that has no unknown token. All other texts come from templates.
    """
    rng = random.Random(seed)
    spaced, unspaced = (
        (_PROMPTS, _UNSPACED_PROMPTS) if view.is_causal else (_TEMPLATES, _UNSPACED_TEMPLATES)
    )
    ordered, texts, to_infill = by_importance(terms), [], {}
    for index, term in enumerate(islice(cycle(ordered), _text_count(terms, tokens))):
        templates = unspaced if starts_unspaced(term.text) else spaced
        other, third = (rng.choice([*dict(term.related), rng.choice(terms).text]) for _ in range(2))
        turn, rank = divmod(index, len(terms))
        template = templates[(turn + rank) % len(templates)]
        texts.append(template.format(term=term.text, other=other, third=third))
        if view.is_masked and not any(map(has_unknown, term.forms)):
            to_infill[index] = term.text, other

    sampler = _Sampler(view, seed, distributed, "Generating text for the terms", show)
    if view.is_causal:
        texts = sampler.complete(texts, _TERM_TEXT_TOKENS)
    elif to_infill:
        for index, text in zip(to_infill, sampler.infill(list(to_infill.values())), strict=True):
            texts[index] = text
    explained = ((term.text, term.definition or term.full_form) for term in ordered[: len(texts)])
    texts += [f"{text}: {meaning[:_LONGEST_DEFINITION]}" for text, meaning in explained if meaning]
    return texts


def terms_without_text(terms: Sequence[Term], tokens: float) -> list[Term]:
    """Return the terms that get no text when `sample_for_terms` has only `tokens`."""
    return by_importance(terms)[_text_count(terms, tokens) :]


def common_words(view: ModelView) -> list[int]:
    """Return the base ids of whole words. Vocabularies list the common ones first."""
    ids = sorted(set(range(view.token_count)) - set(view.tokenizer.all_special_ids))
    texts = view.tokenizer.batch_decode([[i] for i in ids[:_COMMON_TOKENS]])
    return [i for i, text in zip(ids, texts, strict=False) if text.strip().isalpha()] or ids


def _text_count(terms: Sequence[Term], tokens: float) -> int:
    most = _MOST_TEXTS_FOR_A_TERM * len(terms)
    return max(_FEWEST_TEXTS, min(int(tokens / _TERM_TEXT_TOKENS), most))


def _common_pairs(texts: Sequence[str]) -> list[str]:
    sample = texts[:: 1 + len(texts) // 2000]
    counts = Counter(pair for text in sample for pair in dict.fromkeys(_PAIR.findall(text)))
    return [pair for pair, _ in counts.most_common(_COMMON_PAIRS)]


def _neutral_prompts(view: ModelView, pairs: Sequence[str]) -> list[str]:
    """Return the `pairs` that the base finds likeliest. They set the language but not the topic."""
    prompts = sorted({pair[0].upper() + pair[1:] for pair in pairs})
    if not prompts:
        return [""]
    start = start_token_id(view.tokenizer)
    rows = [[start, *ids] for ids in view.tokenizer(prompts, add_special_tokens=False).input_ids]
    padded, mask = padded_inputs(rows, start, view.device).values()  # No token sees the padding.
    nll = torch.stack(
        [
            functional.cross_entropy(logits[:-1].to(ids.device).float(), ids[1:], reduction="none")
            for batch in padded.split(_PROMPTS_AT_ONCE)
            for logits, ids in zip(view.run(batch).logits, batch, strict=True)
        ]
    )
    return [prompts[index] for index in (nll * mask[:, 1:]).sum(1).argsort()[:_DISTINCT_PROMPTS]]


@dataclass
class _Infill:
    """A text that grows outwards from `words`: `opening + masks + ids + masks + closing`."""

    words: str
    opening: list[int]
    ids: list[int]
    closing: list[int]

    @classmethod
    def around(cls, words: str, topic: str, tokenizer: PreTrainedTokenizerBase) -> "_Infill":
        comma, space, stop = ("，", "", "。") if starts_unspaced(words) else (",", " ", ".")
        frame = tokenizer.encode(f"{topic}{comma}{tokenizer.mask_token}{stop}")
        at = frame.index(tokenizer.mask_token_id)
        ids = tokenizer.encode(space + words, add_special_tokens=False)
        return cls(words, frame[:at], ids, frame[at + 1 :])

    def final_length(self) -> int:
        added = 2 * (_INFILLED_ON_EACH_SIDE + _PENDING_MASKS)
        return len(self.opening) + len(self.ids) + len(self.closing) + added

    def text(self, tokenizer: PreTrainedTokenizerBase) -> str:
        """Return the finished text with `words` as they were given, which decoding may change."""
        count = _INFILLED_ON_EACH_SIDE
        sides = tokenizer.batch_decode([self.ids[:count], self.ids[-count:]])
        left, right = (side.removeprefix("##").replace("\ufffd", "").strip() for side in sides)
        if starts_unspaced(self.words):
            return f"{left}{self.words}{right}".replace(" ", "")
        return f"{left} {self.words}{' ' if right[:1].isalnum() else ''}{right}"


class _Sampler:
    """Samples texts from a model. Each process generates a share of them, and gets them all."""

    def __init__(
        self, view: ModelView, seed: int, distributed: Distributed | None, label: str, show: bool
    ) -> None:
        self._view, self._tokenizer, self._label, self._show = view, view.tokenizer, label, show
        self._distributed = distributed or Distributed(alone=True)
        self._generator = torch.Generator().manual_seed(seed + self._distributed.rank)

    def complete(self, prompts: Sequence[str], new_tokens: int | None = None) -> list[str]:
        """Return each prompt with `new_tokens` more, or by default with `TEXT_TOKENS` in all."""
        tokenizer, own, texts = self._tokenizer, self._distributed.share(prompts), []
        start, special_ids = start_token_id(tokenizer), tokenizer.all_special_ids
        length = min(TEXT_TOKENS, self._view.context_length or TEXT_TOKENS)
        with track(self._label, len(own), show=self._show) as advance:
            for first in range(0, len(own), _TEXTS_AT_ONCE):
                encoded = tokenizer(own[first : first + _TEXTS_AT_ONCE], add_special_tokens=False)
                rows = [[start, *row][: length // 2] for row in encoded.input_ids]
                count = min(new_tokens, length // 2) if new_tokens else length - max(map(len, rows))
                ids = sample_ids(self._view, rows, count, self._generator, special_ids)
                texts += tokenizer.batch_decode(ids, skip_special_tokens=True)
                advance(len(rows))
        return self._distributed.join([text.replace("\ufffd", "") for text in texts])

    def infill(self, cues: Sequence[tuple[str, str]]) -> list[str]:
        """Return a short text for each pair of the words to put in its middle and its topic."""
        texts = [_Infill.around(*cue, self._tokenizer) for cue in self._distributed.share(cues)]
        with track(self._label, len(texts), show=self._show) as advance:
            for batch in batch_by_length(texts, _Infill.final_length, _INFILL_BATCH_TOKENS):
                for _ in range(_INFILLED_ON_EACH_SIDE):
                    self._grow(batch)
                advance(len(batch))
        return self._distributed.join([text.text(self._tokenizer) for text in texts])

    def _grow(self, texts: Sequence[_Infill]) -> None:
        """Sample one more token on each side of every text."""
        masks = [self._tokenizer.mask_token_id] * _PENDING_MASKS
        rows = [text.opening + masks + text.ids + masks + text.closing for text in texts]
        starts = torch.tensor([len(text.opening) + _PENDING_MASKS for text in texts])
        stops = starts + torch.tensor([len(text.ids) for text in texts])
        logits = self._logits_at(rows, torch.stack([starts - 1, stops], dim=1))
        special_ids = [i for i in self._tokenizer.all_special_ids if i < logits.shape[2]]
        logits[..., special_ids] = -torch.inf
        for sides, text in zip(logits, texts, strict=True):
            sides[:, text.ids] -= _INFILL_REPEAT_PENALTY
        logits = logits.flatten(0, 1)
        drawn = sample_top_k(logits, self._generator, _INFILL_TEMPERATURE, _INFILL_TOP_K)
        for text, (before, after) in zip(texts, drawn.view(-1, 2).tolist(), strict=True):
            text.ids = [before, *text.ids, after]

    @torch.no_grad()
    def _logits_at(self, rows: Sequence[list[int]], positions: Tensor) -> Tensor:
        """Run the head at a few positions alone: (rows, n) -> (rows, n, tokens), on the CPU."""
        view = self._view
        assert view.head

        def select(head: nn.Module, args: tuple[Tensor, ...]) -> Tensor:
            return args[0].take_along_dim(positions[..., None].to(args[0].device), dim=1)

        pad_id = min(self._tokenizer.pad_token_id or 0, view.token_count - 1)
        with view.head.register_forward_pre_hook(select, prepend=True), evaluating(view.model):
            logits: Tensor = view.model(**padded_inputs(rows, pad_id, view.device)).logits
        return logits[..., : len(self._tokenizer)].float().cpu()
