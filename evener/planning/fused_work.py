"""Count the work that the fused kernels save. The probe and the planner share these figures."""

from collections.abc import Collection

from evener.planning.fast_paths import FUSED_KERNELS
from evener.planning.model_shape import ModelShape
from evener.planning.work import plain_layers

# In a plain layer's launches, from counts of Qwen3.8-Flash-Next on the null device.
_SAVED_BY_DELTA_NET = 0.3
_SAVED_BY_EXTRA_STREAM = 0.37
# Each of a layer's two hyper-connections passes over its f32 streams five times, not ten.
_SAVED_BYTES_PER_STREAM_VALUE = 2 * 5 * 4


def launch_share(shape: ModelShape, paths: Collection[str]) -> float:
    """Return the share of the layers' fixed cost in decode (kernel launches) left after fusing.

    `paths` names the custom kernels in use. Without the fused ones the share is 1.
    """
    if FUSED_KERNELS not in paths or not _has_fused_chains(shape):
        return 1.0
    saved = _SAVED_BY_DELTA_NET * sum(layer.state_bytes > 0 for layer in shape.layers)
    saved += _SAVED_BY_EXTRA_STREAM * (shape.residual_streams - 1) * len(shape.layers)
    return 1 - saved / sum(plain_layers(shape, layer) for layer in shape.layers)


def saved_prefill_bytes(shape: ModelShape) -> int:
    """Return the memory traffic that `fused_prefill` saves, for each token."""
    if shape.residual_streams == 1 or not _has_fused_chains(shape):
        return 0
    return _SAVED_BYTES_PER_STREAM_VALUE * shape.residual_streams * shape.hidden * len(shape.layers)


def _has_fused_chains(shape: ModelShape) -> bool:
    """Return whether the model is a Qwen hybrid, whose layers the fused kernels are written for.

    The other families with recurrent layers all have latent attention.
    """
    return any(layer.state_bytes for layer in shape.layers) and not shape.has_latents
