"""A wrapped causal model as the measures of fidelity see it."""

import time
from collections.abc import Sequence

import torch
from transformers import GenerationConfig

from sidevocab.errors import SideVocabError
from sidevocab.evaluation.fidelity import POSITIONS_AT_ONCE, TokenScores, score_tokens
from sidevocab.model.architectures import start_token_id
from sidevocab.model.view import ModelView
from sidevocab.pack.logits_processors import TermLogitsProcessor
from sidevocab.wrapper import SideVocab

_ASSUMED_CONTEXT = 8192


class WrappedPredictor:
    """A `Predictor` for a wrapped causal model with one pack, which is active.

    Attributes:
        seconds: How long the last forward pass took, without the pack and with it.
    """

    def __init__(self, vocab: SideVocab) -> None:
        self._vocab, self._view = vocab, ModelView(vocab.model, vocab.tokenizer)
        (pack,) = vocab.packs.values()
        self.read_only = pack.read_only
        self.max_tokens = (self._view.context_length or _ASSUMED_CONTEXT) - 1
        self.seconds = {False: 0.0, True: 0.0}
        self._correction = None
        for processor in vocab.logits_processors(GenerationConfig()):
            if isinstance(processor, TermLogitsProcessor):
                self._correction = processor.table, processor.pointer

    def encode(self, text: str) -> list[int]:
        ids: list[int] = self._vocab.tokenizer.encode(text, add_special_tokens=False, verbose=False)
        return ids

    def expand(self, token_id: int) -> list[int]:
        return self._vocab.expand([token_id])

    def score_base(self, sequences: Sequence[Sequence[int]]) -> list[TokenScores]:
        with self._vocab.using():
            return [self._score(sequence, 0, with_pack=False) for sequence in sequences]

    def score_pack(
        self, sequences: Sequence[Sequence[int]], starts: Sequence[int]
    ) -> list[TokenScores]:
        return [self._score(*pair, with_pack=True) for pair in zip(sequences, starts, strict=True)]

    @torch.no_grad()
    def _score(self, sequence: Sequence[int], start: int, *, with_pack: bool) -> TokenScores:
        tokenizer = self._view.tokenizer
        ids = torch.tensor([start_token_id(tokenizer), *sequence])
        started = time.perf_counter()
        device = self._vocab.router.inputs.device
        logits = self._view.run(ids[None]).logits[0].to(device)
        logits[0, 0].item()  # Waits for an accelerator.
        self.seconds[with_pack] = time.perf_counter() - started

        chunks = logits[start:-1].split(POSITIONS_AT_ONCE)
        correction = self._correction if with_pack else None
        scores = score_tokens(chunks, ids.to(device), start, self._view.side_start, correction)
        check_finite(scores.nll)
        if tokenizer.unk_token_id is not None:
            scores.is_correct[ids[start + 1 :] == tokenizer.unk_token_id] = (
                False  # That spells no term.
            )
        return scores


def check_finite(losses: torch.Tensor) -> None:
    """Raise `SideVocabError` unless all of `losses` are finite."""
    if not losses.isfinite().all():
        raise SideVocabError(
            "The model's loss isn't finite, as happens in float16. Load it in another dtype."
        )
