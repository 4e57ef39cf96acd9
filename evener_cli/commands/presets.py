"""`evener presets` lists the models that can be planned for with no download."""

import json
from typing import Annotated, Any

import typer

from evener.errors import InputError
from evener.planning.memory import GIB, stage_memory
from evener.planning.model_shape import ModelShape
from evener.presets import (
    download_bytes,
    hub_id,
    preset_models,
    quantisations,
    require_preset,
    usual_quantisation,
)
from evener_cli.flags import option

Search = Annotated[
    str, typer.Argument(metavar="[WORD]", help="Show every size of the models with this in a name.")
]
_HEADERS = [
    "Preset",
    ">Layers",
    ">Files\nGiB",
    ">Dense\nGiB",
    ">Experts\nGiB",
    ">Context",
    ">KV GiB\nat 32k",
]


def presets(
    word: Search = "",
    as_json: Annotated[bool, option("json", "Print JSON.", panel="Output")] = False,
) -> None:
    """List the models that `plan` knows by name, and so needs no download or network for."""
    from rich.console import Console

    from evener_cli.output.tables import print_notes, print_table

    models = {
        model: others
        for model, others in preset_models().items()
        if word.lower().partition(":")[0] in " ".join([model, *others])
    }
    if not models:
        raise InputError(f"No preset has '{word:.60}' in its name. `evener presets` lists all.")
    summaries = [
        _summary(require_preset(f"{model}:{quant}"))
        for model in models
        for quant in (quantisations(model) if word or as_json else [usual_quantisation(model)])
    ]
    if as_json:
        print(json.dumps({"version": 1, "presets": summaries}, indent=2))
        return
    console = Console()
    print_table(
        console,
        _HEADERS,
        map(_row, summaries),
        "Presets, as MODEL in `evener plan MODEL`",
    )
    same = [f"{', '.join(others)}: as {model}." for model, others in models.items() if others]
    more = [] if word else ["`evener presets WORD` lists each quantisation of the models named so."]
    published = [each["hub_id"] for each in summaries if word and each["hub_id"]]
    print_notes(console, ("Also", "dim", same), ("Hub", "dim", published), ("Tip", "cyan", more))


def _summary(shape: ModelShape) -> dict[str, Any]:
    count = len(shape.layers)
    memory = stage_memory(shape, range(count), slots=1, context=2**15, chunk=1, kv="f16")
    return {
        "name": shape.name,
        "layers": count,
        "dense_bytes": memory.dense_bytes + (0 if shape.tied_head else shape.embedding_bytes),
        "expert_bytes": memory.expert_bytes,
        "trained_context": shape.trained_context,
        "kv_bytes_at_32k": memory.kv_bytes,
        "download_bytes": download_bytes(shape),
        "hub_id": hub_id(shape.name),
    }


def _row(summary: dict[str, Any]) -> list[str]:
    def gib(key: str) -> str:
        return f"{summary[key] / GIB:.1f}"

    sizes = map(gib, ("download_bytes", "dense_bytes", "expert_bytes"))
    context = f"{summary['trained_context']:,}"
    return [summary["name"], str(summary["layers"]), *sizes, context, gib("kv_bytes_at_32k")]
