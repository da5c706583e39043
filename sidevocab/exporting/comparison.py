"""How far what was exported, loaded again, is from the wrapped model."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor
from transformers import AutoTokenizer

from sidevocab.host.view import ModelView
from sidevocab.runtime.router import MASKED
from sidevocab.wrapper import SideVocab

_EQUAL_LOGITS = 1e-4
_MOST_DIVERGENCE = 0.01
_FEWEST_SAME_IDS = 0.99


@dataclass(frozen=True)
class Comparison:
    documents: int
    same_ids: int
    same_text: int
    """How many of the documents decode alike, from the wrapped model's ids."""
    largest_logit_gap: float
    divergence: float
    """The mean Kullback-Leibler divergence from the wrapped model, in nats a token, on the
    kind of text where it is largest."""
    dtype: str

    @classmethod
    def of(
        cls,
        folder: Path,
        vocab: SideVocab,
        documents: Sequence[str],
        samples: Sequence[Sequence[Tensor]],
    ) -> "Comparison":
        """`samples` has some ids for each kind of text."""
        tokenizer = AutoTokenizer.from_pretrained(folder)
        ours, theirs = (
            each(list(documents), verbose=False).input_ids for each in (vocab.tokenizer, tokenizer)
        )
        texts = (each.batch_decode(ours) for each in (vocab.tokenizer, tokenizer))
        model = type(vocab.model).from_pretrained(folder, dtype=vocab.model.dtype)
        views = (
            ModelView(vocab.model, vocab.tokenizer),
            ModelView(model.to(vocab.model.device), tokenizer),
        )
        gaps, divergences = zip(*(_differences(*views, sample) for sample in samples), strict=True)
        return cls(
            documents=len(documents),
            dtype=str(model.dtype).removeprefix("torch."),
            same_ids=sum(a == b for a, b in zip(ours, theirs, strict=True)),
            same_text=sum(a == b for a, b in zip(*texts, strict=True)),
            largest_logit_gap=max(gaps),
            divergence=max(0.0, *divergences),
        )

    @property
    def is_exact(self) -> bool:
        is_same = self.same_ids == self.same_text == self.documents
        return is_same and self.largest_logit_gap <= _EQUAL_LOGITS

    @property
    def is_close(self) -> bool:
        return self._tokenizes_alike and self.divergence <= _MOST_DIVERGENCE

    @property
    def advice(self) -> str:
        if self._tokenizes_alike and self.dtype != "float32":
            return "Rounding may be the cause. Load the base with dtype=torch.float32."
        if self._tokenizes_alike:
            return "Give more text of the domain to fit it on, or serve the pack with sidevocab."
        return "A plain tokenizer can't follow this pack on this base. Serve it with sidevocab."

    @property
    def _tokenizes_alike(self) -> bool:
        return min(self.same_ids, self.same_text) >= _FEWEST_SAME_IDS * self.documents

    def __str__(self) -> str:
        return (
            f"the same ids on {self.same_ids:,} and the same text on {self.same_text:,} of "
            f"{self.documents:,} documents, logits within {self.largest_logit_gap:.2g}, and a mean "
            f"KL divergence of {self.divergence:.2g} in {self.dtype}"
        )


def _differences(
    wrapped: ModelView, plain: ModelView, sample: Sequence[Tensor]
) -> tuple[float, float]:
    """The largest gap in a logit, and the mean divergence."""
    gaps, divergences = [], []
    for ids in sample:
        expected, actual = (view.run(ids[None])[0][0].double() for view in (wrapped, plain))
        gaps.append(float((actual - expected)[expected > MASKED / 2].abs().max()))
        odds, other = expected.log_softmax(-1), actual.log_softmax(-1)
        divergences.append((odds.exp() * (odds - other)).sum(-1))
    return max(gaps), float(torch.cat(divergences).mean())
