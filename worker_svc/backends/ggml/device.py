"""A ggml device has its own memory, and one stream that runs copies and graphs in order."""

import ctypes
import math
import mmap
import time
from collections.abc import Iterable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from evener import ggml
from evener.errors import DeviceError
from evener.ggml import lib
from worker_svc.backends import kernel_errors
from worker_svc.backends.ggml.cpu_plans import CpuPlans
from worker_svc.backends.ggml.kernels.call import KernelRunner
from worker_svc.backends.ggml.tensor import (
    Buffer,
    Context,
    GgmlTensor,
    PlacedTensor,
    Region,
    TensorLayout,
    free_with,
    ints,
    unplaced,
)
from worker_svc.backends.interface import Bytes, OutOfMemoryError
from worker_svc.backends.storage import zero_anonymous
from worker_svc.cores import ThreadLimit

_BOUNCE_BYTES = 16 * 2**20
_CACHE_LINE_BYTES = 64
_VECTOR_BYTES = 16

_Queued = Literal["write", "graph or read"]

# Another thread queues many brief copies, and getting the GIL back would take longer than each.
_set_holding_gil = ggml.holding_gil(lib.backend_tensor_set_async)


class Copy(NamedTuple):
    """A copy takes `nbytes` from a host's `address` to `offset` in a tensor on the device."""

    target: GgmlTensor
    offset: int
    address: int
    nbytes: int


