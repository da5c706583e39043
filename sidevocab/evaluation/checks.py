"""The checks that a pack must pass before it ships."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import einops
import torch
from torch import Tensor

from sidevocab.evaluation.report import Check, TermReport
from sidevocab.model.view import SAMPLE_TEXT, ModelView, same_draws
from sidevocab.pack import Pack
from sidevocab.terms import has_unknown
from sidevocab.tokenization.tokenizer import PackTokenizer

_BATCH_SIZE = 500
_MIN_SHARE_NEAR_RELATED = 0.9


class RoundTrip(NamedTuple):
    """What came of encoding and decoding the documents, with the base's tokenizer and the pack's.

    Attributes:
        check: Whether each document decoded alike.
        base_counts: How often each id occurs in the base's encodings.
        pack_counts: How often each id occurs in the pack's.
    """

    check: Check
    base_counts: Counter[int]
    pack_counts: Counter[int]


def round_trip(tokenizer: PackTokenizer, texts: Sequence[str]) -> RoundTrip:
    """Check that each text decodes as its base tokens do, and count the ids in the same pass."""
    base_tokenizer = tokenizer.base_tokenizer
    # These decode to the term as listed, and may take a space's or a whole unknown word's place.
    literal_ids = {
        token_id
        for token_id, (term, form) in tokenizer.backend_tokenizer.active[0].in_use.items()
        if term.is_added_token or has_unknown(form)
    }
    base_counts: Counter[int] = Counter()
    pack_counts: Counter[int] = Counter()
    intact = 0
    for start in range(0, len(texts), _BATCH_SIZE):
        batch = list(texts[start : start + _BATCH_SIZE])
        base_rows = base_tokenizer(batch, add_special_tokens=False, verbose=False).input_ids
        pack_rows = tokenizer(batch, add_special_tokens=False, verbose=False).input_ids
        for base_ids, pack_ids in zip(base_rows, pack_rows, strict=True):
            base_counts.update(base_ids)
            pack_counts.update(pack_ids)
            if literal_ids.isdisjoint(pack_ids):
                intact += tokenizer.decode(pack_ids) == base_tokenizer.decode(base_ids)
            else:
                intact += _keeps_known_text(tokenizer, base_ids, pack_ids)

    detail = f"{intact:,} of {len(texts):,} documents decode as the base's tokens do"
    check = Check(label="Round trip", passed=intact == len(texts), detail=detail)
    return RoundTrip(check, base_counts, pack_counts)


def _keeps_known_text(tokenizer: PackTokenizer, base_ids: list[int], pack_ids: list[int]) -> bool:
    """Return whether the characters that the base knows are a subsequence of the pack's text."""
    normalize = tokenizer.backend_tokenizer.base_encoder.normalized
    known_ids = [token_id for token_id in base_ids if token_id != tokenizer.unk_token_id]
    known_text = normalize(tokenizer.decode(known_ids)).replace(" ", "")
    remaining = iter(normalize(tokenizer.decode(pack_ids)))
    return all(character in remaining for character in known_text)  # `in` consumes the iterator.


def finite_rows(pack: Pack, view: ModelView) -> Check:
    """Check for NaN and infinity in the pack itself, since loading would refuse it."""
    rows = pack.rows(view)
    values, _ = einops.pack([rows.inputs, rows.outputs, rows.bias], "ids *")
    is_finite = values.isfinite().all(1)
    detail = f"{int(is_finite.sum()):,} of {len(is_finite):,} ids"
    return Check(label="Finite rows", passed=bool(is_finite.all()), detail=detail)


@same_draws()
def sample_logits(view: ModelView, pack: Pack) -> Tensor:
    """Return the base's logit columns for a fixed text in base tokens: (1, length, columns).

    A model without a head gives its hidden states. Base tokens that the pack has side rows for are
    left out of both the text and the columns.
    """
    listed = {term.base_id for term in pack.terms}
    ids = view.tokenizer.encode(SAMPLE_TEXT, verbose=False)[: view.context_length]
    output: Tensor = view.run(torch.tensor([[i for i in ids if i not in listed]]))[0]
    columns = [column for column in range(view.head_rows) if column not in listed]
    return output[..., columns] if view.head else output


def base_unchanged(plain: Tensor, wrapped: Tensor) -> Check:
    """Check that `sample_logits` gave the same bits without the pack and with it."""
    largest_gap = float((plain - wrapped).abs().max())
    detail = f"with the pack, base logits differ by {largest_gap:g}"
    return Check(label="Base unchanged", passed=torch.equal(plain, wrapped), detail=detail)


def near_related_words(terms: Sequence[TermReport]) -> list[Check]:
    """Check that most terms lie near their related words, if any has some."""
    is_near = [term.is_near_related for term in terms if term.is_near_related is not None]
    passed = sum(is_near) >= _MIN_SHARE_NEAR_RELATED * len(is_near)
    detail = f"{sum(is_near):,} of {len(is_near):,}"
    return (
        [Check(label="Terms near related words", passed=passed, detail=detail)] if is_near else []
    )
