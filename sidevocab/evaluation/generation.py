"""What the base and the pack each write after the same openings."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

from sidevocab.host.view import evaluating, start_token_id
from sidevocab.wrapper import SideVocab

_NEW_TOKENS = 40
_RUN = 6
_GREEDY = {"do_sample": False, "num_beams": 1, "repetition_penalty": 1.0}


@dataclass(frozen=True)
class Writing:
    """By greedy search."""

    term_share: float
    """The percentage of side tokens. The base's text is counted as the pack would encode it."""
    repetition: float
    """Of its runs of six base tokens, the percentage that came earlier in it."""
    bytes_per_second: float

    @classmethod
    def of(cls, vocab: SideVocab, openings: Sequence[str], packs: tuple[str, ...]) -> "Writing":
        tokenizer, side_start, began = vocab.tokenizer, vocab.router.side_start, time.perf_counter()
        lengths = {"min_new_tokens": _NEW_TOKENS, "max_new_tokens": _NEW_TOKENS}
        with vocab.request(openings, [packs] * len(openings)) as inputs, evaluating(vocab.model):
            output = vocab.model.generate(
                **inputs, **lengths, **_GREEDY, pad_token_id=start_token_id(tokenizer)
            )
        seconds, merged = time.perf_counter() - began, output[:, -_NEW_TOKENS:].tolist()
        texts = tokenizer.batch_decode(merged)
        if not packs:
            merged = tokenizer(texts, add_special_tokens=False).input_ids
        ids = [token_id for row in merged for token_id in row]
        runs = repeats = 0
        for row in vocab.expand(merged):
            row = row[:_NEW_TOKENS]  # The pack writes more text in as many steps.
            own = [tuple(row[at : at + _RUN]) for at in range(len(row) - _RUN + 1)]
            runs, repeats = runs + len(own), repeats + len(own) - len(set(own))
        return cls(
            term_share=100 * sum(token_id >= side_start for token_id in ids) / max(1, len(ids)),
            repetition=100 * repeats / max(1, runs),
            bytes_per_second=len("".join(texts).encode()) / seconds,
        )
