"""Choosing the abbreviations of a corpus that are worth teaching to a causal model."""

import math
from collections.abc import Sequence

import torch

from sidevocab.building.mining.candidates import unambiguous_full_forms, without_rare_forms
from sidevocab.building.teacher import FrozenModel
from sidevocab.evaluation.inference import batch_by_length
from sidevocab.readers.sources import find_sources
from sidevocab.terms import Term
from sidevocab.tokenization.base_encoder import BaseEncoder

_MAX_ABBREVIATIONS = 1000
_KNOWN_PROBABILITY = 0.2
_BATCH_TOKENS = 1024


@torch.no_grad()
def unknown_abbreviations(documents: Sequence[str], frozen: FrozenModel) -> list[Term]:
    """Return the abbreviations that `documents` spell out in one sense, and the base can't.

    Both forms must recur across sources, as a mined term must. An abbreviation that is one base
    token, such as "US" or "OR", has a common sense of its own, and is left alone.
    """
    encoder, divisions = BaseEncoder(frozen.view.tokenizer), find_sources(documents)
    found = without_rare_forms(unambiguous_full_forms(documents), documents, divisions)
    found_again = without_rare_forms({short: short for short in found}, documents, divisions)
    shorts = [short for short in found_again if len(encoder.known_ids(short)) > 1]
    # The plural is matched with the singular.
    shorts = [s for s in shorts if not (s.endswith("s") and s[:-1] in found)][:_MAX_ABBREVIATIONS]

    texts = []
    for short in shorts:
        question = encoder.bare.encode(f"{short} stands for").ids
        for form in dict.fromkeys([found[short], found[short].title()]):
            answer = encoder.bare.encode(f"a {form}").ids[len(encoder.bare.encode("a")) :]
            texts.append((torch.tensor(question + answer), len(answer), short))
    known = set()
    for batch in batch_by_length(texts, lambda text: len(text[0]), _BATCH_TOKENS):
        rows = [ids for ids, _, _ in batch]
        nlls = frozen.head.nll(frozen.states_before(rows).final, torch.cat(rows))
        for (_, length, short), nll in zip(batch, nlls.split(list(map(len, rows))), strict=True):
            if nll[-length:].sum() < -math.log(_KNOWN_PROBABILITY):
                known.add(short)
    return [Term(short, full_form=found[short]) for short in shorts if short not in known]
