"""torch computes some nodes of a CPU graph, in place on ggml's memory and on ggml's threads."""

import ctypes
import functools
import itertools
import math
import os
import threading
from collections.abc import Callable

import torch
from torch import Tensor

from evener.ggml import TensorStruct, Type, TypeTraits, lib
from worker_svc.backends import kernel_errors
from worker_svc.backends.ggml.graph import Node
from worker_svc.backends.ggml.tensor import GgmlTensor, innermost_first

torch.set_num_threads(1)  # ggml's threads share each node out
# MKL keeps to AVX2 on AMD's processors. This hands f32 products to oneDNN, which is twice as fast
# there, and which takes up the offer to round only where it has AMX.
if lib.cpu_has_avx512_bf16() and not lib.cpu_has_amx_int8():
    torch.backends.mkldnn.matmul.fp32_precision = "bf16"  # type: ignore[attr-defined]
# oneDNN, and torch's wrapper of it, would each keep code for 1,024 shapes of product, or 1 GB.
for cache in "ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY":
    os.environ.setdefault(cache, "64")

_SLAB_ROWS = 512  # of a matrix, which a thread dequantises at a time
# A block of scores of this size is worth its turns at the GIL. A query is one head of one token.
_BLOCK_TOKENS = 128
_BLOCK_QUERIES = 1024
_BLOCK_KEYS = 1024
_EVERY_THREAD = -1
_DTYPES = {Type.F32: torch.float32, Type.F16: torch.float16, Type.BF16: torch.bfloat16}
_NEVER = -1e30  # for -inf, with which a row that sees no key of a block would be NaN
_LOG2_E = math.log2(math.e)  # torch's exp2 is faster than its exp

Share = tuple[int, int]  # a thread's number, and how many there are


def product(matrix: GgmlTensor, x: Node) -> Node:
    """Return the node that `mul_mat` would, computed in bf16."""
    return _node(_product, (*x.shape[:-1], matrix.shape[0]), x.cast(Type.BF16), matrix)


def attention(
    q: Node, keys: Node, values: Node, mask: Node, scale: float, sinks: Node | None
) -> Node:
    """Return the node that `flash_attn_ext` would, in f32. `q` is [tokens, heads, head_dim].

    `mask` is additive, and `sinks` has each head's attention sink.
    """
    shape = *q.shape[:-1], values.shape[-1]
    q = q * (scale * _LOG2_E)
    return _node(_attention, shape, q, keys, values, mask, *filter(None, [sinks]))


