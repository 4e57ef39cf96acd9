"""Copies to a card in the background, in the order asked, while the card computes."""

import ctypes
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor, wait
from functools import partial
from itertools import takewhile

from more_itertools import constrained_batches, serialize

from worker_svc.backends.ggml.device import Copy, GgmlDevice
from worker_svc.meter import Meter, Rate

# Memory that is not pinned is first copied to some that is. One thread is slower than a wide link.
_THREADS = 4
_BOUNCE_BYTES = 8 * 2**20
_MAX_PIECE_BYTES = 64 * 2**20
_MIN_PIECE_BYTES = 2**17
_PIECE_S = 4e-3  # of the link's time, which bounds how long it takes to abandon an upload

Piece = tuple[Copy, ...]
_Send = Callable[[Piece], float]  # makes a piece's copies, and returns the link's seconds


class Upload:
    """No graph may use the memory that it writes until it is finished or abandoned."""

    def __init__(
        self, pieces: Iterator[Piece], send: _Send, threads: Executor, count: int, meter: Meter
    ) -> None:
        """`count` of the threads share out the pieces."""
        self._abandoned = abandoned = threading.Event()
        self._pieces = serialize(takewhile(lambda _: not abandoned.is_set(), pieces))
        self._meter = meter
        self._shares = [threads.submit(self._send_pieces, send) for _ in range(count)]

    def is_done(self) -> bool:
        return all(share.done() for share in self._shares)

    def finish(self) -> None:
        """Wait for it, and charge what it sent to the meter."""
        for share in wait(self._shares).done:
            nbytes, busy_s = share.result()
            self._meter.add(link_bytes=nbytes, link_busy_ms=1e3 * busy_s)

    def abandon(self) -> None:
        """Send no further piece, and return once it has stopped writing."""
        self._abandoned.set()
        self._shares = [share for share in self._shares if not share.cancel()]
        self.finish()

    def _send_pieces(self, send: _Send) -> tuple[int, float]:
        nbytes = 0
        busy_s = 0.0
        for piece in self._pieces:
            busy_s += send(piece)
            nbytes += sum(copy.nbytes for copy in piece)
        return nbytes, busy_s


class Uploader:
    def __init__(self, card: GgmlDevice) -> None:
        self.card = card
        self._thread_count = 1 if card.is_host else _THREADS
        self._bounce = local = threading.local()
        buffers = [card.allocate_pinned(_BOUNCE_BYTES) for _ in range(self._thread_count)]
        self._threads = ThreadPoolExecutor(
            self._thread_count, "upload", lambda: setattr(local, "memory", buffers.pop())
        )
        self._link = threading.Lock()  # it also keeps other copies out of each one's time
        self.rate = Rate()  # of one expert's whole way, the host's own copy included
        self.sent_bytes = 0

    def send(self, copies: Iterable[Copy], is_pinned: bool, meter: Meter) -> Upload:
        """Start these copies, which other threads then draw from the iterable.

        No graph that reads the targets' old bytes may still be running.
        """
        piece_bytes = int(1e9 * _PIECE_S * (self.rate.gbps or 0))
        max_bytes = _MAX_PIECE_BYTES if is_pinned else _BOUNCE_BYTES
        pieces = in_pieces(copies, min(max(piece_bytes, _MIN_PIECE_BYTES), max_bytes))
        send = partial(self._send_piece, is_pinned, time.perf_counter())
        return Upload(pieces, send, self._threads, self._thread_count, meter)

    def _send_piece(self, is_pinned: bool, asked_s: float, piece: Piece) -> float:
        start_s = time.perf_counter()
        nbytes = sum(copy.nbytes for copy in piece)
        piece = piece if is_pinned else tuple(self._bounced(piece))
        bouncing_s = time.perf_counter() - start_s
        with self._link:
            busy_s = self.card.upload(piece, asked_s)
            self.rate.add(nbytes, bouncing_s + busy_s)
            self.sent_bytes += nbytes
        return busy_s

    def _bounced(self, piece: Piece) -> Iterator[Copy]:
        """Move the piece's bytes to this thread's pinned memory, and yield copies from there."""
        address = self._bounce.memory.ctypes.data
        for copy in piece:
            ctypes.memmove(address, copy.address, copy.nbytes)
            yield copy._replace(address=address)
            address += copy.nbytes


def in_pieces(copies: Iterable[Copy], piece_bytes: int) -> Iterator[Piece]:
    """Yield the same bytes in the same order, with at most `piece_bytes` in each piece."""
    short_copies = (
        Copy(target, offset + start, address + start, min(piece_bytes, nbytes - start))
        for target, offset, address, nbytes in copies
        for start in range(0, nbytes, piece_bytes)
    )
    return constrained_batches(short_copies, piece_bytes, get_len=lambda copy: copy.nbytes)
