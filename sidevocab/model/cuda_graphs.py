"""Running a function of many small CUDA kernels as one launch."""

import threading
from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor

_KEPT_GRAPHS = 8


class GraphCache:
    """Captures a graph for each new shape of the inputs, and keeps the latest few."""

    def __init__(self) -> None:
        self._graphs: dict[Hashable, _Graph] = {}
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[type["GraphCache"], tuple[()]]:
        """A copy starts empty, since graphs can't be copied."""
        return GraphCache, ()

    def run(self, name: Hashable, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        """Return `function(*inputs)`. It may not wait for the device, or copy from the host.

        Args:
            name: Functions of one name are taken to be the same.
            function: What to run.
            *inputs: Tensors on one CUDA device.
        """
        stream = torch.cuda.current_stream(inputs[0].device)  # It orders the uses of a graph.
        key = name, stream, *(tensor.shape for tensor in inputs)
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
