"""Read a model's files with several threads, through the file cache or past it."""

import errno
import mmap
import os
import resource
import threading
import weakref
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from evener.checkpoint.open_files import OpenFile
from evener.errors import InputError
from worker_svc.backends.interface import Bytes

_THREADS = 8
_PIECE_BYTES = 2**20
BLOCK_BYTES = 4096  # direct I/O takes whole blocks, which are at most this large
_SECTOR_BYTES = 512


class Read(NamedTuple):
    """A read fills `target` with the file's bytes from `offset` on."""

    file: OpenFile
    offset: int
    target: Bytes
    is_ordinary: bool = False  # a disk cannot write to every driver's pinned memory


class Reading(NamedTuple):
    pieces: list[Future[None]]

    def is_done(self) -> bool:
        return all(piece.done() for piece in self.pieces)

    def wait(self) -> None:
        """Wait until all of the disk reads have ended, without raising their errors."""
        wait(self.pieces)

    def finish(self) -> None:
        """Wait for all the reads to end, and then raise the error of any that failed."""
        self.wait()
        for piece in self.pieces:
            piece.result()


class Disk:
    """A `Disk` is one queue of reads, so work in the background should have its own."""

    def __init__(self, uses_file_cache: bool) -> None:
        """Start the reading threads. Without `uses_file_cache`, they bypass the page cache."""
        self.uses_file_cache = uses_file_cache
        self._threads = ThreadPoolExecutor(_THREADS, "disk")
        self._local = threading.local()
        self._uncached = weakref.WeakKeyDictionary[OpenFile, _UncachedFile]()

    def start(self, reads: Iterable[Read]) -> Reading:
        """Queue the reads, cut into pieces for the threads to share, and return without waiting."""
        pieces = []
        for file, offset, target, is_ordinary in reads:
            for start in range(0, len(target), _PIECE_BYTES):
                part = target[start : start + _PIECE_BYTES]
                piece = Read(file, offset + start, part, is_ordinary)
                pieces.append(self._threads.submit(self._read, piece))
        return Reading(pieces)

    def read(self, reads: Iterable[Read]) -> None:
        self.start(reads).finish()

    def _read(self, read: Read) -> None:
        with _explaining_errors(read.file):
            if self.uses_file_cache:
                _read_at_least(len(read.target), read.file.descriptor, read)
            else:
                self._read_uncached(read)

    def _read_uncached(self, read: Read) -> None:
        """Do one read, and leave none of it in the page cache.

        Where the file system has no direct I/O, the pages are dropped afterwards, with a margin
        since only whole pages can be.
        """
        if not hasattr(self._local, "buffer"):
            pages = mmap.mmap(-1, _PIECE_BYTES + BLOCK_BYTES, mmap.MAP_PRIVATE)
            self._local.buffer = np.frombuffer(pages, np.uint8)
        file = self._uncached.get(read.file) or _UncachedFile(read.file)
        self._uncached[read.file] = file
        if not _read_in_place(file.descriptor, read, self._local.buffer):
            _read_through(file.descriptor, read, self._local.buffer)
        if not file.is_direct:
            start = read.offset - read.offset % BLOCK_BYTES
            drop_from_file_cache(read.file, start, len(read.target) + 3 * BLOCK_BYTES)


class _UncachedFile:
    """An open file is opened a second time, for direct I/O if its file system has that."""

    def __init__(self, file: OpenFile) -> None:
        """Open the file again, for direct I/O or, failing that, with read-ahead turned off."""
        same_file = f"/proc/self/fd/{file.descriptor}"
        try:
            self.descriptor = os.open(same_file, os.O_RDONLY | os.O_DIRECT)
            self.is_direct = True
        except OSError as error:
            if error.errno != errno.EINVAL:
                raise
            self.descriptor = os.open(same_file, os.O_RDONLY)
            self.is_direct = False
            os.posix_fadvise(self.descriptor, 0, 0, os.POSIX_FADV_RANDOM)
        weakref.finalize(self, os.close, self.descriptor)


def placed_like(memory: Bytes, offset: int, nbytes: int) -> Bytes:
    """Return `nbytes` of `memory` that direct I/O can fill from a file's `offset` with no copy.

    The part's address equals `offset` modulo `BLOCK_BYTES`, so `memory` needs a block to spare.
    """
    start = (offset - memory.ctypes.data) % BLOCK_BYTES
    return memory[start : start + nbytes]


def read_scattered(file: OpenFile, offsets: Sequence[int], rows: Bytes) -> None:
    """Fill each row of `rows` from its offset in the file, having asked to prefetch them all."""
    with _explaining_errors(file):
        for offset in offsets:
            os.posix_fadvise(file.descriptor, offset, rows.shape[1], os.POSIX_FADV_WILLNEED)
        for offset, row in zip(offsets, rows, strict=True):
            _read_at_least(len(row), file.descriptor, Read(file, offset, row))


def drop_from_file_cache(file: OpenFile, offset: int = 0, nbytes: int = 0) -> None:
    """Drop this range of the file from the page cache, but for pages that a process has mapped.

    An `nbytes` of 0 means up to the file's end.
    """
    os.posix_fadvise(file.descriptor, offset, nbytes, os.POSIX_FADV_DONTNEED)


def thread_read_bytes() -> int:
    """Return the bytes that this thread has read from disks so far. Cache hits do not count."""
    return _SECTOR_BYTES * resource.getrusage(resource.RUSAGE_THREAD).ru_inblock


@contextmanager
def _explaining_errors(file: OpenFile) -> Iterator[None]:
    """Turn an OSError into an InputError that names the file and says what to do."""
    try:
        yield
    except OSError as error:
        raise InputError(
            f"{file.path} cannot be read: {error.strerror}. Check its disk, or copy the model "
            "to another."
        ) from error


def _read_in_place(descriptor: int, read: Read, buffer: Bytes) -> bool:
    """Try to read whole blocks straight into the target, and its two ends by way of `buffer`.

    Return False if the target is short, is not aligned like its offset or is not marked as ordinary
    memory, or if the read came up short.
    """
    target = read.target
    is_aligned = (target.ctypes.data - read.offset) % BLOCK_BYTES == 0
    if not (read.is_ordinary and is_aligned and len(target) > BLOCK_BYTES):
        return False
    skipped = read.offset % BLOCK_BYTES
    start = BLOCK_BYTES - skipped
    end = len(target) - (len(target) - start) % BLOCK_BYTES
    first, last = buffer[: 2 * BLOCK_BYTES].reshape(2, -1)
    parts = [first.data, target[start:end].data, last.data]
    if os.preadv(descriptor, parts, read.offset - skipped) < skipped + len(target):
        return False
    target[:start] = first[skipped:]
    target[end:] = last[: len(target) - end]
    return True


def _read_through(descriptor: int, read: Read, buffer: Bytes) -> None:
    """Read whole blocks into the buffer, and copy the wanted bytes from there."""
    start = read.offset % BLOCK_BYTES
    end = start + len(read.target)
    blocks = buffer[: end + -end % BLOCK_BYTES]
    _read_at_least(end, descriptor, Read(read.file, read.offset - start, blocks))
    read.target[:] = blocks[start:end]


def _read_at_least(nbytes: int, descriptor: int, read: Read) -> None:
    """Read into `read.target` until it has `nbytes` or more, and raise if the file ends first."""
    done = 0
    while done < nbytes:
        if not (count := os.preadv(descriptor, [read.target[done:].data], read.offset + done)):
            raise InputError(
                f"{read.file.path} was cut short while it was in use. Put it back, and restart."
            )
        done += count
