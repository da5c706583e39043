"""A wrapped causal model for lm-evaluation-harness.

`python -m sidevocab.lm_eval` is that library's command, with `--model sidevocab` among its models.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from lm_eval.api.instance import Instance
from lm_eval.api.model import LM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
from transformers import GenerationConfig

from sidevocab.errors import SideVocabError
from sidevocab.generation.likelihood import (
    answer_likelihood,
    path_log_probs,
    step_log_probs,
    without_meanings,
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
        """Return each answer's log-probability, and whether greedy search would write it."""
        return [
            answer_likelihood(self._vocab, context, answer, self._max_length)
            for context, answer in _arguments(requests)
        ]

    def loglikelihood_rolling(self, requests: list[Instance]) -> list[float]:
        """Return each text's log-probability. Terms that can't be written are spelled out."""
        return [self._log_prob(text) for (text,) in _arguments(requests)]

    def generate_until(self, requests: list[Instance]) -> list[str]:
        """Return what the model writes after each context, up to a stop string."""
        return [self._generate(context, options) for context, options in _arguments(requests)]

    @property
    def tokenizer_name(self) -> str:
        """What the harness caches requests under."""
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
        writes_terms = vocab.registry.active.logit_mask.spans
        ids = without_meanings(vocab, ids) if writes_terms else vocab.expand(ids)
        windows = get_rolling_token_windows(
            ids, start_token_id(vocab.tokenizer), self._max_length, 1
        )
        for context, scored in map(make_disjoint_window, windows):
            window = context + scored
            log_probs = step_log_probs(vocab, window[:-1], len(context), GenerationConfig())
            total += float(path_log_probs(window, log_probs, len(context), ())[0])
        return total

    def _generate(self, context: str, given: dict[str, Any]) -> str:
        options = dict(normalize_gen_kwargs(given))
        stops, new_tokens = (
            [stop for stop in options.pop("until") if stop],
            options.pop("max_gen_toks"),
        )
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
        # A limit of over half the context is meant as no limit, so the prompt comes first.
        room = length - (new_tokens if new_tokens <= length // 2 else max(1, length // 8))
        encode = partial(self._vocab.tokenizer.encode, verbose=False)
        ids = encode(context, add_special_tokens=False)
        while (excess := len(encode(context)) - room) > 0 and ids:
            ids = ids[excess:]
            context = self._vocab.tokenizer.decode(ids)
        return context, min(new_tokens, length - len(encode(context)))


def _arguments(requests: Sequence[Instance]) -> Iterator[tuple[Any, ...]]:
    with track("Running requests", len(requests), show=True) as advance:
        for request in requests:
            yield request.args
            advance(1)


if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    cli_evaluate()
