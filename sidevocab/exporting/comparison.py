"""Comparing an export, loaded again from its folder, with the wrapped model on sample texts."""

import math
import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from operator import eq
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoTokenizer

from sidevocab.distributed import Distributed
from sidevocab.evaluation.fidelity import measure_recall
from sidevocab.evaluation.synthetic import TEXT_TOKENS, sample_for_terms, sample_out_of_domain
from sidevocab.model.router import MASKED
from sidevocab.model.view import SAMPLE_TEXT, ModelView, evaluating
from sidevocab.pack.manifest import MIN_RECALL_RATIO, Rate
from sidevocab.readers.corpus import cut, sample_documents
from sidevocab.readers.documents import Documents
from sidevocab.terms import Term, starts_unspaced
from sidevocab.tokenization.tokenizer import PackTokenizer
from sidevocab.wrapper import SideVocab

_MAX_EXACT_LOGIT_GAP = 1e-4
_MAX_DIVERGENCE = 0.01
_MIN_SHARE_SAME = 0.99
_EMBEDDED_TEXTS = 32

_PASSAGE_COUNT = 500
_ADDED_TOKEN_PASSAGES = _CHAT_PASSAGES = 50
_PASSAGE_BYTES = 1000
_WINDOW_TOKENS = 128
_COMPARED_WINDOWS = 8

_SYNTHETIC_TOKENS_PER_DIMENSION = 3
_MIN_FITTING_TEXTS = 32
_CHAT_QUESTION_CHARACTERS = 100

_TERMS_PER_TEMPLATE_PASSAGE = 12
_SPACED_TEMPLATES = " {} ", " {} ", " {}, ", " {}. ", " ({}) ", "\n{} "
_UNSPACED_TEMPLATES = "{}", "{}，", "的{}。"
_ADDED_TOKEN_TEMPLATES = "{}", " {}", "{} ", " {} ", "\n\n{}\n"


@dataclass(frozen=True)
class Comparison:
    """How an export differs from the wrapped model. `str()` gives it in a line.

    Attributes:
        documents: How many passages both tokenizers were compared on.
        same_ids: How many of them both encode to the same ids.
        same_text: How many both decode to the same text, from the pack's ids.
        largest_logit_gap: The largest absolute difference in a logit that the pack doesn't mask.
        divergence: The mean KL divergence from the wrapped model, in nats per token, on the kind of
            text where it is largest.
        dtype: The export's dtype, such as "float32".
        embedding_gap: For a sentence encoder, the largest distance between what the two `encode`
            methods return, relative to the norm of the wrapped model's. Otherwise it is None.
        recall: How often the export and the base each reproduce a term that a causal build merged,
            in free generation. It is None if there is no such term.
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
        """Whether it recalls under three quarters as many merged terms as the base does."""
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
        return self._outputs_match and not self.loses_terms

    @property
    def advice(self) -> str:
        """What to do about an export that isn't close."""
        if self._outputs_match:
            return (
                "An export lacks the copy mechanism that merged terms rely on. Serve the pack with "
                "sidevocab, or export it anyway with --allow-lost-terms (allow_lost_terms=True)."
            )
        if not self._ids_match:
            return "A plain tokenizer can't reproduce this pack's ids. Serve it with sidevocab."
        if self.dtype != "float32":
            return (
                "Rounding may be the cause. Load the base with --dtype float32 (dtype='float32')."
            )
        return "Give more text of the domain to fit it on, or serve the pack with sidevocab."

    @property
    def _outputs_match(self) -> bool:
        difference = max(self.divergence, self.embedding_gap or 0)
        return self._ids_match and difference <= _MAX_DIVERGENCE

    @property
    def _ids_match(self) -> bool:
        return min(self.same_ids, self.same_text) >= _MIN_SHARE_SAME * self.documents

    def __str__(self) -> str:
        gap = "" if self.embedding_gap is None else f" embeddings within {self.embedding_gap:.2g},"
        recall = f". In free generation it reproduces terms in {self.recall}" if self.recall else ""
        return (
            f"the same ids on {self.same_ids:,} and the same text on {self.same_text:,} of "
            f"{self.documents:,} documents, logits within {self.largest_logit_gap:.2g},{gap} and a "
            f"mean KL divergence of {self.divergence:.2g} in {self.dtype}{recall}"
        )


