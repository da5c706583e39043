"""The probability of an answer after a context, also where a term spans the two.

A model that knows "atrial fibrillation" as one token gives little to "atrial" alone. So the
probability of a text is that of its tokens, plus that of each term that it ends inside. An answer's
is the whole text's over the context's.
"""

from collections.abc import Sequence
from itertools import takewhile
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import GenerationConfig

from sidevocab.model.architectures import start_token_id
from sidevocab.model.view import evaluating
from sidevocab.wrapper import SideVocab

_MAX_TERM_TOKENS = 32  # How far back an unfinished term is looked for.


class UnfinishedTerm(NamedTuple):
    """A term that would start at token `position` of a text and run on past its end."""

    position: int
    token_id: int


class Likelihood(NamedTuple):
    """An answer's log-probability, and whether greedy search would write it."""

    log_prob: float
    is_greedy: bool


def answer_likelihood(vocab: SideVocab, context: str, answer: str, max_length: int) -> Likelihood:
    """Score `answer` after `context` under the active packs, in at most `max_length` tokens.

    White space at the end of the context counts as the answer's, since a word's token has it.
    """
    tokenizer, text = vocab.tokenizer, context + answer
    ids, before = tokenizer.encode(text, verbose=False), context.rstrip()
    prompt = tokenizer.encode(before, verbose=False)
    if not prompt:
        prompt = [start_token_id(tokenizer)]
        ids = prompt + ids
    pieces, known = vocab.expand(ids), vocab.expand(prompt)
    explained = _after_meanings(vocab, prompt)
    # If a base token or a term with a meaning spans the two, the answer is cut off.
    if pieces[: len(known)] != known or ids[:explained] != prompt[:explained]:
        rest = tokenizer.encode(text[len(before) :], add_special_tokens=False, verbose=False)
        ids, pieces = prompt + rest, known + vocab.expand(rest)
    if not vocab.registry.active.logit_mask.spans:  # These packs write no terms.
        ids = prompt + pieces[len(known) :]
    ids = ids[:explained] + without_meanings(vocab, ids[explained:])
    cut = max(0, min(len(ids) - max_length, len(prompt) - 1))
    ids, prompt = ids[cut:], prompt[cut:]

    ends = [unfinished_terms(vocab, sequence) for sequence in (prompt, ids)]
    shared = sum(takewhile(bool, map(int.__eq__, prompt, ids)))
    first = max(1, min([shared, *(term.position for terms in ends for term in terms)]))
    own = step_log_probs(vocab, ids, first, GenerationConfig())
    of_prompt = (
        own if shared == len(prompt) else step_log_probs(vocab, prompt, first, GenerationConfig())
    )

    def total(sequence: list[int], log_probs: Tensor, terms: list[UnfinishedTerm]) -> float:
        whole, by_term = path_log_probs(sequence, log_probs, first, terms)
        return float(torch.cat([whole[None], by_term]).logsumexp(0))

    written = own.argmax(1).tolist()
    steps = range(max(shared, first), len(ids))
    wrong = next((at for at in steps if written[at - first] != ids[at]), None)
    is_greedy = wrong is None or (wrong, written[wrong - first]) in ends[1]
    return Likelihood(total(ids, own, ends[1]) - total(prompt, of_prompt, ends[0]), is_greedy)


def without_meanings(vocab: SideVocab, ids: Sequence[int]) -> list[int]:
    """Return `ids` as the model would write them: without meaning ids, which spell nothing."""
    return [token_id for token_id in ids if not _is_meaning(vocab, token_id)]


def _after_meanings(vocab: SideVocab, ids: Sequence[int]) -> int:
    """Return the position after the last meaning id, or 0 if there is none."""
    return max((at for at, i in enumerate(ids, 1) if _is_meaning(vocab, i)), default=0)


def _is_meaning(vocab: SideVocab, token_id: int) -> bool:
    return not vocab.tokenizer.backend_tokenizer.expand([token_id])


def unfinished_terms(vocab: SideVocab, ids: Sequence[int]) -> list[UnfinishedTerm]:
    """Return the active terms whose first base tokens are the last ones of `ids`."""
    backend = vocab.tokenizer.backend_tokenizer
    positions = range(max(1, len(ids) - _MAX_TERM_TOKENS, _after_meanings(vocab, ids)), len(ids))
    position_by_suffix = {tuple(backend.expand(ids[position:])): position for position in positions}
    return [
        UnfinishedTerm(position_by_suffix[form[:length]], token_id)
        for term_index in backend.active
        for token_id, (_, form) in term_index.in_use.items()
        for length in range(1, len(form))
        if form[:length] in position_by_suffix
    ]


@torch.no_grad()
def step_log_probs(
    vocab: SideVocab, ids: Sequence[int], first: int, config: GenerationConfig
) -> Tensor:
    """Return the log-probabilities after the packs' logits processors: (steps, vocabulary).

    There is a step for each of `ids` from position `first`, and one for the next.
    """
    view = vocab.registry.view
    inputs, count = torch.tensor([ids], device=view.device), len(ids) - first + 1
    last_only = {"logits_to_keep": count} if view.model._supports_logits_to_keep() else {}
    with evaluating(view.model):
        logits = view.model(input_ids=inputs, use_cache=False, **last_only).logits[0, -count:]
    process, log_probs = vocab.logits_processors(config), torch.empty(logits.shape)
    for step, row in enumerate(logits):
        log_probs[step] = process(inputs[:, : first + step], row[None].float())[0].log_softmax(0)
    return log_probs


def path_log_probs(
    ids: Sequence[int], log_probs: Tensor, first: int, terms: Sequence[UnfinishedTerm]
) -> tuple[Tensor, Tensor]:
    """Return the log-probability of `ids` from `first` on, and of ending in each of `terms`."""
    own = log_probs[range(len(ids) - first), list(ids[first:])]
    before = torch.cat([torch.zeros(1), own.cumsum(0)])
    steps = [term.position - first for term in terms]
    return before[-1], before[steps] + log_probs[steps, [term.token_id for term in terms]]
