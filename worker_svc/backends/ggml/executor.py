"""An executor runs recorded programs on a device, and keeps recent ones until they are stale.

A program stays valid until memory that it uses moves. The executor sees its scratch move.
The only other memory that ever moves is the KV pool, whose owner then calls `forget`.
"""

import functools
from collections import OrderedDict
from collections.abc import Callable, Generator, Hashable, Iterator
from dataclasses import dataclass

import numpy as np
import structlog

from evener.errors import InputError
from evener.ggml import TensorStruct, lib
from evener.planning.memory import DECODE_HEADROOM
from worker_svc.backends.ggml.device import GgmlDevice
from worker_svc.backends.ggml.graph import Graph, Node, Segment
from worker_svc.backends.ggml.head_sizes import refuse_omitted_head
from worker_svc.backends.ggml.inputs import input_writer
from worker_svc.backends.ggml.scheduler import CompiledGraph, GraphScheduler
from worker_svc.backends.ggml.tensor import Buffer, GgmlTensor, Region
from worker_svc.backends.interface import Floats

log = structlog.get_logger()

Build = Callable[[Graph], Node | None]  # returns what the host is to read, if anything
BuildInSteps = Callable[[Graph], Generator[None, None, Node | None]]


@dataclass(frozen=True, eq=False)
class Program:
    """A program is a recorded `Graph`, laid out in memory and ready to launch."""

    write_inputs: Callable[[object], None]
    steps: list[CompiledGraph | Callable[[], object]]
    output: GgmlTensor | None
    owned: list[object]
    needs_cpu: bool  # for an operation that the device lacks; such a program runs only once


class _GraphMemory:
    """This memory holds the programs' scratch, and their tensors that must outlast one graph.

    In a borrowed region the first lies at the start and the second at the end. What does not fit
    there is allocated.
    """

    def __init__(self, device: GgmlDevice, borrowed: Region | None, headroom: float) -> None:
        """Start with no memory. It is taken from `borrowed` where it fits, and else allocated.

        `headroom` is the fraction added to each request, so that the memory seldom has to grow.
        """
        self._device = device
        self._borrowed = borrowed
        self._headroom = headroom
        self._scratch: Region | None = None
        self._persistent: Region | None = None
        self.scratch_moves = 0

    @property
    def nbytes(self) -> int:
        return sum(region.nbytes for region in (self._scratch, self._persistent) if region)

    def grow_scratch(self, nbytes: int) -> tuple[Buffer, int]:
        """Replace the scratch with `nbytes` or more, and return its buffer and usable bytes."""
        self._device.synchronize()
        self.scratch_moves += 1
        self._scratch = None
        self._scratch = self._take(nbytes, from_end=False)
        return self._scratch.buffer, self._scratch.nbytes

    def persistent(self, nbytes: int) -> Region:
        """Return `nbytes` or more for inputs and other tensors that outlast one ggml graph."""
        if not self._persistent or nbytes > self._persistent.nbytes:
            self._device.synchronize()
            self._persistent = None
            self._persistent = self._take(nbytes, from_end=True)
        return self._persistent

    def _take(self, nbytes: int, from_end: bool) -> Region:
        """Return `nbytes` plus headroom from one end of the borrowed region, or newly allocated."""
        nbytes = self._device.aligned(int(nbytes * (1 + self._headroom)))
        borrowed = self._borrowed
        if borrowed and self.nbytes + nbytes <= borrowed.nbytes:
            return borrowed.part(borrowed.nbytes - nbytes if from_end else 0, nbytes)
        if borrowed:
            log.warning("a prefill needs more memory than was planned", extra_bytes=nbytes)
        return Region(self._device.allocate(nbytes), 0, nbytes)


