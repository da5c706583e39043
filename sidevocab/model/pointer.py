"""The copy mechanism (the pointer): a tiny MLP that corrects a model's logits for merged terms.

The forward pass may not change base logits. So it counts a term twice, whole and as its first
subword, it copies merged text poorly, and it predicts terms in out-of-domain text. The pointer
corrects these during generation.
"""

import threading
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from sidevocab.model.pointer_features import (
    FEATURE_COUNT,
    ROUTE_COUNT,
    Candidates,
    Context,
    TermTable,
)

_WIDTH = 48
_GAIN = 3.0  # A few hundred steps must be able to move a route by several nats.
_MAX_SHIFT = 20.0
_KEPT_GRAPHS = 8


class Pointer(NamedTuple):
    """An MLP from a candidate's features to a shift of each of its routes.

    Each matrix has its bias as the last column. With zeros, only the fixed rule applies.
    """

    hidden: Tensor
    output: Tensor

    @classmethod
    def zeros(cls) -> "Pointer":
        """Return a pointer that hasn't been trained."""
        return cls(torch.zeros(_WIDTH, FEATURE_COUNT + 1), torch.zeros(ROUTE_COUNT, _WIDTH + 1))

    def correct_logits(
        self, table: TermTable, ids: Tensor, last: Tensor, logits: Tensor, width: int | None = None
    ) -> Tensor:
        """Return the corrected logits of one step.

        Args:
            table: The terms.
            ids: (rows, length) The ids so far, which may be padded.
            last: (rows,) The index of each row's last id.
            logits: (rows, vocabulary) in fp32.
            width: As for `Context`. With it, nothing synchronises with the device.
        """
        total = logits.logsumexp(1, keepdim=True)  # It is kept, since beam search compares totals.
        return self.predict(Context(table, ids, width), last, logits - total).add_(total)

    def predict(self, context: Context, positions: Tensor, log_probs: Tensor) -> Tensor:
        """Return corrected log-probabilities. The arguments are as for `Context.candidates`."""
        corrected = self.correct(context.candidates(positions, log_probs), log_probs, context.table)
        return context.keep_words_whole(positions, corrected)

    def correct(self, candidates: Candidates, log_probs: Tensor, table: TermTable) -> Tensor:
        """Return `log_probs` (queries, vocabulary) with the candidates and terms reweighted."""
        new, term_shift, total = self._weigh(candidates)
        # Where an id occurs twice, `scatter_` must get the value of the first for both.
        is_same = candidates.ids[:, :, None] == candidates.ids[:, None, :]
        new = new.gather(1, is_same.byte().argmax(2))
        shifts = term_shift[:, None].expand(-1, len(table.generated_ids))
        shifted = log_probs.index_add(1, table.generated_ids, shifts)
        return shifted.scatter_(1, candidates.ids, new).sub_(total[:, None])

    def nll(
        self, candidates: Candidates, targets: Tensor, log_probs: Tensor, is_term: Tensor
    ) -> Tensor:
        """Return the loss on `targets` (queries,) after `correct`, without the whole vocabulary.

        `log_probs` (queries,) is what the model gave each target, and `is_term` marks the terms.
        """
        new, term_shift, total = self._weigh(candidates)
        is_target = (candidates.ids == targets[:, None]) & candidates.is_active
        corrected = new.masked_fill(~is_target, 0).sum(1)
        return total - corrected.where(is_target.any(1), log_probs + term_shift * is_term)

    def _weigh(self, candidates: Candidates) -> tuple[Tensor, Tensor, Tensor]:
        """Return logs: of each candidate's new mass, the factor on other terms, and the new total.

        They are (queries, candidates), (queries,) and (queries,).
        """
        is_active, old = candidates.is_active, candidates.log_probs
        activations = functional.gelu(_affine(candidates.features.float(), self.hidden))
        shifts = (_GAIN * _affine(activations, self.output)).clamp(-_MAX_SHIFT, _MAX_SHIFT)
        # The floor keeps gradients finite where no route is open.
        routes, term_shift = candidates.routes.clamp(min=-1e4), shifts[:, -1, 0]
        new = (routes + shifts[:, :-1]).logsumexp(2).where(is_active, old)
        untouched = (1 - (old.exp() * is_active).sum(1) - candidates.other_terms).clamp(min=0)
        total = (
            untouched + candidates.other_terms * term_shift.exp() + (new.exp() * is_active).sum(1)
        )
        return new, term_shift, total.clamp(min=1e-30).log()


class GraphCache:
    """Runs one function as a CUDA graph, and keeps the graphs of the latest few input shapes."""

    def __init__(self) -> None:
        self._graphs: dict[Hashable, _Graph] = {}
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[type["GraphCache"], tuple[()]]:
        """A copy starts empty, since graphs can't be copied."""
        return GraphCache, ()

    def run(self, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        """Return `function(*inputs)`. It may not synchronise, or copy from the host.

        For inputs of the same shapes, every call must pass an equivalent function.
        """
        stream = torch.cuda.current_stream(inputs[0].device)  # It orders the uses of a graph.
        key = stream, *(tensor.shape for tensor in inputs)
        with self._lock, torch.inference_mode(False), torch.no_grad():
            graph = self._graphs.pop(key, None) or _Graph(function, inputs, stream)
            self._graphs[key] = graph
            if len(self._graphs) > _KEPT_GRAPHS:
                del self._graphs[next(iter(self._graphs))]
            return graph.replay(inputs)


class _Graph:
    def __init__(
        self, function: Callable[..., Tensor], inputs: Sequence[Tensor], stream: torch.cuda.Stream
    ) -> None:
        self._function = function  # The graph reads the tensors that this holds.
        self._inputs = [tensor.clone() for tensor in inputs]
        self._graph, side_stream = torch.cuda.CUDAGraph(), torch.cuda.Stream(stream.device)
        side_stream.wait_stream(stream)
        # `torch.cuda.graph` would also empty the allocator's cache, and stall other threads.
        with torch.cuda.stream(side_stream):
            function(*self._inputs)  # Libraries set themselves up on a first call.
            self._graph.capture_begin(capture_error_mode="thread_local")
            try:
                self._output = function(*self._inputs)
            finally:
                self._graph.capture_end()
        stream.wait_stream(side_stream)

    def replay(self, inputs: Sequence[Tensor]) -> Tensor:
        for buffer, tensor in zip(self._inputs, inputs, strict=True):
            buffer.copy_(tensor)
        self._graph.replay()
        return self._output.clone()


def _affine(values: Tensor, matrix: Tensor) -> Tensor:
    return functional.linear(values, matrix[:, :-1], matrix[:, -1])
