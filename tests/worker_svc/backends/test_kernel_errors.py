"""An exception in a kernel's launch reaches the code that launched the graph."""

from unittest import mock

import numpy as np
import pytest

from worker_svc.backends.ggml.device import GgmlDevice
from worker_svc.backends.ggml.kernels.launch import run_kernel
from worker_svc.backends.ggml.tensor import floats
from worker_svc.backends.ggml.workspace import Workspace


def test_a_graph_raises_the_first_error_of_its_kernels_and_the_next_graph_raises_none():
    kernels = mock.Mock()
    kernels.load.return_value.side_effect = [KeyError("first"), KeyError("second"), None, None]
    executor = Workspace(GgmlDevice(1, kernels=kernels)).decode

    def build(graph):
        x = graph.constant(np.zeros(4, np.float32))
        for _ in range(2):
            x = run_kernel(graph, "a kernel", [1], floats(4), x)
        return x

    with pytest.raises(KeyError, match="first"):
        executor.run(build, key="graph")
    executor.run(build, key="graph")
    assert kernels.load.return_value.call_count == 4
