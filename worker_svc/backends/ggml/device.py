"""A ggml device: its memory, and one stream on which copies and graphs run in the order given."""

import ctypes
import mmap
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evener import ggml
from evener.errors import DeviceError
from evener.ggml import lib
from worker_svc.backends.ggml.tensor import (
    Buffer,
    GgmlTensor,
    PlacedTensor,
    TensorLayout,
    free_with,
    unplaced,
)
from worker_svc.backends.interface import Bytes, OutOfMemoryError
from worker_svc.cores import ThreadLimit

_STAGING_BYTES = 16 * 2**20
_VECTOR_BYTES = 16
_SHORTEST_SLEEP_S = 5e-5  # the kernel's timer slack


class EmulatedLink:
    """Paces copies as a full-duplex link of this speed would."""

    def __init__(self, gbps: float) -> None:
        self.bytes_per_s = gbps * 1e9
        self._booking, self._booked_until_s = threading.Lock(), 0.0

    def book(self, nbytes: int, earliest_s: float) -> float:
        """Queue a copy to the device, and return when it will end."""
        with self._booking:
            self._booked_until_s = max(self._booked_until_s, earliest_s) + nbytes / self.bytes_per_s
            return self._booked_until_s

    def wait_until(self, end_s: float) -> None:
        if (seconds := end_s - time.perf_counter()) > _SHORTEST_SLEEP_S:
            time.sleep(seconds)


