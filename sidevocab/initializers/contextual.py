"""Starts that the model itself suggests: the rows of the tokens that it would put in a gap."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from sidevocab.host.view import ModelView, start_token_id
from sidevocab.initializers.sources import Sources
from sidevocab.terms import Term
from sidevocab.tokenization.stream import END
from sidevocab.tokenization.trie import Trie, merge

_DEFINITION_TOKENS = 48
_CONTEXTS = 4
_REACH = 8  # In tokens, on each side of a masked term. A causal model reads twice as far back.
_GUESSES = 16
_TOKENS_AT_ONCE = 1024
_TERMS_AT_ONCE = 512
_DOCUMENTS_AT_ONCE = 200


class Gap(NamedTuple):
    before: list[int]
    after: list[int]


def definition(terms: Sequence[Term], sources: Sources) -> list[Tensor | None]:
    """What the model takes a definition to define."""

    def encode(text: str) -> list[int]:
        return list(sources.base_encoder.bare.encode(text, add_special_tokens=False).ids)

    def gap(text: str) -> Gap:
        if sources.view.is_masked:
            return Gap([], encode(f": {text}")[:_DEFINITION_TOKENS])
        return Gap(encode(f"Definition: {text}")[:_DEFINITION_TOKENS] + encode("\nTerm:"), [])

    return _filled([[gap(t.definition)] if t.definition else [] for t in terms], sources.view)


def context(terms: Sequence[Term], sources: Sources) -> list[Tensor | None]:
    """What the model expects in the first few places where the term occurs."""
    forms = [(index, form) for index, term in enumerate(terms) for form in term.forms]
    start, unknown = sources.view.side_start, sources.base_encoder.unknown_id
    trie = Trie.of(terms, start)
    back, ahead = (_REACH, _REACH) if sources.view.is_masked else (2 * _REACH, 0)
    gaps: list[list[Gap]] = [[] for _ in terms]
    for first in range(0, len(sources.documents), _DOCUMENTS_AT_ONCE):
        documents = sources.documents[first : first + _DOCUMENTS_AT_ONCE]
        stream = sources.base_encoder.spell(documents, unknown_characters=True).stream
        merged, symbols = merge(stream.symbols, stream.edges, [trie]), stream.symbols.tolist()
        is_term = merged.ids >= start
        for token_id, at in zip(merged.ids[is_term], merged.starts[is_term], strict=True):
            index, form = forms[token_id - start]
            if len(gaps[index]) < _CONTEXTS:
                before = _until_end(symbols[max(0, at - back) : at][::-1], unknown)[::-1]
                after = _until_end(symbols[at + len(form) : at + len(form) + ahead], unknown)
                gaps[index].append(Gap(before, after))
    return _filled(gaps, sources.view)


def _until_end(symbols: list[int], unknown: int | None) -> list[int]:
    kept = symbols[: symbols.index(END)] if END in symbols else symbols
    return [symbol if symbol >= 0 else unknown or 0 for symbol in kept]


def _filled(gaps: Sequence[Sequence[Gap]], view: ModelView) -> list[Tensor | None]:
    """For each term, a mix of the tokens that suit all of its gaps at once."""
    rows: list[Tensor | None] = [None] * len(gaps)
    if not (view.is_causal or (view.is_masked and view.tokenizer.mask_token)):
        return rows
    wanted = [index for index, own in enumerate(gaps) if own]
    size = view.token_count
    special = [token_id for token_id in view.tokenizer.all_special_ids if token_id < size]
    for first in range(0, len(wanted), _TERMS_AT_ONCE):
        indices = wanted[first : first + _TERMS_AT_ONCE]
        logits = _logits([gap for index in indices for gap in gaps[index]], view)[:, :size]
        logits[:, special] = -torch.inf
        for index, own in zip(indices, logits.split([len(gaps[i]) for i in indices]), strict=True):
            best = own.mean(0).topk(min(_GUESSES, size))
            guesses = view.embed(best.indices)
            rows[index] = best.values.softmax(0).to(guesses) @ guesses
    return rows


def _logits(gaps: Sequence[Gap], view: ModelView) -> Tensor:
    """(gaps, ids). Inputs of one length go together, so that none needs padding."""
    tokenizer = view.tokenizer
    if view.is_masked:
        frame = tokenizer.encode(tokenizer.mask_token)
        at = frame.index(tokenizer.mask_token_id)
        places = [at + len(gap.before) for gap in gaps]
        inputs = [[*frame[:at], *g.before, frame[at], *g.after, *frame[at + 1 :]] for g in gaps]
    else:
        inputs = [[start_token_id(tokenizer), *gap.before] for gap in gaps]
        places = [len(gap.before) for gap in gaps]
    by_length, logits = defaultdict(list), dict[int, Tensor]()
    for index, ids in enumerate(inputs):
        by_length[len(ids)].append(index)
    for length, indices in by_length.items():
        for part in torch.tensor(indices).split(max(1, _TOKENS_AT_ONCE // length)):
            batch = part.tolist()
            found = _logits_at(
                torch.tensor([inputs[i] for i in batch]), [places[i] for i in batch], view
            )
            logits |= dict(zip(batch, found, strict=True))
    return torch.stack([logits[index] for index in range(len(gaps))])


def _logits_at(ids: Tensor, places: list[int], view: ModelView) -> Tensor:
    """The head, which may be half of the work, is given one position of each row."""

    def pick(head: nn.Module, args: tuple[Any, ...]) -> tuple[Tensor]:
        return (args[0][range(len(places)), places][:, None],)

    assert view.head is not None
    with view.head.register_forward_pre_hook(pick):
        return view.run(ids).logits[:, 0].float()
