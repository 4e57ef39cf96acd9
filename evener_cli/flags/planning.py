"""The planning flags that `plan`, `serve` and `gateway` share."""

from typing import Annotated, Any, Literal

from evener.planning.memory import KvFormat
from evener.planning.plan import CostModelName, ObjectiveName, PlanOptions, parse_split
from evener_cli.flags import option

DEFAULTS = PlanOptions()

Devices = Annotated[
    str | None, option("devices", "Use exactly these devices, in this order.", "ID,...")
]
LayerSplit = Annotated[
    str, option("layer-split", "The first layer of each later stage.", "auto|K,...")
]
Objective = Annotated[
    ObjectiveName,
    option("layer-split-objective", "interactive, decode, prompt or workload.", "NAME"),
]
DecodeTolerance = Annotated[
    float, option("decode-tolerance", "Decode time that interactive may trade, as a share.", "F")
]
CostModel = Annotated[
    CostModelName, option("cost-model", "physical, or reference for Strata's rule.", "NAME")
]
Slots = Annotated[
    int | None, option("slots", "Requests served at once: 4, or 1 for other engines.", "N")
]
Context = Annotated[
    int | None, option("context", "Tokens of each slot: the model's, up to 8192.", "N")
]
Chunk = Annotated[int | None, option("chunk", "Tokens of a prompt chunk; else searched.", "N")]
Kv = Annotated[KvFormat, option("kv", "The KV cache's format: f16, int8 or f32.", "FORMAT")]
PromptTokens = Annotated[
    int | None, option("prompt-tokens", "A typical prompt: half the context.", "N")
]
OutputTokens = Annotated[int, option("output-tokens", "A typical answer.", "N")]
Spec = Annotated[int, option("spec", "Draft up to N tokens in a decode step, 16 at most.", "N")]
PcieFrac = Annotated[
    float | None, option("pcie-frac", "The share of decode misses sent over the link.", "F")
]
Quantize = Annotated[
    Literal["q4_k", "q8_0", "none"],
    option("quantize", "For safetensors models: q4_k, q8_0 or none.", "FORMAT"),
]


def plan_options(
    *,
    devices: str | None = None,
    layer_split: str = "auto",
    **others: Any,
) -> PlanOptions:
    """PlanOptions from the flags' values. `others` are its remaining fields, by their names."""
    ids = tuple(part.strip() for part in devices.split(",")) if devices else ()
    return PlanOptions(devices=ids, split=parse_split(layer_split), **others)
