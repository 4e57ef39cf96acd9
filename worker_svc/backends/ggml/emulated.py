"""An emulated card has a link of a chosen speed. It is a real card, or the CPU posing as one."""

import threading
import time
from collections.abc import Iterable, Sequence

from worker_svc.backends.ggml.device import Copy, GgmlDevice
from worker_svc.backends.ggml.kernels.call import KernelRunner
from worker_svc.backends.ggml.tensor import GgmlTensor

_MIN_SLEEP_S = 5e-5  # the kernel's timer slack


class EmulatedCard(GgmlDevice):
    """Copies are real and run at once. The host then waits until the slower link would be done."""

    def __init__(
        self,
        threads: int,
        link_gbps: float,
        card: int | None = None,
        burst_threads: int | None = None,
        kernels: KernelRunner | None = None,
        features: frozenset[str] = frozenset(),
    ) -> None:
        """Open the ggml device `card`, or without one the CPU, behind a link of `link_gbps`.

        The other arguments are those of `GgmlDevice`.
        """
        super().__init__(threads, card, burst_threads, kernels, features)
        self.host = self.host or GgmlDevice(threads)
        self._bytes_per_s = link_gbps * 1e9
        self._booking = threading.Lock()
        self._uploads_end_s = 0.0  # when the link to the card is next free
        self._stream_end_s = 0.0  # when the work on the compute stream would end

    def launch(self, graph: int, owner: object) -> None:
        """Start the graph, and add the time that this took to the emulated stream's clock."""
        start_s = time.perf_counter()
        super().launch(graph, owner)
        self._queue(start_s, time.perf_counter() - start_s)

    def synchronize(self) -> None:
        """Wait for the real work, and then until it would have ended over the emulated link."""
        super().synchronize()
        _sleep_until(self._stream_end_s)

    def start_writes(self, copies: Iterable[tuple[GgmlTensor, int, int, int]]) -> int:
        """Queue copies to the card, charge them to the emulated link, and return their bytes.

        Each is (target, byte offset in it, host address, bytes).
        """
        now_s = time.perf_counter()
        nbytes = super().start_writes(copies)
        # A real link interleaves copies, so these go at once and delay the queued uploads.
        self._book(nbytes, now_s)
        self._queue(now_s, nbytes / self._bytes_per_s)
        return nbytes

    def start_read(self, source: GgmlTensor, offset: int, address: int, nbytes: int) -> None:
        """Queue a copy to the host's `address`, and charge its time on the emulated link."""
        self._queue(time.perf_counter(), nbytes / self._bytes_per_s)
        super().start_read(source, offset, address, nbytes)

    def count_kernel_reads(self, nbytes: int) -> None:
        """Sleep for as long as kernels would take to read these bytes over the emulated link."""
        _sleep_until(time.perf_counter() + nbytes / self._bytes_per_s)

    def upload(self, copies: Sequence[Copy], asked_s: float) -> float:
        """Make the copies, sleep until the emulated link would end them, and return their seconds.

        `asked_s` is the `perf_counter` time at which they were first wanted.
        """
        busy_s = super().upload(copies, asked_s)
        nbytes = sum(copy.nbytes for copy in copies)
        # The time is booked from `asked_s`, so a thread that wakes late costs the link nothing.
        _sleep_until(self._book(nbytes, asked_s))
        return max(busy_s, nbytes / self._bytes_per_s)

    def _queue(self, earliest_s: float, seconds: float) -> None:
        """Add `seconds` of work to the emulated stream, to start at `earliest_s` or later."""
        self._stream_end_s = max(self._stream_end_s, earliest_s) + seconds

    def _book(self, nbytes: int, earliest_s: float) -> float:
        """Reserve the link for a copy to the card, and return when that copy would end."""
        with self._booking:
            self._uploads_end_s = max(self._uploads_end_s, earliest_s) + nbytes / self._bytes_per_s
            return self._uploads_end_s


def _sleep_until(end_s: float) -> None:
    if (seconds := end_s - time.perf_counter()) > _MIN_SLEEP_S:
        time.sleep(seconds)
