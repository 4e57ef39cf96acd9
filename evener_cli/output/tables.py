"""Lay out tables and notes within 80 columns."""

from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text


def print_table(
    console: Console,
    headers: Sequence[str],
    rows: Iterable[Sequence[str]],
    title: str,
    first_style: str | None = None,
) -> None:
    """Print a table, its first row in `first_style`. A > before a header right-aligns it."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, padding=(0, 1, 0, 0), pad_edge=False)
    for header in headers:
        is_figure = header.startswith(">")
        table.add_column(
            header.lstrip(">"),
            justify="right" if is_figure else "left",
            no_wrap=is_figure,
            overflow="fold",
        )
    for index, row in enumerate(rows):
        # Text, because device names come from files and must not be read as markup.
        table.add_row(*map(Text, row), style=None if index else first_style)
    console.print(Text(title, "bold"))
    console.print(table)
    console.print()


def print_notes(console: Console, *kinds: tuple[str, str, Sequence[str]]) -> None:
    """Print notes by kind. Each kind is a label, its style, and the sentences to show under it."""
    notes = Table.grid(padding=(0, 1))
    notes.add_column(no_wrap=True, min_width=len("Estimate"))
    notes.add_column(overflow="fold")
    for label, style, lines in kinds:
        for line in lines:
            notes.add_row(Text(label, style), Text(line))
    if notes.rows:
        console.print(notes)
        console.print()


def short_name(card: str) -> str:
    return card.removeprefix("NVIDIA ").removeprefix("GeForce ")


def figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}"
