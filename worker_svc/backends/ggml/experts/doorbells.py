"""The CPU computes its share of a decode step's misses while the card's one graph runs.

The card rings each layer's doorbell once it has written that layer's inputs to pinned memory, and
the CPU answers once it has written the outputs there. The CPU's whole step is one ggml graph on a
thread of its own, which holds no GIL. `setup/doorbell.c` has its waiting and answering.
"""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from evener.errors import DeviceError
from evener.ggml import Type
from worker_svc.backends.ggml.device import wrap
from worker_svc.backends.ggml.executor import Executor
from worker_svc.backends.ggml.experts.policy import ABSENT
from worker_svc.backends.ggml.experts.source import ExpertSource
from worker_svc.backends.ggml.graph import Graph
from worker_svc.backends.ggml.moe import run_experts
from worker_svc.backends.ggml.tensor import floats, ints

MAX_CHOICES = 128  # of a layer in a step; `fetch` compares every pair of them

_CPU_TIMEOUT_S = 30
_KEPT_PROGRAMS = 32
_DOORBELL = np.dtype(
    {
        "names": ["rung", "answered", "timeout_ns", "busy_ns"],
        "formats": [np.int32, np.int32, np.int64, np.int64],
        "offsets": [0, 128, 136, 152],
        "itemsize": 256,
    }
)


class Doorbells:
    """This class owns all the pinned memory through which the card and the CPU speak."""

    def __init__(self, source: ExpertSource, top_k: int, hidden: int) -> None:
        """Allocate the pinned memory through which the card hands missed experts to the CPU.

        Each layer has a *bell*: flags that the card sets to ask, and the CPU to answer.
        """
        card = source.card
        assert card.host and card.kernels
        self._source = source
        self._top_k = top_k
        self._hidden = hidden
        self._wait = card.kernels.doorbell_callback("wait")
        self._post = card.kernels.doorbell_callback("post")
        self._executor = Executor(card.host, _KEPT_PROGRAMS)
        self._thread = ThreadPoolExecutor(1, "cpu-experts")
        self._serving: Future[object] | None = None
        self._layers: list[int] = []  # that are being served

        def pinned(dtype: np.typing.DTypeLike, *shape: int) -> np.ndarray:
            memory = card.allocate_pinned(np.dtype(dtype).itemsize * int(np.prod(shape)))
            memory.fill(0)
            return memory.view(dtype).reshape(shape)

        layers = len(source.layers)
        self.bells = pinned(_DOORBELL, layers)
        self.bells["timeout_ns"] = _CPU_TIMEOUT_S * 1e9
        self.has_stalled = pinned(np.int32, 1)
        # For each layer and choice: its expert, the slot if it was fetched, and twice its slot in
        # RAM if it is the CPU's. The last row always has real slots, to look up scales by.
        self.reports = pinned(np.int32, layers, 4, MAX_CHOICES)
        self.x = pinned(np.float32, MAX_CHOICES // top_k, hidden)
        self.outputs = pinned(np.float32, MAX_CHOICES, hidden)

    def start(self, layers: Sequence[tuple[int, int]], needs_cpu: bool) -> None:
        """Reset the flags that the card and the CPU share, before a decode step.

        `layers` has (index, tokens) for each layer that may miss. With `needs_cpu`, a thread starts
        the CPU's graph, which waits for the card at each of those layers.
        """
        self.bells["rung"] = 0
        self.bells["answered"] = 0
        self.has_stalled[0] = 0
        self.reports[:, 1:3] = ABSENT
        self._layers = [layer for layer, _ in layers]
        if needs_cpu:
            program = self._executor.prepare(lambda x: self._record(x, layers), key=tuple(layers))
            self._serving = self._thread.submit(self._executor.launch, program)

    def finish(self) -> None:
        """Wait for the CPU and the card to end the step.

        The CPU comes first, since waiting for a card takes a core.
        """
        if self._serving:
            self._serving.result()
            self._serving = None
        self._source.card.synchronize()
        if self.has_stalled[0]:
            raise DeviceError("the card gave up waiting for the experts that the CPU computes")

    def stop(self) -> list[int]:
        """Return the layers of the step that was started, if any. End it, if it did not finish."""
        self._source.card.synchronize()
        if self._serving:
            self.bells["rung"] = 1
            self._serving.exception()
            self._serving = None
        layers = self._layers
        self._layers = []
        return layers

    def _record(self, graph: Graph, layers: Sequence[tuple[int, int]]) -> None:
        """Record the CPU's graph for these (layer, tokens).

        In each layer it waits for the card's flag, runs the missed experts, and sets its own flag.
        """

        def call(callback: int, layer: int) -> None:
            bell = self.bells[layer:].ctypes.data
            graph.keep(graph.op("custom_4d", Type.I32, 1, 1, 1, 1, None, 0, callback, 1, bell))

        for layer, tokens in layers:
            slots = [
                graph.lift(wrap(x, ints(tokens, self._top_k))) for x in self.reports[layer, 2:]
            ]
            x = graph.lift(wrap(self.x, floats(tokens, self._hidden)))
            call(self._wait, layer)
            outputs = run_experts(self._source.ram.stacks[layer].weights, x, *slots)
            graph.compute_into(outputs, wrap(self.outputs, outputs.layout))
            call(self._post, layer)
