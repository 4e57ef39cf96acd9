"""An uploader copies to a card in the background, in the order asked, while the card computes."""

import ctypes
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor, wait
from functools import partial
from itertools import takewhile
from typing import NamedTuple

from more_itertools import constrained_batches, serialize

from evener.checkpoint.open_files import OpenFile
from worker_svc.backends.disk import Disk, Read
from worker_svc.backends.ggml.device import Copy, GgmlDevice, set_now
from worker_svc.backends.ggml.tensor import GgmlTensor
from worker_svc.meter import Meter, Rate

# Bytes that are not in pinned memory are first brought there. One thread is slower than a link.
_THREADS = 4
_BOUNCE_BYTES = 8 * 2**20
_MAX_PIECE_BYTES = 64 * 2**20
_MIN_PIECE_BYTES = 2**17
_PIECE_S = 4e-3  # of the link's time, which bounds how long it takes to abandon an upload


class FileCopy(NamedTuple):
    """A file copy is like a `Copy`, but its `address` is a position in a file."""

    target: GgmlTensor
    offset: int
    address: int
    nbytes: int
    file: OpenFile


AnyCopy = Copy | FileCopy
Piece = tuple[AnyCopy, ...]
_Send = Callable[[Piece], float]  # makes a piece's copies, and returns the link's seconds


class Upload:
    """An upload is a series of copies under way. No graph may use its targets until it ends."""

    def __init__(
        self, pieces: Iterator[Piece], send: _Send, threads: Executor, count: int, meter: Meter
    ) -> None:
        """Start `count` tasks on `threads`, which share out the `pieces`.

        A piece is a batch of copies. `send` makes one piece's copies, and returns the seconds for
        which the link was busy.
        """
        self._abandoned = abandoned = threading.Event()
        # Only the threads hold these, so that an upload which has ended keeps no target alive.
        shared = serialize(takewhile(lambda _: not abandoned.is_set(), pieces))
        self._meter = meter
        self.ended_s = 0.0  # by `time.perf_counter`, once it is done
        self._shares = [threads.submit(self._send_pieces, shared, send) for _ in range(count)]

    def is_done(self) -> bool:
        """Return whether every thread has ended its share of the copies."""
        return all(share.done() for share in self._shares)

    def wait(self) -> None:
        """Wait for every thread's share of the copies, without raising their errors."""
        wait(self._shares)

    def finish(self) -> None:
        """Wait for the copies, and add their bytes and time to the meter."""
        for share in wait(self._shares).done:
            nbytes, busy_s = share.result()
            self._meter.add(link_bytes=nbytes, link_busy_ms=1e3 * busy_s)

    def abandon(self) -> None:
        """Start no further copy, and return once the threads have stopped writing."""
        self._abandoned.set()
        self._shares = [share for share in self._shares if not share.cancel()]
        self.finish()

    def _send_pieces(self, pieces: Iterator[Piece], send: _Send) -> tuple[int, float]:
        """Send all the batches of copies left, and return their bytes and the link's seconds."""
        nbytes = 0
        busy_s = 0.0
        for piece in pieces:
            busy_s += send(piece)
            nbytes += sum(copy.nbytes for copy in piece)
        self.ended_s = time.perf_counter()
        return nbytes, busy_s


class Uploader:
    def __init__(self, card: GgmlDevice) -> None:
        """Set up the threads that upload to this card, each with a pinned staging buffer."""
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

    def send(
        self, copies: Iterable[AnyCopy], is_pinned: bool, meter: Meter, disk: Disk | None = None
    ) -> Upload:
        """Start these copies on background threads, which draw from the iterable as they go.

        `is_pinned` says that the sources in RAM are pinned, and so need no staging. Sources in
        files need a `disk`. No graph that reads the targets' old bytes may still be running.
        """
        piece_bytes = int(1e9 * _PIECE_S * (self.rate.gbps or 0))
        max_bytes = _MAX_PIECE_BYTES if is_pinned and not disk else _BOUNCE_BYTES
        pieces = in_pieces(copies, min(max(piece_bytes, _MIN_PIECE_BYTES), max_bytes))
        send = partial(self._send_piece, is_pinned, disk, time.perf_counter())
        return Upload(pieces, send, self._threads, self._thread_count, meter)

    def load(self, copies: Iterable[AnyCopy], disk: Disk) -> None:
        """Make these copies and wait for them, as a stage loads.

        They are not measured, and an emulated link does not slow them.
        """

        def send(piece: Piece) -> float:
            bounced, _ = self._bounced(piece, is_pinned=False, disk=disk)
            with self._link:
                for copy in bounced:
                    set_now(copy)
            return 0.0

        pieces = in_pieces(copies, _BOUNCE_BYTES)
        Upload(pieces, send, self._threads, self._thread_count, Meter()).finish()

    def _send_piece(
        self, is_pinned: bool, disk: Disk | None, asked_s: float, piece: Piece
    ) -> float:
        """Upload one batch of copies, update the measured rate, and return the link's busy seconds.

        Sources are staged first, unless they are in RAM and `is_pinned`. `asked_s` is when the
        upload was requested.
        """
        nbytes = sum(copy.nbytes for copy in piece)
        bounced, bouncing_s = self._bounced(piece, is_pinned, disk)
        with self._link:
            busy_s = self.card.upload(bounced, asked_s)
            self.rate.add(nbytes, bouncing_s + busy_s)
            self.sent_bytes += nbytes
        return busy_s

    def _bounced(
        self, piece: Piece, is_pinned: bool, disk: Disk | None
    ) -> tuple[list[Copy], float]:
        """Stage a batch of copies in this thread's pinned buffer, except those already pinned.

        `is_pinned` describes the sources in RAM. Return the copies, now all from pinned memory, and
        the seconds that staging took, not counting reads from the disk.
        """
        start_s = time.perf_counter()
        free = self._bounce.memory
        copies = []
        reads = []
        for copy in piece:
            if is_pinned and isinstance(copy, Copy):
                copies.append(copy)
                continue
            if isinstance(copy, FileCopy):
                reads.append(Read(copy.file, copy.address, free[: copy.nbytes]))
            else:
                ctypes.memmove(free.ctypes.data, copy.address, copy.nbytes)
            copies.append(Copy(copy.target, copy.offset, free.ctypes.data, copy.nbytes))
            free = free[copy.nbytes :]
        seconds = time.perf_counter() - start_s
        if reads:
            assert disk
            disk.read(reads)
        return copies, seconds


def in_pieces(copies: Iterable[AnyCopy], piece_bytes: int) -> Iterator[Piece]:
    """Yield the copies in order, in batches of at most `piece_bytes`, cutting any longer copy."""
    short_copies = (part for copy in copies for part in _cut(copy, piece_bytes))
    return constrained_batches(short_copies, piece_bytes, get_len=lambda copy: copy.nbytes)


def _cut(copy: AnyCopy, max_bytes: int) -> Iterator[AnyCopy]:
    if 0 < copy.nbytes <= max_bytes:
        yield copy
        return
    for start in range(0, copy.nbytes, max_bytes):
        nbytes = min(max_bytes, copy.nbytes - start)
        yield copy._replace(offset=copy.offset + start, address=copy.address + start, nbytes=nbytes)
