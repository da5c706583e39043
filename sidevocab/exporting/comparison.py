"""Comparing an export, loaded again from its folder, with the wrapped model."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoTokenizer

from sidevocab.evaluation.recall import measure_recall
from sidevocab.model.router import MASKED
from sidevocab.model.view import ModelView, evaluating
from sidevocab.pack.manifest import MIN_RECALL_RATIO, Rate
from sidevocab.terms import Term
from sidevocab.wrapper import SideVocab

_MAX_EXACT_LOGIT_GAP = 1e-4
_MAX_DIVERGENCE = 0.01
_MIN_SHARE_ALIKE = 0.99
_EMBEDDED_TEXTS = 32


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
        embedding_gap: For a sentence encoder, the largest distance between what the two `encode`
            methods return, over the length of the wrapped model's. Otherwise it is None.
        recall: How often the export gives back a term that a causal build merged, in free
            generation, beside the base. It is None if there is no such term.
    """

    documents: int
    same_ids: int
    same_text: int
    largest_logit_gap: float
    divergence: float
    dtype: str
    embedding_gap: float | None = None
    recall: Rate | None = None

    @property
    def loses_terms(self) -> bool:
        """Whether it gives back under three quarters as many merged terms as the base does."""
        return self.recall is not None and self.recall.pack < MIN_RECALL_RATIO * self.recall.base

    @property
    def is_exact(self) -> bool:
        """Whether it is close, with the same ids and text everywhere and outputs within 1e-4."""
        is_same = self.same_ids == self.same_text == self.documents
        gap = max(self.largest_logit_gap, self.embedding_gap or 0)
        return self.is_close and is_same and gap <= _MAX_EXACT_LOGIT_GAP

    @property
    def is_close(self) -> bool:
        """Whether it keeps its terms, with 99% of ids and text the same and gaps within 0.01."""
        return self._computes_alike and not self.loses_terms

    @property
    def advice(self) -> str:
        """What to do about an export that isn't close."""
        if self._computes_alike:
            return (
                "An export lacks the copy mechanism that merged terms rely on. Serve the pack with "
                "sidevocab, or export it anyway with --allow-lost-terms (allow_lost_terms=True)."
            )
        if not self._tokenizes_alike:
            return "A plain tokenizer can't follow this pack on this base. Serve it with sidevocab."
        if self.dtype != "float32":
            return (
                "Rounding may be the cause. Load the base with --dtype float32 (dtype='float32')."
            )
        return "Give more text of the domain to fit it on, or serve the pack with sidevocab."

    @property
    def _computes_alike(self) -> bool:
        difference = max(self.divergence, self.embedding_gap or 0)
        return self._tokenizes_alike and difference <= _MAX_DIVERGENCE

    @property
    def _tokenizes_alike(self) -> bool:
        return min(self.same_ids, self.same_text) >= _MIN_SHARE_ALIKE * self.documents

    def __str__(self) -> str:
        gap = "" if self.embedding_gap is None else f" embeddings within {self.embedding_gap:.2g},"
        recall = f". In free generation it gives back terms in {self.recall}" if self.recall else ""
        return (
            f"the same ids on {self.same_ids:,} and the same text on {self.same_text:,} of "
            f"{self.documents:,} documents, logits within {self.largest_logit_gap:.2g},{gap} and a "
            f"mean KL divergence of {self.divergence:.2g} in {self.dtype}{recall}"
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
    alike = [text for text, a, b in zip(texts, expected_ids, actual_ids, strict=True) if a == b]
    merged = _built_terms(vocab)
    return Comparison(
        documents=len(texts),
        same_ids=_count_equal(expected_ids, actual_ids),
        same_text=_count_equal(expected_texts, actual_texts),
        largest_logit_gap=max(gap for gap, _ in differences),
        divergence=max(0.0, *(divergence for _, divergence in differences)),
        dtype=str(model.dtype).removeprefix("torch."),
        embedding_gap=_embedding_gap(vocab.encoder, folder, alike[:_EMBEDDED_TEXTS]),
        recall=measure_recall(vocab, merged, export=exported) if merged else None,
    )


def _built_terms(vocab: SideVocab) -> list[Term]:
    """Return the active terms that rely on the pointer, which an export lacks."""
    terms = (
        term
        for loaded in vocab.registry.active.packs.values()
        for token_id, (term, _) in loaded.term_index.in_use.items()
        if loaded.is_built[token_id - loaded.ids.start]
    )
    return list(dict.fromkeys(terms))


def _embedding_gap(encoder: Any, folder: Path, texts: list[str]) -> float | None:
    # The library's other encoders give scores, or a vector for each token.
    if not texts or all(c.__name__ != "SentenceTransformer" for c in type(encoder).__mro__):
        return None
    exported = type(encoder)(str(folder), device=str(encoder.device), local_files_only=True)
    with evaluating(encoder):
        expected, actual = (
            model.encode(texts, convert_to_tensor=True, show_progress_bar=False).float()
            for model in (encoder, exported)
        )
    return float(((actual - expected).norm(dim=1) / expected.norm(dim=1)).max())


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
