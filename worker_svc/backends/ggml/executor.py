"""Runs recorded programs on a device, and keeps the recent ones to run again.

ggml's scheduler optimises each graph, gives it the id by which CUDA recognises it, and lays it out
in one scratch buffer. A graph that lies wholly on the device is then launched directly, so that
all of an executor's graphs share that buffer and keep their addresses.
"""

import ctypes
import functools
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import numpy as np
import structlog

from evener.errors import InputError
from evener.ggml import TensorStruct, lib
from worker_svc.backends.ggml.device import GgmlDevice, check_status
from worker_svc.backends.ggml.graph import Fill, Graph, Node, Segment
from worker_svc.backends.ggml.tensor import Buffer, Context, GgmlTensor, free_with
from worker_svc.backends.interface import Floats, OutOfMemoryError

log = structlog.get_logger()

Build = Callable[[Graph], Node | None]  # returns what the host is to read, if anything
_Recording = tuple[Graph, GgmlTensor | None]


class CompiledGraph:
    def __init__(self, roots: Sequence[int], size: int) -> None:
        self.size, self.is_laid_out = size, False
        self._context = Context(0, lib.graph_overhead_custom(size, False))
        self.pointer: int = lib.new_graph_custom(self._context.pointer, size, False)
        for root in roots:
            lib.build_forward_expand(self.pointer, root)

    def nodes(self) -> list[int]:
        return [lib.graph_node(self.pointer, i) for i in range(lib.graph_n_nodes(self.pointer))]


@dataclass(frozen=True)
class Program:
    inputs: list[tuple[GgmlTensor, Fill]]
    steps: list[CompiledGraph | Callable[[], object]]
    output: GgmlTensor | None
    owned: list[object]


class GraphScheduler:
    """ggml's, for graphs of up to `size` tensors, with the CPU behind the device."""

    def __init__(self, device: GgmlDevice, size: int) -> None:
        streams = list(dict.fromkeys([device.stream, device.cpu_stream]))
        array = (ctypes.c_void_p * len(streams))(*streams)
        self.device, self.size = device, size
        self.pointer: int = lib.backend_sched_new(array, None, len(streams), size, False, False)
        free_with(self, lib.backend_sched_free, self.pointer)
        self._context = Context(1)
        self._blank = CompiledGraph([lib.arange(self._context.pointer, 0, 1, 1)], 1)

    @property
    def scratch_bytes(self) -> int:
        return int(lib.backend_sched_get_buffer_size(self.pointer, self.device.stream))

    def lay_out(self, graph: CompiledGraph) -> None:
        """This moves the scratch buffer if the graph needs a larger one."""
        # The allocator would reuse its last layout for any graph of as many nodes, however wired.
        is_reset = lib.backend_sched_reserve(self.pointer, self._blank.pointer)
        if not (is_reset and lib.backend_sched_alloc_graph(self.pointer, graph.pointer)):
            raise OutOfMemoryError("a graph's scratch memory was refused")
        graph.is_laid_out = True

    def measure(self, graph: CompiledGraph) -> int:
        sizes = (ctypes.c_size_t * 2)()
        lib.backend_sched_reserve_size(self.pointer, graph.pointer, sizes)
        lib.backend_sched_reset(self.pointer)
        return int(sizes[0])