class GgmlDevice:
    """The host's CPU, or the card with this handle. With a `link`, the CPU emulates a card."""

    def __init__(
        self,
        threads: int,
        card: int | None = None,
        link: EmulatedLink | None = None,
        burst_threads: int | None = None,
    ) -> None:
        """`burst_threads` are for steps that have the host's other cores to themselves too."""
        self.threads, self.link, self.is_host = threads, link, card is None
        self._burst_threads = burst_threads or threads
        self._thread_limit = ThreadLimit(max(threads, self._burst_threads))
        self.is_card = card is not None or link is not None  # real or emulated: one kind of graph
        cpu = lib.backend_dev_by_type(ggml.DeviceType.CPU)
        self.handle: int = card or cpu
        self.cpu_stream = self._new_stream(cpu)
        lib.backend_cpu_set_n_threads(self.cpu_stream, threads)
        self.stream = self._new_stream(card) if card else self.cpu_stream
        self.upload_stream = self._new_stream(self.handle)

        self._buffer_type = lib.backend_dev_buffer_type(self.handle)
        self.alignment: int = lib.backend_buft_get_alignment(self._buffer_type)
        # Vulkan binds a view by its address. Other kernels only want it to suit their vector loads.
        is_vulkan = lib.backend_reg_name(lib.backend_dev_backend_reg(self.handle)) == b"Vulkan"
        self.view_alignment = self.alignment if is_vulkan else _VECTOR_BYTES
        self.max_tensor_bytes: int = lib.backend_buft_get_max_size(self._buffer_type)
        self._event = lib.backend_event_new(self.handle)  # None on the CPU, which never lags
        if self._event:
            free_with(self, lib.backend_event_free, self._event)
        self._staging, self._staged_bytes = self.allocate_pinned(_STAGING_BYTES), 0
        self._staging_address: int = self._staging.ctypes.data
        self._is_computing = False
        self._written_at_s = self._read_at_s = 0.0  # when an emulated card's last copies end
        self._being_written: list[GgmlTensor] = []  # so that none is freed under a queued copy
        self._constants: dict[tuple[TensorLayout, bytes], PlacedTensor] = {}
        self.host: GgmlDevice | None = GgmlDevice(threads) if self.is_card else None  # for misses

    def use_cores(self, is_alone: bool) -> bool:
        """Set the next step's threads, and return whether other programs contend for the cores."""
        threads = self._thread_limit.allow(self._burst_threads if is_alone else self.threads)
        for device in filter(None, (self, self.host)):
            lib.backend_cpu_set_n_threads(device.cpu_stream, threads)
        return self._thread_limit.is_contended

    def free_bytes(self) -> int:
        return int(ggml.device_props(self.handle).memory_free)

    def allocate(self, nbytes: int) -> Buffer:
        """Zeroed. The host's pages are taken only as they are written."""
        nbytes = max(nbytes, 1)
        if self.is_host:
            try:
                pages = mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
            except OSError:
                raise out_of_memory(nbytes) from None
            return wrap(np.frombuffer(pages, np.uint8)).buffer
        if not (pointer := lib.backend_buft_alloc_buffer(self._buffer_type, nbytes)):
            raise out_of_memory(nbytes)
        lib.backend_buffer_clear(pointer, 0)
        return Buffer(pointer)

    def allocate_tensors(self, layouts: Sequence[TensorLayout]) -> list[PlacedTensor]:
        """Zeroed, and packed into as few buffers as the device's limit allows."""
        groups: list[list[tuple[TensorLayout, int]]] = [[]]  # each tensor with its offset
        sizes = [0]
        for layout in layouts:
            nbytes = self.footprint(unplaced(layout))
            if groups[-1] and sizes[-1] + nbytes > self.max_tensor_bytes:
                groups.append([])
                sizes.append(0)
            groups[-1].append((layout, sizes[-1]))
            sizes[-1] += nbytes
        buffers = zip(map(self.allocate, sizes), groups, strict=True)
        return [buffer.tensor(*placed) for buffer, group in buffers for placed in group]

    def constant(self, values: NDArray[np.float32] | NDArray[np.float16]) -> PlacedTensor:
        """A few values that stay on the device."""
        kind = ggml.Type.F32 if values.dtype == np.float32 else ggml.Type.F16
        key = (layout := TensorLayout(kind, values.shape)), values.tobytes()
        if key not in self._constants:
            (self._constants[key],) = self.allocate_tensors([layout])
            self.write(self._constants[key], values)
        return self._constants[key]

    def allocate_pinned(self, nbytes: int) -> Bytes:
        """Host memory that the device can copy from and to while the host goes on."""
        if not (pinned := lib.backend_dev_host_buffer_type(self.handle)):
            return np.empty(nbytes, np.uint8)
        if not (pointer := lib.backend_buft_alloc_buffer(pinned, nbytes)):
            raise out_of_memory(nbytes)
        memory = (ctypes.c_uint8 * nbytes).from_address(lib.backend_buffer_get_base(pointer))
        free_with(memory, lib.backend_buffer_free, pointer)
        return np.frombuffer(memoryview(memory), np.uint8)

    def pin(self, data: Bytes) -> bool:
        """Lock `data` in RAM for as long as it lives, so that the device can copy straight from it.

        Only CUDA and HIP can, and their drivers may refuse. It must have its pages to itself.
        """
        register = ggml.extension(self.handle, "backend_register_host_buffer", "b:pz")
        unregister = ggml.extension(self.handle, "backend_unregister_host_buffer", "v:p")
        address = data.ctypes.data
        if not (register and unregister and register(address, data.nbytes)):
            return False
        # With its base, so that the pages are not unmapped first.
        free_with(data, partial(_unpin, unregister, data.base), address)
        return True

    def footprint(self, tensor: GgmlTensor) -> int:
        """Its bytes, the guard that CUDA's matrix kernels read past a last row, and alignment."""
        nbytes: int = lib.backend_buft_get_alloc_size(self._buffer_type, tensor.pointer)
        return nbytes + -nbytes % self.alignment

    def supports(self, node: int) -> bool:
        return bool(lib.backend_dev_supports_op(self.handle, node))

    def launch(self, graph: int) -> None:
        """Start a graph that lies wholly on this device."""
        self._is_computing = True
        check_status(lib.backend_graph_compute_async(self.stream, graph))

    def synchronize(self) -> None:
        lib.backend_synchronize(self.stream)
        if self.link:
            self.link.wait_until(self._written_at_s)
        self._being_written.clear()
        self._is_computing = False

    def wait_for_graphs(self) -> None:
        """Before writing what they use: Vulkan may copy on a queue that would overtake them."""
        if self._is_computing and not self.is_host:
            self.synchronize()

    def write(self, tensor: GgmlTensor, values: NDArray[Any], offset: int = 0) -> None:
        """Copy `values` into the tensor. This waits for earlier graphs, not for the copy."""
        self.wait_for_graphs()
        data = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
        for start in range(0, len(data), _STAGING_BYTES):
            piece = data[start : start + _STAGING_BYTES]
            staged, address = self._stage(len(piece))
            staged[:] = piece
            self.start_write(tensor, address, len(piece), offset + start)
        if not self.is_host:
            self._being_written.append(tensor)
        if self.link:  # an emulated card's graphs start at once, so the wait is here
            self.link.wait_until(self._written_at_s)

    def read(self, tensor: GgmlTensor, nbytes: int, offset: int = 0) -> Bytes:
        data = np.empty(nbytes, np.uint8)
        for start in range(0, nbytes, _STAGING_BYTES):
            piece = data[start : start + _STAGING_BYTES]
            staged, address = self._stage(len(piece))
            self.start_read(tensor, address, len(piece), offset + start)
            self.wait_for_read()
            piece[:] = staged
        return data

    def start_write(self, tensor: GgmlTensor, address: int, nbytes: int, offset: int = 0) -> None:
        """Queue a copy from pinned memory, which must then stay as it is until the copy ends."""
        lib.backend_tensor_set_async(self.stream, tensor.pointer, address, offset, nbytes)
        if self.link:  # a real link interleaves copies, so this one delays the queued experts
            now_s = time.perf_counter()
            self.link.book(nbytes, now_s)
            self._written_at_s = max(self._written_at_s, now_s) + nbytes / self.link.bytes_per_s

    def start_read(self, tensor: GgmlTensor, address: int, nbytes: int, offset: int = 0) -> None:
        """Queue a copy to pinned memory."""
        lib.backend_tensor_get_async(self.stream, tensor.pointer, address, offset, nbytes)
        if self._event:
            lib.backend_event_record(self._event, self.stream)
        elif self.link:
            self._read_at_s = time.perf_counter() + nbytes / self.link.bytes_per_s

    def wait_for_read(self) -> None:
        """For the last that was started, and not for later graphs."""
        if self._event:
            lib.backend_event_synchronize(self._event)
        elif self.link:
            self.link.wait_until(self._read_at_s)
        elif not self.is_host:
            self.synchronize()

    def _stage(self, nbytes: int) -> tuple[Bytes, int]:
        """Pinned memory that no queued copy uses, and its address."""
        start = self._staged_bytes + -self._staged_bytes % 64
        # On the host nothing is ever queued, and the same few pages serve every copy.
        if self.is_host:
            start = 0
        elif start + nbytes > len(self._staging):
            self.synchronize()
            start = 0
        self._staged_bytes = start + nbytes
        return self._staging[start : self._staged_bytes], self._staging_address + start

    def _new_stream(self, handle: int) -> int:
        stream: int = lib.backend_dev_init(handle, None)
        free_with(self, lib.backend_free, stream)
        return stream


def wrap(data: NDArray[Any], layout: TensorLayout | None = None) -> PlacedTensor:
    """Host memory as a tensor, with no copy. It must lie in a mapping of whole pages."""
    address = data.ctypes.data
    slack = address % mmap.PAGESIZE
    buffer = Buffer(lib.backend_cpu_buffer_from_ptr(address - slack, slack + data.nbytes), data)
    return buffer.tensor(layout or TensorLayout(ggml.Type.I8, (data.nbytes,)), slack)


def _unpin(unregister: Callable[[int], None], _memory: object, address: int) -> None:
    unregister(address)


def check_status(status: int) -> None:
    if status == ggml.STATUS_ALLOC_FAILED:
        raise OutOfMemoryError("a graph's scratch memory was refused")
    if status:
        raise DeviceError(ggml.with_logged_errors(f"a graph ended with status {status}"))


def out_of_memory(nbytes: int) -> OutOfMemoryError:
    return OutOfMemoryError(f"{nbytes / 2**20:,.0f} MiB were refused")
