"""Some models clamp the inputs of every SwiGLU, and these settings give the limits."""

from collections.abc import Iterator
from typing import Annotated, Any

from pydantic import NonNegativeFloat, model_validator

from evener.models.config import Config, Keys
from evener.models.ops import ClampedSwiglu

CLAMP_KEYS = "swiglu_clamp_exp", "swiglu_clamp_shexp"  # for a family's `honours`

_ByLayer = NonNegativeFloat | tuple[NonNegativeFloat, ...]


class ClampSettings(Config):
    """GGUF states a limit for each layer's routed experts and for its other MLP. 0 is none."""

    swiglu_limit: Annotated[_ByLayer, Keys(CLAMP_KEYS[0], "swiglu_limit")] = 0.0
    shared_swiglu_limit: Annotated[_ByLayer | None, Keys(CLAMP_KEYS[1])] = None

    @model_validator(mode="before")
    @classmethod
    def _with_activation(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """Set `activation` to a clamped SwiGLU, if the raw fields state a limit other than 0.

        Of a list by layer the first limit is taken, since `contradictions` refuses unequal ones.
        """
        limit = next(iter(_listed(fields.get("swiglu_limit"))), None)
        if limit and isinstance(limit, int | float):
            return fields | {"activation": ClampedSwiglu(limit)}
        return fields

    def contradictions(self) -> Iterator[str]:
        yield from super().contradictions()
        limits = sorted({*_listed(self.swiglu_limit), *_listed(self.shared_swiglu_limit)})
        if len(limits) > 1:
            yield f"its SwiGLU's limits run from {limits[0]} to {limits[-1]}, and Evener has one"


def _listed(stated: Any) -> list[Any]:
    """Return a setting as a list, whether it is unset, one value, or a value for each layer."""
    if stated is None:
        return []
    return list(stated) if isinstance(stated, tuple | list) else [stated]
