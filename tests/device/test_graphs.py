"""Programs of several graphs, on a card that fuses operations."""

import numpy as np

from testbed.checked_stages import TOLERANCES, assert_within
from worker_svc.backends.ggml.executor import Executor
from worker_svc.backends.ggml.tensor import floats


def test_a_value_crosses_a_break_though_its_one_reader_could_be_fused_with_it(card):
    x = np.random.default_rng(0).standard_normal((4, 128), np.float32)

    def build(graph):
        normed = graph.op("rms_norm", graph.input("x", floats(*x.shape), lambda _: x), 1e-6)
        weighted = normed * graph.constant(np.full(128, 2, np.float32))
        graph.call(lambda: None)
        return weighted + normed

    expected = 3 * x / np.sqrt(np.square(x).mean(1, keepdims=True))
    assert_within(TOLERANCES["f32"], Executor(card.gpu.device).run(build), expected)
