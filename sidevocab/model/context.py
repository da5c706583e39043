"""What the context says about the next token, once its terms are spelled out in base tokens.

A model can't see the pieces inside a merged token, so it can't copy them as it copies other text.
This module finds the few tokens that this may matter for, and the evidence for each. The pointer
then weighs that evidence.
"""

from dataclasses import dataclass

import torch
from einops import rearrange
from torch import Tensor
from torch.nn import functional

from sidevocab.model.term_table import MATCH_LENGTHS, RECENT_PIECES, TermTable

ROUTE_COUNT = 4
FEATURE_COUNT = 14 + 4 * len(MATCH_LENGTHS) + len(RECENT_PIECES)

_EVIDENCE_PLACES = 32
_BY_MATCH, _BY_RECALL, _BY_PROBABILITY = 4, 5, 5  # How many candidates each rule offers.
# The fixed rule, in nats. It is what an untrained pointer leaves.
_FIRST_PIECE_OFFSET, _COPY_OFFSET, _ECHO_OFFSET = -1.5, -7.0, -4.5
_NATS_PER_MATCH, _ECHO_NATS_PER_MATCH = 1.5, 3.0

_FINISHING_SHARE = 1 / 3  # It loses to a piece that the model gives over half of such mass.

_LOG_FLOOR = -20.0
_LEAST_TERM_SHARE = 0.01
_NONE = -1


