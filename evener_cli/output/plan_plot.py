"""`evener plan --plot` draws prefill and decode speed against the split."""

import dataclasses
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from evener.errors import InputError
from evener.planning.plan import Plan, PlanRequest, Ranking, format_split
from planner_svc.planner import Sweep, sweep

# Hollow and of falling size, so that picks of the same split all stay visible.
_MARKS = {
    "interactive": ("o", 17, "tab:green"),
    "decode": ("s", 12, "tab:red"),
    "prompt": ("D", 8, "tab:orange"),
    "workload": ("^", 6, "tab:purple"),
}


def save_plot(request: PlanRequest, ranking: Ranking, path: Path) -> None:
    """Plot predicted prefill and decode speeds as each boundary between stages moves."""
    # With one stage there is no split to move, so the best plan that has one stands in.
    around = next((plan for plan in ranking.plans if plan.split), None)
    if around is None:
        raise InputError("--plot needs a plan with two or more stages. Name them with --devices.")
    options = dataclasses.replace(request.options, split=None)
    swept = sweep(dataclasses.replace(request, options=options), around)

    figure = Figure(figsize=(8, 7), layout="constrained")
    prefill, decode = figure.subplots(2, sharex=True)
    for axes, speed in ((prefill, "prompt_tps"), (decode, "decode_tps")):
        _draw(axes, swept, around, speed)
    prefill.set(
        title=plain(f"{ranking.model} on {', '.join(around.devices)} (predicted)"),
        ylabel=f"Prefill tok/s ({ranking.prompt_tokens:,} tokens)",
    )
    decode.set(
        xlabel="Split: first layer of the later stage",
        ylabel="Decode tok/s",
        xlim=(0, len(request.shape.layers)),
    )
    decode.xaxis.set_major_locator(MaxNLocator(12, integer=True))
    figure.legend(*prefill.get_legend_handles_labels(), loc="outside lower center", ncols=2)
    save_figure(figure, path)


def check_plot_path(path: Path) -> None:
    if path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise InputError(f"--plot is {path}. End it with .png, .svg or .pdf.")
    if not path.parent.is_dir():
        raise InputError(f"--plot is {path}, and there is no folder {path.parent}.")


def save_figure(figure: Figure, path: Path) -> None:
    try:
        figure.savefig(path, dpi=130)
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot write the plot to {path}: {error}") from None


def _draw(axes: Axes, swept: Sweep, around: Plan, speed: str) -> None:
    """Draw one curve for each boundary between the stages of `around`, as that boundary moves.

    `speed` names the field of `Plan` to draw. The best plan by each objective is marked.
    """
    axes.set_prop_cycle(color=["tab:blue", "black", "tab:cyan", "tab:gray", "tab:brown"])
    for at, curve in enumerate(swept.curves):
        label = plain(f"cut between {around.devices[at]} and {around.devices[at + 1]}")
        speeds = [getattr(plan, speed) for plan in curve]
        axes.plot([plan.split[at] for plan in curve], speeds, ".-", label=label)
    for objective, plan in swept.picks.items():
        marker, size, colour = _MARKS[objective]
        label = f"{objective}: {format_split(plan.split) or 'no split'}"
        if plan.devices == around.devices:
            speeds = [getattr(plan, speed)] * len(plan.split)
            axes.plot(plan.split, speeds, marker, ms=size, mfc="none", c=colour, label=label)
        else:
            # On other devices its split has no place on this axis, but its speed does.
            label += plain(f" on {', '.join(plan.devices)}")
            axes.axhline(getattr(plan, speed), c=colour, ls=(size, (4, 4)), lw=1.2, label=label)
    axes.set_ylim(0, 1.08 * axes.get_ylim()[1])
    axes.grid(alpha=0.3)


def plain(text: str) -> str:
    """Escape dollar signs, between which Matplotlib would read mathematics."""
    return text.replace("$", r"\$")
