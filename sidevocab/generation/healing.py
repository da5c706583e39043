"""Token healing, for a prompt that ends inside a merged term.

A model that knows "aim of this study" as one token has never seen "aim of" followed by "this". So
each term that the prompt may end inside competes with the ordinary next tokens, by the probability
of its whole path. If a term wins, its subwords are cut from the prompt and it is the first token.
"""

import random
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple, Self

import torch
from torch import Tensor
from transformers import (
    GenerationConfig,
    LogitsProcessor,
    LogitsProcessorList,
    MinPLogitsWarper,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)
from transformers.generation import GenerationMode

from sidevocab.generation.logits_processors import build_processors
from sidevocab.generation.runner import keeping_logits, using_packs
from sidevocab.model.view import ModelView, evaluating
from sidevocab.pack.registry import PackRegistry
from sidevocab.pack.selection import Selection
from sidevocab.tokenization.backend import MergingBackend

_MAX_TERM_TOKENS = 32  # How far back an unfinished term is looked for.
_MODES = GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE
# These settings decide about the first token too, and a healed term would override them.
_CONSTRAINTS = (
    *("begin_suppress_tokens", "guidance_scale", "sequence_bias", "token_healing"),
    *("encoder_no_repeat_ngram_size", "no_repeat_ngram_size"),
)


class UnfinishedTerm(NamedTuple):
    """A term that would start at token `position` of a text and run on past its end."""

    position: int
    token_id: int


def without_term(ids: list[int], term: UnfinishedTerm | None) -> list[int]:
    """Return the ids before `term`, or all of them if there is none."""
    return ids[: term.position] if term else ids


class TokenHealing:
    """The choice between continuing a prompt as it is and completing a term. `of` makes one.

    Attributes:
        terms: Those that the prompt may end inside.
        steps: How many of the prompt's last positions the choice needs the logits of.
        log_probs: (vocabulary + terms,), set by `choose`. Given the prompt's text, these are the
            log-probabilities of each ordinary next token, and then of completing each term.
    """

    log_probs: Tensor

    def __init__(
        self,
        registry: PackRegistry,
        selection: Selection,
        ids: list[int],
        config: GenerationConfig,
        terms: Sequence[UnfinishedTerm],
    ) -> None:
        self._registry, self._selection, self._config = registry, selection, config
        self._ids, self.terms = ids, terms
        self._first = min(term.position for term in terms)
        self.steps = len(ids) - self._first + 1

    @classmethod
    def of(
        cls, registry: PackRegistry, selection: Selection, ids: list[int], config: GenerationConfig
    ) -> Self | None:
        """Return None if `ids` end inside no term of `selection`, or `config` rules healing out."""
        backend = registry.tokenizer.backend_tokenizer
        terms = unfinished_terms(selection, backend, ids) if registry.view.is_causal else []
        if stops := config.stop_strings:  # One in the prompt's part of a term would end the reply.
            stops = [stops] if isinstance(stops, str) else stops
            typed = {term: backend.decode(ids[term.position :]) for term in terms}
            terms = [term for term in terms if not any(stop in typed[term] for stop in stops)]
        is_constrained = any(getattr(config, name, None) for name in _CONSTRAINTS)
        if not terms or is_constrained or config.get_generation_mode() not in _MODES:
            return None
        return cls(registry, selection, ids, config, terms)

    def choose(
        self, seed: int | None = None, logits: Tensor | None = None
    ) -> UnfinishedTerm | None:
        """Return the term to complete, or None to continue the prompt as it is.

        Args:
            seed: For sampling. By default it is drawn from torch's global generator.
            logits: (`steps`, vocabulary). If they aren't given, a forward pass computes them.
        """
        with using_packs(self._registry, [self._selection]):
            logits = self._logits if logits is None else logits
            steps = _processed(self._registry, self._ids, logits, self._config)
        of_prompt, of_terms = path_log_probs(self._ids, steps, self._first, self.terms)
        # The prompt's own path may be impossible, as with a bad word in it. That favours no term.
        of_terms = (of_terms - of_prompt).where(of_prompt.isfinite(), -torch.inf)
        self.log_probs = torch.cat([steps[-1], of_terms]).log_softmax(0)

        if self._config.do_sample:
            scores = LogitsProcessorList(_warpers(self._config))(None, self.log_probs[None])
            # Python's generator, so that this draw is independent of torch's with the same seed.
            draw = random.Random(int(torch.randint(2**62, ())) if seed is None else seed).random()
            choice = int((scores.softmax(1).cumsum(1) <= draw).sum())
        else:
            choice = int(self.log_probs.argmax())
        return dict(enumerate(self.terms, steps.shape[1])).get(choice)

    @cached_property
    def _logits(self) -> Tensor:
        return last_logits(self._registry.view, self._ids, self.steps)


