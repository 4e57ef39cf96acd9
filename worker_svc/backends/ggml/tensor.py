"""Python objects own ggml's tensors and buffers. Their shapes are outermost first."""

import itertools
import math
import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple

from evener import ggml
from evener.ggml import lib


def free_with(owner: object, free: Callable[[int], None], pointer: int) -> Callable[[], object]:
    """Free the pointer when its owner dies, or earlier if the result is called."""
    finalizer = weakref.finalize(owner, free, pointer)
    finalizer.atexit = False  # a driver may already be gone by then
    return finalizer


def innermost_first(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return the shape as ggml's `ne`, which always has four sizes."""
    return *reversed(shape), *[1] * (4 - len(shape))


class TensorLayout(NamedTuple):
    type: int
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return int(lib.row_size(self.type, self.shape[-1])) * math.prod(self.shape[:-1])


def floats(*shape: int) -> TensorLayout:
    return TensorLayout(ggml.Type.F32, shape)


def ints(*shape: int) -> TensorLayout:
    return TensorLayout(ggml.Type.I32, shape)


class Context:
    """A context is host memory for tensors' descriptions, without their data."""

    def __init__(self, tensors: int, extra_bytes: int = 0) -> None:
        """Create a ggml context with room to describe this many tensors, plus `extra_bytes`."""
        nbytes = tensors * lib.tensor_overhead() + extra_bytes
        self.pointer: int = lib.init(ggml.InitParams(nbytes, None, no_alloc=True))
        free_with(self, lib.free, self.pointer)


class GgmlTensor:
    def __init__(self, pointer: int, rank: int, owners: object) -> None:
        """Wrap the ggml tensor at `pointer`. `owners` keep its description and data alive."""
        self.pointer = pointer
        self.owners = owners
        self.struct = ggml.TensorStruct.from_address(pointer)
        self.shape: tuple[int, ...] = tuple(self.struct.ne[rank - 1 :: -1])

    @property
    def layout(self) -> TensorLayout:
        return TensorLayout(self.struct.type, self.shape)


def unplaced(layout: TensorLayout) -> GgmlTensor:
    """Return a tensor with no data, to ask ggml about."""
    context = Context(1)
    pointer = lib.new_tensor_4d(context.pointer, layout.type, *innermost_first(layout.shape))
    return GgmlTensor(pointer, len(layout.shape), context)


class Buffer:
    def __init__(self, pointer: int, memory: object = None) -> None:
        """Own the ggml buffer at `pointer`. `memory` owns any bytes that it only wraps."""
        self.pointer = pointer
        self._memory = memory
        self.address: int = lib.backend_buffer_get_base(pointer)
        self.nbytes: int = lib.backend_buffer_get_size(pointer)
        free_with(self, lib.backend_buffer_free, pointer)

    def place(self, tensor: GgmlTensor, offset: int) -> None:
        """Give a tensor that has no memory yet its address, `offset` bytes into this buffer."""
        lib.backend_tensor_alloc(self.pointer, tensor.pointer, self.address + offset)

    def tensor(self, layout: TensorLayout, offset: int = 0) -> "PlacedTensor":
        return PlacedTensor(self, layout, offset)


class Region(NamedTuple):
    """A region is some consecutive bytes of a buffer."""

    buffer: Buffer
    offset: int
    nbytes: int

    def part(self, offset: int, nbytes: int) -> "Region":
        assert offset + nbytes <= self.nbytes
        return Region(self.buffer, self.offset + offset, nbytes)

    def split(self, sizes: Sequence[int]) -> list["Region"]:
        """Return parts of these sizes, one after another from its start."""
        return list(map(self.part, itertools.accumulate(sizes, initial=0), sizes))

    def as_bytes(self) -> "PlacedTensor":
        return self.tensor(TensorLayout(ggml.Type.I8, (self.nbytes,)))

    def overlaps(self, other: "Region") -> bool:
        start = max(self.offset, other.offset)
        end = min(self.offset + self.nbytes, other.offset + other.nbytes)
        return self.buffer is other.buffer and start < end

    def tensor(self, layout: TensorLayout) -> "PlacedTensor":
        return self.buffer.tensor(layout, self.offset)


class PlacedTensor(GgmlTensor):
    """A placed tensor outlives graphs, as a weight, a cache or the expert cache's buffer does."""

    def __init__(self, buffer: Buffer, layout: TensorLayout, offset: int) -> None:
        """Make a ggml tensor of this type and shape, whose data lies at `offset` in `buffer`."""
        described = unplaced(layout)
        super().__init__(described.pointer, len(layout.shape), described.owners)
        self.buffer = buffer
        self.offset = offset
        buffer.place(self, offset)

    def alias(self, layout: TensorLayout, offset: int = 0) -> "PlacedTensor":
        """Return a tensor with this layout over the same memory, `offset` bytes further on."""
        return self.buffer.tensor(layout, self.offset + offset)
