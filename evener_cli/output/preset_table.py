"""Show every preset's best plan on one rig, as a table."""

from collections.abc import Sequence
from typing import NamedTuple

from rich.console import Console

from evener.planning.inventory import Inventory
from evener.planning.memory import GIB
from evener.planning.model_shape import ModelShape
from evener.planning.plan import Plan, Ranking
from evener.presets import download_bytes
from evener_cli.output.tables import figure, print_notes, print_table, short_name

_HEADERS = [
    "Preset",
    ">Download\nGiB",
    ">Experts\nin VRAM",
    ">\nRAM",
    ">\ndisk",
    ">Prefill\ntok/s",
    ">Decode\ntok/s",
]
_NEXT_STEP = (
    "`evener plan PRESET` explains one of these, and ends with the command that serves it. "
    "`evener presets WORD` lists other quantisations."
)


class PresetOutcome(NamedTuple):
    shape: ModelShape
    ranking: Ranking | None  # None if nothing fits


class ExpertShares(NamedTuple):
    cards: float
    ram: float
    disk: float


def print_presets(outcomes: Sequence[PresetOutcome], rig: Inventory, console: Console) -> None:
    rankings = [ranking for _, ranking in outcomes if ranking]
    title = "Presets on " + ", ".join(short_name(device.name) for device in rig.devices)
    print_table(console, _HEADERS, (_row(each, rig) for each in outcomes), f"{title} (predicted)")
    print_notes(
        console,
        ("Warning", "yellow", rig.notes),
        ("Sizes", "dim", [_sizes_note(rankings)] if rankings else []),
        ("Estimate", "dim", rankings[0].estimates if rankings else []),
        ("Tip", "cyan", [_NEXT_STEP]),
    )


def expert_shares(plan: Plan, rig: Inventory) -> ExpertShares | None:
    """Return the shares of experts on cards, in RAM and on disk in decode, or None if dense."""
    if not (total := sum(stage.experts for stage in plan.stages)):
        return None
    cards = {device.id for device in rig.devices if device.kind == "gpu"}
    on_cards = sum(stage.cached_experts for stage in plan.stages if stage.device in cards)
    on_disk = sum(stage.disk_experts for stage in plan.stages)
    return ExpertShares(on_cards / total, (total - on_cards - on_disk) / total, on_disk / total)


def _row(outcome: PresetOutcome, rig: Inventory) -> list[str]:
    """Return a preset's table row: name, download size, where its experts lie, and speeds."""
    shape, ranking = outcome
    cells = [shape.name, f"{download_bytes(shape) / GIB:.0f}"]
    if ranking is None:
        return [*cells, "", "", "", "no fit", ""]
    plan = ranking.plans[0]
    if shares := expert_shares(plan, rig):
        cells += [f"{share:.0%}" if share else "-" for share in shares]
    else:
        cells += ["dense", "", ""]
    return [*cells, figure(plan.prompt_tps), figure(plan.headline_tps)]


def _sizes_note(rankings: Sequence[Ranking]) -> str:
    def span(sizes: set[int]) -> str:
        """Format the sizes as "SMALLEST to LARGEST", or as one number if all are equal."""
        return " to ".join(f"{size:,}" for size in sorted({min(sizes), max(sizes)}))

    contexts = span({ranking.context for ranking in rankings})
    prompts = span({ranking.prompt_tokens for ranking in rankings})
    is_drafted = any(ranking.plans[0].drafted_tps for ranking in rankings)
    drafts = (
        " Decode counts a model's draft layer, which --spec 0 leaves out." if is_drafted else ""
    )
    return f"For a context of {contexts} tokens, and prompts of {prompts}.{drafts}"
