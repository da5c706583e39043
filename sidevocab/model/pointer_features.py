"""The input of the copy mechanism: candidates for the next token, and the evidence for each.

A model can't attend to the subwords inside a merged term, so it can't copy them as it copies other
text. Here the context is expanded into subwords and searched for the tokens that this affects.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain

import torch
from einops import rearrange
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn import functional

from sidevocab.terms import Term

_MATCH_LENGTHS = 1, 2, 3, 5, 8  # Suffix matches are counted at each of these lengths.
_RECENT_WINDOWS = 8, 32, 128, 2**30  # In subwords, for the density of terms.

ROUTE_COUNT = 4
FEATURE_COUNT = 14 + 4 * len(_MATCH_LENGTHS) + len(_RECENT_WINDOWS)

_EVIDENCE_POSITIONS = 32
_BY_MATCH, _BY_RECALL, _BY_PROBABILITY = 4, 5, 5  # How many candidates each rule proposes.
# The fixed rule, in nats, to which a trained pointer adds its shifts.
_FIRST_SUBWORD_OFFSET, _COPY_OFFSET, _ECHO_OFFSET = -1.5, -7.0, -4.5
_NATS_PER_MATCH, _ECHO_NATS_PER_MATCH = 1.5, 3.0

_FINISHING_SHARE = 1 / 3  # So a subword with over half of the continuations' probability wins.

_LOG_FLOOR = -20.0
_LEAST_TERM_SHARE = 0.01
_NONE = -1


class TermTable:
    """Look-up tables from token ids to the subwords of terms.

    Any id that isn't in `forms` stands for itself, as a base token does.

    Args:
        forms: The base ids of each side id that may be read. Each has at least two.
        generated: Those among them that may be generated.
        device: Where the tables go.
        terms: The term of each id in `forms`.
        word_edges: Three arrays by base token: its id without a leading space, whether it
            continues a word, and whether it ends in one.

    Attributes:
        size: One more than the highest id in `forms`.
        longest: The most subwords that an id has.
        generated_ids: (generated,) The ids that may be generated.
        continues_word: (size + 1,) Whether an id starts with a letter or digit, and no space.
    """

    def __init__(
        self,
        forms: Mapping[int, Sequence[int]],
        generated: Collection[int],
        device: torch.device,
        terms: Mapping[int, Term],
        word_edges: Sequence[ArrayLike],
    ) -> None:
        def tensor(values: Collection[int]) -> Tensor:
            return torch.tensor(list(values), dtype=torch.long, device=device)

        self.size = max(forms, default=0) + 1
        self.longest = max(map(len, forms.values()), default=1)
        # Kept as tensors, so that a step copies nothing to the device.
        self.match_lengths, self.recent_windows = tensor(_MATCH_LENGTHS), tensor(_RECENT_WINDOWS)

        ids, lengths = tensor(forms), tensor([len(form) for form in forms.values()])
        blank = torch.zeros(self.size + 1, dtype=torch.long, device=device)
        self._subwords = tensor([*chain.from_iterable(forms.values()), 0])
        self._lengths = (blank + 1).index_put((ids,), lengths)
        self._starts = blank.index_put((ids,), lengths.cumsum(0) - lengths)

        self.generated_ids = tensor(generated)
        self._is_generated = blank.bool().index_fill(0, self.generated_ids, True)
        # Terms with one first subword form a group. Group 0 is empty, and is that of all other ids.
        first_subwords, groups = self.subword(self.generated_ids, 0).unique(return_inverse=True)
        self._groups, self._group_count = groups + 1, len(first_subwords) + 1
        self._group_of = blank.index_put((first_subwords,), tensor(range(1, self._group_count)))

        others = _other_spellings({token_id: terms[token_id] for token_id in forms})
        word_ids, every_id = tensor(others), torch.arange(self.size + 1, device=device)
        self._respelled = every_id.index_put((word_ids,), tensor(others.values()))

        unspaced, continues, ends = (
            torch.as_tensor(values, device=device)[: self.size] for values in word_edges
        )
        self._unspaced = torch.cat([unspaced, every_id[len(unspaced) :]])
        self.continues_word, self._ends_in_word = (
            functional.pad(flags, (0, self.size + 1 - len(flags))) for flags in (continues, ends)
        )
        self.continues_word[word_ids] = self.continues_word[self.subword(word_ids, 0)]
        self._ends_in_word[word_ids] = self._ends_in_word[self._last_subword(word_ids)]

    def length(self, ids: Tensor) -> Tensor:
        """Return how many base tokens each of `ids` stands for."""
        return self._lengths[ids.clamp(0, self.size)]

    def subword(self, ids: Tensor, offsets: Tensor | int) -> Tensor:
        """Return the subword of each of `ids` that lies at its offset."""
        subwords = self._subwords[self._starts[ids.clamp(0, self.size)] + offsets]
        return torch.where(self.length(ids) > 1, subwords, ids)

    def is_generated(self, ids: Tensor) -> Tensor:
        """Return which of `ids` are terms that may be generated."""
        return self._is_generated[ids.clamp(0, self.size)]

    def respelled(self, ids: Tensor) -> Tensor:
        """Return each term with a leading space if it has none, or else without. Others stay."""
        return torch.where(self.length(ids) > 1, self._respelled[ids.clamp(0, self.size)], ids)

    def unspaced(self, subwords: Tensor) -> Tensor:
        """Return the base token that each of `subwords` is without its leading space, or itself."""
        return self._unspaced[subwords.clamp(0, self.size)]

    def ends_in_word(self, ids: Tensor) -> Tensor:
        """Return which of `ids` end in a letter or digit, in a script that has spaces."""
        return self._ends_in_word[ids.clamp(0, self.size)]

    def echo(self, ids: Tensor) -> Tensor:
        """Return the last subword of each term, spaced as it would be in the term's place."""
        last = self._last_subword(ids)
        return torch.where(self.continues_word[ids.clamp(0, self.size)], self.unspaced(last), last)

    def term_mass(self, log_probs: Tensor, subwords: Tensor) -> tuple[Tensor, Tensor]:
        """Sum the probabilities of terms: by first subword (queries, n), and in all (queries,)."""
        masses = log_probs.new_zeros(len(log_probs), self._group_count)
        masses.index_add_(1, self._groups, log_probs.index_select(1, self.generated_ids).exp())
        return masses.gather(1, self._group_of[subwords.clamp(max=self.size)]), masses.sum(1)

    def _last_subword(self, ids: Tensor) -> Tensor:
        return self.subword(ids, self.length(ids) - 1)


