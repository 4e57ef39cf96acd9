"""`evener bench --plot` draws measured and predicted speeds by depth, and for a sweep by split."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from evener.planning.plan import format_split
from evener_cli.benchmark.trials import Results
from evener_cli.output.plan_plot import plain, save_figure

_MEASURED = "tab:blue"
_PREDICTED = "tab:orange"


def save_plot(results: Results, path: Path) -> None:
    """Plot prefill and decode speeds by prompt length, and by split if several were timed."""
    columns = 2 if len(results.timed) > 1 else 1
    figure = Figure(figsize=(6 * columns, 7), layout="constrained")
    figure.suptitle(plain(results.ranking.model))
    rows = figure.subplots(2, columns, sharex="col", sharey="row", squeeze=False)
    for row, phase, label in zip(rows, ("prompt", "decode"), ("Prefill", "Decode"), strict=True):
        _by_depth(row[0], results, phase)
        if columns > 1:
            _by_split(row[1], results, phase)
        row[0].set(ylabel=f"{label} tok/s", ylim=(0, 1.05 * row[0].get_ylim()[1]))
    rows[0, 0].set_title(plain(results.timed[0][0].placement))
    rows[1, 0].set_xlabel("Prompt tokens")
    if columns > 1:
        rows[0, 1].set_title(f"Splits, at {results.ranking.prompt_tokens:,} tokens")
    figure.legend(*rows[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    save_figure(figure, path)


def _by_depth(axes: Axes, results: Results, phase: str) -> None:
    """Draw measured and predicted speeds by prompt length. `phase` is "prompt" or "decode"."""
    trial, measured = results.timed[0]
    depths = list(measured)
    plans = [trial.predicted[depth] for depth in measured]
    speeds = [getattr(each, f"{phase}_tps") for each in measured.values()]
    axes.plot(depths, speeds, "o-", c=_MEASURED, label="measured")
    predicted = [getattr(plan, f"{phase}_tps") for plan in plans]
    axes.plot(depths, predicted, "s--", c=_PREDICTED, mfc="none", label="predicted")
    ranges = [getattr(plan, f"{phase}_range") for plan in plans]
    lows = [x.low for x in ranges]
    highs = [x.high for x in ranges]
    axes.fill_between(depths, lows, highs, color=_PREDICTED, alpha=0.15, label="predicted range")
    axes.set_xscale("log", base=2)
    axes.set_xticks(depths, [f"{depth:,}" for depth in depths])
    axes.minorticks_off()
    axes.grid(alpha=0.3)


def _by_split(axes: Axes, results: Results, phase: str) -> None:
    """Draw a bar for each split's measured speed, and a mark for its predicted speed.

    `phase` is "prompt" or "decode".
    """
    swept = sorted(results.at_typical_depth(), key=lambda x: (x[1].devices, x[1].split))
    places = range(len(swept))
    axes.bar(places, [getattr(x, f"{phase}_tps") for *_, x in swept], 0.6, color=_MEASURED)
    predicted = [getattr(plan, f"{phase}_tps") for _, plan, _ in swept]
    axes.plot(places, predicted, "s", c=_PREDICTED, mec="white", ms=8)
    labels = (
        [format_split(plan.split) or "-", " ".join(plan.devices), ", ".join(trial.labels)]
        for trial, plan, _ in swept
    )
    axes.set_xticks(places, [plain("\n".join(lines)) for lines in labels], fontsize="small")
    axes.grid(alpha=0.3, axis="y")
    axes.set_axisbelow(True)
