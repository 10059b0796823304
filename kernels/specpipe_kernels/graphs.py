"""Graph capture: device work that is launched once and then replayed."""

import gc
from collections.abc import Callable, Hashable
from typing import Any

import torch


class Graphs:
    """For a device without graphs: the work runs eagerly every time."""

    def __init__(self) -> None:
        self.running: CapturedGraph[Any] | None = None

    def capture_graph[Result](self, work: Callable[[], Result]) -> Callable[[], Result]:
        """A function that repeats the launches of `work`, which need not have run, and returns what it returned."""
        return work

    def get_constant[Result](self, create: Callable[..., Result], *arguments: Hashable) -> Result:
        """For tensors that come from the host. A `CapturedGraph` creates them before its capture, and keeps them."""
        if self.running is None:
            return create(*arguments)
        if (create, arguments) not in self.running.constants:
            self.running.constants[create, arguments] = create(*arguments)
        constant: Result = self.running.constants[create, arguments]
        return constant


class CapturedGraph[Result]:
    """Work that is the same launches at every call, and neither reads from the device nor copies to it.

    The first call runs it, which compiles kernels and makes buffers. The second captures it. Tensors that it allocates
    share their memory with other graphs: a result that must persist goes into a buffer from before the capture.
    """

    def __init__(self, graphs: Graphs, work: Callable[[], Result]) -> None:
        self._graphs, self._work, self._has_run = graphs, work, False
        self._replay: Callable[[], Result] | None = None
        self.constants: dict[Hashable, Any] = {}

    def __call__(self) -> Result:
        self._graphs.running = self
        try:
            if self._has_run and self._replay is None:
                self._replay = self._graphs.capture_graph(self._work)
            result = (self._replay or self._work)()
            self._has_run = True
            return result
        finally:
            self._graphs.running = None


class CudaGraphs(Graphs):
    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._stream = torch.cuda.Stream(device)
        self._first_graph: torch.cuda.CUDAGraph | None = None  # it keeps the shared pool alive

    def capture_graph[Result](self, work: Callable[[], Result]) -> Callable[[], Result]:
        """`torch.cuda.graph` would wait for the device and empty the allocator's cache at every capture."""
        graph, was_collecting = torch.cuda.CUDAGraph(), gc.isenabled()
        gc.disable()  # freeing another graph would break the capture
        try:
            with torch.cuda.stream(self._stream):
                graph.capture_begin(
                    self._first_graph.pool() if self._first_graph else None, capture_error_mode="thread_local"
                )
                try:
                    result = work()
                finally:
                    graph.capture_end()
        finally:
            if was_collecting:
                gc.enable()
        self._first_graph = self._first_graph or graph

        def replay_graph() -> Result:
            graph.replay()
            return result

        return replay_graph