def _other_spellings(terms: Mapping[int, Term]) -> dict[int, int]:
    """Map a term's first id, which has a leading space, to its second, and others to the first."""
    ids_by_term = defaultdict(list)
    for token_id, term in terms.items():
        if not term.is_added_token:  # Those may occur inside words.
            ids_by_term[term].append(token_id)
    return {
        token_id: ids[1] if token_id == ids[0] and len(ids) > 1 else ids[0]
        for ids in ids_by_term.values()
        for token_id in ids
    }


@dataclass(frozen=True)
class Candidates:
    """The tokens whose probability the pointer may change, for each of some queries.

    Attributes:
        ids: (queries, candidates) An id may occur several times.
        is_active: (queries, candidates) True at most once for each id.
        log_probs: (queries, candidates) As the model gave them.
        routes: (queries, candidates, `ROUTE_COUNT`) The unnormalised log-probability that a fixed
            rule gives each from four sources: the model's own prediction, that of its first
            subword, a suffix match, and the prediction of its term's last subword (the echo).
        other_terms: (queries,) The probability of the terms that aren't candidates.
        features: (queries, candidates + 1, `FEATURE_COUNT`) The last stands for the other terms.
            Their order is part of the pack format.
    """

    ids: Tensor
    is_active: Tensor
    log_probs: Tensor
    routes: Tensor
    other_terms: Tensor
    features: Tensor


@dataclass(frozen=True)
class _Evidence:
    """The positions that follow the longest matches of the suffix: (queries, positions, ...)."""

    tokens: Tensor
    subwords: Tensor
    is_merged: Tensor
    is_near_merged: Tensor
    continues_term: Tensor
    matches: Tensor


