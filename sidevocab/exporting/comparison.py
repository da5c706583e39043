"""Comparing an export, loaded again from its folder, with the wrapped model."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor
from transformers import AutoTokenizer

from sidevocab.host.view import ModelView
from sidevocab.runtime.router import MASKED
from sidevocab.wrapper import SideVocab

_MAX_EXACT_LOGIT_GAP = 1e-4
_MAX_DIVERGENCE = 0.01
_MIN_SHARE_ALIKE = 0.99


@dataclass(frozen=True)
class Comparison:
    """How an export differs from the wrapped model. `str()` gives it in a line.

    Attributes:
        documents: How many passages both tokenizers were compared on.
        same_ids: How many of them both encode to the same ids.
        same_text: How many both decode to the same text, from the pack's ids.
        largest_logit_gap: The largest absolute difference in a logit that the pack doesn't mask.
        divergence: The mean KL divergence from the wrapped model, in nats a token, on the kind of
            text where it is largest.
        dtype: The export's dtype, such as "float32".
    """

    documents: int
    same_ids: int
    same_text: int
    largest_logit_gap: float
    divergence: float
    dtype: str

    @property
    def is_exact(self) -> bool:
        """Whether ids and text are the same on every passage, and logits are within 1e-4."""
        is_same = self.same_ids == self.same_text == self.documents
        return is_same and self.largest_logit_gap <= _MAX_EXACT_LOGIT_GAP

    @property
    def is_close(self) -> bool:
        """Whether ids and text are the same on 99% of passages, and `divergence` is within 0.01."""
        return self._tokenizes_alike and self.divergence <= _MAX_DIVERGENCE

    @property
    def advice(self) -> str:
        """What to do about an export that isn't close."""
        if not self._tokenizes_alike:
            return "A plain tokenizer can't follow this pack on this base. Serve it with sidevocab."
        if self.dtype != "float32":
            return "Rounding may be the cause. Load the base with dtype=torch.float32."
        return "Give more text of the domain to fit it on, or serve the pack with sidevocab."

    @property
    def _tokenizes_alike(self) -> bool:
        return min(self.same_ids, self.same_text) >= _MIN_SHARE_ALIKE * self.documents

    def __str__(self) -> str:
        return (
            f"the same ids on {self.same_ids:,} and the same text on {self.same_text:,} of "
            f"{self.documents:,} documents, logits within {self.largest_logit_gap:.2g}, and a mean "
            f"KL divergence of {self.divergence:.2g} in {self.dtype}"
        )


def compare_export(
    folder: Path, vocab: SideVocab, texts: list[str], window_sets: Sequence[Sequence[Tensor]]
) -> Comparison:
    """Load an export as a user would, and compare it with the wrapped model.

    Args:
        folder: Where the export was saved.
        vocab: The wrapped model, with the pack active.
        texts: The passages to compare the tokenizers on.
        window_sets: For each kind of text, the ids to compare the logits on. Each is (length,).
    """
    tokenizer = AutoTokenizer.from_pretrained(folder)
    expected_ids = vocab.tokenizer(texts, verbose=False).input_ids
    actual_ids = tokenizer(texts, verbose=False).input_ids
    expected_texts = vocab.tokenizer.batch_decode(expected_ids)
    actual_texts = tokenizer.batch_decode(expected_ids)

    model = type(vocab.model).from_pretrained(folder, dtype=vocab.model.dtype)
    wrapped = ModelView(vocab.model, vocab.tokenizer)
    exported = ModelView(model.to(vocab.model.device), tokenizer)
    differences = [_compare_logits(wrapped, exported, windows) for windows in window_sets]
    return Comparison(
        documents=len(texts),
        same_ids=_count_equal(expected_ids, actual_ids),
        same_text=_count_equal(expected_texts, actual_texts),
        largest_logit_gap=max(gap for gap, _ in differences),
        divergence=max(0.0, *(divergence for _, divergence in differences)),
        dtype=str(model.dtype).removeprefix("torch."),
    )


def _count_equal(expected: Sequence[object], actual: Sequence[object]) -> int:
    return sum(left == right for left, right in zip(expected, actual, strict=True))


def _compare_logits(
    wrapped: ModelView, exported: ModelView, windows: Sequence[Tensor]
) -> tuple[float, float]:
    """Return the largest gap in a logit, and the mean KL divergence."""
    gaps, divergences = [], []
    for ids in windows:
        expected, actual = _first_output(wrapped, ids), _first_output(exported, ids)
        is_unmasked = expected > MASKED / 2
        gaps.append(float((actual - expected)[is_unmasked].abs().max()))
        log_p, log_q = expected.log_softmax(-1), actual.log_softmax(-1)
        divergences.append((log_p.exp() * (log_p - log_q)).sum(-1))
    return max(gaps), float(torch.cat(divergences).mean())


def _first_output(view: ModelView, ids: Tensor) -> Tensor:
    """Return the logits, or without a head the hidden states: (length, size)."""
    output: Tensor = view.run(ids[None])[0]
    return output[0].cpu().double()  # MPS has no float64.