class Executor:
    """An executor's programs share memory, so the device runs them one after another."""

    def __init__(self, device: GgmlDevice, kept_programs: int = 0) -> None:
        """Make an executor that caches up to `kept_programs` recorded programs for reuse."""
        self.device = device
        self._kept_programs = kept_programs
        self._programs = OrderedDict[Hashable, Program]()
        self._prepared: Program | None = None
        self._generation = 0  # counts the calls of `forget`
        self.release()

    @property
    def nbytes(self) -> int:
        """Return how much of the device's memory the programs have needed so far."""
        return self._memory.nbytes

    def run(self, build: Build, feed: object = None, key: Hashable = None) -> Floats | None:
        """Run the program that is cached under `key`, or else the one that `build` records.

        The program's inputs are computed from `feed`, such as a batch. Return the values of the
        node that `build` returned. If it returned None, the program may still be running.
        """
        return self.launch(self.prepare(build, feed, key))

    def prepare(self, build: Build, feed: object = None, key: Hashable = None) -> Program:
        """Return the program cached under `key`, or else recorded by `build`, ready to launch.

        Its inputs are written from `feed`, such as a batch. The last program may still be running.
        """
        if program := self._programs.get(key):
            self._programs.move_to_end(key)
        else:
            graph = Graph(self.device)
            program = self._compile(graph, build(graph), key)
        program.write_inputs(feed)
        self._prepared = program
        return program

    def is_prepared(self, program: Program) -> bool:
        """Return whether the program can be launched, which it cannot once another is prepared."""
        return program is self._prepared

    def launch(self, program: Program) -> Floats | None:
        """Launch the program that was last prepared, and wait for its output if it has one."""
        assert program is self._prepared and self._scheduler
        self._prepared = None
        for step in program.steps:
            if not isinstance(step, CompiledGraph):
                step()
            elif program.needs_cpu:
                self._programs.clear()  # its layout may move the scratch
                self._scheduler.compute(step)
            else:
                self.device.launch(step.pointer, program)
        if not program.output:
            return None
        values = np.empty(program.output.shape, np.float32)
        self.device.read_into(values, program.output)
        return values

    def record_ahead(self, build: BuildInSteps, key: Hashable) -> Iterator[None]:
        """Record a program and cache it under `key`, yielding each time that `build` does.

        The recording is abandoned if the key is already cached, or if `forget` is called meanwhile.
        """
        generation = self._generation
        graph = Graph(self.device)
        steps = build(graph)
        try:
            while key not in self._programs and generation == self._generation:
                next(steps)
                yield
            graph.close()
        except StopIteration as done:
            self._compile(graph, done.value, key)

    def forget(self) -> None:
        """Drop all programs, because memory that they use is about to move."""
        self.device.synchronize()
        self._programs.clear()
        self._prepared = None
        self._generation += 1

    def release(self, borrowed: Region | None = None) -> None:
        """Drop all programs and free their memory.

        Later programs run in `borrowed`, if given, which must start at its buffer's first byte.
        """
        self.forget()
        self.borrowed_bytes = borrowed.nbytes if borrowed else 0
        self._scheduler: GraphScheduler | None = None
        headroom = DECODE_HEADROOM if self._kept_programs else 0
        self._memory = _GraphMemory(self.device, borrowed, headroom)

    def _compile(self, graph: Graph, result: Node | None, key: Hashable) -> Program:
        """Lay a recorded graph out in memory, and return it as a program.

        `result` is the node that the host reads after a run. An executor that keeps programs caches
        it under `key`, unless an operation falls back to the CPU. If the scratch memory has to
        move, all earlier programs are dropped.
        """
        output = None
        if result is not None:
            lib.set_output(result.pointer)
            graph.keep(result)
            output = GgmlTensor(result.pointer, len(result.shape), None)
        graph.close()
        steps = [
            CompiledGraph(step.roots, step.tensors) if isinstance(step, Segment) else step
            for step in graph.steps
            if not isinstance(step, Segment) or step.roots
        ]
        graphs = [step for step in steps if isinstance(step, CompiledGraph)]
        needs_cpu = self._report_fallbacks(graphs)

        moves = self._memory.scratch_moves
        try:
            region = self._place_persistent(graph)
            self._lay_out(graphs, needs_cpu)
        finally:
            self._prepared = None
            if self._memory.scratch_moves != moves:
                self._programs.clear()
        program = Program(
            input_writer(graph, region if self._kept_programs else None),
            steps,
            output,
            graph.owned,
            needs_cpu,
        )
        if self._kept_programs and not needs_cpu:
            self._programs[key] = program
            if len(self._programs) > self._kept_programs:
                self._programs.popitem(last=False)
        return program

    def _place_persistent(self, graph: Graph) -> Region | None:
        """Give addresses to the graph's inputs and to the values that outlast a graph break.

        A break is where host code runs between two ggml graphs. Return the region used, if any.
        """
        if not graph.persistent:
            return None
        sizes = [self.device.footprint(tensors[0]) for tensors in graph.persistent]
        region = self._memory.persistent(sum(sizes))
        if self._kept_programs:  # the program keeps this region if later ones need a larger one
            graph.owned.append(region)
        for tensors, part in zip(graph.persistent, region.split(sizes), strict=True):
            for tensor in tensors:
                part.buffer.place(tensor, part.offset)
        return region

    def _lay_out(self, graphs: list[CompiledGraph], needs_cpu: bool) -> None:
        """Give the graphs' tensors addresses in the scratch, with a larger scheduler if need be.

        With `needs_cpu`, some operation falls back to the CPU, and each graph is laid out only as
        it runs.
        """
        size = max((graph.size for graph in graphs), default=1)
        if not self._scheduler or self._scheduler.size < size:
            self._programs.clear()
            self._scheduler = GraphScheduler(self.device, 2 * size, self._memory.grow_scratch)
        if needs_cpu:
            return
        if len(graphs) > 1:  # the scratch must not move between their layouts
            for graph in graphs:
                self._scheduler.reserve(graph)
        for graph in graphs:
            self._scheduler.lay_out(graph)

    def _report_fallbacks(self, graphs: list[CompiledGraph]) -> bool:
        """Warn of each operation that falls back to the CPU, and return whether there is any.

        Raise InputError instead for one that works in place, or for attention with a head size that
        the card's module was built without.
        """
        nodes = (node for graph in graphs for node in graph.nodes())
        fallbacks = [node for node in nodes if not self.device.supports(node)]
        for node in fallbacks:
            struct = TensorStruct.from_address(node)
            source = TensorStruct.from_address(struct.src[0] or node)
            operation = lib.op_desc(node).decode()
            kind = lib.type_name(source.type).decode()
            if struct.view_src:  # it writes to the device's memory, so the scheduler would abort
                raise InputError(f"This device cannot run {operation} on {kind}. Try --kv f16.")
            refuse_omitted_head(operation, source.ne[0])
            _warn_once(operation, kind, source.ne[0])
        return bool(fallbacks)


@functools.cache
def _warn_once(operation: str, kind: str, width: int) -> None:
    log.warning(
        "the card lacks an operation, so the CPU runs it, slowly",
        operation=operation,
        format=kind,
        width=width,
    )
