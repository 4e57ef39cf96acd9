"""Price Evener's fast paths, by changing the speeds of ggml's own kernels on a card."""

import dataclasses

from evener.planning.fast_paths import FUSED_PREFILL, ONE_GRAPH
from evener.planning.fused_work import launch_share, saved_prefill_bytes
from evener.planning.model_shape import ModelShape
from planner_svc import constants
from planner_svc.hardware.speeds import Speeds


def with_fast_paths(speeds: Speeds, shape: ModelShape) -> Speeds:
    """Return a card's speeds, adjusted for its fast paths (Evener's own fused kernels).

    `speeds` are those of ggml's kernels. If the worker's probe measured them, they already include
    the fast paths, except for `layer_ms`, the fixed cost of a layer in a decode step.
    """
    paths = speeds.fast_paths
    if not paths:
        return speeds
    speeds = dataclasses.replace(speeds, layer_ms=speeds.layer_ms * launch_share(shape, paths))
    if speeds.is_measured:
        return speeds
    if ONE_GRAPH in paths:
        speeds = dataclasses.replace(speeds, break_ms=constants.DOORBELL_MS)
    if FUSED_PREFILL in paths:
        gigaflops = sum(layer.flops_per_token for layer in shape.layers) / 1e9
        plain_s = gigaflops / speeds.prompt_gflops
        saved_s = min(saved_prefill_bytes(shape) / 1e9 / speeds.memory_gbps, plain_s / 2)
        speeds = dataclasses.replace(speeds, prompt_gflops=gigaflops / (plain_s - saved_s))
    return speeds