def _product(share: Share, outputs: Tensor, x: TensorStruct, matrix: TensorStruct) -> None:
    """Multiply `x` by one thread's rows of the matrix in bf16, and fill those `outputs` columns.

    `share` is the thread's number, and how many threads there are.
    """
    thread, threads = share
    width, rows = matrix.ne[:2]
    inputs = _view(x).reshape(-1, width)
    outputs = outputs.view(-1, rows)
    start = rows * thread // threads
    end = rows * (thread + 1) // threads
    stored = _view(matrix)[0, 0]
    slab = torch.empty(_SLAB_ROWS, width)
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
    """Write one thread's part of flash attention to `outputs`, a block of keys at a time.

    `share` is the thread's number, and how many threads there are. `q` comes multiplied by the
    scale and by log2(e), so the softmax works in base two.
    """
    thread, threads = share
    width, _, kv_heads, _ = k.ne
    # Both become [key head, query head of its group, token, value].
    queries, outputs = (
        torch.unflatten(x[0], 1, (kv_heads, -1)).movedim(0, 2) for x in (_view(q), outputs)
    )
    _, group, tokens, _ = queries.shape
    mask_values = _view(mask)[0, 0]
    # Threads divide the key heads into `parts`, and a block has `step` tokens of `count` key heads.
    parts = math.gcd(kv_heads, threads)
    step = max(1, min(_BLOCK_TOKENS, _BLOCK_QUERIES // group, tokens * parts // threads))
    count = math.gcd(kv_heads // parts, max(1, _BLOCK_QUERIES // (group * step)))
    caches = [(_view(x)[0], x.type, torch.empty(count * _BLOCK_KEYS, x.ne[0])) for x in (k, v)]
    scratch = torch.empty(count * group * step * _BLOCK_KEYS)

    def attend(heads: slice, rows: slice, columns: slice, is_masked: bool) -> tuple[Tensor, Tensor]:
        """Return the output for one block of keys, and the log of its softmax's denominator."""
        keys, values = (_dequantised(x[heads, columns], kind, to) for x, kind, to in caches)
        block = queries[heads, :, rows].reshape(count, -1, width)
        length = keys.shape[1]
        scores = scratch[: block.numel() // width * length].view(count, -1, length)
        by_token = torch.bmm(block, keys.mT, out=scores).view(count, group, -1, length)
        if is_masked:
            by_token += mask_values[rows, columns].float().clamp_(min=_NEVER)
        peak = by_token.amax(-1, keepdim=True)
        total = by_token.sub_(peak).exp2_().sum(-1, keepdim=True)
        mixed = torch.bmm(scores, values).view(*total.shape[:-1], -1)
        return mixed.div_(total), total.log2_().add_(peak).div_(_LOG2_E)

    shares = list(itertools.product(range(0, tokens, step), range(0, kv_heads, count)))
    for start, head in shares[thread::threads]:
        heads = slice(head, head + count)
        rows = slice(start, start + step)
        blocks = (attend(heads, rows, *block) for block in _key_blocks(mask_values[rows]))
        result, log_sum = next(blocks)
        for mixed, block_log_sum in blocks:
            result.lerp_(mixed, (block_log_sum - log_sum).sigmoid_())
            log_sum = torch.logaddexp(log_sum, block_log_sum)
        if sinks:  # a sink is one more key, whose value is zero
            result *= (log_sum - _view(sinks).view(kv_heads, group, 1, 1)[heads]).sigmoid_()
        outputs[heads, :, rows] = result


def _key_blocks(mask: Tensor) -> list[tuple[slice, bool]]:
    """Return blocks of the keys that an additive f16 `mask` shows, and whether each hides any."""
    is_hidden = mask.view(torch.int16).numpy()  # NumPy is slow at f16, and -inf is negative here
    seen = (is_hidden.max(0) == 0).nonzero()[0]
    masked = is_hidden.min(0)
    start = int(seen[0])
    end = int(seen[-1]) + 1
    blocks = (slice(at, min(at + _BLOCK_KEYS, end)) for at in range(start, end, _BLOCK_KEYS))
    return [(block, bool(masked[block].any())) for block in blocks]


def _dequantised(rows: Tensor, kind: int, slab: Tensor) -> Tensor:
    """Convert rows of ggml type `kind` to f32 at the start of `slab`, and return that part."""
    slab = slab[: math.prod(rows.shape[:-1])].view(*rows.shape[:-1], -1)
    if kind in _DTYPES:
        return slab.copy_(rows)
    rows = rows.contiguous()
    to_float = TypeTraits.from_address(lib.get_type_traits(kind)).to_float
    to_float(rows.data_ptr(), slab.data_ptr(), slab.numel())
    return slab


def _view(tensor: TensorStruct) -> Tensor:
    """Return ggml's memory as a torch tensor of four dimensions. Quantised rows are bytes."""
    dtype = _DTYPES.get(tensor.type, torch.uint8)
    shape = *tensor.ne[:0:-1], lib.row_size(tensor.type, tensor.ne[0]) // dtype.itemsize
    strides = *(nbytes // dtype.itemsize for nbytes in tensor.nb[:0:-1]), 1
    extent = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    memory = (ctypes.c_uint8 * (extent * dtype.itemsize)).from_address(tensor.data)
    return torch.frombuffer(memory, dtype=dtype).as_strided(shape, strides)


def _node(kernel: Callable[..., None], shape: tuple[int, ...], x: Node, *more: GgmlTensor) -> Node:
    """Return a custom node of this shape, which the kernel computes from the other tensors."""
    operands = [x.graph.operand(each) for each in (x, *more)]
    sources = (ctypes.c_void_p * len(operands))(*operands)
    custom = sources, len(sources), _callback(kernel), _EVERY_THREAD, threading.get_ident()
    return x.graph.op("custom_4d", Type.F32, *innermost_first(shape), *custom, rank=len(shape))


@functools.cache
def _callback(kernel: Callable[..., None]) -> object:
    """Return the C function by which each of ggml's threads runs its share of the kernel."""

    def run(node: int, thread: int, threads: int, owner: int) -> None:
        """Run one thread's share. On an error, keep it for thread `owner` and zero the result."""
        result = TensorStruct.from_address(node)
        sources = map(TensorStruct.from_address, filter(None, result.src))
        try:
            kernel((thread, threads), _view(result), *sources)
        except Exception as error:
            kernel_errors.record(owner, error)
            ctypes.memset(result.data, 0, result.nb[3] * result.ne[3])

    return ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int, ctypes.c_int, ctypes.c_void_p)(run)
