"""Show a what-if's best plan beside that of the rig as it is."""

from collections.abc import Callable

from rich.console import Console

from evener.planning.inventory import Inventory
from evener.planning.plan import Ranking, RigOutcome, format_split
from evener_cli.output.tables import figure, print_table, short_name


def print_comparison(as_it_is: RigOutcome, what_if: RigOutcome, console: Console) -> None:
    """Print the best plans side by side: for the present hardware, and for the changed one."""
    outcomes = as_it_is, what_if
    before = as_it_is.ranking
    after = what_if.ranking

    def compared(label: str, value: Callable[[Ranking], float]) -> list[str]:
        """Return a table row: the label, `value` before and after, and the change in percent."""
        cells = (figure(value(ranking)) if ranking else "-" for _, ranking in outcomes)
        change = f"{value(after) / value(before) - 1:+.0%}" if before and after else ""
        return [label, *cells, change]

    rows = [
        ["Devices", *(_devices(rig) for rig, _ in outcomes), ""],
        ["RAM, GiB", *(_ram(rig) for rig, _ in outcomes), ""],
        ["Plan 1", *(_placement(ranking) for _, ranking in outcomes), ""],
        compared("Context", lambda ranking: ranking.context),
        compared("KV tokens", lambda ranking: ranking.kv_tokens),
        compared("Prefill tok/s", lambda ranking: ranking.plans[0].prompt_tps),
        compared("Decode tok/s", lambda ranking: ranking.plans[0].headline_tps),
    ]
    if any(ranking and ranking.plans[0].drafted_tps for _, ranking in outcomes):
        rows.append(compared("Without drafts", lambda ranking: ranking.plans[0].decode_tps))
    print_table(console, ["", "As it is", "What if", ">Change"], rows, "Side by side (predicted)")


def _devices(rig: Inventory) -> str:
    return "\n".join(f"{device.id} {short_name(device.name)}" for device in rig.devices)


def _ram(rig: Inventory) -> str:
    """Format each host's GiB of RAM, with "enough" for an unknown amount."""
    return " + ".join(f"{host.ram_gib:.0f}" if host.ram_gib else "enough" for host in rig.hosts)


def _placement(ranking: Ranking | None) -> str:
    if ranking is None:
        return "does not fit"
    plan = ranking.plans[0]
    return " ".join(plan.devices) + (f", split {format_split(plan.split)}" if plan.split else "")