@dataclass(frozen=True)
class Samples:
    """The texts that an export is fitted and compared on.

    Attributes:
        passages: For comparing the tokenizers.
        by_kind: For the logits, a list for each kind of text. The first few of each are compared
            on, and are held out from fitting the head.
        max_length: How many tokens of each of those are used.
    """

    passages: list[str]
    by_kind: list[list[str]]
    max_length: int

    @classmethod
    def of(
        cls, base: ModelView, terms: Sequence[Term], documents: Documents | None, *, progress: bool
    ) -> "Samples":
        """Sample `documents`, and add synthetic text where they are too few."""
        given = [] if documents is None else _sample_passages(documents)
        passages = given or _template_passages(terms)
        if added := [term for term in terms if term.is_added_token]:  # A corpus may lack them.
            passages = passages + _template_passages(added)[:_ADDED_TOKEN_PASSAGES]
        if base.tokenizer.chat_template:  # Text beside special tokens is spaced in its own way.
            chats = [[{"role": "user", "content": text}] for text in passages[:_CHAT_PASSAGES]]
            passages = passages + base.tokenizer.apply_chat_template(chats, tokenize=False)

        if base.is_causal and base.head_bias is None:
            by_kind = _texts_for_fitting(base, terms, given, progress)
        else:
            by_kind = [given + _template_passages(terms)]
        return cls(passages, by_kind, min(_WINDOW_TOKENS, base.context_length or _WINDOW_TOKENS))

    def windows_to_fit(self, tokenizer: PackTokenizer) -> Iterator[Tensor]:
        """Yield the ids (length,) of the texts that aren't held out, taking the kinds in turn."""
        rounds = zip_longest(*(texts[_COMPARED_WINDOWS:] for texts in self.by_kind))
        return self._encode(tokenizer, (text for texts in rounds for text in texts if text))

    def windows_to_compare(self, tokenizer: PackTokenizer) -> list[Iterator[Tensor]]:
        """Return for each kind the ids (length,) of its held-out texts."""
        return [self._encode(tokenizer, texts[:_COMPARED_WINDOWS]) for texts in self.by_kind]

    def _encode(self, tokenizer: PackTokenizer, texts: Iterable[str]) -> Iterator[Tensor]:
        for text in texts:
            yield torch.tensor(tokenizer.encode(text, truncation=True, max_length=self.max_length))


def compare_export(folder: Path, vocab: SideVocab, samples: Samples) -> Comparison:
    """Load the export in `folder` as a user would, and compare it with `vocab`'s active packs."""
    tokenizer, texts = AutoTokenizer.from_pretrained(folder), samples.passages
    expected_ids = vocab.tokenizer(texts, verbose=False).input_ids
    actual_ids = tokenizer(texts, verbose=False).input_ids
    expected_texts = vocab.tokenizer.batch_decode(expected_ids)
    actual_texts = tokenizer.batch_decode(expected_ids)

    model = type(vocab.model).from_pretrained(folder, dtype=vocab.model.dtype)
    wrapped = ModelView(vocab.model, vocab.tokenizer)
    exported = ModelView(model.to(vocab.model.device), tokenizer)
    window_sets = samples.windows_to_compare(vocab.tokenizer)
    differences = [_compare_logits(wrapped, exported, windows) for windows in window_sets]
    alike = [text for text, a, b in zip(texts, expected_ids, actual_ids, strict=True) if a == b]
    merged = _built_terms(vocab)
    return Comparison(
        documents=len(texts),
        same_ids=sum(map(eq, expected_ids, actual_ids)),
        same_text=sum(map(eq, expected_texts, actual_texts)),
        largest_logit_gap=max(gap for gap, _ in differences),
        divergence=max(0.0, *(divergence for _, divergence in differences)),
        dtype=str(model.dtype).removeprefix("torch."),
        embedding_gap=_embedding_gap(vocab.encoder, folder, alike[:_EMBEDDED_TEXTS]),
        recall=measure_recall(vocab, merged, export=exported) if merged else None,
    )


def _built_terms(vocab: SideVocab) -> list[Term]:
    """Return the active terms that rely on the copy mechanism, which an export lacks."""
    terms = (
        term
        for loaded in vocab.registry.active.packs.values()
        for token_id, (term, _) in loaded.term_index.in_use.items()
        if loaded.is_built[token_id - loaded.ids.start]
    )
    return list(dict.fromkeys(terms))