class Executor:
    """Its programs share memory, so one must end before the next starts."""

    def __init__(self, device: GgmlDevice, kept_programs: int = 0) -> None:
        self.device, self._kept_programs = device, kept_programs
        self._programs = OrderedDict[Hashable, Program]()
        self._scheduler: GraphScheduler | None = None
        self._pinned: Buffer | None = None
        self._running: Program | None = None
        self._recorded: dict[Build, _Recording] = {}  # at most one, ahead of its run

    @property
    def nbytes(self) -> int:
        """Of the device's memory."""
        scratch = self._scheduler.scratch_bytes if self._scheduler else 0
        return scratch + (self._pinned.nbytes if self._pinned else 0)

    def run(
        self, build: Build, feed: object, key: Hashable = None, then: Build | None = None
    ) -> Floats | None:
        """Run the program that `build` records, or the one kept under `key`, on inputs from `feed`.

        It may still be running on return, unless it has an output. The one likely to be run next,
        `then`, is recorded while the device works on this one's first graph.
        """
        kept = self._programs.pop(key, None)
        program = kept or self._compile(build)
        if self._kept_programs:
            self._programs[key] = program
            if len(self._programs) > self._kept_programs:
                self._programs.popitem(last=False)
        if not kept:  # laying it out may move the scratch that the last one is using
            self.device.synchronize()
        self._running = program  # the device may read its tensors until the next one starts
        for tensor, fill in program.inputs:
            self.device.write(tensor, fill(feed))
        for step in program.steps:
            if not isinstance(step, CompiledGraph):
                step()
            elif step.is_laid_out:
                self.device.launch(step.pointer)
            else:
                self._run_first(step)
            if then:
                self._recorded, then = {then: self._record(then)}, None
        if not (output := program.output):
            return None
        return self.device.read(output, output.layout.nbytes).view(np.float32).reshape(output.shape)

    def measure(self, build: Build) -> int:
        """The device memory that a program needs, without running it."""
        program = self._compile(build)
        graphs = [step for step in program.steps if isinstance(step, CompiledGraph)]
        scratch = max(GraphScheduler(self.device, graph.size).measure(graph) for graph in graphs)
        return scratch + (self._pinned.nbytes if self._pinned else 0)

    def forget(self) -> None:
        """Drop the kept programs, and so their hold on the tensors that they use."""
        self.device.synchronize()
        self._programs.clear()
        self._recorded.clear()
        self._running = None

    def release(self) -> None:
        """Give back all device memory, until the next run."""
        self.forget()
        self._scheduler = self._pinned = None

    def _record(self, build: Build) -> _Recording:
        graph = Graph(self.device)
        output = None
        if (node := build(graph)) is not None:
            lib.set_output(node.pointer)
            graph.keep(node)
            output = GgmlTensor(node.pointer, len(node.shape), None)
        graph.close()
        return graph, output

    def _compile(self, build: Build) -> Program:
        recorded = self._recorded.pop(build, None)
        graph, output = recorded or self._record(build)
        sizes = [self.device.footprint(tensors[0]) for tensors in graph.pinned]
        if not self._pinned or sum(sizes) > self._pinned.nbytes:
            self.forget()
            self._pinned = None  # freed first, so that the two never stand side by side
            self._pinned = self.device.allocate(sum(sizes))
        offset = 0
        for tensors, size in zip(graph.pinned, sizes, strict=True):
            for tensor in tensors:
                self._pinned.place(tensor, offset)
            offset += size

        steps = [
            CompiledGraph(step.roots, step.tensors) if isinstance(step, Segment) else step
            for step in graph.steps
            if not isinstance(step, Segment) or step.roots
        ]
        return Program(graph.inputs, steps, output, graph.owned)

    def _run_first(self, graph: CompiledGraph) -> None:
        fallbacks = [node for node in graph.nodes() if not self.device.supports(node)]
        for node in fallbacks:
            _report_fallback(node)
        if not self._scheduler or self._scheduler.size < graph.size:
            self.device.synchronize()
            self._programs.clear()
            self._scheduler = GraphScheduler(self.device, 2 * graph.size)
        scheduler, scratch_bytes = self._scheduler, self._scheduler.scratch_bytes
        scheduler.lay_out(graph)
        is_whole = lib.backend_sched_get_n_splits(scheduler.pointer) == 1 and not fallbacks
        # Kept programs point into the old scratch, and a split graph into the scheduler's copies.
        if scheduler.scratch_bytes != scratch_bytes or not is_whole:
            self._programs.clear()
        if is_whole:
            self.device.launch(graph.pointer)
        else:
            check_status(lib.backend_sched_graph_compute(scheduler.pointer, graph.pointer))


def _report_fallback(node: int) -> None:
    struct = TensorStruct.from_address(node)
    source = TensorStruct.from_address(struct.src[0] or node)
    operation, kind = lib.op_desc(node).decode(), lib.type_name(source.type).decode()
    if struct.view_src:  # it writes to the device's memory, so the scheduler would abort
        raise InputError(f"This device cannot run {operation} on {kind}. Try --kv f16.")
    _warn_once(operation, kind, source.ne[0])


@functools.cache
def _warn_once(operation: str, kind: str, width: int) -> None:
    log.warning(
        "the card lacks an operation, so the CPU runs it, slowly",
        operation=operation,
        format=kind,
        width=width,
    )
