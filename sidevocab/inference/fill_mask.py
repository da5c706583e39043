"""What a wrapped masked model would put in place of a mask: a base token, or a whole term."""

import re
from collections import defaultdict
from typing import NamedTuple

import torch

from sidevocab.errors import SideVocabError
from sidevocab.host.view import ModelView
from sidevocab.wrapper import SideVocab

_ANY_MASK = re.compile(r"\[MASK\]|<mask>", re.IGNORECASE)


class Guess(NamedTuple):
    text: str
    is_term: bool
    probability: float


def fill_masks(
    vocab: SideVocab, text: str, top: int = 5, *, terms_only: bool = False
) -> list[list[Guess]]:
    """The likeliest guesses for each mask. `[MASK]` and `<mask>` both work with any base."""
    view, tokenizer = ModelView(vocab.model, vocab.tokenizer), vocab.tokenizer
    if not view.is_masked or tokenizer.mask_token is None:
        raise SideVocabError("This pack's base isn't a masked language model. Use generate.")
    ids = torch.tensor(tokenizer.encode(_ANY_MASK.sub(tokenizer.mask_token, text), verbose=False))
    if tokenizer.mask_token_id not in ids:
        raise SideVocabError(f"The text has no mask. Put {tokenizer.mask_token} where a word goes.")
    if len(ids) > (limit := min(tokenizer.model_max_length, view.context_length or len(ids))):
        raise SideVocabError(
            f"The text's {len(ids):,} tokens exceed the model's context of {limit:,}. Shorten it."
        )
    odds = view.run(ids[None]).logits[0, ids == tokenizer.mask_token_id].float().softmax(-1)
    backend = tokenizer.backend_tokenizer

    guesses = []
    for row in odds.cpu():
        shares: dict[tuple[str, bool], float] = defaultdict(float)
        for term_index in backend.active:
            for token_id, (term, _) in term_index.in_use.items():
                shares[term.text, True] += float(row[token_id])
        base_odds = row[: 0 if terms_only else len(view.tokenizer)]
        for token_id in base_odds.topk(min(top, len(base_odds))).indices.tolist():
            shares[tokenizer.decode([token_id]).strip(" "), False] += float(row[token_id])
        best = sorted(shares, key=lambda guess: -shares[guess])[:top]
        guesses.append([Guess(*guess, shares[guess]) for guess in best])
    return guesses