@dataclass(frozen=True)
class Candidates:
    """The tokens whose probability the pointer may change, for each of some queries.

    Attributes:
        ids: (queries, candidates). An id may stand in several places.
        is_active: (queries, candidates). True in at most one place for each id.
        log_probs: (queries, candidates), as the model gave them.
        routes: (queries, candidates, `ROUTE_COUNT`). The log mass that a fixed rule would give each
            from the model's own guess, its first piece, being copied, and its term's last piece.
        other_terms: (queries,) The probability of the terms that aren't among them.
        features: (queries, candidates + 1, `FEATURE_COUNT`). The last stands for the other terms.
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
    """The earlier places whose context best matches the present one: (queries, places, ...)."""

    tokens: Tensor
    pieces: Tensor
    is_merged: Tensor
    is_near_merged: Tensor
    continues_term: Tensor
    matches: Tensor


class Context:
    """Sequences of ids, with an entry for each base token that they stand for.

    Args:
        table: The terms.
        ids: (batch, length)
        width: At least as many entries as any row needs. Finding it out waits for the device.
    """

    def __init__(self, table: TermTable, ids: Tensor, width: int | None = None) -> None:
        self.table = table
        lengths = table.length(ids)
        self._ends = lengths.cumsum(1)
        width = max(width or int(self._ends[:, -1].max()), _EVIDENCE_PLACES)
        self._places = torch.arange(width, device=ids.device)

        places = self._places.expand(len(ids), -1).contiguous()
        owners = torch.searchsorted(self._ends, places, right=True).clamp(max=ids.shape[1] - 1)
        units, sizes = ids.gather(1, owners), lengths.gather(1, owners)
        self._offsets = torch.minimum(places - self._ends.gather(1, owners) + sizes, sizes - 1)
        self._pieces = table.piece(units, self._offsets)
        self._is_merged = sizes > 1
        starts_term = (self._offsets == 0) & table.is_written(units)
        # What would be written to copy from each place: the term that starts there, or the piece.
        self._tokens = torch.where(starts_term, units, self._pieces)

        self._ids, self._units = ids, units

        keys = units.clamp(max=table.size)
        first_places = places.new_full((len(ids), table.size + 1), width)
        first_places.scatter_reduce_(1, keys, places, "amin")
        self._is_first_use = self._is_merged & (first_places.gather(1, keys) == places)

    def candidates(self, positions: Tensor, log_probs: Tensor) -> Candidates:
        """Return the candidates for what follows each of some positions.

        Args:
            positions: (queries,) The index of the last id that each query has read. Either the
                batch has a row for each query, or they all share its one row.
            log_probs: (queries, vocabulary), the model's own prediction.
        """
        table = self.table
        end = _at(self._ends, positions[:, None])
        is_past = self._places < end
        evidence = self._evidence(end, is_past)
        recalled, last_log_probs = self._recall(log_probs, is_past)
        ids, is_first = self._propose(log_probs, evidence, recalled)
        echo = _where_open(_same(ids, recalled), last_log_probs[:, None]).amax(2)

        lengths, is_term = table.length(ids), table.is_written(ids)
        first_pieces, own = table.piece(ids, 0), log_probs.gather(1, ids)
        first = log_probs.gather(1, first_pieces).clamp(min=_LOG_FLOOR)
        mass_by_piece, term_mass = table.term_mass(log_probs, first_pieces)
        term_share = mass_by_piece / first.exp()

        past_tokens = self._tokens.masked_fill(~is_past, _NONE)
        past_pieces = self._pieces.masked_fill(~is_past, _NONE)
        uses, piece_uses = _same(ids, past_tokens).sum(2), _same(first_pieces, past_pieces).sum(2)
        respelled = table.respelled(ids)
        respelled_uses = _same(respelled, past_tokens).sum(2) * (respelled != ids)
        uses, piece_uses = uses + respelled_uses, piece_uses + respelled_uses
        same_piece = _same(first_pieces, evidence.pieces).float()
        token_matches = _same(ids, evidence.tokens).float() @ evidence.matches
        hidden_matches = same_piece @ (evidence.matches * evidence.is_merged[..., None])
        continues = same_piece @ evidence.continues_term[..., None].float()
        is_near_merged = (same_piece @ evidence.is_near_merged[..., None].float())[..., 0] > 0

        # A base token is left alone unless a term bears on it.
        is_touched = is_term | is_near_merged | echo.isfinite() | (term_share > _LEAST_TERM_SHARE)
        is_copied = (token_matches[..., 0] > 0) & (hidden_matches[..., 0] > 0)
        use_share = uses / (piece_uses + 1)
        routes = [
            own - torch.log1p(2 * term_share).masked_fill(is_term, 0),
            _where_open(is_term & (uses > 0), first + use_share.log() + _FIRST_PIECE_OFFSET),
            _where_open(is_copied, _NATS_PER_MATCH * (token_matches > 0).sum(2) + _COPY_OFFSET),
            echo + _ECHO_NATS_PER_MATCH * (hidden_matches[..., :2] > 0).sum(2) + _ECHO_OFFSET,
        ]
        logs = [own, first, echo, log_probs.amax(1, keepdim=True), term_share.log()]
        can_write = is_term.new_full((), len(table.written_ids) > 0)
        counts = [lengths, uses, piece_uses, continues[..., 0]]
        flags = [is_term, uses > 0, can_write]
        scalars = [value.clamp(min=_LOG_FLOOR) / 4 for value in logs]
        scalars += [value.log1p() for value in counts] + [flag.float() for flag in flags]
        by_length = [token_matches, hidden_matches, same_piece @ evidence.matches]
        by_length.append(evidence.matches.sum(1, keepdim=True).expand_as(token_matches))
        features = torch.stack(torch.broadcast_tensors(*scalars), dim=2)
        features = torch.cat([features, torch.cat(by_length, dim=2).log1p()], dim=2)
        shared = self._density(end, term_mass)[:, None].expand(-1, ids.shape[1] + 1, -1)
        features = torch.cat([functional.pad(features, (0, 0, 0, 1)), shared], dim=2)
        other_terms = (term_mass - (own.exp() * (is_first & is_term)).sum(1)).clamp(min=0)
        is_active = is_first & is_touched
        return Candidates(ids, is_active, own, torch.stack(routes, dim=2), other_terms, features)

    def keep_words_whole(self, positions: Tensor, log_probs: Tensor) -> Tensor:
        """Correct the predictions in the middle of a word. The arguments are as for `candidates`.

        No term starts there, as the tokenizer would never give that. And if the model has begun to
        spell a term of the context, its next piece gets a share of all that would continue the
        word. The share is small enough to decide only where the model is unsure.
        """
        table, last = self.table, _at(self._ids, positions[:, None])
        is_in_word, terms = table.ends_in_word(last), table.written_ids
        continues = table.continues_word[: log_probs.shape[1]]
        continues = functional.pad(continues, (0, log_probs.shape[1] - len(continues)))
        log_probs = log_probs.index_add(1, terms, _LOG_FLOOR * (is_in_word & continues[terms]))

        is_past = self._places < _at(self._ends, positions[:, None])
        is_inner = (self._offsets > 0) & table.continues_word[self._pieces]
        follows_last = table.unspaced(self._pieces.roll(1, 1)) == table.unspaced(last)
        is_next = is_past & is_inner & follows_last & is_in_word & (table.length(last) == 1)
        piece = _at(self._pieces, (is_next * self._places).argmax(1, keepdim=True))
        share = _FINISHING_SHARE * is_next.any(1, keepdim=True)
        mass = _where_open(continues, log_probs).logsumexp(1, keepdim=True) + share.log()
        log_probs = log_probs + continues * torch.log1p(-share)
        piece = piece.clamp(0, log_probs.shape[1] - 1)
        return log_probs.scatter(1, piece, log_probs.gather(1, piece).logaddexp(mass)).log_softmax(
            1
        )

    def _density(self, end: Tensor, term_mass: Tensor) -> Tensor:
        """Describe how thick with terms the text has been, in ways that padding can't change."""
        merged = functional.pad(self._is_merged.cumsum(1), (1, 0))
        starts = (end - self.table.recent_pieces).clamp(min=0)
        since_first = (end - (merged[:, 1:] == 0).sum(1, keepdim=True)).clamp(min=0)
        counts = torch.cat([_at(merged, end) - _at(merged, starts), since_first], dim=1)
        log_mass = term_mass.log().clamp(min=_LOG_FLOOR)
        return torch.cat([counts.log1p(), log_mass[:, None]], dim=1) / 4

    def _evidence(self, end: Tensor, is_past: Tensor) -> _Evidence:
        """Find the places after the longest matches of the last few pieces, the latest first."""
        reach, width = MATCH_LENGTHS[-1], len(self._places)
        padded = functional.pad(self._pieces, (reach, 0), value=_NONE)
        suffix = _at(padded, end + self._places[:reach])
        is_match, lengths = is_past.clone(), torch.zeros_like(is_past, dtype=torch.uint8)
        for offset in reversed(range(reach)):
            is_match &= padded[:, offset : offset + width] == suffix[:, offset, None]
            lengths += is_match
        places = (lengths.long() * width + self._places).topk(_EVIDENCE_PLACES).indices
        lengths, offsets = lengths.gather(1, places), _at(self._offsets, places)
        is_found, is_merged = lengths > 0, _at(self._is_merged, places)
        return _Evidence(
            tokens=_at(self._tokens, places).masked_fill(~is_found, _NONE),
            pieces=_at(self._pieces, places).masked_fill(~is_found, _NONE),
            is_merged=is_merged,
            is_near_merged=is_merged | _at(self._is_merged, (places - 1).clamp(min=0)),
            continues_term=(offsets > 0) & (lengths >= offsets.clamp(max=reach)),
            matches=(lengths[..., None] >= self.table.match_lengths).float(),
        )

    def _recall(self, log_probs: Tensor, is_past: Tensor) -> tuple[Tensor, Tensor]:
        """Find the earlier terms that the model points at, by their first or their last piece.

        Each is offered with or without a leading space, whichever suits the model's prediction.

        Returns:
            What would be written to copy each, and the log-probability of its last piece.
        """
        table, found = self.table, []
        for ids in self._units, table.respelled(self._units):
            first_pieces = table.piece(ids, 0)
            tokens = ids.where(table.is_written(ids), first_pieces)
            first, last, own = (
                _at_ids(log_probs, each) for each in (first_pieces, table.echo(ids), tokens)
            )
            promise = torch.maximum(first, last) + (first + own) / 10
            found.append((promise, tokens, last))
        is_respelled = found[1][0] > found[0][0]
        promise, tokens, last = (
            torch.where(is_respelled, other, read) for read, other in zip(*found, strict=True)
        )
        best = _where_open(self._is_first_use & is_past, promise).topk(_BY_RECALL)
        tokens = tokens.gather(1, best.indices).masked_fill(best.values.isinf(), _NONE)
        return tokens, last.gather(1, best.indices)

    def _propose(
        self, log_probs: Tensor, evidence: _Evidence, recalled: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return ids that are worth a look, and which places hold an id for the first time."""
        last_column, likeliest = log_probs.shape[1] - 1, log_probs.topk(_BY_PROBABILITY).indices
        ids = torch.cat([evidence.tokens[:, :_BY_MATCH], recalled, likeliest], dim=1)
        ids = torch.where((ids == _NONE) | (ids > last_column), likeliest[:, :1], ids)
        # A term that isn't written, such as a read-only one, gives way to its first piece.
        first_pieces = self.table.piece(ids, 0)
        ids = torch.cat([ids.where(self.table.is_written(ids), first_pieces), first_pieces], dim=1)
        return ids, ~_same(ids, ids).tril(-1).any(2)


def _at(values: Tensor, indices: Tensor) -> Tensor:
    """Gather (batch or 1, length) by (queries, n)."""
    return values.expand(len(indices), -1).gather(1, indices)


def _at_ids(log_probs: Tensor, ids: Tensor) -> Tensor:
    """Gather (queries, vocabulary) by (queries or 1, n)."""
    return log_probs.gather(1, ids.clamp(0, log_probs.shape[1] - 1).expand(len(log_probs), -1))


def _same(ids: Tensor, others: Tensor) -> Tensor:
    """Compare (queries, n) with (queries, m), giving (queries, n, m)."""
    return rearrange(ids.int(), "q n -> q n 1") == rearrange(others.int(), "q m -> q 1 m")


def _where_open(is_open: Tensor, log_mass: Tensor) -> Tensor:
    return torch.where(is_open, log_mass, -torch.inf)
