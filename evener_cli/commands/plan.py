"""`evener plan`: ranked splits, with no GPU, server or weights."""

import dataclasses
import json
from pathlib import Path
from typing import Annotated

import typer

from evener.planning.inventory import Inventory
from evener.planning.model_shape import ModelShape
from evener.planning.plan import EngineName, PlanRequest, Ranking, ranking_json
from evener.planning.presets import preset_shape
from evener_cli.flags import option, size
from evener_cli.flags.groups import with_flag_groups
from evener_cli.flags.planning import DEFAULTS, PlanningFlags, Quantize
from evener_cli.output.engine_flags import launch

Model = Annotated[
    str,
    typer.Argument(
        metavar="MODEL",
        help="A hub id, a folder, a GGUF file, or a preset such as qwen3.8-flash-next:IQ3_S.",
    ),
]
InventoryFile = Annotated[
    str | None,
    option("inventory", "JSON, YAML or nvidia-smi output; - is standard input.", "FILE"),
]
EngineFlag = Annotated[EngineName, option("engine", "evener, strata or llama.cpp.", "NAME")]
KvResident = Annotated[
    int | None,
    option("kv-resident", "For Strata: tokens whose KV stays on the card.", "N", parser=size),
]
MoeCache = Annotated[
    int | None, option("moe-cache-mib", "For llama.cpp: its expert cache, over all cards.", "MIB")
]
Top = Annotated[int, option("top", "The most plans to show.", "N", panel="Output")]
AsJson = Annotated[bool, option("json", "Print JSON.", panel="Output")]
Plot = Annotated[
    Path | None, option("plot", "Draw speed against the split: PNG, SVG or PDF.", "FILE", "Output")
]


@with_flag_groups
def plan(
    model: Model,
    planning: PlanningFlags,
    inventory: InventoryFile = None,
    engine: EngineFlag = DEFAULTS.engine,
    kv_resident: KvResident = None,
    moe_cache_mib: MoeCache = None,
    top: Top = DEFAULTS.top,
    as_json: AsJson = False,
    plot: Plot = None,
) -> None:
    """Rank the ways to split a model over this host's devices, or over an inventory's."""
    from planner_svc.planner import rank

    options = planning.plan_options(
        engine=engine, kv_resident=kv_resident, moe_cache_mib=moe_cache_mib, top=top
    )
    request = PlanRequest(_inventory(inventory), _shape(model, planning.quantize), options)
    ranking = rank(request)
    (_print_json if as_json else _print_tables)(request, ranking)
    if plot:
        from evener_cli.output.plan_plot import save_plot

        save_plot(request, ranking, plot)


def _inventory(path: str | None) -> Inventory:
    if path is None:
        from worker_svc.probe.host import probe_host

        return probe_host()
    from evener.planning.inventory_file import read_inventory

    return read_inventory(path)


def _shape(model: str, quantize: Quantize) -> ModelShape:
    if preset := preset_shape(model):
        return preset
    from evener.checkpoint import read_shape

    return read_shape(model, quantize)


def _print_json(request: PlanRequest, ranking: Ranking) -> None:
    data = ranking_json(ranking)
    if ranking.engine != "evener":
        for entry, one in zip(data["plans"], ranking.plans, strict=True):
            entry["launch"] = dataclasses.asdict(launch(one, ranking, request))
    print(json.dumps(data, indent=2))


def _print_tables(request: PlanRequest, ranking: Ranking) -> None:
    from rich.console import Console

    from evener_cli.output.plan_table import print_ranking

    print_ranking(ranking, Console())
    if ranking.engine != "evener":
        command = launch(ranking.plans[0], ranking, request)
        # Plain print keeps the command on one line, to be copied.
        heading = "\nTo run plan 1, add your model's own arguments to:"
        print(heading, command.shell(), *command.notes, sep="\n")
