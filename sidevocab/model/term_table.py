"""What the pointer looks up about a token: its pieces, its other spelling, and its word edges."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from itertools import chain

import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn import functional

from sidevocab.terms import Term

MATCH_LENGTHS = (1, 2, 3, 5, 8)
"""Earlier places count as evidence at each of these lengths for which their context matches."""

RECENT_PIECES = (8, 32, 128, 2**30)


class TermTable:
    """Look-up tables from token ids to the pieces of terms.

    Any id that isn't in `forms` stands for itself, as a base token does.

    Args:
        forms: The base ids of each side id that may be read. Each has at least two.
        written: Those among them that may be generated.
        device: Where the tables go.
        terms: The term of each id in `forms`.
        word_edges: How base tokens join, as `tokenization.word_edges` gives it.

    Attributes:
        size: One more than the highest id in `forms`.
        longest: The most pieces that an id has.
        written_ids: (written,) The ids that may be generated.
        continues_word: (size + 1,) Whether an id starts with a letter or digit, and no space.
    """

    def __init__(
        self,
        forms: Mapping[int, Sequence[int]],
        written: Collection[int],
        device: torch.device,
        terms: Mapping[int, Term],
        word_edges: Sequence[ArrayLike],
    ) -> None:
        def tensor(values: Collection[int]) -> Tensor:
            return torch.tensor(list(values), dtype=torch.long, device=device)

        self.size = max(forms, default=0) + 1
        self.longest = max(map(len, forms.values()), default=1)
        # These are kept here so that a step copies nothing to the device.
        self.match_lengths, self.recent_pieces = tensor(MATCH_LENGTHS), tensor(RECENT_PIECES)
        ids, lengths = tensor(forms), tensor([len(form) for form in forms.values()])
        blank = torch.zeros(self.size + 1, dtype=torch.long, device=device)
        self._pieces = tensor([*chain.from_iterable(forms.values()), 0])
        self._lengths = (blank + 1).index_put((ids,), lengths)
        self._starts = blank.index_put((ids,), lengths.cumsum(0) - lengths)
        self.written_ids = tensor(written)
        self._is_written = blank.bool().index_fill(0, self.written_ids, True)
        # Terms with one first piece form a group. Group 0 is empty, and is that of all other ids.
        first_pieces, groups = self.piece(self.written_ids, 0).unique(return_inverse=True)
        self._groups, self._group_count = groups + 1, len(first_pieces) + 1
        self._group_of = blank.index_put((first_pieces,), tensor(range(1, self._group_count)))

        ids_by_term = defaultdict(list)
        for token_id in forms:
            if not terms[token_id].is_added_token:  # Those may stand inside words.
                ids_by_term[terms[token_id]].append(token_id)
        # A term's first spelling has a leading space, and its second has none.
        others = {i: own[i == own[0] and len(own) > 1] for own in ids_by_term.values() for i in own}
        word_ids, every_id = tensor(others), torch.arange(self.size + 1, device=device)
        self._respelled = every_id.index_put((word_ids,), tensor(others.values()))

        unspaced, continues, ends = (
            torch.as_tensor(values, device=device)[: self.size] for values in word_edges
        )
        self._unspaced = torch.cat([unspaced, every_id[len(unspaced) :]])
        self.continues_word, self._ends_in_word = (
            functional.pad(flags, (0, self.size + 1 - len(flags))) for flags in (continues, ends)
        )
        self.continues_word[word_ids] = self.continues_word[self.piece(word_ids, 0)]
        self._ends_in_word[word_ids] = self._ends_in_word[
            self.piece(word_ids, self.length(word_ids) - 1)
        ]

    def length(self, ids: Tensor) -> Tensor:
        """Return how many base tokens each of `ids` stands for."""
        return self._lengths[ids.clamp(0, self.size)]

    def piece(self, ids: Tensor, offsets: Tensor | int) -> Tensor:
        """Return the piece of each of `ids` that lies at its offset."""
        pieces = self._pieces[self._starts[ids.clamp(0, self.size)] + offsets]
        return torch.where(self.length(ids) > 1, pieces, ids)

    def is_written(self, ids: Tensor) -> Tensor:
        """Return which of `ids` are terms that may be generated."""
        return self._is_written[ids.clamp(0, self.size)]

    def respelled(self, ids: Tensor) -> Tensor:
        """Return each term with a leading space if it has none, or else without. Others stay."""
        return torch.where(self.length(ids) > 1, self._respelled[ids.clamp(0, self.size)], ids)

    def unspaced(self, pieces: Tensor) -> Tensor:
        """Return the base token that each of `pieces` is without a leading space, or itself."""
        return self._unspaced[pieces.clamp(0, self.size)]

    def ends_in_word(self, ids: Tensor) -> Tensor:
        """Return which of `ids` end in a letter or digit, in a script that has spaces."""
        return self._ends_in_word[ids.clamp(0, self.size)]

    def echo(self, ids: Tensor) -> Tensor:
        """Return the last piece of each term, as a model would write it in the term's place."""
        last = self.piece(ids, self.length(ids) - 1)
        return torch.where(self.continues_word[ids.clamp(0, self.size)], self.unspaced(last), last)

    def term_mass(self, log_probs: Tensor, pieces: Tensor) -> tuple[Tensor, Tensor]:
        """Sum the probabilities of terms: by first piece (queries, n), and in all (queries,)."""
        masses = log_probs.new_zeros(len(log_probs), self._group_count)
        masses.index_add_(1, self._groups, log_probs.index_select(1, self.written_ids).exp())
        return masses.gather(1, self._group_of[pieces.clamp(max=self.size)]), masses.sum(1)
