"""The settings of a stage that a benchmark runs in its own process, with no gateway."""

from pathlib import Path
from typing import Any

from evener.pipeline.stage_spec import StageSpec


def stage_spec(model: Path, layers: range, slots: int = 1, **settings: Any) -> StageSpec:
    return StageSpec(
        pipeline_id="",
        model=str(model),
        quantize="none",
        first_layer=layers.start,
        end_layer=layers.stop,
        slots=slots,
        kv="f16",
        next_worker="",
        overtake_share=0,
        **settings,
    )
