"""Copies experts to the device on a stream of their own, the urgent first, beside its compute."""

import enum
import itertools
import queue
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future
from typing import NamedTuple

import numpy as np

from evener.ggml import holding_gil, lib
from worker_svc.backends.ggml.device import GgmlDevice
from worker_svc.backends.ggml.tensor import GgmlTensor
from worker_svc.backends.interface import Bytes

# Experts that are not pinned are staged, and one thread cannot do that as fast as a wide link.
_COPY_WORKERS = 4
_STAGING_BYTES = 8 * 2**20  # for each worker
_PIECE_S = 1e-3  # of the link's time, which is about how long a miss waits for each worker
_LEAST_PIECE_BYTES = 2**17
_DECAY = 0.9  # for each piece

_queue_holding_gil = holding_gil(lib.backend_tensor_set_async)


class Urgency(enum.IntEnum):
    MISS = 0
    PREFETCH = 1
    SWAP = 2


class Copy(NamedTuple):
    """From pinned memory."""

    target: GgmlTensor
    address: int
    nbytes: int
    offset: int


class Part(NamedTuple):
    """Some rows of `data`, bound for consecutive bytes of `target`. Flat data is one row."""

    target: GgmlTensor
    offset: int
    data: Bytes
    rows: Sequence[int] = (0,)

    @property
    def nbytes(self) -> int:
        return len(self.rows) * int(self.data.shape[-1])

    def copies(self) -> Iterator[Copy]:
        """Straight from `data`, which must be pinned: one for each run of consecutive rows."""
        address, width, at = self.data.ctypes.data, self.data.shape[-1], 0
        for _, neighbours in itertools.groupby(enumerate(self.rows), lambda x: x[1] - x[0]):
            count, start = len(list(neighbours)), address + self.rows[at] * width
            yield Copy(self.target, start, count * width, self.offset + at * width)
            at += count

    def stage(self, pinned: Bytes) -> Copy:
        """In one call, since each takes the GIL from the thread that builds graphs."""
        staged = pinned[: self.nbytes].reshape(len(self.rows), -1)
        np.atleast_2d(self.data).take(self.rows, 0, staged, "clip")  # other modes copy twice
        return Copy(self.target, pinned.ctypes.data, self.nbytes, self.offset)

    def split(self, limit: int) -> Iterator["Part"]:
        """Into parts of at most `limit` bytes, which are whole rows if one fits."""
        target, offset, data, rows = self
        if 0 < (width := data.shape[-1]) <= limit:
            for at in range(0, len(rows), count := limit // width):
                yield Part(target, offset + at * width, data, rows[at : at + count])
            return
        for (at, row), start in itertools.product(enumerate(rows), range(0, width, limit)):
            cut = np.atleast_2d(data)[row, start : start + limit]
            yield Part(target, offset + at * width + start, cut)


class Sent(NamedTuple):
    nbytes: int
    busy_ms: float


class _Piece(NamedTuple):
    parts: list[Part]
    is_pinned: bool
    asked_s: float
    future: Future[Sent]


class Upload:
    """Until it is done or abandoned, no graph may use the memory that it writes."""

    def __init__(self, pieces: list[_Piece]) -> None:
        self._pieces = pieces

    def done(self) -> bool:
        return all(piece.future.done() for piece in self._pieces)

    def wait(self) -> Sent:
        sent = [piece.future.result() for piece in self._pieces if not piece.future.cancelled()]
        return Sent(sum(each.nbytes for each in sent), sum(each.busy_ms for each in sent))

    def abandon(self) -> Sent:
        """Returns once it will write no more, and keeps none of its targets alive."""
        for piece in self._pieces:
            if piece.future.cancel():
                piece.parts.clear()  # the piece itself stays queued
        return self.wait()


class Uploader:
    def __init__(self, device: GgmlDevice) -> None:
        self._device, self._stream_lock = device, threading.Lock()
        self._queue = queue.PriorityQueue[tuple[int, int, _Piece]]()
        self._arrivals = itertools.count()
        # Decaying sums, so that a small piece, whose time is mostly latency, counts for little.
        self._recent_bytes, self._recent_s = 0.0, _PIECE_S
        self.sent_bytes = 0
        for _ in range(1 if device.is_host else _COPY_WORKERS):
            staging = device.allocate_pinned(_STAGING_BYTES)
            threading.Thread(target=self._work, args=[staging], name="upload", daemon=True).start()

    def send(self, parts: Iterable[Part], urgency: Urgency, is_pinned: bool = False) -> Upload:
        """No graph that reads the targets' old bytes may still be running."""
        limit = max(int(_PIECE_S * self._recent_bytes / self._recent_s), _LEAST_PIECE_BYTES)
        cuts = in_pieces(parts, limit if is_pinned else min(limit, _STAGING_BYTES))
        pieces = [_Piece(cut, is_pinned, time.perf_counter(), Future()) for cut in cuts]
        for piece in pieces:
            self._queue.put((urgency, next(self._arrivals), piece))
        return Upload(pieces)

    def _work(self, staging: Bytes) -> None:
        while True:
            # In a call of its own, so that an idle thread keeps no device memory alive.
            self._take_one(staging)

    def _take_one(self, staging: Bytes) -> None:
        piece = self._queue.get()[2]
        if piece.future.set_running_or_notify_cancel():
            try:
                sent = self._copy(piece, staging)
            except Exception as error:
                piece.future.set_exception(error)
            else:
                piece.parts.clear()  # the waiter may count on freeing the targets
                piece.future.set_result(sent)

    def _copy(self, piece: _Piece, staging: Bytes) -> Sent:
        copies, nbytes = list[Copy](), 0
        for part in piece.parts:
            copies += part.copies() if piece.is_pinned else [part.stage(staging[nbytes:])]
            nbytes += part.nbytes

        stream = self._device.upload_stream
        start = _queue_holding_gil if piece.is_pinned else lib.backend_tensor_set_async
        with self._stream_lock:  # which also keeps other copies out of this one's time
            start_s = time.perf_counter()
            for target, address, size, offset in copies:
                start(stream, target.pointer, address, offset, size)
            lib.backend_synchronize(stream)
            busy_s = time.perf_counter() - start_s
            self.sent_bytes += nbytes
        if link := self._device.link:
            # Booked from when it was asked for, so waking late costs the link nothing.
            time.sleep(max(0.0, link.book(nbytes, piece.asked_s) - time.perf_counter()))
            busy_s = max(busy_s, nbytes / link.bytes_per_s)
        self._recent_bytes = _DECAY * self._recent_bytes + nbytes
        self._recent_s = _DECAY * self._recent_s + busy_s
        return Sent(nbytes, 1e3 * busy_s)


def in_pieces(parts: Iterable[Part], limit: int) -> Iterator[list[Part]]:
    """The same bytes in the same order, with at most `limit` in each piece."""
    piece, room = list[Part](), limit
    for part in (cut for whole in parts for cut in whole.split(limit)):
        if part.nbytes > room:
            yield piece
            piece, room = [], limit
        piece.append(part)
        room -= part.nbytes
    if piece:
        yield piece
