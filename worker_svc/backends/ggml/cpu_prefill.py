"""The products of a prefill on the CPU, where the kernels that suit decode are not the fastest."""

import ctypes
import math
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from evener.checkpoint.gguf_file import StoredTensor
from evener.ggml import TensorStruct, Type, TypeTraits, lib
from evener.models.ops import Weight
from worker_svc.backends.ggml.graph import Node
from worker_svc.backends.ggml.tensor import GgmlTensor, innermost_first
from worker_svc.backends.ggml.weights import mapped

# ggml's tiled kernel multiplies these at about twice the speed of their repacked form.
_TILED_FORMATS = "Q2_K", "Q4_K"
# It has no tiled or repacked kernel for these, and torch's bf16 is over three times as fast.
_TORCH_FORMATS = "Q8_0", "Q5_0", "Q5_1", "Q4_1", "Q2_0"
# Rows that a matrix must multiply, to pay for mapping or dequantising it.
_LEAST_TILED_ROWS, _LEAST_TORCH_ROWS = 32, 128
_LEAST_TORCH_VALUES = 2**20
_SLAB_ROWS = 512  # of a matrix, which a thread dequantises at a time
_EVERY_THREAD = -1


class CpuPrefill:
    def __init__(self, dense: Iterable[StoredTensor], may_map: bool) -> None:
        """`may_map` says that the host's memory holds the file beside the repacked weights."""
        self._may_map = may_map and bool(lib.cpu_has_avx2())
        self._for_torch = {weight.name for weight in dense if _suits_torch(weight)}
        if self._for_torch:
            import torch  # slow to import, and 200 MB

            torch.set_num_threads(1)  # ggml's threads share each product out

    def matrix(self, loaded: GgmlTensor, weight: Weight, rows: int) -> GgmlTensor:
        """`loaded`, or the same weights from their file, which stay mapped for this graph only."""
        assert isinstance(weight, StoredTensor)
        is_repacked = weight.format.name in _TILED_FORMATS and loaded.struct.extra
        if self._may_map and is_repacked and rows >= _LEAST_TILED_ROWS:
            return mapped(weight)
        return loaded

    def product(self, loaded: GgmlTensor, weight: Weight, x: Node) -> Node:
        graph, rows = x.graph, math.prod(x.shape[:-1])
        if rows < _LEAST_TORCH_ROWS or weight.name not in self._for_torch or loaded.struct.extra:
            return graph.op("mul_mat", self.matrix(loaded, weight, rows), x, rank=len(x.shape))
        operands = [graph.operand(each) for each in (loaded, x.cast(Type.BF16))]
        shape = innermost_first((*x.shape[:-1], weight.shape[0]))
        sources = (ctypes.c_void_p * 2)(*operands)
        custom = sources, len(sources), _torch_product, _EVERY_THREAD, None
        return graph.op("custom_4d", Type.F32, *shape, *custom, rank=len(x.shape))


def _suits_torch(weight: StoredTensor) -> bool:
    is_large = len(weight.shape) == 2 and math.prod(weight.shape) >= _LEAST_TORCH_VALUES
    return bool(is_large and weight.format.name in _TORCH_FORMATS and lib.cpu_has_avx512_bf16())


@ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int, ctypes.c_int, ctypes.c_void_p)  # type: ignore[untyped-decorator]
def _torch_product(node: int, thread: int, threads: int, _: int) -> None:
    """Each of ggml's threads calls this, and takes its share of the matrix's rows."""
    import torch

    result = TensorStruct.from_address(node)
    matrix, x = (TensorStruct.from_address(source) for source in result.src[:2])
    dequantise = TypeTraits.from_address(lib.get_type_traits(matrix.type)).to_float
    inputs = torch.from_numpy(_values(x, ctypes.c_int16)).view(torch.bfloat16)
    outputs = torch.from_numpy(_values(result, ctypes.c_float))
    width, start, end = matrix.ne[0], *(matrix.ne[1] * n // threads for n in (thread, thread + 1))
    try:
        slab = torch.empty(_SLAB_ROWS, width)
        for first in range(start, end, _SLAB_ROWS):
            count = min(_SLAB_ROWS, end - first)
            dequantise(matrix.data + first * matrix.nb[1], slab.data_ptr(), count * width)
            outputs[:, first : first + count] = inputs @ slab[:count].bfloat16().T
    except Exception:  # ctypes only prints it, so the step must be seen to have gone wrong
        outputs[:, start:end] = math.nan
        raise


def _values(tensor: TensorStruct, kind: type) -> NDArray[np.generic]:
    """Of a contiguous tensor, as rows."""
    rows = tensor.ne[1] * tensor.ne[2] * tensor.ne[3]
    return np.ctypeslib.as_array(
        ctypes.cast(tensor.data, ctypes.POINTER(kind)), (rows, tensor.ne[0])
    )
