"""ggml's scheduler optimises our graphs and lays them out, in scratch memory that we supply.

The scheduler would allocate that memory itself. It is given a buffer type that asks us instead, so
that a prefill's scratch can lie over the expert cache. The structs for that are those of ggml's
interface to its back ends, in `ggml-backend-impl.h`.
"""

import ctypes
from collections.abc import Callable, Sequence

from evener import ggml
from evener.ggml import lib
from worker_svc.backends.ggml.device import GgmlDevice, graph_error
from worker_svc.backends.ggml.tensor import Buffer, Context, free_with
from worker_svc.backends.interface import OutOfMemoryError

_AllocateBuffer = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)


class _BufferType(ctypes.Structure):
    _fields_ = (
        ("get_name", ctypes.c_void_p),
        ("alloc_buffer", _AllocateBuffer),
        ("alloc_buffer_n", ctypes.c_void_p),
        ("get_alignment", ctypes.c_void_p),
        ("get_max_size", ctypes.c_void_p),
        ("other_functions", ctypes.c_void_p * 3),
        ("device", ctypes.c_void_p),
        ("context", ctypes.c_void_p),
    )


class _BufferFunctions(ctypes.Structure):
    _fields_ = (("free_buffer", ctypes.c_void_p), ("others", ctypes.c_void_p * 13))


class _Buffer(ctypes.Structure):
    _fields_ = (
        ("functions", _BufferFunctions),
        ("buffer_type", ctypes.c_void_p),
        ("context", ctypes.c_void_p),
        ("size", ctypes.c_size_t),
    )


_new_buffer = ctypes.CFUNCTYPE(
    ctypes.c_void_p, ctypes.c_void_p, _BufferFunctions, ctypes.c_void_p, ctypes.c_size_t
)(("ggml_backend_buffer_init", ggml.LIBRARY))

# From the bytes that are needed, to a buffer and how many of its first bytes may be used.
AllocateScratch = Callable[[int], tuple[Buffer, int]]


class CompiledGraph:
    """A compiled graph is a ggml graph of at most `size` tensors that computes `roots` in order."""

    def __init__(self, roots: Sequence[int], size: int) -> None:
        self.size = size
        # Each False says that the graph has no gradients.
        self._context = Context(0, lib.graph_overhead_custom(size, False))
        self.pointer: int = lib.new_graph_custom(self._context.pointer, size, False)
        for root in roots:
            lib.build_forward_expand(self.pointer, root)

    def nodes(self) -> list[int]:
        return _pointers(lib.graph_nodes(self.pointer), lib.graph_n_nodes(self.pointer))


class GraphScheduler:
    """A scheduler takes graphs of up to `size` tensors, and gives the CPU what the device lacks.

    When a graph needs more scratch, `allocate` is called, and all earlier layouts become invalid.
    """

    def __init__(self, device: GgmlDevice, size: int, allocate: AllocateScratch) -> None:
        """Create a ggml scheduler for graphs of up to `size` tensors.

        It gets its scratch from `allocate`, which maps the bytes needed to a buffer and its usable
        bytes.
        """
        self.device = device
        self.size = size
        self._buffer_type = _borrowing_type(device, allocate)
        streams = [device.scheduler_stream]
        buffer_types = [ctypes.addressof(self._buffer_type)]
        if not device.is_host:
            streams.append(device.cpu_stream)
            buffer_types.append(lib.backend_cpu_buffer_type())
        arrays = ((ctypes.c_void_p * len(each))(*each) for each in (streams, buffer_types))
        # The flags turn off ggml's pipeline parallelism, and its offloading of the CPU's nodes.
        self.pointer: int = lib.backend_sched_new(*arrays, len(streams), size, False, False)
        free_with(self, lib.backend_sched_free, self.pointer)
        self._context = Context(1)
        self._blank = CompiledGraph([lib.arange(self._context.pointer, 0, 1, 1)], 1)

    def reserve(self, graph: CompiledGraph) -> None:
        """Grow the scratch to what this graph needs."""
        if not lib.backend_sched_reserve(self.pointer, graph.pointer):
            raise graph_error(ggml.STATUS_ALLOC_FAILED)

    def lay_out(self, graph: CompiledGraph) -> None:
        """Give the tensors their addresses, and the graph the id by which CUDA recognises it."""
        # The allocator would reuse its last layout for any graph of as many nodes, however wired.
        self.reserve(self._blank)
        if not lib.backend_sched_alloc_graph(self.pointer, graph.pointer):
            raise graph_error(ggml.STATUS_ALLOC_FAILED)

    def compute(self, graph: CompiledGraph) -> None:
        """Run a graph that the device and the CPU must share, and wait for it."""
        self.device.synchronize()
        self.lay_out(graph)
        if status := lib.backend_sched_graph_compute(self.pointer, graph.pointer):
            raise graph_error(status)


def _borrowing_type(device: GgmlDevice, allocate: AllocateScratch) -> _BufferType:
    """Return a copy of the device's ggml buffer type that gets its memory from `allocate`.

    Its buffers only refer to that memory, so freeing one frees nothing on the device.
    """

    def alloc_buffer(_: int, nbytes: int) -> int | None:
        """Return a ggml buffer over our memory that cannot free it, or None if there is no room."""
        try:
            memory, usable_bytes = allocate(nbytes)
        except OutOfMemoryError:
            return None
        real = _Buffer.from_address(memory.pointer)
        assert real.size == memory.nbytes, "ggml's buffer struct has changed"
        functions = _BufferFunctions(None, real.functions.others)
        pointer: int = _new_buffer(real.buffer_type, functions, real.context, usable_bytes)
        return pointer

    buffer_type = _BufferType.from_buffer_copy(_BufferType.from_address(device.buffer_type))
    buffer_type.alloc_buffer = _AllocateBuffer(alloc_buffer)
    buffer_type.get_max_size = None  # so that the scratch is always one buffer
    return buffer_type


def _pointers(address: int, count: int) -> list[int]:
    return list((ctypes.c_size_t * count).from_address(address))