def _embedding_gap(encoder: Any, folder: Path, texts: list[str]) -> float | None:
    """Return `Comparison.embedding_gap`, without importing sentence-transformers."""
    # The library's other encoders give scores, or a vector for each token.
    if not texts or all(c.__name__ != "SentenceTransformer" for c in type(encoder).__mro__):
        return None
    exported = type(encoder)(str(folder), device=str(encoder.device), local_files_only=True)
    with evaluating(encoder):
        expected, actual = (
            model.encode(texts, convert_to_tensor=True, show_progress_bar=False).float()
            for model in (encoder, exported)
        )
    return _nan_as_inf(((actual - expected).norm(dim=1) / expected.norm(dim=1)).max())


def _compare_logits(
    wrapped: ModelView, exported: ModelView, windows: Iterable[Tensor]
) -> tuple[float, float]:
    """Return the largest gap in a logit, and the mean KL divergence."""
    gaps, divergences = [], []
    for ids in windows:
        expected, actual = _first_output(wrapped, ids), _first_output(exported, ids)
        is_unmasked = ~(expected <= MASKED / 2)  # True for NaN.
        gaps.append(_nan_as_inf((actual - expected)[is_unmasked].abs().max()))
        log_p, log_q = expected.log_softmax(-1), actual.log_softmax(-1)
        divergences.append((log_p.exp() * (log_p - log_q)).where(is_unmasked, 0).sum(-1))
    return max(gaps), _nan_as_inf(torch.cat(divergences).mean())


def _nan_as_inf(difference: Tensor) -> float:
    """Return a difference as a number. Python's `max` would skip a NaN, which would then pass."""
    return math.inf if difference.isnan() else float(difference)


def _first_output(view: ModelView, ids: Tensor) -> Tensor:
    """Return the logits, or without a head the hidden states: (length, size)."""
    output: Tensor = view.run(ids[None])[0]
    return output[0].cpu().double()  # MPS has no float64.


def _sample_passages(documents: Documents) -> list[str]:
    passages = [
        passage
        for document in sample_documents(documents)
        for passage in cut(document, _PASSAGE_BYTES)
    ]
    return random.Random(0).sample(passages, min(_PASSAGE_COUNT, len(passages)))


def _template_passages(terms: Sequence[Term]) -> list[str]:
    """Put random terms in prose: at the start, between spaces, beside punctuation and unspaced."""
    rng = random.Random(0)
    filler_words = SAMPLE_TEXT.split()

    def phrase() -> str:
        chosen = rng.choice(terms)
        term = chosen.text
        start = rng.randrange(len(filler_words))
        template = " {} "
        if chosen.cuts:
            template = "{}" if term.isspace() else rng.choice(_ADDED_TOKEN_TEMPLATES)
        elif not chosen.control and term[0].isalnum() and term[-1].isalnum():
            templates = _UNSPACED_TEMPLATES if starts_unspaced(term) else _SPACED_TEMPLATES
            template = rng.choice(templates)
        return template.format(term) + " ".join(filler_words[start : start + rng.randint(1, 6)])

    return [
        "".join(phrase() for _ in range(_TERMS_PER_TEMPLATE_PASSAGE)).strip()
        for _ in range(_PASSAGE_COUNT)
    ]


def _texts_for_fitting(
    base: ModelView, terms: Sequence[Term], passages: list[str], progress: bool
) -> list[list[str]]:
    """Return in-domain text, out-of-domain text and any chats, for a causal head without a bias.

    The side biases are fitted into its weights, and that must hold on every kind of input. Template
    passages are too uniform to test it, so the base generates what wasn't given.
    """
    tokens = _SYNTHETIC_TOKENS_PER_DIMENSION * base.head_width
    in_domain = list(passages)
    if len(in_domain) < _MIN_FITTING_TEXTS:
        in_domain += sample_for_terms(terms, base, tokens, 0, Distributed(), show=progress)
    count = max(_MIN_FITTING_TEXTS, tokens // TEXT_TOKENS)
    out_of_domain = sample_out_of_domain(base, in_domain, count, show=progress)
    if base.tokenizer.chat_template is None:
        return [in_domain, out_of_domain]

    chats = [
        [
            {"role": "user", "content": question[:_CHAT_QUESTION_CHARACTERS]},
            {"role": "assistant", "content": answer},
        ]
        for question, answer in zip(in_domain, reversed(out_of_domain), strict=False)
    ]
    return [in_domain, out_of_domain, base.tokenizer.apply_chat_template(chats, tokenize=False)]
