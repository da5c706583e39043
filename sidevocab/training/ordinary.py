"""Ordinary text in the corpus's language, written by the base itself."""

from collections import Counter
from collections.abc import Callable
from itertools import cycle, islice

import regex
import torch
from transformers import GenerationConfig

from sidevocab.mining.text import WindowedText
from sidevocab.training.frozen import FrozenModel

TEXT_TOKENS = 96
_TEXTS_AT_ONCE = 48
_OPENINGS = 48

# Two words, or two characters of a script that is written without spaces.
_PAIR = regex.compile(r"\p{Lo}{2}(?![\p{L}\p{M}]* \p{L})|\b[\p{L}\p{M}]{1,12} [\p{L}\p{M}]{1,12}\b")


def common_openings(text: WindowedText, count: int) -> list[str]:
    """The word pairs found in the most windows. They fix the language, and hardly the topic."""
    sample = text.windows[:: 1 + len(text.windows) // 2000]
    spread = Counter(pair for window in sample for pair in dict.fromkeys(_PAIR.findall(window)))
    pairs = [pair[0].upper() + pair[1:] for pair, _ in spread.most_common(_OPENINGS)]
    return list(islice(cycle(pairs or [""]), count))


@torch.no_grad()
def write_on(
    frozen: FrozenModel, openings: list[str], seed: int, on_written: Callable[[int], None]
) -> list[str]:
    """A sampled text for each opening. `on_written` is told each batch's size."""
    tokenizer, start = frozen.host.tokenizer, frozen.start_id
    length = min(TEXT_TOKENS, frozen.host.context_length or TEXT_TOKENS)
    frozen.model.generation_config = GenerationConfig(
        do_sample=True,
        top_k=100,
        max_length=length,
        pad_token_id=start,
        suppress_tokens=[i for i in tokenizer.all_special_ids if i < frozen.host.head_rows],
    )
    texts: list[str] = []
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        for first in range(0, len(openings), _TEXTS_AT_ONCE):
            encoded = tokenizer(openings[first : first + _TEXTS_AT_ONCE], add_special_tokens=False)
            prompts = [torch.tensor([start, *ids][: length // 2]) for ids in encoded.input_ids]
            ids = torch.nn.utils.rnn.pad_sequence(prompts, True, -1, "left").to(frozen.device)
            written = frozen.model.generate(
                input_ids=ids.masked_fill(ids < 0, start), attention_mask=(ids >= 0).long()
            )
            texts += tokenizer.batch_decode(written, skip_special_tokens=True)
            on_written(len(prompts))
    return [text.replace("\ufffd", "") for text in texts]
