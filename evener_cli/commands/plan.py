"""`evener plan` ranks splits, and needs no GPU, server or weights."""

import contextlib
import dataclasses
import json
import sys
from pathlib import Path
from typing import Annotated

import typer

from evener.errors import InputError, NoRoomError, NotFoundError
from evener.planning.inventory import Inventory
from evener.planning.model_shape import ModelShape
from evener.planning.plan import (
    EngineName,
    PlanOptions,
    PlanRequest,
    Ranking,
    RigOutcome,
    ranking_json,
)
from evener.presets import (
    download_bytes,
    hub_id,
    preset_hint,
    preset_models,
    preset_shape,
    require_preset,
)
from evener_cli.benchmark.stored import benched_rig, with_timings
from evener_cli.commands.probe import listed_inventory
from evener_cli.flags import option
from evener_cli.flags.groups import with_flag_groups
from evener_cli.flags.planning import DEFAULTS, PlanningFlags
from evener_cli.flags.rig import RigFlags
from evener_cli.output.engine_flags import Launch, launch

# The table of presets compares them at one context, which holds a coding agent's prompts.
_PRESETS_CONTEXT = 32_768

Model = Annotated[
    str | None,
    typer.Argument(
        metavar="[MODEL]",
        help="A hub id, a folder, a GGUF file, or one of `evener presets`. Else all presets.",
    ),
]
InventoryFile = Annotated[
    str | None,
    option("inventory", "JSON, YAML or nvidia-smi's or AMD's output; - is stdin.", "FILE"),
]
EngineFlag = Annotated[EngineName, option("engine", "evener, strata or llama.cpp.", "NAME")]
MoeCache = Annotated[
    int | None, option("moe-cache-mib", "For llama.cpp: its expert cache, over all cards.", "MIB")
]
Calibrated = Annotated[
    bool, option("calibrated", "Use the timings that `bench` or `serve` took of this model.")
]
Top = Annotated[int, option("top", "The most plans to show.", "N", panel="Output")]
AsJson = Annotated[bool, option("json", "Print JSON.", panel="Output")]
Plot = Annotated[
    Path | None, option("plot", "Draw speed against the split: PNG, SVG or PDF.", "FILE", "Output")
]


@with_flag_groups
def plan(
    model: Model = None,
    *,
    planning: PlanningFlags,
    rig: RigFlags,
    inventory: InventoryFile = None,
    engine: EngineFlag = DEFAULTS.engine,
    moe_cache_mib: MoeCache = None,
    calibrated: Calibrated = False,
    top: Top = DEFAULTS.top,
    as_json: AsJson = False,
    plot: Plot = None,
) -> None:
    """Rank the ways to split a model over this host's devices, or over an inventory's."""
    from planner_svc.planner import rank
    from planner_svc.what_if import beside_present

    if engine != "evener":
        planning = planning.without_default_drafts()
    options = planning.plan_options(engine=engine, moe_cache_mib=moe_cache_mib, top=top)
    present = _read(inventory) if inventory else None
    if model is None:
        if plot or calibrated:
            raise InputError("--plot and --calibrated are for one model. Name it.")
        _print_presets(rig.applied(present or _this_rig(engine, rig)), planning, options, as_json)
        return
    shape = _shape(model, planning)
    if refusal := _serves_refusal(model) if engine == "evener" else None:
        print(f"`evener serve` would refuse this model. {refusal}\n", file=sys.stderr)
    if calibrated and present is None:
        present = benched_rig(shape)
    present = present or _this_rig(engine, rig)
    if present and not inventory and engine == "evener" and not (refusal or _preset(model)):
        from evener_cli.flags.missing_kernels import missing_kernel_notes  # slow to import

        notes = *missing_kernel_notes(model, shape), *present.notes
        present = dataclasses.replace(present, notes=notes)

    changed = rig.applied(present)
    request = PlanRequest(changed, shape, options)
    if calibrated:
        request = with_timings(request, present or changed)
    ranking = rank(request)
    before = None
    if present and present != changed:
        ranking, before = beside_present(request, ranking, present)
    if before:  # the what-if may have been held to the sizes of the rig as it is
        context = str(ranking.context)
        planning = dataclasses.replace(planning, context=context, kv_tokens=ranking.kv_tokens)
    if as_json:
        _print_json(request, ranking, before, refusal)
    else:
        _print_tables(request, ranking, before, _serve_command(model, shape, planning))
    if plot:
        from evener_cli.output.plan_plot import save_plot

        save_plot(request, ranking, plot)


def _read(path: str) -> Inventory:
    from evener.planning.inventory_file import read_inventory

    return read_inventory(path)


def _this_rig(engine: EngineName, rig: RigFlags) -> Inventory | None:
    """Return this host's inventory, or None if it has no GPU and `--card` describes some."""
    from worker_svc.hardware.host import probe_host

    host = listed_inventory()[0] if engine == "evener" else probe_host()
    return None if rig.card and all(device.kind == "cpu" for device in host.devices) else host


