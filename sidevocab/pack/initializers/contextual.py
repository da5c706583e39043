"""Initialisers that ask the model: a term starts at the tokens that it would put in a gap.

Each gives, for every term, a row of shape (width,) or None.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
from einops import rearrange, reduce
from torch import Tensor, nn

from sidevocab.model.architectures import start_token_id
from sidevocab.model.view import ModelView
from sidevocab.pack.initializers.sources import Sources
from sidevocab.terms import Term
from sidevocab.tokenization.matching import Trie, merge
from sidevocab.tokenization.tokens import END

_DEFINITION_TOKENS = 48
_CONTEXTS_PER_TERM = 4
_CONTEXT_TOKENS = 8  # On each side of a masked term. A causal model reads twice as far back.
_TOP_K = 16
_TOKENS_PER_BATCH = 1024
_TERMS_PER_CHUNK = 512
_DOCUMENTS_PER_CHUNK = 200


class Gap(NamedTuple):
    """The base ids on either side of a place where a term belongs."""

    before: list[int]
    after: list[int]


def definition(terms: Sequence[Term], sources: Sources) -> list[Tensor | None]:
    """Start each term at the tokens that the model takes its definition to define."""

    def encode(text: str) -> list[int]:
        return list(sources.base_encoder.bare.encode(text, add_special_tokens=False).ids)

    def gap(text: str) -> Gap:
        if sources.view.is_masked:
            return Gap([], encode(f": {text}")[:_DEFINITION_TOKENS])
        return Gap(encode(f"Definition: {text}")[:_DEFINITION_TOKENS] + encode("\nTerm:"), [])

    gaps = [[gap(term.definition)] if term.definition else [] for term in terms]
    return _predict_rows(gaps, sources.view)


def context(terms: Sequence[Term], sources: Sources) -> list[Tensor | None]:
    """Start each term at the tokens that the model expects in the first places where it occurs."""
    return _predict_rows(_find_gaps(terms, sources), sources.view)


def _find_gaps(terms: Sequence[Term], sources: Sources) -> list[list[Gap]]:
    """Return the contexts of each term's first few occurrences in the documents."""
    forms = [(index, form) for index, term in enumerate(terms) for form in term.forms]
    side_start = sources.view.side_start
    unknown_id = sources.base_encoder.unknown_id or 0
    trie = Trie.of(terms, side_start)
    if sources.view.is_masked:
        behind, ahead = _CONTEXT_TOKENS, _CONTEXT_TOKENS
    else:
        behind, ahead = 2 * _CONTEXT_TOKENS, 0

    gaps: list[list[Gap]] = [[] for _ in terms]
    for first in range(0, len(sources.documents), _DOCUMENTS_PER_CHUNK):
        documents = sources.documents[first : first + _DOCUMENTS_PER_CHUNK]
        stream = sources.base_encoder.spell(documents, unknown_characters=True).stream
        merged = merge(stream.symbols, stream.edges, [trie])
        symbols = stream.symbols.tolist()
        is_term = merged.ids >= side_start
        for side_id, start in zip(merged.ids[is_term], merged.starts[is_term], strict=True):
            index, form = forms[side_id - side_start]
            if len(gaps[index]) < _CONTEXTS_PER_TERM:
                stop = start + len(form)
                backwards = _until_end(symbols[max(0, start - behind) : start][::-1], unknown_id)
                after = _until_end(symbols[stop : stop + ahead], unknown_id)
                gaps[index].append(Gap(backwards[::-1], after))
    return gaps


def _until_end(symbols: list[int], unknown_id: int) -> list[int]:
    """Return base ids up to the end of the document. A negative symbol is an unknown character."""
    kept = symbols[: symbols.index(END)] if END in symbols else symbols
    return [symbol if symbol >= 0 else unknown_id for symbol in kept]


def _predict_rows(gaps: Sequence[Sequence[Gap]], view: ModelView) -> list[Tensor | None]:
    """For each term, mix the rows of the top tokens by their mean logit over all of its gaps."""
    rows: list[Tensor | None] = [None] * len(gaps)
    if not (view.is_causal or (view.is_masked and view.tokenizer.mask_token)):
        return rows
    with_gaps = [index for index, term_gaps in enumerate(gaps) if term_gaps]
    size = view.token_count
    special_ids = [token_id for token_id in view.tokenizer.all_special_ids if token_id < size]
    for first in range(0, len(with_gaps), _TERMS_PER_CHUNK):
        indices = with_gaps[first : first + _TERMS_PER_CHUNK]
        logits = _gap_logits([gap for index in indices for gap in gaps[index]], view)[:, :size]
        logits[:, special_ids] = -torch.inf
        by_term = logits.split([len(gaps[index]) for index in indices])
        for index, term_logits in zip(indices, by_term, strict=True):
            top = reduce(term_logits, "gaps ids -> ids", "mean").topk(min(_TOP_K, size))
            top_rows = view.embed(top.indices)
            rows[index] = top.values.softmax(0).to(top_rows) @ top_rows
    return rows


def _gap_logits(gaps: Sequence[Gap], view: ModelView) -> Tensor:
    """Return the logits for each gap: (gaps, ids)."""
    inputs, positions = _model_inputs(gaps, view)
    # Inputs of one length go together, so that none needs padding.
    by_length = defaultdict(list)
    for index, ids in enumerate(inputs):
        by_length[len(ids)].append(index)

    logits: dict[int, Tensor] = {}
    for length, indices in by_length.items():
        batch_size = max(1, _TOKENS_PER_BATCH // length)
        for first in range(0, len(indices), batch_size):
            batch = indices[first : first + batch_size]
            input_ids = torch.tensor([inputs[index] for index in batch])
            found = _logits_at(input_ids, [positions[index] for index in batch], view)
            logits.update(zip(batch, found, strict=True))
    return torch.stack([logits[index] for index in range(len(gaps))])


def _model_inputs(gaps: Sequence[Gap], view: ModelView) -> tuple[list[list[int]], list[int]]:
    """Return the input ids for each gap, and the position whose logits predict what fills it."""
    tokenizer = view.tokenizer
    if not view.is_masked:
        inputs = [[start_token_id(tokenizer), *gap.before] for gap in gaps]
        return inputs, [len(gap.before) for gap in gaps]
    mask_id = tokenizer.mask_token_id
    template = tokenizer.encode(tokenizer.mask_token)  # Such as [CLS] [MASK] [SEP].
    mask_at = template.index(mask_id)
    prefix, suffix = template[:mask_at], template[mask_at + 1 :]
    inputs = [[*prefix, *gap.before, mask_id, *gap.after, *suffix] for gap in gaps]
    return inputs, [len(prefix) + len(gap.before) for gap in gaps]


def _logits_at(ids: Tensor, positions: list[int], view: ModelView) -> Tensor:
    """Return the logits at one position of each row: (batch, length) -> (batch, ids).

    The head, which may be half of the work, is given those positions alone.
    """

    def pick_positions(head: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor]:
        states = args[0][range(len(positions)), positions]
        return (rearrange(states, "batch width -> batch 1 width"),)

    assert view.head is not None
    with view.head.register_forward_pre_hook(pick_positions):
        return view.run(ids).logits[:, 0].float()
