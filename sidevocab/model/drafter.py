"""The drafter: a side table, an adapter and a side head that predict the base's next tokens.

From the base's last hidden state and the tokens chosen since, it scores the domain's frequent
tokens, and each earlier place in the text as a place to copy from.
"""

from typing import NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from sidevocab.model.adapter import Projection
from sidevocab.model.pointer_features import suffix_match_lengths

TEMPERATURE = 0.7
"""The drafter is trained on replies that the base has sampled at this temperature."""

MAX_TOKENS = 4096
LONGEST_MATCH = 10
UNSEEN = -1
"""Stands for the match length of a place that a query can't see."""

_WIDTH = 256
_TABLE_WIDTH = 32
_BUCKET_OF_MATCH = 0, 1, 2, 3, 4, 4, 5, 5, 5, 5, 6, 7  # The last is that of `UNSEEN`.
# By bucket, the log-odds that the next token is a copy. An untrained drafter has only these.
_COPY_LOG_ODDS = -3.0, -1.2, -0.2, 0.4, 0.9, 1.5, 2.5, -1e4
_ECHO_LOG_ODDS = -8.0, 0.0, 2.0, 4.0, 5.0, 6.0, 7.0, -1e4
_BUCKETS = len(_COPY_LOG_ODDS)


class Places(NamedTuple):
    """The earlier tokens of some texts, as places to copy from.

    Attributes:
        embeddings: (..., places, width), each token's output embedding.
        matches: (..., queries, places), from `match_lengths`, or `UNSEEN`.
        log_distances: (queries or 1, places), how far back each lies.
    """

    embeddings: Tensor
    matches: Tensor
    log_distances: Tensor

    @classmethod
    def before_end(cls, ids: Tensor, embeddings: Tensor) -> Self:
        """Return the places of `ids` (..., places), for one query that has read them all."""
        size = ids.shape[-1]
        log_distances = torch.arange(size, 0, -1, device=ids.device).log()[None]
        return cls(embeddings, match_lengths(ids, ids.new_full((1,), size - 1)), log_distances)


