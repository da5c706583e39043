"""Predicting masked tokens with a wrapped model. One mask may stand for a whole term."""

import re
from collections import defaultdict
from typing import NamedTuple

import torch
from torch import Tensor

from sidevocab.errors import SideVocabError
from sidevocab.generation.prompts import Wrapped
from sidevocab.tokenization.tokenizer import PackTokenizer

_ANY_MASK = re.compile(r"\[MASK\]|<mask>", re.IGNORECASE)


class Guess(NamedTuple):
    """A base token or a term that could fill a mask. A term's probability covers all its forms."""

    text: str
    is_term: bool
    probability: float


def fill_masks(
    vocab: Wrapped, text: str, top: int = 5, *, terms_only: bool = False
) -> list[list[Guess]]:
    """Return the likeliest guesses for each mask in a text, best first.

    Args:
        vocab: A wrapped masked language model, whose active packs supply the terms.
        text: A text with one or more masks. `[MASK]` and `<mask>` both work with any base.
        top: The most guesses to return for a mask.
        terms_only: Whether to leave out base tokens. The probabilities stay as they are.

    Raises:
        SideVocabError: The model isn't masked, or the text has no mask or is too long.
    """
    view, tokenizer = vocab.registry.view, vocab.registry.tokenizer
    if not view.is_masked or tokenizer.mask_token is None:
        advice = " Use generate." if view.is_autoregressive else ""
        raise SideVocabError(f"This pack's base isn't a masked language model.{advice}")
    ids = torch.tensor(tokenizer.encode(_ANY_MASK.sub(tokenizer.mask_token, text), verbose=False))
    is_mask = ids == tokenizer.mask_token_id
    if not is_mask.any():
        raise SideVocabError(f"The text has no mask. Put {tokenizer.mask_token} where a word goes.")
    limit = min(tokenizer.model_max_length, view.context_length or len(ids))
    if len(ids) > limit:
        raise SideVocabError(
            f"The text's {len(ids):,} tokens exceed the model's context of {limit:,}. Shorten it."
        )
    probabilities = view.run(ids[None]).logits[0, is_mask].float().softmax(-1).cpu()
    return [_top_guesses(row, tokenizer, top, terms_only=terms_only) for row in probabilities]


def _top_guesses(
    probabilities: Tensor, tokenizer: PackTokenizer, top: int, *, terms_only: bool
) -> list[Guess]:
    """Rank the guesses for one mask, from its `probabilities` (vocabulary,)."""
    by_term: dict[str, float] = defaultdict(float)
    for term_index in tokenizer.backend_tokenizer.active:
        for token_id, (term, _) in term_index.in_use.items():
            by_term[term.text] += float(probabilities[token_id])

    by_token: dict[str, float] = defaultdict(float)
    if not terms_only:
        base_probabilities = probabilities[: len(tokenizer.base_tokenizer)]
        for token_id in base_probabilities.topk(min(top, len(base_probabilities))).indices.tolist():
            by_token[tokenizer.decode([token_id]).strip(" ")] += float(probabilities[token_id])

    guesses = [Guess(text, True, probability) for text, probability in by_term.items()]
    guesses += [Guess(text, False, probability) for text, probability in by_token.items()]
    return sorted(guesses, key=lambda guess: -guess.probability)[:top]
