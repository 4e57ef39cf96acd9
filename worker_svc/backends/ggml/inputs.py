"""The host fills a program's inputs before each run."""

from collections.abc import Callable

import numpy as np

from worker_svc.backends.ggml.graph import Graph
from worker_svc.backends.ggml.tensor import Region


def input_writer(graph: Graph, region: Region | None) -> Callable[[object], None]:
    """Return a function that computes the graph's inputs from a run's batch, and uploads them.

    Given the `region` at whose start the inputs lie, it gathers them on the host and makes one
    copy. That suits decode, whose dozen inputs are small.
    """
    device = graph.device
    inputs = graph.inputs

    def write_each(feed: object) -> None:
        for tensor, fill in inputs:
            device.write(tensor, fill(feed))

    if not (region and inputs):
        return write_each
    target = region.part(0, sum(device.footprint(tensor) for tensor, _ in inputs)).as_bytes()
    staged = np.zeros(target.shape, np.uint8)
    address = staged.ctypes.data
    parts = [
        (staged.data[tensor.struct.data - target.struct.data :][: tensor.layout.nbytes], fill)
        for tensor, fill in inputs
    ]

    def write_together(feed: object) -> None:
        for part, fill in parts:
            part[:] = fill(feed).tobytes()
        device.write_unpinned(target, 0, address, staged.nbytes)

    return write_together
