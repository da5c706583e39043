"""What a pack must pass before it ships."""

from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor

from sidevocab.evaluation.report import Check, Figure, TermReport
from sidevocab.host.view import SAMPLE_TEXT, ModelView, same_draws
from sidevocab.pack import Pack
from sidevocab.terms import has_unknown
from sidevocab.tokenization.tokenizer import PackTokenizer
from sidevocab.wrapper import SideVocab

_DOCUMENTS_AT_ONCE = 500
_MOST_ORDINARY_COST = 2.0
_FEWEST_NEAR = 0.9


def count_tokens(
    vocab: SideVocab, texts: Sequence[str]
) -> tuple[Counter[int], dict[str, Figure], Check]:
    """The uses of each id, the figures that follow from them, and the round trip."""
    tokenizer, backend = vocab.tokenizer, vocab.tokenizer.backend_tokenizer
    # These decode to the term, and may take a space or a whole unknown word's place.
    unlike_base = {
        i for i, (t, form) in backend.active[0].in_use.items() if t.control or has_unknown(form)
    }
    before, after, compared, broken = Counter[int](), Counter[int](), 0, 0
    for first in range(0, len(texts), _DOCUMENTS_AT_ONCE):
        part = list(texts[first : first + _DOCUMENTS_AT_ONCE])
        sides = (
            each(part, add_special_tokens=False, verbose=False).input_ids
            for each in (tokenizer.base_tokenizer, tokenizer)
        )
        for base_ids, ids in zip(*sides, strict=True):
            before.update(base_ids)
            after.update(ids)
            if unlike_base.isdisjoint(ids):
                is_same = tokenizer.decode(ids) == tokenizer.base_tokenizer.decode(base_ids)
            else:
                is_same = _loses_only_unknowns(tokenizer, base_ids, ids)
            compared, broken = compared + 1, broken + (not is_same)

    uses = {i: count for i, count in after.items() if i >= backend.side_start}
    figures = {"tokens": Figure.relative("Tokens", before.total(), after.total())}
    if uses:
        pieces = sum(len(backend.base_ids([i])) * count for i, count in uses.items())
        figures["per_term"] = Figure.plain("Tokens per term", pieces / sum(uses.values()), 1)
    unknown = tokenizer.unk_token_id
    figures["unknown"] = Figure.relative("Unknown tokens", before[unknown], after[unknown])
    detail = f"{compared - broken:,} of {compared:,} documents decode as the base's tokens do"
    return after, figures, Check(label="Round trip", passed=not broken, detail=detail)


def finite_rows(pack: Pack, view: ModelView) -> Check:
    """From the pack itself, since loading would refuse it."""
    rows = pack.rows(view)
    is_finite = torch.column_stack([rows.inputs, rows.outputs, rows.bias]).isfinite().all(1)
    detail = f"{int(is_finite.sum()):,} of {len(is_finite):,} ids"
    return Check(label="Finite rows", passed=bool(is_finite.all()), detail=detail)


@same_draws()
def probe(view: ModelView) -> Tensor:
    """The base logits for a text in base tokens."""
    ids = view.tokenizer.encode(SAMPLE_TEXT, verbose=False)[: view.context_length]
    logits: Tensor = view.run(torch.tensor([ids])).logits
    return logits[..., : view.head_rows]


def base_unchanged(plain: Tensor, wrapped: Tensor) -> Check:
    detail = f"with the pack, base logits differ by {float((plain - wrapped).abs().max()):g}"
    return Check(label="Base unchanged", passed=torch.equal(plain, wrapped), detail=detail)


def ordinary_cost(figure: Figure | None, *, is_written: bool) -> Check:
    label = f"Ordinary text within {_MOST_ORDINARY_COST:g}%"
    if figure is None or figure.change is None:
        return Check(label=label, passed=None, detail="give such text with --ordinary")
    detail = figure.remark + ", on text that the base wrote" * is_written
    return Check(label=label, passed=figure.change <= _MOST_ORDINARY_COST, detail=detail)


def near_related_words(terms: Sequence[TermReport]) -> Check:
    verdicts = [term.is_near_related for term in terms if term.is_near_related is not None]
    return Check(
        label="Terms near related words",
        passed=sum(verdicts) >= _FEWEST_NEAR * len(verdicts) if verdicts else None,
        detail=f"{sum(verdicts):,} of {len(verdicts):,}",
    )


def _loses_only_unknowns(tokenizer: PackTokenizer, base_ids: list[int], ids: list[int]) -> bool:
    """Whether all that the base knows of a text is still there, in order."""
    known = [token_id for token_id in base_ids if token_id != tokenizer.unk_token_id]
    plain = tokenizer.backend_tokenizer.base_encoder.normalized
    characters = iter(plain(tokenizer.decode(ids)))
    return all(c in characters for c in plain(tokenizer.decode(known)) if c != " ")
