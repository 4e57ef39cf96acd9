"""`evener presets`: the models that can be planned for with no download."""

import json
from typing import Annotated, Any

import typer

from evener.errors import InputError
from evener.planning.memory import GIB, stage_memory
from evener.planning.model_shape import ModelShape
from evener.presets import preset_models, quantisations, require_preset
from evener_cli.flags import option

Search = Annotated[
    str, typer.Argument(metavar="[WORD]", help="Show every size of the models with this in a name.")
]
_SHOWN_FIRST = ("Q4_K_M", "UD-Q4_K_XL", "MXFP4")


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
        for quant in (quantisations(model) if word or as_json else [_usual(model)])
    ]
    if as_json:
        print(json.dumps({"version": 1, "presets": summaries}, indent=2))
        return
    console = Console()
    print_table(
        console,
        ["Preset", ">Layers", ">Dense\nGiB", ">Experts\nGiB", ">Context", ">KV GiB\nat 32k"],
        map(_row, summaries),
        "Presets, as MODEL in `evener plan MODEL`",
    )
    same = [f"{', '.join(others)}: as {model}." for model, others in models.items() if others]
    more = [] if word else ["`evener presets WORD` lists each quantisation of the models named so."]
    print_notes(console, ("Also", "dim", same), ("Tip", "cyan", more))


def _usual(model: str) -> str:
    return next(quant for quant in _SHOWN_FIRST if quant in quantisations(model))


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
    }


def _row(summary: dict[str, Any]) -> list[str]:
    name, layers, dense, experts, context, kv = summary.values()
    dense, experts, kv = (f"{size / GIB:.1f}" for size in (dense, experts, kv))
    return [name, str(layers), dense, experts, f"{context:,}", kv]
