"""These kernels mix a hyper-connection's streams in a prefill, with few passes over them.

The normed streams are kept in f16, and the gates never reach memory. Products take f16 and sum in
f32, which is finer than the 8 bits to which ggml rounds the input of a quantised product.
"""

import math

import triton
import triton.language as tl

from evener.ggml import Type
from worker_svc.backends.ggml.graph import Graph, Node
from worker_svc.backends.ggml.kernels.launch import run_kernel
from worker_svc.backends.ggml.kernels.matrices import load_matrix
from worker_svc.backends.ggml.kernels.stream_mix import MixTensors
from worker_svc.backends.ggml.tensor import GgmlTensor, TensorLayout, floats

MIN_TOKENS = 128  # with fewer, the matrices' f16 copies would take more memory than is saved
HIDDEN_MULTIPLE = 64
RANK_MULTIPLE = 32

# These tiles keep a product within the 48 KiB of shared memory that every card grants a program.
_TILE_TOKENS = 128
_TILE_ROWS = 64
_TILE_DEPTH = 32
_COPIED_VALUES = 1024  # for each program


def mix(streams: Node, tensors: MixTensors) -> tuple[Node, Node]:
    """Mix a hyper-connection's residual streams into a block's input, for a prefill's many tokens.

    Return that input, as [tokens, hidden], and the partial sums, as
    [tokens, streams, rank + streams]: each stream's terms of the `down` and `inject` products.
    """
    graph = streams.graph
    tokens, count, hidden = streams.shape
    rank = tensors.down.shape[0]
    sizes = {"STREAMS": count, "HIDDEN": hidden, "RANK": rank}
    token_tiles = math.ceil(tokens / _TILE_TOKENS)
    normed = run_kernel(
        graph,
        norm_streams,
        (tokens, count),
        _halves(tokens, count, hidden),
        *(streams, tensors.norm, tensors.eps),
        STREAMS=count,
        HIDDEN=hidden,
        BLOCK=triton.next_power_of_2(hidden),
    )
    partials = run_kernel(
        graph,
        project_down,
        (math.ceil((rank + count) / _TILE_ROWS), count, token_tiles),
        floats(tokens, count, rank + count),
        *(normed, _in_f16(graph, tensors.down, tensors.inject), tokens),
        warps=8,
        **sizes,
        TOKENS=_TILE_TOKENS,
        ROWS=_TILE_ROWS,
        DEPTH=_TILE_DEPTH,
    )
    low = run_kernel(
        graph,
        activate,
        (tokens,),
        _halves(tokens, rank),
        partials,
        STREAMS=count,
        RANK=rank,
        BLOCK=triton.next_power_of_2(rank),
    )
    mixed = run_kernel(
        graph,
        project_up_and_mix,
        (hidden // HIDDEN_MULTIPLE, token_tiles),
        floats(tokens, hidden),
        *(normed, low, _in_f16(graph, tensors.up), tokens),
        warps=8,
        **sizes,
        TOKENS=_TILE_TOKENS,
        COLUMNS=HIDDEN_MULTIPLE,
        DEPTH=_TILE_DEPTH,
    )
    return mixed, partials


def _in_f16(graph: Graph, *matrices: GgmlTensor) -> Node:
    """Return these matrices as one in f16, with their rows one after another."""
    width = matrices[0].shape[1]
    result: TensorLayout | Node = _halves(sum(matrix.shape[0] for matrix in matrices), width)
    start = 0
    for matrix in matrices:
        size = matrix.shape[0] * width
        grid = (math.ceil(size / _COPIED_VALUES),)
        result = run_kernel(
            graph, copy_matrix, grid, result, matrix, START=start, SIZE=size, BLOCK=_COPIED_VALUES
        )
        start += size
    assert isinstance(result, Node)
    return result


def _halves(*shape: int) -> TensorLayout:
    """Return the layout of an f16 tensor of this shape."""
    return TensorLayout(Type.F16, shape)


@triton.jit
def copy_matrix(result, matrix, START: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    """Convert a matrix's `SIZE` values from their stored format into `result`, from `START` on."""
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None]
    tl.store(result + START + at, load_matrix(matrix, 0, at, at < SIZE, SIZE), at < SIZE)


@triton.jit
def norm_streams(
    normed, streams, norm, eps, STREAMS: tl.constexpr, HIDDEN: tl.constexpr, BLOCK: tl.constexpr
):
    """Write the RMS norm, weighted by `norm`, of one token's residual stream in each program."""
    stream = tl.program_id(1)
    start = (tl.program_id(0) * STREAMS + stream) * HIDDEN
    columns = tl.arange(0, BLOCK)
    mask = columns < HIDDEN
    x = tl.load(streams + start + columns, mask, 0.0)
    weights = tl.load(norm + stream * HIDDEN + columns, mask, 0.0)
    tl.store(normed + start + columns, x * tl.rsqrt(tl.sum(x * x) / HIDDEN + eps) * weights, mask)


@triton.jit
def project_down(
    partials,
    normed,
    matrix,
    tokens,
    STREAMS: tl.constexpr,
    HIDDEN: tl.constexpr,
    RANK: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
):
    """Multiply each normed residual stream by its own columns of `matrix`, into `partials`.

    `partials` is [tokens, STREAMS, RANK + STREAMS], and a program writes `TOKENS` x `ROWS` of it.
    Each stream has programs of its own, since so narrow a product would not fill a card.
    """
    WIDE: tl.constexpr = STREAMS * HIDDEN
    OUTPUTS: tl.constexpr = RANK + STREAMS
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[None, :]
    stream = tl.program_id(1)
    token_indices = tl.program_id(2) * TOKENS + tl.arange(0, TOKENS)[:, None]
    inputs = normed + tl.minimum(token_indices, tokens - 1) * WIDE + stream * HIDDEN
    weights = matrix + tl.minimum(rows, OUTPUTS - 1) * WIDE + stream * HIDDEN
    products = _multiply(inputs, weights, HIDDEN, DEPTH)
    mask = (token_indices < tokens) & (rows < OUTPUTS)
    tl.store(partials + (token_indices * STREAMS + stream) * OUTPUTS + rows, products, mask)


@triton.jit
def activate(low, partials, STREAMS: tl.constexpr, RANK: tl.constexpr, BLOCK: tl.constexpr):
    """Sum a token's first `RANK` `partials` over the streams, and write their SiLU to `low`."""
    token = tl.program_id(0)
    ranks = tl.arange(0, BLOCK)
    total = tl.zeros(ranks.shape, tl.float32)
    for stream in tl.static_range(STREAMS):
        terms = partials + (token * STREAMS + stream) * (RANK + STREAMS)
        total += tl.load(terms + ranks, ranks < RANK, 0.0)
    tl.store(low + token * RANK + ranks, total * tl.sigmoid(total), ranks < RANK)


@triton.jit
def project_up_and_mix(
    mixed,
    normed,
    low,
    up,
    tokens,
    STREAMS: tl.constexpr,
    HIDDEN: tl.constexpr,
    RANK: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
):
    """Write the sum of the `normed` residual streams, each gated by sigmoid(up . low).

    `low` is [tokens, RANK], and `up` is [STREAMS x HIDDEN, RANK]. A program writes `TOKENS` x
    `COLUMNS` of `mixed`.
    """
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    own = tl.program_id(1) * TOKENS + tl.arange(0, TOKENS)[:, None]
    read = tl.minimum(own, tokens - 1)
    total = tl.zeros((TOKENS, COLUMNS), tl.float32)
    for stream in range(STREAMS):
        x = tl.load(normed + (read * STREAMS + stream) * HIDDEN + columns)
        logits = _multiply(low + read * RANK, up + (stream * HIDDEN + columns) * RANK, RANK, DEPTH)
        total += x.to(tl.float32) * tl.sigmoid(logits)
    tl.store(mixed + own * HIDDEN + columns, total, own < tokens)


@triton.jit
def _multiply(inputs, weights, WIDTH: tl.constexpr, DEPTH: tl.constexpr):
    """Return [tokens, outputs] dot products of rows of `WIDTH` values, taken `DEPTH` at a time.

    `inputs`, [tokens, 1], and `weights`, [1, outputs], are the addresses at which the rows start.
    """
    total = tl.zeros((inputs.shape[0], weights.shape[1]), tl.float32)
    for start in range(0, WIDTH, DEPTH):
        at = start + tl.arange(0, DEPTH)
        total = tl.dot(tl.load(inputs + at[None, :]), tl.load(weights + at[:, None]), total)
    return total
