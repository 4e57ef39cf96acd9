"""Map, read and dequantise stored tensors on the host, and touch no other part of a file."""

import ctypes
import functools
import math
import mmap
import os
import weakref
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from evener import ggml
from evener.checkpoint.formats import F32, BlockFormat
from evener.checkpoint.gguf_file import StoredTensor
from evener.errors import InputError
from evener.models.ops import Lookup, TokenIds, Weight
from evener.pipeline import images
from evener.planning.ram import MAX_CACHED_TABLE_BYTES
from worker_svc.backends.batch import Batch
from worker_svc.backends.disk import drop_from_file_cache, read_scattered, thread_read_bytes

# Python's own mmap holds a file descriptor for each mapping, and a stage has a thousand tensors.
_LIBC = ctypes.CDLL(None, use_errno=True)
_LIBC.mmap.restype = ctypes.c_ssize_t
_LIBC.mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64
_LIBC.munmap.argtypes = ctypes.c_void_p, ctypes.c_size_t
_LIBC.madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def map_bytes(
    tensor: StoredTensor, *, scattered: bool = False, populate: bool = False
) -> NDArray[np.uint8]:
    """Return a read-only view of the tensor's bytes, which the system shares between processes.

    It is paged in on use, or with `populate` at once. `scattered` turns read-ahead off.
    """
    slack = tensor.offset % mmap.PAGESIZE
    size = slack + tensor.nbytes
    start = tensor.offset - slack
    flags = mmap.MAP_SHARED | (mmap.MAP_POPULATE if populate else 0)
    address = _LIBC.mmap(None, size, mmap.PROT_READ, flags, tensor.file.descriptor, start)
    if address == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), str(tensor.path))
    if scattered:
        _LIBC.madvise(address, size, mmap.MADV_RANDOM)
    pages = (ctypes.c_uint8 * size).from_address(address)
    weakref.finalize(pages, _LIBC.munmap, address, size).atexit = False
    view = np.frombuffer(memoryview(pages), np.uint8, offset=slack)
    view.flags.writeable = False
    return view


def read_bytes(tensor: StoredTensor) -> NDArray[np.uint8]:
    return tensor.file.read(tensor.offset, tensor.nbytes)


def prefer_huge_pages(address: int, nbytes: int) -> None:
    """Ask for huge pages in untouched memory, which spare decode a TLB miss for every 4 KiB."""
    slack = -address % mmap.PAGESIZE
    _LIBC.madvise(address + slack, max(0, nbytes - slack), mmap.MADV_HUGEPAGE)


def zero_anonymous(address: int, nbytes: int) -> None:
    """Zero private anonymous memory. Its whole pages go back to the system until next written."""
    head = min(-address % mmap.PAGESIZE, nbytes)
    tail = (nbytes - head) % mmap.PAGESIZE
    ctypes.memset(address, 0, head)
    ctypes.memset(address + nbytes - tail, 0, tail)
    whole = nbytes - head - tail
    if whole and _LIBC.madvise(address + head, whole, mmap.MADV_DONTNEED):
        ctypes.memset(address + head, 0, whole)  # the system keeps pages that are locked


def dequantise(data: NDArray[np.uint8], kind: BlockFormat) -> NDArray[np.float32]:
    """Return the values of these contiguous blocks, as a flat array."""
    if kind == F32:
        return data.reshape(-1).view(np.float32)
    if kind.id == ggml.Type.I32:
        return data.reshape(-1).view(np.int32).astype(np.float32)
    values = np.empty(data.nbytes // kind.block_bytes * kind.block_values, np.float32)
    traits = ggml.TypeTraits.from_address(ggml.lib.get_type_traits(kind.id))
    traits.to_float(data.ctypes.data, values.ctypes.data, len(values))
    return values


class _Table:
    """A table stays in its file. Without `uses_file_cache`, only the last rows read stay cached."""

    def __init__(self, stored: StoredTensor, uses_file_cache: bool) -> None:
        """Map an embedding table. Without `uses_file_cache`, its cached pages are capped."""
        self._stored = stored
        self._max_cached_bytes = math.inf if uses_file_cache else MAX_CACHED_TABLE_BYTES
        self._cached_bytes = 0
        self._is_cold = True  # the last rows came from disk, so the next probably will
        self._mapped = self._map()

    def rows(self, ids: TokenIds) -> NDArray[np.uint8]:
        """Return the embedding rows with these ids, as stored bytes.

        If the last lookup had to wait for the disk, this one reads the file instead of its mapping.
        Once too much of the table has entered the page cache, all of it is dropped from there.
        """
        stored = self._stored
        stored.file.check_unchanged()  # a page beyond a file's end would kill the process
        before = thread_read_bytes()
        rows = self._read(ids) if self._is_cold else self._mapped[ids]
        nbytes = thread_read_bytes() - before
        self._is_cold = nbytes > 0
        self._cached_bytes += nbytes
        if self._cached_bytes > self._max_cached_bytes:
            self._cached_bytes = 0
            self._mapped = self._map()
            drop_from_file_cache(stored.file, stored.offset, stored.nbytes)
        return rows

    def _read(self, ids: TokenIds) -> NDArray[np.uint8]:
        """Read these rows from the file, each distinct one only once."""
        distinct, places = np.unique(ids, return_inverse=True)
        rows = np.empty((len(distinct), self._mapped.shape[1]), np.uint8)
        offsets = self._stored.offset + distinct.astype(np.int64) * rows.shape[1]
        read_scattered(self._stored.file, offsets.tolist(), rows)
        return rows[places.reshape(ids.shape)]

    def _map(self) -> NDArray[np.uint8]:
        """Map the embedding table's file, and return its bytes with one row for each entry."""
        return map_bytes(self._stored, scattered=True).reshape(self._stored.shape[0], -1)


class EmbeddingTables:
    """Embedding tables stay on the host, since a token reads only a few of their rows."""

    def __init__(self, tensors: Mapping[str, StoredTensor], uses_file_cache: bool = True) -> None:
        self._tensors = tensors
        self._table = functools.cache(lambda name: _Table(tensors[name], uses_file_cache))

    def tally(self, table: Weight, size: int, batch: Batch) -> NDArray[np.float32]:
        """Count how often each id below `size` is in each token's row of a table of ids.

        The ids are, for example, the experts that a token is routed to. The result is
        [tokens, size].
        """
        ids = self.look_up(table, Lookup(), batch)
        if ids.min() < 0 or ids.max() >= size:
            raise InputError(f"{table.name} holds ids outside 0 to {size - 1}, so it is damaged.")
        return np.asarray((ids[..., None] == np.arange(size)).sum(1), np.float32)

    def look_up(self, table: Weight, lookup: Lookup, batch: Batch) -> NDArray[np.float32]:
        """Return the batch's embeddings from a table, as [tokens, values].

        `lookup` maps each token's id, and any before it, to the table's rows. If it
        `takes_embeddings`, an image's tokens get the embeddings that came with the batch instead.
        """
        stored = self._tensors[table.name]
        ids = batch.token_ids(lookup.lookback)
        is_image = images.is_image(ids)
        row_ids = lookup.to_rows(np.where(is_image, lookup.image_token, ids))
        rows = self._table(table.name).rows(row_ids)
        values = dequantise(rows, stored.format).reshape(batch.tokens, -1)
        values *= lookup.scale
        if lookup.takes_embeddings and batch.embeddings is not None:
            values[is_image[:, 0]] = batch.embeddings
        return values