class GgmlDevice:
    """A device is the card whose ggml handle is `card`, or without one the host's CPU."""

    def __init__(
        self,
        threads: int,
        card: int | None = None,
        burst_threads: int | None = None,
        kernels: KernelRunner | None = None,
        features: frozenset[str] = frozenset(),
    ) -> None:
        """Open the device whose ggml handle is `card`, or without one the CPU.

        `burst_threads` replace `threads` for a step that is alone in the pipeline. `features` name
        the fast paths to use, all of which need `kernels`, the launcher of Triton kernels.
        """
        self.kernels = kernels
        self.features = features
        self.threads = threads
        self._burst_threads = burst_threads or threads
        self._thread_limit = ThreadLimit(max(threads, self._burst_threads))
        self.is_host = card is None
        self.host = None if self.is_host else GgmlDevice(threads)  # computes a card's misses

        cpu = lib.backend_dev_by_type(ggml.DeviceType.CPU)
        self.handle: int = card or cpu
        self._backend_name: bytes = lib.backend_reg_name(lib.backend_dev_backend_reg(self.handle))
        self._is_vulkan = self._backend_name == b"Vulkan"
        self.cpu_stream = self._new_stream(cpu)
        lib.backend_cpu_set_n_threads(self.cpu_stream, threads)
        self._cpu_plans = CpuPlans(threads)
        self._stream = self._new_stream(card) if card else self.cpu_stream
        self._upload_stream = self._new_stream(self.handle)
        # ggml's scheduler waits for its stream whenever it lays a graph out, so this one is idle.
        self.scheduler_stream = self._new_stream(card) if card else self.cpu_stream

        self.buffer_type: int = lib.backend_dev_buffer_type(self.handle)
        self.alignment: int = lib.backend_buft_get_alignment(self.buffer_type)
        # Vulkan binds a view by its address. Other kernels only want it to suit their vector loads.
        self.view_alignment = self.alignment if self._is_vulkan else _VECTOR_BYTES
        # ggml's Vulkan kernel for `get_rows` leaves part of a longer row of int32 uncopied.
        self.max_int_row = 512 if self._is_vulkan else None
        self.preferred_buffer_bytes: int = lib.backend_buft_get_max_size(self.buffer_type)

        # Copies from and to ordinary memory pass through this pinned ring.
        self._bounce = self.allocate_pinned(_BOUNCE_BYTES)
        self._bounce_address: int = self._bounce.ctypes.data
        self._bounced_bytes = 0
        self._last_queued: _Queued | None = None
        self._in_use: list[object] = []  # so that nothing is freed under queued work
        self._constants: dict[tuple[TensorLayout, bytes], PlacedTensor] = {}  # by their content

    @property
    def is_card(self) -> bool:
        """Return whether this is a card, real or emulated. Both get the same graphs."""
        return self.host is not None

    def use_cores(self, is_alone: bool) -> bool:
        """Set the next step's threads, and return whether other programs contend for the cores.

        A step that `is_alone` in the pipeline may use the larger, burst number of threads.
        """
        threads = self._thread_limit.allow(self._burst_threads if is_alone else self.threads)
        for device in filter(None, (self, self.host)):
            lib.backend_cpu_set_n_threads(device.cpu_stream, threads)
            device._cpu_plans.threads = threads
        return self._thread_limit.is_contended

    # Memory

    def free_bytes(self) -> int:
        return int(ggml.device_props(self.handle).memory_free)

    def allocate(self, nbytes: int) -> Buffer:
        """Return zeroed memory. The host's pages are taken only as they are written."""
        nbytes = max(nbytes, 1)
        if self.is_host:
            try:
                pages = mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
            except OSError:
                raise out_of_memory(nbytes) from None
            return wrap(np.frombuffer(pages, np.uint8)).buffer
        if not (pointer := lib.backend_buft_alloc_buffer(self.buffer_type, nbytes)):
            raise out_of_memory(nbytes)
        lib.backend_buffer_clear(pointer, 0)
        return Buffer(pointer)

    def allocate_tensors(self, layouts: Sequence[TensorLayout]) -> list[PlacedTensor]:
        """Return zeroed tensors, in as few buffers as suit the device."""
        sizes = [self.footprint(unplaced(layout)) for layout in layouts]
        regions = []
        for group in self.group_into_buffers(sizes):
            regions += Region(self.allocate(sum(group)), 0, sum(group)).split(group)
        return list(map(Region.tensor, regions, layouts))

    def group_into_buffers(self, sizes: Sequence[int]) -> list[list[int]]:
        """Cut these allocations' sizes into runs that may each share a buffer."""
        groups: list[list[int]] = []
        free_bytes = -1
        for nbytes in sizes:
            if nbytes > free_bytes:
                groups.append([])
                free_bytes = self.preferred_buffer_bytes
            groups[-1].append(nbytes)
            free_bytes -= nbytes
        return groups

    def zero(self, tensor: GgmlTensor) -> None:
        """Zero a tensor that lies in memory from `allocate`. On the host, that frees its pages."""
        self.synchronize()  # the fill is not on the stream
        if self.is_host:
            zero_anonymous(tensor.struct.data, tensor.layout.nbytes)
        else:
            lib.backend_tensor_memset(tensor.pointer, 0, 0, tensor.layout.nbytes)

    def takes_tensor(self, nbytes: int) -> bool:
        """Return whether kernels can use a tensor this large. Vulkan's limit is often 4 GiB."""
        context = Context(1)
        row = ints(1024)
        rows = unplaced(ints(math.ceil(nbytes / row.nbytes), *row.shape))
        index = unplaced(ints(1))
        return self.supports(lib.get_rows(context.pointer, rows.pointer, index.pointer))

    def footprint(self, tensor: GgmlTensor) -> int:
        """Return a tensor's bytes, with alignment and the guard that CUDA reads past its end."""
        nbytes: int = lib.backend_buft_get_alloc_size(self.buffer_type, tensor.pointer)
        return self.aligned(nbytes)

    def aligned(self, nbytes: int) -> int:
        return nbytes + -nbytes % self.alignment

    def constant(self, values: NDArray[np.float32] | NDArray[np.float16]) -> PlacedTensor:
        """Return a tensor of these few values, which stays on the device."""
        kind = ggml.Type.F32 if values.dtype == np.float32 else ggml.Type.F16
        layout = TensorLayout(kind, values.shape)
        key = layout, values.tobytes()
        if key not in self._constants:
            (self._constants[key],) = self.allocate_tensors([layout])
            self.write(self._constants[key], values)
        return self._constants[key]

    def allocate_pinned(self, nbytes: int) -> Bytes:
        """Return host memory that the device can copy from and to while the host goes on."""
        return self.try_allocate_pinned(nbytes)[0]

    def try_allocate_pinned(self, nbytes: int) -> tuple[Bytes, bool]:
        """Return host memory, and whether it is pinned. It is not if the driver refuses."""
        if not (pinned := lib.backend_dev_host_buffer_type(self.handle)):
            return np.empty(nbytes, np.uint8), self.is_host
        if not (pointer := lib.backend_buft_alloc_buffer(pinned, nbytes)):
            raise out_of_memory(nbytes)
        memory = (ctypes.c_uint8 * nbytes).from_address(lib.backend_buffer_get_base(pointer))
        free_with(memory, lib.backend_buffer_free, pointer)
        is_pinned = lib.backend_buffer_get_type(pointer) == pinned
        return np.frombuffer(memoryview(memory), np.uint8), is_pinned

    # The compute stream

    def supports(self, node: int) -> bool:
        """Return whether the device can run the operation of the ggml tensor at address `node`."""
        return bool(lib.backend_dev_supports_op(self.handle, node))

    def launch(self, graph: int, owner: object) -> None:
        """Start a graph that lies wholly on this device. `owner` keeps its tensors alive."""
        if self.is_host:
            status = self._cpu_plans.compute(graph, owner)
        else:
            self._last_queued = "graph or read"
            self._in_use.append(owner)
            status = lib.backend_graph_compute_async(self._stream, graph)
        if status:
            raise graph_error(status)
        if self.kernels and (error := kernel_errors.take(self)):
            raise error

    def synchronize(self) -> None:
        """Wait for all queued copies and graphs, and release the memory that they held."""
        if not self.is_host:
            lib.backend_synchronize(self._stream)
            self._in_use.clear()
            self._last_queued = None
        self._bounced_bytes = 0

    def start_write(self, target: GgmlTensor, offset: int, address: int, nbytes: int) -> None:
        """Queue a copy from pinned memory at `address` to `offset` bytes into the tensor."""
        self.start_writes([(target, offset, address, nbytes)])

    def start_writes(self, copies: Iterable[tuple[GgmlTensor, int, int, int]]) -> int:
        """Queue copies from pinned memory, and return their total bytes.

        Each is (target, byte offset in it, host address, bytes). The host's bytes must stay as they
        are until the copies end.
        """
        self._keep_order("write")
        total_bytes = 0
        for target, offset, address, nbytes in copies:
            lib.backend_tensor_set_async(self._stream, target.pointer, address, offset, nbytes)
            total_bytes += nbytes
        return total_bytes

    def start_read(self, source: GgmlTensor, offset: int, address: int, nbytes: int) -> None:
        """Queue a copy to pinned memory, which has the bytes after `synchronize`."""
        self._keep_order("graph or read")
        lib.backend_tensor_get_async(self._stream, source.pointer, address, offset, nbytes)

    def write_unpinned(self, target: GgmlTensor, offset: int, address: int, nbytes: int) -> None:
        """Queue a copy from ordinary memory, which may change as soon as this returns."""
        for start in range(0, nbytes, _BOUNCE_BYTES):
            size = min(_BOUNCE_BYTES, nbytes - start)
            bounce = self._take_bounce(size)
            ctypes.memmove(bounce, address + start, size)
            self.start_write(target, offset + start, bounce, size)
        if not self.is_host:
            self._in_use.append(target)

    def write(self, target: GgmlTensor, values: NDArray[Any], offset: int = 0) -> None:
        data = np.ascontiguousarray(values)
        self.write_unpinned(target, offset, data.ctypes.data, data.nbytes)

    def read_into(self, values: NDArray[Any], source: GgmlTensor, offset: int = 0) -> None:
        """Fill a contiguous array from the tensor, once all queued work has ended."""
        address = values.ctypes.data
        for start in range(0, values.nbytes, _BOUNCE_BYTES):
            size = min(_BOUNCE_BYTES, values.nbytes - start)
            bounce = self._take_bounce(size)
            self.start_read(source, offset + start, bounce, size)
            self.synchronize()
            ctypes.memmove(address + start, bounce, size)

    def read(self, source: GgmlTensor, nbytes: int, offset: int = 0) -> Bytes:
        data = np.empty(nbytes, np.uint8)
        self.read_into(data, source, offset)
        return data

    def count_kernel_reads(self, nbytes: int) -> None:
        """Note that kernels read this much host memory. Only an emulated card acts on it."""

    # The upload stream

    def upload(self, copies: Sequence[Copy], asked_s: float) -> float:
        """Make these copies from pinned memory beside any running graph, and return their seconds.

        One thread at a time may call this. `asked_s`, when the copies were first wanted, matters
        only to an emulated card.
        """
        start_s = time.perf_counter()
        if self._is_vulkan or self.is_host:
            # Vulkan's streams share one queue with the graphs, and only this call has its own.
            _set_all(copies)
        else:
            for target, offset, address, nbytes in copies:
                _set_holding_gil(self._upload_stream, target.pointer, address, offset, nbytes)
            lib.backend_synchronize(self._upload_stream)
        return time.perf_counter() - start_s

    def _keep_order(self, kind: _Queued) -> None:
        """Note that work of this `kind` is about to be queued. On Vulkan, wait for any other kind.

        Vulkan has a separate queue for writes, which could pass other work or be passed by a read.
        """
        if self._is_vulkan and self._last_queued not in (kind, None):
            lib.backend_synchronize(self._stream)
        self._last_queued = kind

    def _take_bounce(self, nbytes: int) -> int:
        """Return the address of `nbytes` of the pinned staging buffer, and wait if it is full."""
        if self.is_host:  # nothing is ever queued, so the same few pages serve every copy
            return self._bounce_address
        if self._bounced_bytes + nbytes > _BOUNCE_BYTES:
            self.synchronize()
        address = self._bounce_address + self._bounced_bytes
        self._bounced_bytes += nbytes + -nbytes % _CACHE_LINE_BYTES
        return address

    def _new_stream(self, handle: int) -> int:
        """Return a new ggml backend on the device `handle`, which is freed with this object."""
        stream: int = lib.backend_dev_init(handle, None)
        free_with(self, lib.backend_free, stream)
        return stream