class Context:
    """Sequences of ids, expanded so that each subword of a term has a position of its own.

    Args:
        table: The terms.
        ids: (batch, length)
        width: At least the expanded length of any row. Computing it synchronises with the device.
    """

    def __init__(self, table: TermTable, ids: Tensor, width: int | None = None) -> None:
        self.table = table
        lengths = table.length(ids)
        self._ends = lengths.cumsum(1)
        width = max(width or int(self._ends[:, -1].max()), _EVIDENCE_POSITIONS)
        self._indices = torch.arange(width, device=ids.device)

        indices = self._indices.expand(len(ids), -1).contiguous()
        owners = torch.searchsorted(self._ends, indices, right=True).clamp(max=ids.shape[1] - 1)
        units, sizes = ids.gather(1, owners), lengths.gather(1, owners)
        self._offsets = torch.minimum(indices - self._ends.gather(1, owners) + sizes, sizes - 1)
        self._subwords = table.subword(units, self._offsets)
        self._is_merged = sizes > 1
        starts_term = (self._offsets == 0) & table.is_generated(units)
        # What to generate to copy each position: the term that starts there, or the subword.
        self._tokens = torch.where(starts_term, units, self._subwords)
        self._ids, self._units = ids, units

        keys = units.clamp(max=table.size)
        first_indices = indices.new_full((len(ids), table.size + 1), width)
        first_indices.scatter_reduce_(1, keys, indices, "amin")
        self._is_first_use = self._is_merged & (first_indices.gather(1, keys) == indices)

    def candidates(self, positions: Tensor, log_probs: Tensor) -> Candidates:
        """Return the candidates for what follows each of some positions.

        Args:
            positions: (queries,) The index of the last id that each query has read. Either the
                batch has a row for each query, or they all share its one row.
            log_probs: (queries, vocabulary) The model's own prediction.
        """
        table = self.table
        end = _at(self._ends, positions[:, None])
        is_past = self._indices < end
        evidence = self._evidence(end, is_past)
        recalled, last_log_probs = self._recall(log_probs, is_past)
        ids, is_first = self._propose(log_probs, evidence, recalled)
        echo = _masked(_same(ids, recalled), last_log_probs[:, None]).amax(2)

        # What the model gives each candidate, its first subword, and the terms that start so.
        lengths, is_term = table.length(ids), table.is_generated(ids)
        first_subwords, own = table.subword(ids, 0), log_probs.gather(1, ids)
        first = log_probs.gather(1, first_subwords).clamp(min=_LOG_FLOOR)
        mass_by_subword, term_mass = table.term_mass(log_probs, first_subwords)
        term_share = mass_by_subword / first.exp()

        # How often the context has it: anywhere, and after a match of the suffix.
        past_tokens = self._tokens.masked_fill(~is_past, _NONE)
        past_subwords = self._subwords.masked_fill(~is_past, _NONE)
        respelled = table.respelled(ids)
        respelled_uses = _same(respelled, past_tokens).sum(2) * (respelled != ids)
        uses = _same(ids, past_tokens).sum(2) + respelled_uses
        subword_uses = _same(first_subwords, past_subwords).sum(2) + respelled_uses
        same_subword = _same(first_subwords, evidence.subwords).float()
        token_matches = _same(ids, evidence.tokens).float() @ evidence.matches
        merged_matches = same_subword @ (evidence.matches * evidence.is_merged[..., None])
        continues = same_subword @ evidence.continues_term[..., None].float()
        is_near_merged = (same_subword @ evidence.is_near_merged[..., None].float())[..., 0] > 0

        # A base token keeps its probability unless a merged term may have affected it.
        is_affected = is_term | is_near_merged | echo.isfinite() | (term_share > _LEAST_TERM_SHARE)
        is_copied = (token_matches[..., 0] > 0) & (merged_matches[..., 0] > 0)
        use_share = uses / (subword_uses + 1)
        routes = [
            own - torch.log1p(2 * term_share).masked_fill(is_term, 0),
            _masked(is_term & (uses > 0), first + use_share.log() + _FIRST_SUBWORD_OFFSET),
            _masked(is_copied, _NATS_PER_MATCH * (token_matches > 0).sum(2) + _COPY_OFFSET),
            echo + _ECHO_NATS_PER_MATCH * (merged_matches[..., :2] > 0).sum(2) + _ECHO_OFFSET,
        ]

        logs = [own, first, echo, log_probs.amax(1, keepdim=True), term_share.log()]
        can_generate = is_term.new_full((), len(table.generated_ids) > 0)
        counts = [lengths, uses, subword_uses, continues[..., 0]]
        flags = [is_term, uses > 0, can_generate]
        scalars = [value.clamp(min=_LOG_FLOOR) / 4 for value in logs]
        scalars += [value.log1p() for value in counts] + [flag.float() for flag in flags]
        by_length = [token_matches, merged_matches, same_subword @ evidence.matches]
        by_length.append(evidence.matches.sum(1, keepdim=True).expand_as(token_matches))
        features = torch.stack(torch.broadcast_tensors(*scalars), dim=2)
        features = torch.cat([features, torch.cat(by_length, dim=2).log1p()], dim=2)
        shared = self._density(end, term_mass)[:, None].expand(-1, ids.shape[1] + 1, -1)
        features = torch.cat([functional.pad(features, (0, 0, 0, 1)), shared], dim=2)

        other_terms = (term_mass - (own.exp() * (is_first & is_term)).sum(1)).clamp(min=0)
        is_active = is_first & is_affected
        return Candidates(ids, is_active, own, torch.stack(routes, dim=2), other_terms, features)

    def keep_words_whole(self, positions: Tensor, log_probs: Tensor) -> Tensor:
        """Correct the predictions in the middle of a word. The arguments are as for `candidates`.

        No term starts there, as the tokenizer would never give that. And if the model has begun to
        spell a term of the context, its next subword gets a share of all that would continue the
        word. The share is small enough to decide only where the model is unsure.
        """
        table, last = self.table, _at(self._ids, positions[:, None])
        is_in_word, terms = table.ends_in_word(last), table.generated_ids
        continues = table.continues_word[: log_probs.shape[1]]
        continues = functional.pad(continues, (0, log_probs.shape[1] - len(continues)))
        log_probs = log_probs.index_add(1, terms, _LOG_FLOOR * (is_in_word & continues[terms]))

        is_past = self._indices < _at(self._ends, positions[:, None])
        is_inner = (self._offsets > 0) & table.continues_word[self._subwords]
        follows_last = table.unspaced(self._subwords.roll(1, 1)) == table.unspaced(last)
        is_next = is_past & is_inner & follows_last & is_in_word & (table.length(last) == 1)
        subword = _at(self._subwords, (is_next * self._indices).argmax(1, keepdim=True))
        share = _FINISHING_SHARE * is_next.any(1, keepdim=True)
        mass = _masked(continues, log_probs).logsumexp(1, keepdim=True) + share.log()
        log_probs = log_probs + continues * torch.log1p(-share)
        subword = subword.clamp(0, log_probs.shape[1] - 1)
        raised = log_probs.gather(1, subword).logaddexp(mass)
        return log_probs.scatter(1, subword, raised).log_softmax(1)

    def _density(self, end: Tensor, term_mass: Tensor) -> Tensor:
        """Return features for the density of terms in the context, which padding can't change."""
        merged = functional.pad(self._is_merged.cumsum(1), (1, 0))
        starts = (end - self.table.recent_windows).clamp(min=0)
        since_first = (end - (merged[:, 1:] == 0).sum(1, keepdim=True)).clamp(min=0)
        counts = torch.cat([_at(merged, end) - _at(merged, starts), since_first], dim=1)
        log_mass = term_mass.log().clamp(min=_LOG_FLOOR)
        return torch.cat([counts.log1p(), log_mass[:, None]], dim=1) / 4

    def _evidence(self, end: Tensor, is_past: Tensor) -> _Evidence:
        """Find the positions after the longest matches of the suffix, the latest first."""
        reach, width = _MATCH_LENGTHS[-1], len(self._indices)
        lengths = suffix_match_lengths(self._subwords, end[:, 0], reach) * is_past
        indices = (lengths * width + self._indices).topk(_EVIDENCE_POSITIONS).indices
        lengths, offsets = lengths.gather(1, indices), _at(self._offsets, indices)
        is_found, is_merged = lengths > 0, _at(self._is_merged, indices)
        return _Evidence(
            tokens=_at(self._tokens, indices).masked_fill(~is_found, _NONE),
            subwords=_at(self._subwords, indices).masked_fill(~is_found, _NONE),
            is_merged=is_merged,
            is_near_merged=is_merged | _at(self._is_merged, (indices - 1).clamp(min=0)),
            continues_term=(offsets > 0) & (lengths >= offsets.clamp(max=reach)),
            matches=(lengths[..., None] >= self.table.match_lengths).float(),
        )

    def _recall(self, log_probs: Tensor, is_past: Tensor) -> tuple[Tensor, Tensor]:
        """Find the terms of the context whose first or last subword the model predicts.

        Each is proposed with or without a leading space, whichever suits the model's prediction.

        Returns:
            The id to generate for each, and the log-probability of its last subword.
        """
        table, found = self.table, []
        for ids in self._units, table.respelled(self._units):
            first_subwords = table.subword(ids, 0)
            tokens = ids.where(table.is_generated(ids), first_subwords)
            first, last, own = (
                _at_ids(log_probs, each) for each in (first_subwords, table.echo(ids), tokens)
            )
            score = torch.maximum(first, last) + (first + own) / 10
            found.append((score, tokens, last))
        is_respelled = found[1][0] > found[0][0]
        score, tokens, last = (
            torch.where(is_respelled, other, read) for read, other in zip(*found, strict=True)
        )
        best = _masked(self._is_first_use & is_past, score).topk(_BY_RECALL)
        tokens = tokens.gather(1, best.indices).masked_fill(best.values.isinf(), _NONE)
        return tokens, last.gather(1, best.indices)

    def _propose(
        self, log_probs: Tensor, evidence: _Evidence, recalled: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the candidate ids, and which of them are the first of their value."""
        last_column, likeliest = log_probs.shape[1] - 1, log_probs.topk(_BY_PROBABILITY).indices
        ids = torch.cat([evidence.tokens[:, :_BY_MATCH], recalled, likeliest], dim=1)
        ids = torch.where((ids == _NONE) | (ids > last_column), likeliest[:, :1], ids)
        # A term that can't be generated, such as a read-only one, becomes its first subword.
        first_subwords = self.table.subword(ids, 0)
        tokens = ids.where(self.table.is_generated(ids), first_subwords)
        ids = torch.cat([tokens, first_subwords], dim=1)
        return ids, ~_same(ids, ids).tril(-1).any(2)


def suffix_match_lengths(ids: Tensor, ends: Tensor, limit: int) -> Tensor:
    """Return how many tokens before each position match the last tokens of `ids[..., :end]`.

    Args:
        ids: (..., positions)
        ends: (...) The length of each prefix. It broadcasts with the leading dimensions of `ids`.
        limit: The longest match to count.

    Returns:
        (..., positions)
    """
    size, shape = ids.shape[-1], torch.broadcast_shapes(ids.shape[:-1], ends.shape)
    padded = functional.pad(ids, (limit, 0), value=_NONE)
    indices = ends[..., None] + torch.arange(limit, device=ids.device)
    suffix = padded.expand(*shape, -1).gather(-1, indices.expand(*shape, -1))
    is_match = ids.new_ones((*shape, size), dtype=torch.bool)
    lengths = torch.zeros_like(is_match, dtype=torch.uint8)
    for offset in reversed(range(limit)):
        is_match &= padded[..., offset : offset + size] == suffix[..., offset, None]
        lengths += is_match
    return lengths.long().minimum(ends[..., None])  # Padding matches itself.


def _at(values: Tensor, indices: Tensor) -> Tensor:
    """Gather (batch or 1, length) by (queries, n)."""
    return values.expand(len(indices), -1).gather(1, indices)


def _at_ids(log_probs: Tensor, ids: Tensor) -> Tensor:
    """Gather (queries, vocabulary) by (queries or 1, n)."""
    return log_probs.gather(1, ids.clamp(0, log_probs.shape[1] - 1).expand(len(log_probs), -1))


def _same(ids: Tensor, others: Tensor) -> Tensor:
    """Compare (queries, n) with (queries, m), giving (queries, n, m)."""
    return rearrange(ids.int(), "q n -> q n 1") == rearrange(others.int(), "q m -> q 1 m")


def _masked(is_allowed: Tensor, log_mass: Tensor) -> Tensor:
    return torch.where(is_allowed, log_mass, -torch.inf)
