"""Nodes of a CPU graph that torch computes, in place on ggml's memory and on ggml's threads."""

import ctypes
import functools
import itertools
import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

from evener.ggml import TensorStruct, Type, TypeTraits, lib
from worker_svc.backends.ggml.graph import Node
from worker_svc.backends.ggml.tensor import GgmlTensor, innermost_first

torch.set_num_threads(1)  # ggml's threads share each node out

_SLAB_ROWS = 512  # of a matrix, which a thread dequantises at a time
_QUERY_ROWS, _KEY_ROWS = 192, 1024  # of a block, which is worth a turn at the GIL
_EVERY_THREAD = -1
_DTYPES = {Type.F32: torch.float32, Type.F16: torch.float16, Type.BF16: torch.bfloat16}
_NEVER = -1e30  # for -inf, with which a row that sees no key of a block would get a log-sum of 0

# The kernel behind `scaled_dot_product_attention`, which drops the log-sums that join blocks.
_flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu

Share = tuple[int, int]  # a thread's number, and how many there are


def product(matrix: GgmlTensor, x: Node) -> Node:
    """As `mul_mat`, in bf16."""
    return _node(_product, (*x.shape[:-1], matrix.shape[0]), x.cast(Type.BF16), matrix)


def attention(q: Node, keys: Node, values: Node, mask: Node, sinks: Node | None) -> Node:
    """As `flash_attn_ext`, in f32. `q` is [tokens, heads, head_dim], and already scaled."""
    shape = *q.shape[:-1], values.shape[-1]
    return _node(_attention, shape, q, keys, values, mask, *filter(None, [sinks]))


def _product(share: Share, outputs: Tensor, x: TensorStruct, matrix: TensorStruct) -> None:
    (thread, threads), (width, rows) = share, matrix.ne[:2]
    inputs, outputs = _view(x).reshape(-1, width), outputs.view(-1, rows)
    start, end = rows * thread // threads, rows * (thread + 1) // threads
    stored, slab = _view(matrix)[0, 0], torch.empty(_SLAB_ROWS, width)
    for first in range(start, end, _SLAB_ROWS):
        part = slice(first, min(first + _SLAB_ROWS, end))
        outputs[:, part] = inputs @ _dequantised(stored[part], matrix.type, slab).bfloat16().T


def _attention(
    share: Share,
    outputs: Tensor,
    q: TensorStruct,
    k: TensorStruct,
    v: TensorStruct,
    mask: TensorStruct,
    sinks: TensorStruct | None = None,
) -> None:
    """Flash attention over a block of keys at a time, so that few are dequantised at once."""
    (thread, threads), (width, _, kv_heads, _) = share, k.ne
    # As [key head, query head of its group, token, value].
    queries, outputs = (
        torch.unflatten(x[0], 1, (kv_heads, -1)).movedim(0, 2) for x in (_view(q), outputs)
    )
    _, group, tokens, _ = queries.shape
    biases, parts = _view(mask)[0, 0], math.gcd(kv_heads, threads)
    count, step = kv_heads // parts, max(1, min(_QUERY_ROWS, tokens * parts // threads))
    caches = [(_view(x)[0], x.type, torch.empty(count * _KEY_ROWS, x.ne[0])) for x in (k, v)]

    def attend(heads: slice, rows: slice, columns: slice, is_masked: bool) -> tuple[Tensor, Tensor]:
        keys, values = (_dequantised(x[heads, None, columns], kind, to) for x, kind, to in caches)
        if v.ne[0] < width:  # the kernel takes one width for both
            values = pad(values, (0, width - v.ne[0]))
        keys, values = (x.expand(-1, group, -1, -1) for x in (keys, values))
        bias = biases[rows, columns].float().clamp_(min=_NEVER) if is_masked else None
        mixed, log_sum = _flash(queries[heads, :, rows], keys, values, attn_mask=bias, scale=1)
        return mixed[..., : v.ne[0]], log_sum[..., None]

    shares = list(itertools.product(range(0, tokens, step), range(0, kv_heads, count)))
    for start, head in shares[thread::threads]:
        heads, rows = slice(head, head + count), slice(start, start + step)
        blocks = (attend(heads, rows, *block) for block in _key_blocks(biases[rows]))
        result, log_sum = next(blocks)
        for mixed, more in blocks:
            result.lerp_(mixed, (more - log_sum).sigmoid_())
            log_sum = torch.logaddexp(log_sum, more)
        if sinks:  # a sink is one more key, whose value is zero
            result *= (log_sum - _view(sinks).view(kv_heads, group, 1, 1)[heads]).sigmoid_()
        outputs[heads, :, rows] = result


def _key_blocks(mask: Tensor) -> list[tuple[slice, bool]]:
    """From the first key that these queries see to the last, and whether any is hidden from one."""
    is_hidden = mask.view(torch.int16).numpy()  # NumPy is slow at f16
    seen, masked = (is_hidden.max(0) == 0).nonzero()[0], is_hidden.min(0)
    start, end = int(seen[0]), int(seen[-1]) + 1
    blocks = (slice(at, min(at + _KEY_ROWS, end)) for at in range(start, end, _KEY_ROWS))
    return [(block, bool(masked[block].any())) for block in blocks]


def _dequantised(rows: Tensor, kind: int, slab: Tensor) -> Tensor:
    """As f32, in the first rows of `slab`."""
    slab = slab[: math.prod(rows.shape[:-1])].view(*rows.shape[:-1], -1)
    if kind in _DTYPES:
        return slab.copy_(rows)
    rows = rows.contiguous()
    to_float = TypeTraits.from_address(lib.get_type_traits(kind)).to_float
    to_float(rows.data_ptr(), slab.data_ptr(), slab.numel())
    return slab


def _view(tensor: TensorStruct) -> Tensor:
    """In four dimensions. The rows of a quantised one are bytes."""
    dtype = _DTYPES.get(tensor.type, torch.uint8)
    shape = *tensor.ne[:0:-1], lib.row_size(tensor.type, tensor.ne[0]) // dtype.itemsize
    strides = *(nbytes // dtype.itemsize for nbytes in tensor.nb[:0:-1]), 1
    extent = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    memory = (ctypes.c_uint8 * (extent * dtype.itemsize)).from_address(tensor.data)
    return torch.frombuffer(memory, dtype=dtype).as_strided(shape, strides)


def _node(kernel: Callable[..., None], shape: tuple[int, ...], x: Node, *more: GgmlTensor) -> Node:
    operands = [x.graph.operand(each) for each in (x, *more)]
    sources = (ctypes.c_void_p * len(operands))(*operands)
    custom = sources, len(sources), _callback(kernel), _EVERY_THREAD, None
    return x.graph.op("custom_4d", Type.F32, *innermost_first(shape), *custom, rank=len(shape))


@functools.cache
def _callback(kernel: Callable[..., None]) -> object:
    """Each of ggml's threads calls it."""

    def run(node: int, thread: int, threads: int, _: int) -> None:
        result = TensorStruct.from_address(node)
        outputs, sources = _view(result), map(TensorStruct.from_address, filter(None, result.src))
        try:
            kernel((thread, threads), outputs, *sources)
        except Exception:  # ctypes only prints it, so the step must be seen to have gone wrong
            outputs.fill_(math.nan)
            raise

    return ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int, ctypes.c_int, ctypes.c_void_p)(run)
