"""A CPU prefill takes other kernels than decode, wherever those are faster."""

import math
from collections.abc import Iterable

from evener.checkpoint.gguf_file import StoredTensor
from evener.ggml import CpuTypeTraits, Type, lib
from evener.models.ops import Weight
from evener.models.roles import is_elementwise
from worker_svc.backends.ggml.device import wrap
from worker_svc.backends.ggml.graph import Node
from worker_svc.backends.ggml.tensor import GgmlTensor, PlacedTensor
from worker_svc.backends.ggml.weights import layout_of, mapped
from worker_svc.backends.interface import Model
from worker_svc.backends.storage import read_bytes

# ggml's tiled kernel multiplies these at about twice the speed of their repacked form.
_TILED_FORMATS = "Q2_K", "Q4_K"
# It has no tiled or repacked kernel for these, and torch's bf16 is over three times as fast.
_TORCH_FORMATS = "Q8_0", "Q5_0", "Q5_1", "Q4_1", "Q2_0"
# Rows that a matrix must multiply, to pay for mapping or dequantising it.
_MIN_TILED_ROWS = 24
_MIN_TORCH_ROWS = 128
_MIN_TORCH_QUERIES = 32
# Smaller models are not worth importing torch, which takes seconds and 200 MB.
_MIN_TORCH_VALUES = 2**20
_MIN_TORCH_QUERY_WIDTH = 1024


class CpuPrefill:
    def __init__(self, model: Model, may_map: bool) -> None:
        """Choose which products and attention torch will run, and import it if there are any.

        `may_map` says that RAM has room for the model's file beside the repacked weights.
        """
        has_avx2 = bool(lib.cpu_has_avx2())
        query_width = model.config.heads * model.config.head_dim
        self._may_map = may_map and has_avx2
        self._for_torch = {weight.name for weight in model.dense_weights if _suits_torch(weight)}
        self._torch_attends = has_avx2 and query_width >= _MIN_TORCH_QUERY_WIDTH
        if self._for_torch or self._torch_attends:
            from worker_svc.backends.ggml import torch_kernels

            self._torch = torch_kernels

    def matrix(self, loaded: GgmlTensor, weight: Weight, rows: int) -> GgmlTensor:
        """Return the form of a weight that multiplies `rows` input vectors fastest.

        That is `loaded`, the weight in memory, unless ggml's tiled kernel beats its repacked form.
        Then it is a mapping of the weight's file, which lasts for this graph only.
        """
        assert isinstance(weight, StoredTensor)
        is_repacked = weight.format.name in _TILED_FORMATS and loaded.struct.extra
        if self._may_map and is_repacked and rows >= _MIN_TILED_ROWS:
            return mapped(weight)
        return loaded

    def product(self, loaded: GgmlTensor, weight: Weight, x: Node) -> Node:
        """Multiply `x` by a weight, in torch if that is faster. `loaded` is its tensor."""
        rows = math.prod(x.shape[:-1])
        if rows < _MIN_TORCH_ROWS or weight.name not in self._for_torch or loaded.struct.extra:
            matrix = self.matrix(loaded, weight, rows)
            return x.graph.op("mul_mat", matrix, shared_input(x, [matrix]), rank=len(x.shape))
        return self._torch.product(loaded, x)

    def attention(
        self, q: Node, keys: Node, values: Node, mask: Node, scale: float, sinks: Node | None
    ) -> Node | None:
        """Return torch's attention, which halves a chunk's time, or None if ggml's is as fast."""
        if not self._torch_attends or q.shape[0] < _MIN_TORCH_QUERIES:
            return None
        return self._torch.attention(q, keys, values, mask, scale, sinks)


def load_for_prefill(weights: Iterable[StoredTensor]) -> dict[str, PlacedTensor]:
    """Read into RAM, unrepacked, the matrices that a prefill multiplies faster in that form.

    A stage that waits for its disk in decode has little to gain from repacking them, and no room to
    map the file beside them.
    """
    return {
        weight.name: wrap(read_bytes(weight), layout_of(weight))
        for weight in weights
        if weight.format.name in _TILED_FORMATS
        and lib.cpu_has_avx2()
        and not is_elementwise(weight.name)
    }


def shared_input(x: Node, matrices: Iterable[GgmlTensor]) -> Node:
    """Return `x` as Q8_K if the matrices all take that, so that each need not quantise it anew.

    ggml's matrix product would quantise it with scalar code.
    """
    if all(map(_multiplies_q8_k, matrices)):
        return x.graph.once(("Q8_K", x.pointer), lambda: x.cast(Type.Q8_K))
    return x


def _multiplies_q8_k(matrix: GgmlTensor) -> bool:
    """Return whether the matrix takes its input as Q8_K. A repacked one takes only f32."""
    traits = CpuTypeTraits.from_address(lib.get_type_traits_cpu(matrix.struct.type))
    return traits.vec_dot_type == Type.Q8_K and not matrix.struct.extra


def _suits_torch(weight: StoredTensor) -> bool:
    """Return whether the weight is a large matrix that torch's bf16 multiplies faster than ggml."""
    is_large = len(weight.shape) == 2 and math.prod(weight.shape) >= _MIN_TORCH_VALUES
    return bool(is_large and weight.format.name in _TORCH_FORMATS and lib.cpu_has_avx512_bf16())
