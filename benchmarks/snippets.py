"""Real text around terms, and how well a model that reads them predicts their neighbours."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from scoring import encode, read_lines
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel, PreTrainedTokenizerBase

import sidevocab
from sidevocab import Pack, SideVocab, Term
from sidevocab.model.architectures import start_token_id
from sidevocab.model.view import ModelView

_REACH = 9
_BATCH = 32


class Snippet(NamedTuple):
    """Base ids before and after a term."""

    before: list[int]
    term: str
    after: list[int]


def read_glossary(path: Path) -> list[Term]:
    """Read any term list, or the defined terms of an OBO file with their synonyms."""
    if path.suffix != ".obo":
        return sidevocab.read_terms(path)
    terms = []
    for stanza in "\n".join(read_lines(path)).split("[Term]")[1:]:
        name, definition = (
            re.search(r"^name: (.+)", stanza, re.M),
            re.search('^def: "(.+)" \\[', stanza, re.M),
        )
        if definition and "is_obsolete: true" not in stanza:
            synonyms = re.findall('^synonym: "(.+?)"', stanza, re.M)
            terms.append(Term(name[1], definition=definition[1], similar=synonyms))
    return terms


def find_snippets(
    tokenizer: PreTrainedTokenizerBase, lines: Sequence[str], per_term: int
) -> list[Snippet]:
    """Find up to `per_term` uses of each term of a pack's tokenizer, between two known tokens."""
    backend, counts, found = tokenizer.backend_tokenizer, Counter(), []
    for ids in (encode(tokenizer, line) for line in lines):
        for at in range(1, len(ids) - 1):
            if (
                ids[at] >= backend.side_start
                and counts[term := backend.entry(ids[at])[0].text] < per_term
            ):
                before = backend.base_ids(ids[max(0, at - _REACH) : at])[-_REACH:]
                after = backend.base_ids(ids[at + 1 : at + 1 + _REACH])[:_REACH]
                if tokenizer.unk_token_id not in (before[-1], after[0]):
                    counts[term] += 1
                    found.append(Snippet(before, term, after))
    return found


@torch.no_grad()
def neighbours_nats(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    snippets: Sequence[Snippet],
    pack: Pack | None = None,
) -> list[float]:
    """Return each snippet's mean loss among base tokens.

    It is on the term's two masked neighbours, or for a causal model on the tokens after it.
    """
    vocab = sidevocab.wrap(model, tokenizer)
    if pack:
        vocab.load(pack, read_only=True)
    score, losses = _masked if ModelView(model, tokenizer).is_masked else _causal, []
    for first in range(0, len(snippets), _BATCH):
        batch = snippets[first : first + _BATCH]
        losses += score(
            vocab, batch, [encode(vocab.tokenizer, f" {snippet.term}") for snippet in batch]
        )
    vocab.unwrap()
    return losses


def _masked(vocab: SideVocab, batch: Sequence[Snippet], terms: list[list[int]]) -> list[float]:
    tokenizer = vocab.tokenizer
    mask, (start, end) = tokenizer.mask_token_id, tokenizer.encode("")
    rows = [
        [start, *snippet.before[:-1], mask, *term, mask, *snippet.after[1:], end]
        for snippet, term in zip(batch, terms, strict=True)
    ]
    inputs = tokenizer.pad({"input_ids": rows}, return_tensors="pt").to(vocab.model.device)
    answers = torch.tensor([(snippet.before[-1], snippet.after[0]) for snippet in batch]).flatten()
    logits = vocab.model(**inputs).logits[inputs.input_ids == mask].float().cpu()
    return cross_entropy(logits, answers, reduction="none").view(-1, 2).mean(1).tolist()


def _causal(vocab: SideVocab, batch: Sequence[Snippet], terms: list[list[int]]) -> list[float]:
    start = start_token_id(vocab.tokenizer)
    rows = [
        [start, *snippet.before, *term, *snippet.after]
        for snippet, term in zip(batch, terms, strict=True)
    ]
    ids = pad_sequence(list(map(torch.tensor, rows)), batch_first=True).to(vocab.model.device)
    losses = cross_entropy(vocab.model(ids).logits[:, :-1].mT.float(), ids[:, 1:], reduction="none")
    return [
        float(own[: len(row) - 1][-len(snippet.after) :].mean())
        for own, row, snippet in zip(losses, rows, batch, strict=True)
    ]