def _print_presets(
    inventory: Inventory, planning: PlanningFlags, options: PlanOptions, as_json: bool
) -> None:
    """Plan every preset on this inventory, and print the best plan of each."""
    from rich.console import Console

    from evener_cli.output.preset_table import PresetOutcome, print_presets
    from planner_svc.planner import rank

    options = dataclasses.replace(options, top=1)
    if not (options.context or options.max_context):
        pool = options.kv_tokens or (_PRESETS_CONTEXT if options.engine == "evener" else None)
        options = dataclasses.replace(options, context=_PRESETS_CONTEXT, kv_tokens=pool)
    shapes = (require_preset(name, planning.wanted_draft != "none") for name in preset_models())
    outcomes = []
    for shape in sorted(shapes, key=download_bytes):
        try:
            outcomes.append(PresetOutcome(shape, rank(PlanRequest(inventory, shape, options))))
        except NoRoomError:
            outcomes.append(PresetOutcome(shape, None))
    if not as_json:
        print_presets(outcomes, inventory, Console())
        return
    entries = [
        {
            "name": shape.name,
            "hub_id": hub_id(shape.name),
            "download_bytes": download_bytes(shape),
            "ranking": ranking and ranking_json(ranking),
        }
        for shape, ranking in outcomes
    ]
    print(json.dumps({"version": 1, "presets": entries}, indent=2))


def _serve_command(model: str, shape: ModelShape, planning: PlanningFlags) -> Launch:
    """Return the `evener serve` command for this model and these planning flags.

    The server plans again with what it measures, so the command holds no computed split.
    """
    served = hub_id(shape.name) if _preset(model) else model
    notes = [] if served else [f"For MODEL, give a GGUF file or a hub id of {shape.name}."]
    return Launch({}, "evener", ["serve", served or "MODEL", *planning.arguments()], notes)


def _preset(model: str, with_draft: bool = False) -> ModelShape | None:
    """Return the preset that `model` names, unless a file or folder has that name."""
    return None if Path(model).exists() else preset_shape(model, with_draft)


def _shape(model: str, planning: PlanningFlags) -> ModelShape:
    """Return the shape of a preset or a checkpoint, with its draft layer and encoder."""
    draft = planning.wanted_draft
    if preset := _preset(model, with_draft=draft != "none"):
        if draft not in ("auto", "none"):
            raise InputError(
                "A preset takes --draft auto or none. For a file, name the model's too."
            )
        if planning.mmproj:
            raise InputError("A preset takes no --mmproj. Name the model's file too.")
        return preset
    from evener.checkpoint import read_shape
    from evener.pipeline.mmproj import encoder_shape

    try:
        shape = read_shape(model, planning.quantize)
    except NotFoundError as error:
        if "/" in model or model.endswith(".gguf"):
            raise
        raise NotFoundError(f"{error}{preset_hint(model)}") from None
    if draft != "none":
        # A model that Evener cannot run is still planned, though without a draft layer.
        with contextlib.suppress(*([InputError] if draft == "auto" else [])):
            shape = read_shape(model, planning.quantize, draft)
    return dataclasses.replace(shape, encoder=encoder_shape(model, planning.vision, planning.chunk))


def _serves_refusal(model: str) -> str | None:
    """Say why `serve` would refuse the model's files, if it would. No weights are fetched."""
    if _preset(model):
        return None
    from evener.checkpoint import check_runnable
    from gateway.text.codec import load_codec

    try:
        check_runnable(model)
        load_codec(model)
    except InputError as error:
        return str(error)
    return None


def _print_json(
    request: PlanRequest, ranking: Ranking, before: RigOutcome | None, refusal: str | None
) -> None:
    """Print the ranking as JSON, with a command line for each plan of another engine.

    `before` is the result for the hardware without the what-if flags, such as `--card`. `refusal`
    is why `evener serve` would refuse the model.
    """
    data = ranking_json(ranking)
    if refusal:
        data["serve_refuses"] = refusal
    if ranking.engine != "evener":
        for entry, one in zip(data["plans"], ranking.plans, strict=True):
            entry["launch"] = dataclasses.asdict(launch(one, ranking, request))
    if before:
        data["as_it_is"] = ranking_json(before.ranking) if before.ranking else None
    print(json.dumps(data, indent=2))


def _print_tables(
    request: PlanRequest, ranking: Ranking, before: RigOutcome | None, serve: Launch
) -> None:
    """Print the ranking, and the command that runs it, which for Evener's engine is `serve`.

    `before` is the result for the hardware without the what-if flags, to show side by side.
    """
    from rich.console import Console

    from evener_cli.output.comparison import print_comparison
    from evener_cli.output.plan_table import print_ranking

    console = Console()
    print_ranking(ranking, console)
    if before:
        print_comparison(before, RigOutcome(request.inventory, ranking), console)
    # Plain print keeps a command on one line, to be copied.
    if ranking.engine == "evener":
        print(*serve.notes, "To serve it:", serve.shell(), sep="\n")
    else:
        command = launch(ranking.plans[0], ranking, request)
        heading = "To run plan 1, add your model's own arguments to:"
        print(heading, command.shell(), *command.notes, sep="\n")
