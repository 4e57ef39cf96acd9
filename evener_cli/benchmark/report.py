"""Print the measured speeds beside the predicted ones."""

from rich.console import Console
from rich.text import Text

from evener.planning.plan import Plan, format_split
from evener_cli.benchmark.trials import Results, Speeds
from evener_cli.output.tables import figure, print_notes, print_table, short_name

_RATES = [">Prefill\ntok/s", ">Pre-\ndicted", ">Error", ">Decode\ntok/s", ">Pre-\ndicted", ">Error"]
_KEPT = "`serve` and `plan --calibrated` will plan with these timings."
_CONTENDED = (
    "Other programs took some of the workers' cores, so these speeds are low, and the timings of "
    "that spell were not kept. Run it again when the host is idle."
)


def print_results(results: Results, console: Console) -> None:
    """Print measured and predicted speeds by prompt length, and by split if several were timed."""
    ranking = results.ranking
    served, by_depth = results.timed[0]
    names = (f"{x.id} ({short_name(x.name)})" for x in results.request.inventory.devices)
    console.print(Text(ranking.model, "bold"), Text(f"on {', '.join(names)}"))
    basis = "earlier runs' timings" if ranking.calibrated else "the probe alone"
    console.print(
        Text(
            f"One request at a time: a fresh prompt, then {served.options.output_tokens} tokens."
            f"\nThe predictions were made beforehand, from {basis}."
        )
    )
    console.print()
    print_notes(console, ("Warning", "yellow", (*ranking.warnings, *results.notes)))
    print_table(
        console,
        [">Prompt\ntokens", *_RATES],
        ([f"{at:,}", *_rates(served.predicted[at], speeds)] for at, speeds in by_depth.items()),
        f"{served.placement}, chunks of {served.options.chunk}",
    )
    swept = results.at_typical_depth()
    if len(swept) > 1:
        print_table(
            console,
            ["", "Devices", "Split", *_RATES],
            (
                [
                    ", ".join(trial.labels),
                    " ".join(plan.devices),
                    format_split(plan.split) or "-",
                    *_rates(plan, speeds),
                ]
                for trial, plan, speeds in sorted(swept, key=lambda x: (x[1].devices, x[1].split))
            ),
            f"Splits, at {ranking.prompt_tokens:,} tokens",
        )
    print_notes(
        console,
        ("Result", "green", _verdict(results) if len(swept) > 1 else []),
        ("Left out", "cyan", ranking.left_out),
        ("Warning", "yellow", [_CONTENDED]) if results.was_contended else ("Tip", "cyan", [_KEPT]),
    )


def _rates(predicted: Plan, measured: Speeds) -> list[str]:
    """Return the measured speed, predicted speed and error, for prefill and then for decode."""
    pairs = (predicted.prompt_tps, measured.prompt_tps), (predicted.decode_tps, measured.decode_tps)
    return [
        cell
        for expected, real in pairs
        for cell in (figure(real), figure(expected), f"{expected / real - 1:+.0%}")
    ]


def _verdict(results: Results) -> list[str]:
    """Return a sentence on how near the planner's choice came to the best measured speeds.

    The list is empty if that choice was not timed.
    """
    swept = results.at_typical_depth()
    pick = next((speeds for trial, _, speeds in swept if "pick" in trial.labels), None)
    if pick is None:
        return []
    prefill = pick.prompt_tps / max(speeds.prompt_tps for *_, speeds in swept)
    decode = pick.decode_tps / max(speeds.decode_tps for *_, speeds in swept)
    return [
        f"The pick, by the objective {results.ranking.objective}, reached {prefill:.0%} of the "
        f"best prefill and {decode:.0%} of the best decode."
    ]
