"""`plan`, `serve` and `gateway` share these planning flags."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self, get_args

import typer

from evener.errors import InputError
from evener.planning.memory import KvFormat
from evener.planning.plan import (
    CostModelName,
    ObjectiveName,
    PlanOptions,
    parse_context,
    parse_reserves,
    parse_spec,
    parse_split,
)
from evener.sizes import expand_size
from evener_cli.flags import gib, option, size

if TYPE_CHECKING:
    from evener.pipeline.mmproj import VisionOptions

DEFAULTS = PlanOptions()

Quantize = Literal["q4_k", "q8_0", "none"]  # as in `evener.checkpoint`, which is slow to import


def _kv(text: str) -> str:
    """Parse `--kv`, which also takes llama.cpp's name q8_0 for int8."""
    name = "int8" if text.lower() == "q8_0" else text.lower()
    if name not in get_args(KvFormat):
        raise typer.BadParameter(f"'{text}' is not one of q8_0, {', '.join(get_args(KvFormat))}.")
    return name


@dataclass(frozen=True, kw_only=True)
class PlanningFlags:
    """A field here fills the field of `PlanOptions` that has its name."""

    quantize: Annotated[
        Quantize, option("quantize", "For safetensors models: q4_k, q8_0 or none.", "FORMAT")
    ] = "q4_k"
    devices: Annotated[
        str | None, option("devices", "Use exactly these devices, in this order.", "ID,...")
    ] = None
    layer_split: Annotated[
        str, option("layer-split", "The first layer of each later stage.", "auto|K,...")
    ] = "auto"
    layer_split_objective: Annotated[
        ObjectiveName,
        option("layer-split-objective", "interactive, decode, prompt or workload.", "NAME"),
    ] = DEFAULTS.objective
    decode_tolerance: Annotated[
        float, option("decode-tolerance", "Share of decode time to trade for faster prefill.", "F")
    ] = DEFAULTS.decode_tolerance
    cost_model: Annotated[
        CostModelName, option("cost-model", "physical, or reference for Strata's rule.", "NAME")
    ] = DEFAULTS.cost_model
    slots: Annotated[
        int | None, option("slots", "Requests served at once: 4, or 1 for other engines.", "N")
    ] = None
    context: Annotated[
        str | None,
        option(
            "context",
            "The longest conversation: else up to 128k, while that costs little.",
            "N|max",
            parser=expand_size,
        ),
    ] = None
    kv_tokens: Annotated[
        int | None,
        option(
            "kv-tokens",
            "The KV pool that the slots share: a context for each, if that fits well.",
            "N",
            parser=size,
        ),
    ] = None
    kv_resident: Annotated[
        int | None,
        option(
            "kv-resident",
            "For sparse attention: each slot's tokens of KV on a card. RAM holds all.",
            "N",
            parser=size,
        ),
    ] = None
    park_gib: Annotated[
        float | None,
        option("park-gib", "Host memory for swapped-out KV: up to 1/8 of RAM.", "G", parser=gib),
    ] = None
    snapshot_gib: Annotated[
        float | None,
        option(
            "snapshot-gib",
            "Host memory for the slots' snapshots: about an eighth of RAM.",
            "G",
            parser=gib,
        ),
    ] = None
    reserve_gib: Annotated[
        str | None,
        option("reserve-gib", "Leave this free on every card, or on those named.", "G|ID=G,..."),
    ] = None
    chunk: Annotated[
        int | None, option("chunk", "Tokens of a prefill chunk; else searched.", "N", parser=size)
    ] = None
    kv: Annotated[
        KvFormat,
        option("kv", "The KV cache's format: f16, int8 (q8_0) or f32.", "FORMAT", parser=_kv),
    ] = DEFAULTS.kv
    prompt_tokens: Annotated[
        int | None, option("prompt-tokens", "A typical prompt: half the context.", "N", parser=size)
    ] = None
    output_tokens: Annotated[
        int, option("output-tokens", "A typical answer.", "N", parser=size)
    ] = DEFAULTS.output_tokens
    pcie_frac: Annotated[
        float | None, option("pcie-frac", "The share of decode misses sent over the link.", "F")
    ] = None
    spec: Annotated[
        str | None,
        option("spec", "Up to N drafts a step: 0 to 16. To serve, the default is auto.", "N|auto"),
    ] = None
    draft: Annotated[str, option("draft", "The model's draft layer (MTP).", "auto|none|FILE")] = (
        "auto"
    )
    mmproj: Annotated[
        str | None,
        option("mmproj", "The vision encoder: else the one in or beside the model.", "FILE"),
    ] = None
    no_mmproj: Annotated[bool, option("no-mmproj", "Load no vision encoder.")] = False
    image_max_tokens: Annotated[
        int | None,
        option("image-max-tokens", "Shrink larger images to N tokens.", "N", parser=size),
    ] = None

    @property
    def vision(self) -> "VisionOptions":
        from evener.pipeline.mmproj import AUTO, NONE, VisionOptions  # slow to import

        if self.no_mmproj and self.mmproj:
            raise InputError("--mmproj names an encoder and --no-mmproj wants none. Pick one.")
        found = str(Path(self.mmproj).expanduser().absolute()) if self.mmproj else AUTO
        return VisionOptions(NONE if self.no_mmproj else found, self.image_max_tokens)

    @property
    def wanted_draft(self) -> str:
        """Return --draft as "auto", "none" or an absolute path. --spec 0 makes "auto" "none"."""
        if (choice := self.draft.lower()) in ("auto", "none"):
            return choice if self.plan_options().max_drafts else "none"
        if not self.plan_options().max_drafts:
            raise InputError("--draft names a layer and --spec 0 wants no drafts. Use --spec auto.")
        return str(Path(self.draft).expanduser().absolute())

    def without_default_drafts(self) -> Self:
        """Turn drafts off unless --spec is given, for other engines and for measurements."""
        return dataclasses.replace(self, spec="0") if self.spec is None else self

    def arguments(self) -> list[str]:
        """Return the flags that differ from their defaults, as they would be typed."""
        defaults = vars(PlanningFlags())
        words = []
        for name, value in vars(self).items():
            if value != defaults[name]:
                flag = "--" + name.replace("_", "-")
                words += [flag] if value is True else [flag, str(value)]
        return words

    def plan_options(self, use_all_devices: bool = False, **others: Any) -> PlanOptions:
        """Build the `PlanOptions`. `others` are fields that the command has its own flags for.

        With `use_all_devices`, the planner must give every device a stage.
        """
        shared = {field.name for field in dataclasses.fields(PlanOptions)} & vars(self).keys()
        values = {name: getattr(self, name) for name in shared}
        ids = self.devices.split(",") if self.devices else []
        values["devices"] = tuple(part.strip() for part in ids)
        values["reserve_gib"] = parse_reserves(self.reserve_gib) if self.reserve_gib else ()
        values |= parse_spec("auto" if self.spec is None else self.spec)
        if self.context is not None:
            values |= parse_context(self.context)
        return PlanOptions(
            split=parse_split(self.layer_split),
            objective=self.layer_split_objective,
            use_all_devices=use_all_devices,
            **values,
            **others,
        )
