"""What an initialiser has to work from."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from sidevocab.model.adapter import WEIGHTED_MIX, end_views
from sidevocab.model.view import ModelView
from sidevocab.tokenization.base_encoder import BaseEncoder


@dataclass(frozen=True)
class Sources:
    """What an initialiser can draw on. Your own function gets it as its second argument.

    >>> def like_aspirin(term, sources):
    ...     return sources.row("aspirin") if term.text.endswith("xaban") else None

    Rows are in fp32 and on the model's device, with any scaling that its embedding module does.

    Attributes:
        view: The base. It has `model` and `tokenizer`, and `embed(ids)` gives input rows.
        base_encoder: Encodes text with the base tokenizer alone.
        documents: A sample of the corpus. It is empty if there is none.
        decomposition: The file of Han characters' components, if one was given.
    """

    view: ModelView
    base_encoder: BaseEncoder
    documents: Sequence[str] = ()
    decomposition: str | os.PathLike[str] | None = None

    @cached_property
    def table(self) -> Tensor:
        """An evenly spaced sample of the base's input rows: (rows, width)."""
        return self.view.sample_rows()

    @cached_property
    def table_mean(self) -> Tensor:
        """The mean of `table`: (width,)."""
        return self.table.mean(0)

    @cached_property
    def table_spread(self) -> Tensor:
        """The standard deviation of `table` in each dimension: (width,)."""
        return self.table.std(0)

    def row(self, text: str) -> Tensor | None:
        """Embed a word or a phrase as one row, as the initialiser "weighted_pieces" does.

        Args:
            text: Any text or special token. Pieces that the base doesn't know are left out.

        Returns:
            (width,): half the row of its last base token, a quarter that of its first, and a
            quarter the mean of all. None if the base knows no piece of it.
        """
        encoder = self.base_encoder
        is_added = text in encoder.added_tokens  # Such as a language code, or the end of a text.
        ids = [encoder.bare.token_to_id(text)] if is_added else encoder.known_ids(text)
        ids = [token_id for token_id in ids if token_id < self.view.embedding.num_embeddings]
        if not ids:
            return None
        rows = self.view.embed(torch.tensor(ids))
        views = torch.stack([*end_views(rows.unbind()), rows.mean(0)])
        return rows.new_tensor(WEIGHTED_MIX) @ views


def blend(rows: Iterable[tuple[Tensor | None, float]]) -> Tensor | None:
    """Return the weighted mean of the rows that aren't None, or None if there are none."""
    present = [(row, weight) for row, weight in rows if row is not None]
    total = sum(weight for _, weight in present)
    if not total:
        return None
    return torch.stack([row * weight / total for row, weight in present]).sum(0)
