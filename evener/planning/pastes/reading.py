"""A reading is what part of a paste says of one card, under `nvidia-smi --query-gpu`'s names."""

import csv
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

from evener.errors import InputError

Vendor = Literal["nvidia", "amd"]
Line = tuple[int, str]  # its number, and its text with each run of spaces made one

QUANTITY = re.compile(r"(?:x|gen ?)?([-+]?\d{1,15}(?:\.\d+)?)\s*([a-z%]*)")
UNKNOWN = re.compile(r"\[.*\]|n/a|not supported|unknown error|insufficient permissions|", re.I)
_GIB_PER_UNIT = {"b": 2**-30, "mib": 2**-10, "gib": 1.0, "mb": 1e6 / 2**30, "gb": 1e9 / 2**30}


@dataclass(frozen=True)
class Cell:
    line: int
    text: str
    unit: str = "mib"  # of a size that states none


@dataclass(frozen=True)
class Reading:
    vendor: Vendor
    number: int  # as the vendor's tool counts its cards
    cells: Mapping[str, Cell]

    def text(self, field: str) -> str:
        """Return the field's text, or "" if it is missing or unknown."""
        text = self.cells[field].text if field in self.cells else ""
        return "" if UNKNOWN.fullmatch(text) else text

    def count(self, field: str) -> int | None:
        """Return a field as a whole number, such as 16 for `16x`, or None if it is unknown."""
        value, unit = self._quantity(field)
        if value is not None and (unit not in ("", "x", "%") or not value.is_integer()):
            raise self._error(field, "a whole number")
        return None if value is None else int(value)

    def gib(self, field: str) -> float | None:
        """Return a size in GiB, whatever its unit, or None if it is missing or unknown."""
        value, unit = self._quantity(field)
        if value is None:
            return None
        if (self.vendor, unit) == ("amd", "mb"):
            unit = "mib"  # amd-smi gives 192 GiB as 196592 MB
        scale = _GIB_PER_UNIT.get(unit or self.cells[field].unit)
        # MiB are whole, so 24.576 MiB holds a thousands separator or is another unit.
        if scale is None or value < 0 or (scale < 0.01 and not value.is_integer()):
            raise self._error(field, "a size such as 24576 MiB")
        return round(value * scale, 3)

    def _quantity(self, field: str) -> tuple[float | None, str]:
        """Return a field's number and its unit in lower case, or None and "" if it is empty."""
        if not (text := self.text(field).lower()):
            return None, ""
        if (match := QUANTITY.fullmatch(text)) is None:
            raise self._error(field, "a number")
        return float(match[1]), match[2]

    def _error(self, field: str, wanted: str) -> InputError:
        cell = self.cells[field]
        return InputError(f"Line {cell.line}: {field} should be {wanted}, not '{cell.text:.40}'.")


def outlines(
    lines: Iterable[Line], heading: re.Pattern[str], fields: Mapping[str, str]
) -> Iterator[tuple[str, dict[str, Cell]]]:
    """Yield each card's id and fields, from a report of `key : value` lines under section titles.

    A line that matches `heading` starts a card, and its first group is the id. `fields` maps `key`
    or `section/key` to the field's name, as "fb memory usage/total" to "memory.total". Forums drop
    indentation, so none is relied on.
    """
    card = ""
    section = ""
    cells: dict[str, Cell] = {}
    for number, line in lines:
        key, _, value = (part.strip() for part in line.partition(":"))
        if found := heading.fullmatch(line):
            if card:
                yield card, cells
            card = found[1]
            section = ""
            cells = {}
        elif key and not value:
            section = key.lower()
        elif field := fields.get(f"{section}/{key.lower()}"):
            # The last value wins, since a card's own memory is listed after its MIG instances'.
            cells[field] = Cell(number, value)
        elif field := fields.get(key.lower()):
            cells.setdefault(field, Cell(number, value))
    if card:
        yield card, cells


def delimiter_of(header: str) -> str:
    """Guess a CSV's delimiter: the commonest of comma, semicolon, tab and bar in its header."""
    return max(",;\t|", key=header.count)


def split_cells(line: str, delimiter: str) -> list[str]:
    """Split a CSV line, which may be quoted with `>` as in a forum. A malformed one gives []."""
    try:
        cells = next(csv.reader([line.strip(" >")], delimiter=delimiter, skipinitialspace=True))
    except csv.Error:
        return []
    return [" ".join(cell.split()) for cell in cells]


def box_rows(lines: Iterable[Line]) -> list[tuple[int, list[str]]]:
    """Return the line numbers and cells of the rows of tables that are drawn with bars."""
    rows = ((number, line.strip("| ").split("|")) for number, line in lines)
    return [(number, [cell.strip() for cell in row]) for number, row in rows if len(row) > 1]
