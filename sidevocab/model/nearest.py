"""The nearest neighbours of a term's input embedding."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from sidevocab.errors import SideVocabError
from sidevocab.model.view import ModelView
from sidevocab.tokenization.tokenizer import PackTokenizer

_IDS_AT_ONCE = 8192


class Neighbour(NamedTuple):
    """A base token or a term, and how near it lies to another.

    Attributes:
        text: The term, or the token as it decodes.
        is_term: Whether it is a pack's term.
        similarity: The cosine of the two input embeddings, each less the base's mean embedding.
    """

    text: str
    is_term: bool
    similarity: float


def centred_directions(embeddings: Tensor, mean: Tensor) -> Tensor:
    """Return `embeddings` (..., width) less `mean`, at unit length, so a dot product is a cosine.

    A model's embeddings share a large mean, which would make every plain cosine high.
    """
    return functional.normalize(embeddings.float() - mean, dim=-1)


@torch.no_grad()
def nearest_tokens(
    view: ModelView, tokenizer: PackTokenizer, text: str, count: int
) -> list[Neighbour]:
    """Return the base tokens and other active terms that are nearest to the term `text`."""
    if count < 1:
        raise SideVocabError("count must be at least 1.")
    backend = tokenizer.backend_tokenizer
    term_ids: dict[str, int] = {}
    meaning_ids: dict[str, range] = {}
    for term_index in backend.active:
        for term, own in term_index.meanings.items():
            term_ids.setdefault(term.text, own.start)
            meaning_ids.setdefault(term.text, own[-len(term.meaning) :])
        for token_id, (term, _) in term_index.in_use.items():
            term_ids.setdefault(term.text, term_index.aliases.get(token_id, token_id))
    # Encoding finds a term whatever its letter case, if the base's tokenizer does.
    encoded = tokenizer.encode(text, add_special_tokens=False)
    if text not in term_ids and len(encoded) == 1 and encoded[0] >= view.side_start:
        text = backend.entry(encoded[0])[0].text
    if text not in term_ids:
        raise SideVocabError(
            f"No active pack has the term {text!r}. `sidevocab inspect` lists them."
        )

    mean = view.sample_embeddings().mean(0)

    def directions(ids: Tensor) -> Tensor:
        return centred_directions(view.embedding(ids.to(view.device)), mean)

    own_id = term_ids.pop(text)
    base_ids = set(range(view.token_count)) - {own_id, *term_ids.values()}
    ids = torch.tensor([*term_ids.values(), *sorted(base_ids)])
    own_ids = meaning_ids.get(text, [own_id])
    query = functional.normalize(directions(torch.tensor(own_ids)).mean(0), dim=0)
    similarities = torch.cat([directions(part) @ query for part in ids.split(_IDS_AT_ONCE)])
    top, texts = similarities.topk(min(count, len(ids))), list(term_ids)
    return [
        Neighbour(texts[at], True, similarity)
        if at < len(texts)
        else Neighbour(tokenizer.decode([int(ids[at])]), False, similarity)
        for at, similarity in zip(top.indices.tolist(), top.values.tolist(), strict=True)
    ]
