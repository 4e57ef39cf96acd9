"""These helpers let a kernel read a strided view, or small weights in their stored formats."""

import triton
import triton.language as tl

from evener.ggml import TensorStruct, Type
from worker_svc.backends.ggml.graph import Node

FORMATS = Type.F32, Type.F16, Type.BF16, Type.Q8_0

# A block of Q8_0 is an f16 scale, and then a signed byte for each value.
_BLOCK_VALUES = tl.constexpr(32)
_SCALE_BYTES = tl.constexpr(2)
_BLOCK_BYTES = _SCALE_BYTES + _BLOCK_VALUES


def row_stride(x: Node) -> int:
    """Return the stride between rows, in elements, that the next recorded operation will see."""
    strides = TensorStruct.from_address(x.graph.operand(x)).nb
    return int(strides[1] // strides[0])


@triton.jit
def load_matrix(matrix, rows, columns, mask, WIDTH: tl.constexpr, NEIGHBOURS: tl.constexpr = 4):
    """Load `matrix[rows, columns]` in f32, with zeros outside the mask. A row has `WIDTH` values.

    A pointer to bytes is taken to be Q8_0. The columns must run along the first of two axes. Triton
    then gives the values the layout of an input of which each thread has `NEIGHBOURS` in a row.
    Values in another layout would have to pass through shared memory.
    """
    if matrix.dtype.element_ty == tl.int8:
        starts = matrix + rows * (WIDTH // _BLOCK_VALUES * _BLOCK_BYTES)
        starts += columns // _BLOCK_VALUES * _BLOCK_BYTES
        quants = tl.load(starts + _SCALE_BYTES + columns % _BLOCK_VALUES, mask, 0)
        scales = tl.load(starts.to(tl.pointer_type(tl.float16)), mask, 0.0)
        values = quants.to(tl.float32) * scales.to(tl.float32)
    else:
        offsets = tl.max_contiguous(rows * WIDTH + columns, [NEIGHBOURS, 1])
        values = tl.load(matrix + offsets, mask, 0.0).to(tl.float32)
    return values