class ForcedToken(LogitsProcessor):
    """Allows only `token_id` at one position of a sequence."""

    def __init__(self, position: int, token_id: int) -> None:
        self._position, self._token_id = position, token_id

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        if input_ids.shape[1] == self._position:
            scores = torch.full_like(scores, -torch.inf)
            scores[:, self._token_id] = 0
        return scores


def unfinished_terms(
    selection: Selection, backend: MergingBackend, ids: Sequence[int]
) -> list[UnfinishedTerm]:
    """Return the terms that the model may generate, and whose first subwords end `ids`."""
    if not selection.logit_mask.spans:
        return []
    position_of = {}
    for position in reversed(range(max(1, len(ids) - _MAX_TERM_TOKENS), len(ids))):
        if not backend.expand([ids[position]]):  # No term spans a meaning id, which has no text.
            break
        position_of[tuple(backend.expand(ids[position:]))] = position
    first_subwords = {suffix[0] for suffix in position_of}
    return [
        UnfinishedTerm(position_of[form[:length]], token_id)
        for term_index in selection.term_indexes
        for token_id, (term, form) in term_index.in_use.items()
        if form and form[0] in first_subwords and not term.control
        for length in range(1, len(form))
        if form[:length] in position_of
    ]


def step_log_probs(
    registry: PackRegistry, ids: Sequence[int], first: int, config: GenerationConfig
) -> Tensor:
    """Return the log-probabilities after the packs' logits processors: (steps, vocabulary).

    There is a step for each of `ids` from position `first`, and one for the next token.
    """
    return _processed(registry, ids, last_logits(registry.view, ids, len(ids) - first + 1), config)


def path_log_probs(
    ids: Sequence[int], log_probs: Tensor, first: int, terms: Sequence[UnfinishedTerm]
) -> tuple[Tensor, Tensor]:
    """Return the log-probability of `ids` from `first` on, and that of ending in each of `terms`.

    `log_probs` is as `step_log_probs` returns it.
    """
    own = log_probs[range(len(ids) - first), list(ids[first:])]
    before = torch.cat([torch.zeros(1), own.cumsum(0)])
    steps = [term.position - first for term in terms]
    return before[-1], before[steps] + log_probs[steps, [term.token_id for term in terms]]


@torch.no_grad()
def last_logits(view: ModelView, ids: Sequence[int], count: int) -> Tensor:
    """Run the model with no KV cache, and return the last logits: (count, vocabulary)."""
    inputs = torch.tensor([ids], device=view.device)
    with evaluating(view.model):
        output = view.generator(input_ids=inputs, use_cache=False, **keeping_logits(view, count))
    logits: Tensor = output.logits[0, -count:]
    return logits


def _processed(
    registry: PackRegistry, ids: Sequence[int], logits: Tensor, config: GenerationConfig
) -> Tensor:
    """Turn the logits at the last positions of `ids` into log-probabilities on the CPU."""
    inputs, first = torch.tensor([ids], device=logits.device), len(ids) - len(logits) + 1
    process, log_probs = build_processors(registry, config), torch.empty(logits.shape)
    for step, row in enumerate(logits):
        log_probs[step] = process(inputs[:, : first + step], row[None].float())[0].log_softmax(0)
    return log_probs


def _warpers(config: GenerationConfig) -> Iterator[LogitsProcessor]:
    yield TemperatureLogitsWarper(float(config.temperature or 1))
    if config.top_k:
        yield TopKLogitsWarper(config.top_k)
    if config.top_p is not None and config.top_p < 1:
        yield TopPLogitsWarper(config.top_p)
    if config.min_p:
        yield MinPLogitsWarper(config.min_p)