class Drafter(nn.Module):
    """The weights of a drafter. Their names are those in weights.safetensors.

    Args:
        token_count: How many base tokens it can draft without having seen them in the text. With
            none, it has next to no weights, and copies by a fixed rule.
        embedding_width: The width of the base's input embedding.
        head_width: The input width of the base's head.

    Attributes:
        tokens: (token_count,), the ids of those base tokens, in ascending order.
        table: A small learned embedding for each of them, and a last one for all other tokens.
        bias: (token_count,), the bias of the head.
        hidden_mean: With `hidden_spread`, it standardises the base's hidden state.
        embedding_mean: With `embedding_spread`, it standardises the base's input embeddings.
    """

    tokens: Tensor
    hidden_mean: Tensor
    hidden_spread: Tensor
    embedding_mean: Tensor
    embedding_spread: Tensor
    _buckets: Tensor
    _log_odds: Tensor

    def __init__(self, token_count: int, embedding_width: int, head_width: int) -> None:
        super().__init__()
        width = min(_WIDTH, head_width) if token_count else 1
        self.table = nn.Parameter(torch.zeros(token_count + 1, _TABLE_WIDTH))
        self.state_in = Projection(head_width, width)
        self.token_in = Projection(embedding_width + _TABLE_WIDTH, width, bias=False)
        self.token_out = Projection(embedding_width + _TABLE_WIDTH, width, bias=False)
        self.counts_in = Projection(_BUCKETS - 1, width, bias=False)
        self.adapter_in = Projection(width, 2 * width)
        self.adapter_out = Projection(width, width)
        self.gates = Projection(width, _BUCKETS + 1)
        self.echo = nn.Parameter(torch.zeros(width))
        self.head_gain = nn.Parameter(torch.zeros(2, width))
        self.bias = nn.Parameter(torch.zeros(token_count))
        self.register_buffer("tokens", torch.zeros(token_count, dtype=torch.int32))
        self.register_buffer("hidden_mean", torch.zeros(head_width))
        self.register_buffer("hidden_spread", torch.ones(head_width))
        self.register_buffer("embedding_mean", torch.zeros(embedding_width))
        self.register_buffer("embedding_spread", torch.ones(()))
        log_odds = torch.tensor([_COPY_LOG_ODDS, _ECHO_LOG_ODDS])
        self.register_buffer("_buckets", torch.tensor(_BUCKET_OF_MATCH), persistent=False)
        self.register_buffer("_log_odds", log_odds, persistent=False)

    @property
    def matrices(self) -> list[nn.Parameter]:
        """The weights of its large linear layers."""
        layers = self.state_in, self.token_in, self.token_out, self.adapter_in, self.adapter_out
        return [layer.weight for layer in layers]

    def index_of(self, ids: Tensor) -> Tensor:
        """Return the index of each id in `tokens`, or their count if it isn't among them."""
        indices = torch.searchsorted(self.tokens, ids.int().contiguous())
        is_found = functional.pad(self.tokens, (0, 1), value=-1)[indices] == ids
        return indices.where(is_found, len(self.tokens))

    def input_embeddings(self, ids: Tensor, base: Tensor) -> Tensor:
        """Return the embeddings (..., width) of `ids` as inputs, given those in the `base`."""
        return self.token_in(self._features(ids, base))

    def output_embeddings(self, ids: Tensor, base: Tensor) -> Tensor:
        """Return the embeddings (..., width) that score `ids`, given the `base`'s input ones."""
        return self.token_out(self._features(ids, base))

    def first_state(self, hidden: Tensor) -> Tensor:
        """Return the state to start from, given the input of the base's head."""
        return self.state_in((hidden.float() - self.hidden_mean) / self.hidden_spread)

    def forward(
        self, state: Tensor, inputs: Tensor, places: Places, head: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Read one more token, and score the next.

        Args:
            state: (..., queries, width), from `first_state` or from the last call.
            inputs: (..., queries, width), the input embedding of the token to read.
            places: The text before the next token.
            head: (tokens, width), the output embeddings of `tokens`.

        Returns:
            The new state, the logits of `tokens`, and those of the places. The last place has a
            logit of 0, and stands for any other token.
        """
        buckets = self._buckets[places.matches]
        counts = state.new_zeros((*state.shape[:-1], _BUCKETS), dtype=torch.float32)
        counts.scatter_add_(-1, buckets, counts.new_ones(()).expand(buckets.shape))
        copy_odds, echo_odds = (odds - counts.clamp(min=1).log() for odds in self._log_odds)

        echo = (echo_odds.gather(-1, buckets) - places.log_distances / 2).softmax(
            -1
        ) @ places.embeddings
        evidence = self.counts_in(counts[..., :-1].log1p()) + self.echo * echo
        state = _normalize(state + inputs + evidence)
        gate, values = self.adapter_in(state).chunk(2, -1)
        state = state + self.adapter_out(functional.silu(gate) * values)

        query = _normalize(state)
        gates = self.gates(query).float()
        token_gain, place_gain = self.head_gain * query.shape[-1] ** -0.5
        token_logits = functional.linear(query * token_gain, head, self.bias)
        place_logits = (
            (query * place_gain) @ places.embeddings.mT
            + (copy_odds + gates[..., :-1]).gather(-1, buckets)
            + gates[..., -1:] * places.log_distances / 4
        )
        return state, token_logits, functional.pad(place_logits, (0, 1))

    def _features(self, ids: Tensor, base: Tensor) -> Tensor:
        standardised = (base.float() - self.embedding_mean) / self.embedding_spread
        return torch.cat([standardised, functional.embedding(self.index_of(ids), self.table)], -1)


def match_lengths(ids: Tensor, ends: Tensor) -> Tensor:
    """Return how many tokens before each place match those up to each end, to `LONGEST_MATCH`.

    Args:
        ids: (..., places), some texts.
        ends: (queries,), the index of the last token that each query has read.

    Returns:
        (..., queries, places)
    """
    return suffix_match_lengths(ids[..., None, :], ends + 1, LONGEST_MATCH)


def extend_matches(matches: Tensor, ids: Tensor, tokens: Tensor) -> Tensor:
    """Return what `match_lengths` gives once each query has read one more token.

    Args:
        matches: (..., queries, places), the lengths so far.
        ids: (..., places), the texts.
        tokens: (..., queries), the token that each query has read.
    """
    longer = (matches + 1).clamp(max=LONGEST_MATCH) * (ids[..., None, :] == tokens[..., None])
    return functional.pad(longer, (1, -1))


def _normalize(values: Tensor) -> Tensor:
    return functional.layer_norm(values, values.shape[-1:])
