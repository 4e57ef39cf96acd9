"""The causal convolution and the gated delta rule each carry a state from step to step.

A row with drafts leaves the state as it is, and stores what each token would feed it. A
`StateStack` later replays the tokens that were right, which is less to keep than a state for each.
"""

from collections.abc import Callable

from worker_svc.backends.batch import Span
from worker_svc.backends.ggml.attention import rows_of
from worker_svc.backends.ggml.caches import GgmlCache
from worker_svc.backends.ggml.graph import Graph, Node

# CUDA's `ssm_conv` takes these numbers of taps, and aborts on any other.
_FUSED_TAPS = 2, 3, 4, 5, 7, 9, 15
_FUSED_CHANNELS = 128  # it takes multiples of this

Advance = Callable[..., tuple[Node, Node]]  # from a state and updates, to the next and a result


def causal_conv(
    x: Node, taps: Node, dilation: int, cache: GgmlCache, spans: tuple[Span, ...]
) -> Node:
    """Filter each channel of [tokens, channels] with its taps, after the cached earlier tokens."""
    graph = x.graph
    channels, count = taps.shape
    is_fused = dilation == 1 and count in _FUSED_TAPS and channels % _FUSED_CHANNELS == 0
    outputs = []
    for span in spans:
        window = _step(graph, cache, span, _shift, rows_of(span, x).contiguous())
        if is_fused:
            outputs.append(graph.op("ssm_conv", window.swap_axes(0, 1).contiguous(), taps))
            continue
        by_tap = taps.swap_axes(0, 1).contiguous()
        terms = (
            window.narrow(0, tap * dilation, span.tokens) * by_tap.narrow(0, tap, 1)
            for tap in range(count)
        )
        outputs.append(sum(terms, next(terms)))
    return graph.concat(outputs)


def gated_delta(
    q: Node, updates: tuple[Node, ...], cache: GgmlCache, spans: tuple[Span, ...]
) -> Node:
    """Run the gated delta rule on each span. `updates` are k, v, g and beta."""
    outputs = []
    for span in spans:
        advance = _delta_rule(rows_of(span, q))
        rows = (rows_of(span, x) for x in updates)
        outputs.append(_step(q.graph, cache, span, advance, *rows))
    return q.graph.concat(outputs)


def _step(graph: Graph, cache: GgmlCache, span: Span, advance: Advance, *updates: Node) -> Node:
    """Run a recurrence over one sequence's tokens, from its cached state, and return the output.

    `advance` maps the state and `updates`, the tokens' inputs, to the next state and the output.
    The next state is stored. With drafts the updates are stored instead, to be replayed for the
    tokens that are accepted.
    """
    state = cache.node(graph, span)
    next_state, result = advance(state, *updates)
    if span.has_drafts:
        for update, pending in zip(updates, cache.pending_updates[span.slot], strict=True):
            graph.store(update, graph.lift(pending).narrow(0, 0, span.tokens))
    else:
        _store_state(next_state, state)
    return result


def _store_state(value: Node, state: Node) -> None:
    # CUDA lets the delta rule's kernel write the state itself only if the target is a flat view.
    state.graph.store(value, state.flat(0))


def _shift(state: Node, x: Node) -> tuple[Node, Node]:
    """Return a convolution's next state, and the old state's tokens followed by the new ones."""
    window = state.graph.concat([state, x])
    return window.flat(x.shape[0] * x.shape[1]), window


def _delta_rule(q: Node) -> Advance:
    """Return a function from a state, k, v, g and beta to the next state and `q`'s outputs."""

    def advance(state: Node, k: Node, v: Node, g: Node, beta: Node) -> tuple[Node, Node]:
        # The outputs and the last state come packed in one tensor.
        packed = q.graph.op("gated_delta_net", *_laid_out_alike(q, k), v, g, beta, state, 1, rank=2)
        outputs = packed.narrow(0, 0, v.shape[0])
        return packed.flat(v.shape[0] * packed.shape[1]), outputs.reshape(*v.shape)

    return advance


def _laid_out_alike(q: Node, k: Node) -> tuple[Node, Node]:
    """Return `q` and `k` with equal strides, since cards use the strides of `q` for both."""
    if q.struct.nb[:] == k.struct.nb[:]:
        return q, k
    return q.graph.op("cont", q), q.graph.op("cont", k)
