"""A card gets copies of its weights. The CPU maps them, or repacks them for its kernels."""

import ctypes
import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evener import ggml
from evener.checkpoint.formats import F32
from evener.checkpoint.gguf_file import StoredTensor
from evener.ggml import lib
from evener.models.roles import is_elementwise, is_expert
from worker_svc.backends.ggml.device import GgmlDevice, out_of_memory, wrap
from worker_svc.backends.ggml.joins import allocate_joined
from worker_svc.backends.ggml.tensor import Buffer, PlacedTensor, TensorLayout, floats
from worker_svc.backends.storage import dequantise, map_bytes, prefer_huge_pages, read_bytes

_SLAB_ROWS = 1024  # a multiple of every group of rows that repacking interleaves


def load_weights(
    device: GgmlDevice, stored: Sequence[StoredTensor], fits_ram: bool = False
) -> dict[str, PlacedTensor]:
    """Load the tensors for a device, and return them by name.

    A card gets copies, and the CPU maps the file. If the weights fit in RAM, as `fits_ram` says,
    the CPU repacks what it can and pages the rest in at once. A vector's scale is folded into its
    values. A matrix's is left to multiply its products.
    """
    loaded = {each.name: _as_floats(device, each) for each in stored if _needs_converting(each)}
    unchanged = [each for each in stored if each.name not in loaded]
    if _copies(device):
        return loaded | _copied(device, unchanged)
    return loaded | _on_cpu(unchanged, fits_ram)


def _copies(device: GgmlDevice) -> bool:
    """Return whether weights are copied to the device, which is so on any real card.

    A CPU that emulates a card maps them, so its weights may exceed the RAM.
    """
    return not device.is_host


def _needs_converting(stored: StoredTensor) -> bool:
    """Return whether a tensor must be turned into plain f32 as it loads.

    That is so for a vector with a scale, and for a matrix-shaped tensor that is applied value by
    value and stored in another format.
    """
    if is_elementwise(stored.name):
        return stored.format != F32
    return len(stored.shape) == 1 and stored.scale != 1


def _as_floats(device: GgmlDevice, vector: StoredTensor) -> PlacedTensor:
    (tensor,) = device.allocate_tensors([floats(*vector.shape)])
    _upload(tensor, dequantise(read_bytes(vector), vector.format) * np.float32(vector.scale))
    return tensor


def _on_cpu(stored: Sequence[StoredTensor], fits_ram: bool) -> dict[str, PlacedTensor]:
    """Map the tensors from their files, and return them by name. Tied weights load only once.

    If they fit in RAM, as `fits_ram` says, each is repacked for the CPU's kernels or else paged in
    at once.
    """
    distinct = {(each.path, each.offset): each for each in stored}
    loaded = {
        at: (fits_ram and _repacked(each)) or mapped(each, populate=fits_ram)
        for at, each in distinct.items()
    }
    return {each.name: loaded[each.path, each.offset] for each in stored}


def _copied(card: GgmlDevice, stored: Sequence[StoredTensor]) -> dict[str, PlacedTensor]:
    """Copy the tensors from their files to the card, and return them by name."""
    # All are placed before any is written, since CUDA zeroes what follows a matrix as it places it.
    tensors = allocate_joined(card, stored)
    for each in stored:
        for slab, offset in _slabs(each):
            _upload(tensors[each.name], read_bytes(slab), offset)
    return tensors


def _upload(tensor: PlacedTensor, data: NDArray[Any], offset: int = 0) -> None:
    lib.backend_tensor_set(tensor.pointer, data.ctypes.data, offset, data.nbytes)


def mapped(stored: StoredTensor, populate: bool = False) -> PlacedTensor:
    """Return a CPU tensor over a mapping of the weight's file. `populate` pages it in at once."""
    return wrap(map_bytes(stored, populate=populate), layout_of(stored))


def layout_of(stored: StoredTensor) -> TensorLayout:
    return TensorLayout(stored.format.id, stored.shape)


def _repacked(stored: StoredTensor) -> PlacedTensor | None:
    """Return the matrix repacked for this CPU's kernels, or None if it has none for it."""
    is_by_head = len(stored.shape) == 3 and not is_expert(stored.name)
    if is_by_head or not (repack_type := _repack_buffer_type()):
        return None
    layout = layout_of(stored)
    if not (pointer := lib.backend_buft_alloc_buffer(repack_type, layout.nbytes)):
        raise out_of_memory(layout.nbytes)
    tensor = Buffer(pointer).tensor(layout)
    if not tensor.struct.extra:
        return None
    prefer_huge_pages(tensor.buffer.address, layout.nbytes)
    for slab, offset in _slabs(stored):
        # If the slab were mapped, the file's pages would stay resident beside the repacked copy.
        _upload(tensor.alias(layout_of(slab), offset), read_bytes(slab))
    return tensor


@functools.cache
def _repack_buffer_type() -> int | None:
    """Return ggml's CPU_REPACK buffer type, or None if this build has none."""
    cpu = lib.backend_dev_by_type(ggml.DeviceType.CPU)
    list_types = ggml.extension(cpu, "backend_dev_get_extra_bufts", "p:p")
    assert list_types
    array = ctypes.cast(list_types(cpu), ctypes.POINTER(ctypes.c_void_p))
    kinds = itertools.takewhile(bool, (array[at] for at in itertools.count()))  # to its null
    return next((kind for kind in kinds if lib.backend_buft_name(kind) == b"CPU_REPACK"), None)


def _slabs(stored: StoredTensor) -> Iterator[tuple[StoredTensor, int]]:
    """Yield the tensor in runs of rows, each with its byte offset, to load in little memory."""
    rows = math.prod(stored.shape[:-1])
    width = stored.shape[-1]
    for first in range(0, rows, _SLAB_ROWS):
        shape = min(_SLAB_ROWS, rows - first), width
        offset = stored.format.nbytes((first, width))
        yield dataclasses.replace(stored, shape=shape, offset=stored.offset + offset), offset