def set_now(copy: Copy) -> None:
    """Copy from any host memory to a tensor, outside the streams, and wait for the copy to end."""
    lib.backend_tensor_set(copy.target.pointer, copy.address, copy.offset, copy.nbytes)


def _set_all(copies: Sequence[Copy]) -> None:
    """Make these copies from the host in one blocking ggml call.

    This does not suit CUDA, whose version of the call would page-lock the source each time.
    """
    table = [(x.target.pointer, x.offset, x.nbytes, x.address - copies[0].address) for x in copies]
    columns = np.array(table, np.int64).T.copy()
    targets, offsets, sizes, distances = (column.ctypes.data for column in columns)
    lib.backend_tensor_set_n(targets, copies[0].address, offsets, sizes, distances, len(copies))


def wrap(data: NDArray[Any], layout: TensorLayout | None = None) -> PlacedTensor:
    """Return host memory as a tensor, with no copy. It must lie in a mapping of whole pages."""
    address = data.ctypes.data
    slack = address % mmap.PAGESIZE
    buffer = Buffer(lib.backend_cpu_buffer_from_ptr(address - slack, slack + data.nbytes), data)
    return buffer.tensor(layout or TensorLayout(ggml.Type.I8, (data.nbytes,)), slack)


def graph_error(status: int) -> Exception:
    if status == ggml.STATUS_ALLOC_FAILED:
        return OutOfMemoryError("a graph's scratch memory was refused")
    return DeviceError(ggml.with_logged_errors(f"a graph ended with status {status}"))


def out_of_memory(nbytes: int) -> OutOfMemoryError:
    return OutOfMemoryError(f"{nbytes / 2**20:,.0f} MiB were refused")
