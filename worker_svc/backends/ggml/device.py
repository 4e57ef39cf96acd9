"""A ggml device: its memory, and one stream on which copies and graphs run in the order given."""

import ctypes
import mmap
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evener import ggml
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

_STAGING_BYTES = 16 * 2**20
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

    def carry(self, nbytes: int) -> None:
        if (seconds := nbytes / self.bytes_per_s) > _SHORTEST_SLEEP_S:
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
        self.is_card = card is not None or link is not None  # real or emulated: one kind of graph
        cpu = lib.backend_dev_by_type(ggml.DeviceType.CPU)
        self.handle: int = card or cpu
        self.cpu_stream = self._new_stream(cpu)
        lib.backend_cpu_set_n_threads(self.cpu_stream, threads)
        self.stream = self._new_stream(card) if card else self.cpu_stream
        self.upload_stream = self._new_stream(self.handle)

        self._buffer_type = lib.backend_dev_buffer_type(self.handle)
        self.alignment: int = lib.backend_buft_get_alignment(self._buffer_type)
        self.max_tensor_bytes: int = lib.backend_buft_get_max_size(self._buffer_type)
        self._event = lib.backend_event_new(self.handle)  # None on the CPU, which never lags
        if self._event:
            free_with(self, lib.backend_event_free, self._event)
        self._staging, self._staged_bytes = self.allocate_pinned(_STAGING_BYTES), 0
        self._is_computing = False
        self._being_written: list[GgmlTensor] = []  # so that none is freed under a queued copy
        self._constants: dict[tuple[TensorLayout, bytes], PlacedTensor] = {}
        self.host: GgmlDevice | None = GgmlDevice(threads) if self.is_card else None  # for misses

    def use_cores(self, is_alone: bool) -> None:
        threads = self._burst_threads if is_alone else self.threads
        for device in filter(None, (self, self.host)):
            lib.backend_cpu_set_n_threads(device.cpu_stream, threads)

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
        self._being_written.clear()
        self._is_computing = False

    def write(self, tensor: GgmlTensor, values: NDArray[Any]) -> None:
        """Copy `values` to the tensor's start. This waits for earlier graphs, not for the copy."""
        if self._is_computing:  # Vulkan may copy on a queue of its own, which would overtake them
            self.synchronize()
        data = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
        for start in range(0, len(data), _STAGING_BYTES):
            piece = data[start : start + _STAGING_BYTES]
            staged = self._stage(len(piece))
            staged[:] = piece
            address = staged.ctypes.data
            lib.backend_tensor_set_async(self.stream, tensor.pointer, address, start, len(piece))
        self._being_written.append(tensor)
        if self.link:  # a real link interleaves copies, so this one delays the queued experts
            self.link.book(len(data), time.perf_counter())
            self.link.carry(len(data))

    def read(self, tensor: GgmlTensor, nbytes: int, offset: int = 0) -> Bytes:
        data = np.empty(nbytes, np.uint8)
        for start in range(0, nbytes, _STAGING_BYTES):
            piece = data[start : start + _STAGING_BYTES]
            (piece[:],) = self.start_read((tensor, len(piece), offset + start))()
        return data

    def start_read(self, *regions: tuple[GgmlTensor, int, int]) -> Callable[[], list[Bytes]]:
        """Queue copies of small (tensor, bytes, offset) regions, and return what waits for them.

        That does not wait for later graphs. Its arrays hold until the next read or write.
        """
        rest, pieces = self._stage(sum(nbytes for _, nbytes, _ in regions)), []
        for tensor, nbytes, offset in regions:
            address = rest.ctypes.data
            lib.backend_tensor_get_async(self.stream, tensor.pointer, address, offset, nbytes)
            pieces.append(rest[:nbytes])
            rest = rest[nbytes:]
        if self._event:
            lib.backend_event_record(self._event, self.stream)

        def wait() -> list[Bytes]:
            if self._event:
                lib.backend_event_synchronize(self._event)
            else:
                self.synchronize()
            if self.link:
                self.link.carry(sum(map(len, pieces)))
            return pieces

        return wait

    def _stage(self, nbytes: int) -> Bytes:
        """Pinned memory that no queued copy uses."""
        start = self._staged_bytes + -self._staged_bytes % 64
        # On the host nothing is ever queued, and the same few pages serve every copy.
        if self.is_host or start + nbytes > len(self._staging):
            self.synchronize()
            start = 0
        self._staged_bytes = start + nbytes
        return self._staging[start : self._staged_bytes]

    def _new_stream(self, handle: int) -> int:
        stream: int = lib.backend_dev_init(handle, None)
        free_with(self, lib.backend_free, stream)
        return stream


def wrap(data: Bytes, layout: TensorLayout | None = None) -> PlacedTensor:
    """Host memory as a tensor, with no copy. It must lie in a mapping of whole pages."""
    address = data.ctypes.data
    slack = address % mmap.PAGESIZE
    buffer = Buffer(lib.backend_cpu_buffer_from_ptr(address - slack, slack + data.nbytes), data)
    return buffer.tensor(layout or TensorLayout(ggml.Type.I8, (data.nbytes,)), slack)


def check_status(status: int) -> None:
    if status == ggml.STATUS_ALLOC_FAILED:
        raise OutOfMemoryError("a graph's scratch memory was refused")
    if status:
        raise RuntimeError(f"ggml failed to run a graph, with status {status}.")


def out_of_memory(nbytes: int) -> OutOfMemoryError:
    return OutOfMemoryError(f"{nbytes / 2**20:,.0f} MiB were refused")
