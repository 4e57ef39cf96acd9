"""Each check that stands in for a CUDA card fires on a graph that the CPU would run."""

import numpy as np
import pytest

from evener.ggml import Type
from testbed import cuda_rules
from worker_svc.backends.ggml.emulated import EmulatedCard
from worker_svc.backends.ggml.executor import Executor
from worker_svc.backends.ggml.tensor import TensorLayout


@pytest.fixture
def run(monkeypatch):
    cuda_rules.enforce(monkeypatch)
    executor = Executor(EmulatedCard(1, 100))

    def build_and_run(make):
        def build(graph):
            def leaf(*shape, kind=Type.F32, values=None):
                layout = TensorLayout(kind, shape)
                data = np.zeros(layout.nbytes, np.uint8) if values is None else np.int32(values)
                return graph.input(object(), layout, lambda _: data)

            graph.keep(make(graph.op, leaf))

        executor.run(build, None)

    return build_and_run


def attention(op, x, head_dim, keys):
    mask = x(1, keys, kind=Type.F16)
    return op(
        "flash_attn_ext",
        x(1, 1, head_dim),
        x(1, keys, head_dim),
        x(1, keys, head_dim),
        mask,
        1,
        0,
        0,
    )


def indexer(op, x, heads, width):
    mask = x(1, 8, kind=Type.F16)
    return op("lightning_indexer", x(1, heads, width), x(8, 1, width), x(1, heads), mask)


def delta(op, x, width):
    heads = [x(1, 1, width) for _ in "qkv"]
    return op("gated_delta_net", *heads, x(1, 1, 1), x(1, 1, 1), x(1, width, width), 1)


def experts(op, x, ids):
    chosen = x(len(ids), len(ids[0]), kind=Type.I32, values=ids)
    return op("mul_mat_id", x(4, 8, 8), x(len(ids), 1, 8), chosen)


BROKEN = {
    "an id is -1": lambda op, x: experts(op, x, [[0, -1]]),
    "one slot twice": lambda op, x: experts(op, x, [[0, 1], [2, 2]]),
    "at most 8,192 tokens": lambda op, x: experts(op, x, [[0]] * 8193),
    "head width": lambda op, x: attention(op, x, 32, 256),
    "keys in 256s": lambda op, x: attention(op, x, 64, 100),
    "LIGHTNING_INDEXER: 4, 32": lambda op, x: indexer(op, x, 16, 128),
    "64 heads of 128": lambda op, x: indexer(op, x, 4, 64),
    "channels in 128s": lambda op, x: op("ssm_conv", x(96, 4), x(96, 4)),
    "numbers of taps": lambda op, x: op("ssm_conv", x(128, 10), x(128, 10)),
    "heads of 16 to 128": lambda op, x: delta(op, x, 8),
    "no integer arithmetic": lambda op, x: x(4, kind=Type.I32).expand(2, 4),
    "no such conversion": lambda op, x: x(32, kind=Type.Q8_0).cast(Type.F16),
    "rows of f32": lambda op, x: op("get_rows", x(2, 32, kind=20), x(1, kind=Type.I32)),
    "stored from f32": lambda op, x: op(
        "set_rows", x(2, 4), x(1, 4, kind=Type.F16), x(1, kind=Type.I32)
    ),
    "f32 inputs only": lambda op, x: op("mul_mat", x(2, 4), x(2, 4, kind=Type.F16)),
    "needs contiguous f32": lambda op, x: op("top_k", x(2, 8).narrow(1, 0, 4), 2),
    "nobody has read": lambda op, x: op("step", x(4)),
}


@pytest.mark.parametrize("rule", BROKEN)
def test_the_check_fires(run, rule):
    with pytest.raises(AssertionError, match=rule):
        run(BROKEN[rule])


def test_graphs_that_keep_the_rules_pass(run):
    run(lambda op, x: experts(op, x, [[0, 1], [1, 0]]))
    run(lambda op, x: attention(op, x, 64, 256))
    run(lambda op, x: indexer(op, x, 4, 128))
    run(lambda op, x: delta(op, x, 16))
