"""Stored tensors on the host: mapped, read or dequantised. Nothing else of a file is touched."""

import ctypes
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
from evener.models.ops import Lookup, Weight
from evener.pipeline import images
from worker_svc.backends.batch import Batch

# Python's own mmap holds a file descriptor for each mapping, and a stage has a thousand tensors.
_LIBC = ctypes.CDLL(None, use_errno=True)
_LIBC.mmap.restype = ctypes.c_ssize_t
_LIBC.mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64
_LIBC.munmap.argtypes = ctypes.c_void_p, ctypes.c_size_t
_LIBC.madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def map_bytes(
    tensor: StoredTensor, *, scattered: bool = False, populate: bool = False
) -> NDArray[np.uint8]:
    """A read-only view, which the system shares between processes.

    It is paged in on use, or with `populate` at once. No read ahead follows `scattered` reads.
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
    """For memory not yet touched. They spare decode a TLB miss for every 4 KiB of weights."""
    slack = -address % mmap.PAGESIZE
    _LIBC.madvise(address + slack, max(0, nbytes - slack), mmap.MADV_HUGEPAGE)


def dequantise(data: NDArray[np.uint8], kind: BlockFormat) -> NDArray[np.float32]:
    """Contiguous blocks, as a flat array of their values."""
    if kind == F32:
        return data.reshape(-1).view(np.float32)
    if kind.id == ggml.Type.I32:
        return data.reshape(-1).view(np.int32).astype(np.float32)
    values = np.empty(data.nbytes // kind.block_bytes * kind.block_values, np.float32)
    traits = ggml.TypeTraits.from_address(ggml.lib.get_type_traits(kind.id))
    traits.to_float(data.ctypes.data, values.ctypes.data, len(values))
    return values


class EmbeddingTables:
    """They stay mapped on the host, since a token reads only a few of their rows."""

    def __init__(self, tensors: Mapping[str, StoredTensor]) -> None:
        self._tensors = tensors
        self._mapped: dict[str, NDArray[np.uint8]] = {}

    def tally(self, table: Weight, size: int, batch: Batch) -> NDArray[np.float32]:
        """Count how often each of `size` ids is in each token's row of the table."""
        ids = self.look_up(table, Lookup(), batch)
        if ids.min() < 0 or ids.max() >= size:
            raise InputError(f"{table.name} holds ids outside 0 to {size - 1}, so it is damaged.")
        return np.asarray((ids[..., None] == np.arange(size)).sum(1), np.float32)

    def look_up(self, table: Weight, lookup: Lookup, batch: Batch) -> NDArray[np.float32]:
        stored = self._tensors[table.name]
        if table.name not in self._mapped:
            self._mapped[table.name] = map_bytes(stored, scattered=True).reshape(table.shape[0], -1)
        ids = batch.token_ids(lookup.lookback)
        is_image = images.is_image(ids)
        rows = self._mapped[table.name][lookup.to_rows(np.where(is_image, lookup.image_token, ids))]
        values = dequantise(rows, stored.format).reshape(batch.tokens, -1)
        values *= lookup.scale
        if lookup.takes_embeddings and batch.embeddings is not None:
            values[is_image[:, 0]] = batch.embeddings
        return values
