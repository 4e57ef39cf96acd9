"""Two kernels mix a hyper-connection's streams for a few tokens, and read each matrix once.

The norm scales a whole stream by one factor. So `project_down` multiplies each stream by its own
columns of the matrices as it is, and scales the products. It leaves them as `partials`, whose shape
is [tokens, streams, rank + streams + 1]: a stream's terms of the low-rank values, its terms of the
injection logits, and its factor. Readers sum over the streams.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from worker_svc.backends.ggml.graph import Node
from worker_svc.backends.ggml.kernels.launch import run_kernel
from worker_svc.backends.ggml.kernels.matrices import load_matrix
from worker_svc.backends.ggml.tensor import GgmlTensor, floats

MAX_TOKENS = 16  # a program takes them in turn
MAX_STREAMS = 4
MAX_HIDDEN = 4096  # a program holds its rows of a matrix in registers
MAX_RANK = 512

_UP_COLUMNS = 2  # of the result, for each program


class MixTensors(NamedTuple):
    norm: Node  # [streams, hidden]
    down: GgmlTensor  # [rank, streams x hidden]
    inject: GgmlTensor  # [streams, streams x hidden]
    up: GgmlTensor  # [streams x hidden, rank]
    eps: float


def mix(streams: Node, tensors: MixTensors) -> tuple[Node, Node]:
    """Mix a hyper-connection's residual streams into a block's input, for a few tokens.

    Return that input, as [tokens, hidden], and the partial sums, as
    [tokens, streams, rank + streams + 1]: each stream's terms of the `down` and `inject` products,
    and its RMS norm's factor.
    """
    graph = streams.graph
    tokens, count, hidden = streams.shape
    rank = tensors.down.shape[0]
    sizes = {"STREAMS": count, "HIDDEN": hidden, "RANK": rank, "IS_ONE_TOKEN": tokens == 1}
    partials = run_kernel(
        graph,
        project_down,
        (rank // count + 1, count),
        floats(tokens, count, rank + count + 1),
        *(streams, tensors.norm, tensors.down, tensors.inject, tokens, tensors.eps),
        warps=8,
        **sizes,
        BLOCK=triton.next_power_of_2(hidden),
    )
    mixed = run_kernel(
        graph,
        project_up_and_mix,
        (hidden // _UP_COLUMNS,),
        floats(tokens, hidden),
        *(streams, tensors.norm, tensors.up, partials, tokens),
        warps=1,
        **sizes,
        COLUMNS=_UP_COLUMNS,
        BLOCK=triton.next_power_of_2(rank),
    )
    return mixed, partials


@triton.jit
def project_down(
    partials,
    streams,
    norm,
    down,
    inject,
    tokens,
    eps,
    STREAMS: tl.constexpr,
    HIDDEN: tl.constexpr,
    RANK: tl.constexpr,
    IS_ONE_TOKEN: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Multiply each RMS-normed residual stream by its own columns of `down` and of `inject`.

    `partials`, [tokens, STREAMS, RANK + STREAMS + 1], receives both products and the norm's factor.
    A program takes one stream and `STREAMS` rows of `down`, and the last ones take `inject`.
    """
    first_row = tl.program_id(0) * STREAMS
    stream = tl.program_id(1)
    rows = tl.arange(0, STREAMS)
    within = tl.arange(0, BLOCK)[:, None]
    columns = stream * HIDDEN + within
    mask = within < HIDDEN
    operands = partials, streams, norm, tokens, eps, first_row + rows, stream, columns, mask
    if first_row < RANK:
        matrix = load_matrix(down, first_row + rows[None, :], columns, mask, STREAMS * HIDDEN)
        _project_tokens(matrix, *operands, STREAMS, HIDDEN, RANK, IS_ONE_TOKEN, False)
    else:
        matrix = load_matrix(inject, rows[None, :], columns, mask, STREAMS * HIDDEN)
        _project_tokens(matrix, *operands, STREAMS, HIDDEN, RANK, IS_ONE_TOKEN, True)


@triton.jit
def _project_tokens(
    matrix,
    partials,
    streams,
    norm,
    tokens,
    eps,
    rows,
    stream,
    columns,
    mask,
    STREAMS: tl.constexpr,
    HIDDEN: tl.constexpr,
    RANK: tl.constexpr,
    IS_ONE_TOKEN: tl.constexpr,
    STORES_FACTOR: tl.constexpr,
):
    """Multiply one RMS-normed residual stream of each token by `matrix`, which is already loaded.

    `columns` locate the stream among a token's values, and the products go to entries `rows` of its
    row of `partials`. With `STORES_FACTOR`, the norm's factor goes to the last entry.
    """
    weights = tl.load(norm + columns, mask, 0.0)
    for token in range(1 if IS_ONE_TOKEN else tokens):
        x = tl.load(streams + token * STREAMS * HIDDEN + columns, mask, 0.0)
        products = tl.sum(matrix * (x * weights), 0)
        factor = tl.rsqrt(tl.sum(x * x) / HIDDEN + eps)
        own = partials + (token * STREAMS + stream) * (RANK + STREAMS + 1)
        tl.store(own + rows, products * factor)
        if STORES_FACTOR:
            tl.store(own + RANK + STREAMS, factor)


@triton.jit
def project_up_and_mix(
    mixed,
    streams,
    norm,
    up,
    partials,
    tokens,
    STREAMS: tl.constexpr,
    HIDDEN: tl.constexpr,
    RANK: tl.constexpr,
    IS_ONE_TOKEN: tl.constexpr,
    COLUMNS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Write the sum of the normed residual streams, each gated by sigmoid(up . silu(low)).

    `low` is the first `RANK` entries of `partials`, summed over the streams, and a stream's last
    entry is its norm's factor. A program takes `COLUMNS` columns of every stream. It is a single
    warp, so that its sums need no shared memory and no barrier.
    """
    NEIGHBOURS: tl.constexpr = 2  # of a row, for each thread, which is how Q8_0 is aligned
    STRIDE: tl.constexpr = RANK + STREAMS + 1
    first_column = tl.program_id(0) * COLUMNS
    own = tl.arange(0, STREAMS * COLUMNS)
    rows = own // COLUMNS * HIDDEN + first_column + own % COLUMNS
    ranks = tl.arange(0, BLOCK)[:, None]
    matrix = load_matrix(up, rows[None, :], ranks, ranks < RANK, RANK, NEIGHBOURS)
    weights = tl.load(norm + rows)
    for token in range(1 if IS_ONE_TOKEN else tokens):
        terms = partials + token * STREAMS * STRIDE
        factors = tl.load(terms + own // COLUMNS * STRIDE + RANK + STREAMS)
        normed = tl.load(streams + token * STREAMS * HIDDEN + rows) * factors * weights
        low = tl.zeros(ranks.shape, tl.float32)
        for stream in tl.static_range(STREAMS):
            addresses = tl.max_contiguous(terms + stream * STRIDE + ranks, [NEIGHBOURS, 1])
            low += tl.load(addresses, ranks < RANK, 0.0)
        logits = tl.sum(matrix * (low * tl.sigmoid(low)), 0)
        gated = tl.reshape(normed * tl.sigmoid(logits), (STREAMS, COLUMNS))
        tl.store(mixed + token * HIDDEN + first_column + tl.arange(0, COLUMNS), tl.sum(gated, 0))
