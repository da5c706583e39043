"""A wrapped causal model for lm-evaluation-harness.

`python -m sidevocab.lm_eval` is that library's command, with `--model sidevocab` among its models.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import takewhile
from typing import Any, NamedTuple

import torch
from lm_eval.api.instance import Instance
from lm_eval.api.model import LM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
from torch import Tensor
from transformers import GenerationConfig

from sidevocab.errors import SideVocabError
from sidevocab.generation.healing import (
    UnfinishedTerm,
    path_log_probs,
    step_log_probs,
    unfinished_terms,
)
from sidevocab.loading import from_pretrained
from sidevocab.model.architectures import start_token_id
from sidevocab.progress import track
from sidevocab.wrapper import SideVocab

_MAX_LENGTH = 4096  # A pass keeps a distribution for each token that it scores.


@register_model("sidevocab")
class SideVocabLM(LM):
    """Scores the distribution that `generate` draws from, under the active packs.

    Args:
        pretrained: A wrapped model, or a pack's folder or Hub id.
        max_length: The most tokens in a pass. By default it is the model's context, and for
            scoring at most 4,096.
        batch_size: Ignored, as is `max_batch_size`. Requests run one at a time.
        device: Where a pack's base is loaded. By default it is the best device.
        **options: For `sidevocab.from_pretrained`.
    """

    def __init__(
        self,
        pretrained: SideVocab | str,
        max_length: int | None = None,
        batch_size: int | str | None = None,
        max_batch_size: int | None = None,
        device: str | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        if not isinstance(pretrained, SideVocab):
            if device and torch.accelerator.is_available():  # The harness's default is "cuda:0".
                options.setdefault("device_map", device)
            pretrained = from_pretrained(pretrained, **options)
        self._vocab, view = pretrained, pretrained.registry.view
        if not view.is_causal:
            raise SideVocabError("lm-evaluation-harness can score only a causal model's packs.")
        self._max_length = max_length or min(view.context_length or _MAX_LENGTH, _MAX_LENGTH)
        self._context_length = max_length or view.context_length

    def loglikelihood(self, requests: list[Instance]) -> list[tuple[float, bool]]:
        """Return each answer's log-probability, and whether greedy search generates it."""
        return [
            answer_likelihood(self._vocab, context, answer, self._max_length)
            for context, answer in _arguments(requests)
        ]

    def loglikelihood_rolling(self, requests: list[Instance]) -> list[float]:
        """Return each text's log-probability. A read-only pack's terms are scored as subwords."""
        return [self._log_prob(text) for (text,) in _arguments(requests)]

    def generate_until(self, requests: list[Instance]) -> list[str]:
        """Return what the model generates after each context, up to a stop string."""
        return [self._generate(context, options) for context, options in _arguments(requests)]

    @property
    def tokenizer_name(self) -> str:
        """The name in the harness's cache keys."""
        return str(self._vocab.tokenizer.name_or_path).replace("/", "__")

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        """Return the base's template, for the harness's record."""
        return self._vocab.tokenizer.get_chat_template() if chat_template else None

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        """Return a chat as a text."""
        ending = "add_generation_prompt" if add_generation_prompt else "continue_final_message"
        tokenizer = self._vocab.tokenizer
        text = tokenizer.apply_chat_template(chat_history, tokenize=False, **{ending: True})
        return str(text).removeprefix(tokenizer.decode(tokenizer.encode("")))  # Encoding adds it.

    def _log_prob(self, text: str) -> float:
        vocab, total = self._vocab, 0.0
        ids = vocab.tokenizer.encode(text, add_special_tokens=False, verbose=False)
        generates_terms = vocab.registry.active.logit_mask.spans
        ids = _without_meanings(vocab, ids) if generates_terms else vocab.expand(ids)
        windows = get_rolling_token_windows(
            ids, start_token_id(vocab.tokenizer), self._max_length, 1
        )
        for context, scored in map(make_disjoint_window, windows):
            window = context + scored
            log_probs = step_log_probs(
                vocab.registry, window[:-1], len(context), GenerationConfig()
            )
            total += float(path_log_probs(window, log_probs, len(context), ())[0])
        return total

    def _generate(self, context: str, given: dict[str, Any]) -> str:
        options = dict(normalize_gen_kwargs(given))
        stops = [stop for stop in options.pop("until") if stop]
        new_tokens = options.pop("max_gen_toks")
        if not options["do_sample"]:
            options.pop("temperature", None)
        if self._context_length:
            context, new_tokens = self._fit(context, new_tokens, self._context_length)
        text = self._vocab.generate(
            context, max_new_tokens=new_tokens, stop_strings=stops or None, **options
        )
        for stop in stops:
            text = text.partition(stop)[0]
        return text

    def _fit(self, context: str, new_tokens: int, length: int) -> tuple[str, int]:
        """Cut the start of the prompt, or the limit on new tokens, so that both fit in `length`."""
        # A limit of over half the context is meant as no limit, so the prompt has priority.
        room = length - (new_tokens if new_tokens <= length // 2 else max(1, length // 8))
        encode = partial(self._vocab.tokenizer.encode, verbose=False)
        ids = encode(context, add_special_tokens=False)
        while (excess := len(encode(context)) - room) > 0 and ids:
            ids = ids[excess:]
            context = self._vocab.tokenizer.decode(ids)
        return context, min(new_tokens, length - len(encode(context)))


class Likelihood(NamedTuple):
    """An answer's log-probability, and whether greedy search generates it."""

    log_prob: float
    is_greedy: bool


def answer_likelihood(vocab: SideVocab, context: str, answer: str, max_length: int) -> Likelihood:
    """Score `answer` after `context` under the active packs, in at most `max_length` tokens.

    A model that knows "atrial fibrillation" as one token gives little probability to "atrial". So
    a text's probability is that of its tokens, plus that of each term that it ends inside. An
    answer's is the whole text's over the context's.

    White space at the end of the context counts as the answer's, since a word's token has it.
    """
    registry, tokenizer, text = vocab.registry, vocab.tokenizer, context + answer
    ids, before = tokenizer.encode(text, verbose=False), context.rstrip()
    prompt = tokenizer.encode(before, verbose=False)
    if not prompt:
        prompt = [start_token_id(tokenizer)]
        ids = prompt + ids
    subwords, known = vocab.expand(ids), vocab.expand(prompt)
    meanings_end = _after_meanings(vocab, prompt)
    # If a base token or a term with a meaning spans the two, the answer is encoded by itself.
    if subwords[: len(known)] != known or ids[:meanings_end] != prompt[:meanings_end]:
        rest = tokenizer.encode(text[len(before) :], add_special_tokens=False, verbose=False)
        ids, subwords = prompt + rest, known + vocab.expand(rest)
    if not registry.active.logit_mask.spans:  # These packs generate no terms.
        ids = prompt + subwords[len(known) :]
    ids = ids[:meanings_end] + _without_meanings(vocab, ids[meanings_end:])
    cut = max(0, min(len(ids) - max_length, len(prompt) - 1))
    ids, prompt = ids[cut:], prompt[cut:]

    backend, config = tokenizer.backend_tokenizer, GenerationConfig()
    ends = [unfinished_terms(registry.active, backend, sequence) for sequence in (prompt, ids)]
    shared = sum(takewhile(bool, map(int.__eq__, prompt, ids)))
    first = max(1, min([shared, *(term.position for terms in ends for term in terms)]))
    own = step_log_probs(registry, ids, first, config)
    of_prompt = own if shared == len(prompt) else step_log_probs(registry, prompt, first, config)

    def total(sequence: list[int], log_probs: Tensor, terms: list[UnfinishedTerm]) -> float:
        whole, by_term = path_log_probs(sequence, log_probs, first, terms)
        return float(torch.cat([whole[None], by_term]).logsumexp(0))

    greedy = own.argmax(1).tolist()
    steps = range(max(shared, first), len(ids))
    wrong = next((at for at in steps if greedy[at - first] != ids[at]), None)
    is_greedy = wrong is None or (wrong, greedy[wrong - first]) in ends[1]
    return Likelihood(total(ids, own, ends[1]) - total(prompt, of_prompt, ends[0]), is_greedy)


def _without_meanings(vocab: SideVocab, ids: Sequence[int]) -> list[int]:
    """Return `ids` as the model would generate them: without meaning ids, which have no text."""
    return [token_id for token_id in ids if not _is_meaning(vocab, token_id)]


def _after_meanings(vocab: SideVocab, ids: Sequence[int]) -> int:
    """Return the position after the last meaning id, or 0 if there is none."""
    return max((at for at, i in enumerate(ids, 1) if _is_meaning(vocab, i)), default=0)


def _is_meaning(vocab: SideVocab, token_id: int) -> bool:
    return not vocab.tokenizer.backend_tokenizer.expand([token_id])


def _arguments(requests: Sequence[Instance]) -> Iterator[tuple[Any, ...]]:
    with track("Running requests", len(requests), show=True) as advance:
        for request in requests:
            yield request.args
            advance(1)


if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    cli_evaluate()
