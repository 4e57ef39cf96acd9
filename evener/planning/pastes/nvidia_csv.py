"""Read the CSV of `nvidia-smi --query-gpu`, even after a spreadsheet has saved it."""

import difflib
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from evener.errors import InputError
from evener.planning.pastes.reading import QUANTITY, Cell, Reading, delimiter_of, split_cells

COMMAND = (
    "nvidia-smi --format=csv --query-gpu=index,uuid,name,memory.total,memory.free,"
    "pcie.link.gen.max,pcie.link.width.current,pcie.link.width.max"
)

_ALIASES = {"gpu_name": "name", "gpu_uuid": "uuid", "gpu_bus_id": "pci.bus_id"}
_READ_COLUMNS = (
    "memory.total",
    "memory.free",
    "memory.used",
    "pcie.link.gen.max",
    "pcie.link.gen.current",
    "pcie.link.width.max",
    "pcie.link.width.current",
)
# Real columns whose names are as close to those as a misspelling is.
_SIMILAR_COLUMNS = ("pcie.link.gen.gpumax", "pcie.link.gen.hostmax", "pcie.link.gen.gpucurrent")
_IDENTITIES = ("index", "uuid", "pci.bus.id", "serial")
_LOOP_FLAG = re.compile(r"nvidia-smi.* (-l|-lms|--loop|--loop-ms)\b")
# The rows of one round of a loop are stamped within milliseconds of each other.
_ROUND_S = 0.5


@dataclass(frozen=True)
class _Header:
    line: int
    delimiter: str
    units: dict[str, str]  # by column, in order
    width: int

    @property
    def missing(self) -> list[str]:
        """Return the needed columns that the header lacks."""
        missing = [] if "name" in self.units else ["name"]
        has_memory = {"memory.total", "memory.free"} & self.units.keys()
        return missing if has_memory else [*missing, "memory.total"]


def readings(lines: Sequence[str]) -> Iterator[Reading]:
    """Yield a reading of each card's row, under the first CSV header with the needed columns.

    A card's number is its `index` column, or else its position when it was first listed.
    """
    if (header := next((each for each in _headers(lines) if not each.missing), None)) is None:
        return
    _check_spelling(header.line, header.units)
    if len(header.units) < header.width:
        raise InputError(f"Line {header.line} names a column twice.")
    id_column = next((column for column in _IDENTITIES if column in header.units), None)
    if not (id_column or "timestamp" in header.units) and any(map(_LOOP_FLAG.search, lines)):
        raise InputError(
            "In a loop with no index or uuid column, a repeated card looks like another card. "
            f"Run:\n  {COMMAND}"
        )
    numbers: dict[str, int] = {}
    for position, cells in _rows(lines, header):
        row = Reading("nvidia", position, cells)
        if (index := row.count("index")) is None and id_column and row.text(id_column):
            index = numbers.setdefault(row.text(id_column), position)
        yield Reading("nvidia", position if index is None else index, cells)


def explain_header(lines: Sequence[str], notes: Sequence[str]) -> None:
    """Raise an error that says why a paste with a CSV header gave no card.

    `notes` are added to the error if the header is sound. A paste with no header raises nothing.
    """
    for header in _headers(lines):
        _check_spelling(header.line, header.units)
        if not header.missing:
            raise InputError(" ".join(["The paste lists no usable card.", *notes]))
        columns = " and no ".join(f"'{column}' column" for column in header.missing)
        raise InputError(f"The header on line {header.line} has no {columns}. Run:\n  {COMMAND}")


def _headers(lines: Sequence[str]) -> Iterator[_Header]:
    """Yield each line that looks like the header row of a query."""
    for number, line in enumerate(lines, 1):
        # The command above a paste lists the same names as its header.
        if not re.search("(?i)mem|name", line) or re.search("nvidia-smi|--[a-z]", line):
            continue
        delimiter = delimiter_of(line)
        columns = [_column(cell, at) for at, cell in enumerate(split_cells(line, delimiter))]
        units = dict(columns)
        known = units.keys() & {"name", "driver.version", *_IDENTITIES, *_READ_COLUMNS}
        if len(known) > 1 or (known and any(re.match(r"mem\w*\.", column) for column in units)):
            yield _Header(number, delimiter, units, len(columns))


def _rows(lines: Sequence[str], header: _Header) -> Iterator[tuple[int, dict[str, Cell]]]:
    """Yield each row's position among the cards, and its cells.

    `nvidia-smi --loop` lists the cards again and again, so the position returns to 0 at a repeated
    header or a jump in the timestamps.
    """
    units = header.units
    position = 0
    last_s = None
    for number, line in enumerate(lines[header.line :], header.line + 1):
        if line.strip() == lines[header.line - 1].strip():
            position = 0
        texts = split_cells(line, header.delimiter)
        if not _is_row(texts, units):
            continue
        if len(texts) < len(units) or any(texts[len(units) :]):
            raise InputError(f"Line {number} has {len(texts)} cells for {len(units)} columns.")
        cells = {
            column: Cell(number, text, unit or "mib")
            for (column, unit), text in zip(units.items(), texts, strict=False)
        }
        stamp = cells["timestamp"].text if "timestamp" in cells else ""
        if clock := re.search(r"(\d+):(\d\d):(\d\d(\.\d+)?)", stamp):
            now_s = 3600 * int(clock[1]) + 60 * int(clock[2]) + float(clock[3])
            if last_s is not None and abs(now_s - last_s) > _ROUND_S:
                position = 0
            last_s = now_s
        yield position, cells
        position += 1


def _check_spelling(line: int, columns: dict[str, str]) -> None:
    """Refuse a misspelt column, which would be ignored and so leave its figure unknown."""
    for column in columns.keys() - {*_READ_COLUMNS, *_SIMILAR_COLUMNS}:
        if close := difflib.get_close_matches(column, _READ_COLUMNS, n=1, cutoff=0.9):
            raise InputError(f"Line {line}: '{column}' is no column. Did you mean '{close[0]}'?")


def _column(cell: str, position: int) -> tuple[str, str]:
    """Return the name and unit of a header's cell, such as `memory.total [MiB]`."""
    name, _, unit = cell.lower().replace("(", "[").partition("[")
    name = name.strip()
    unit = unit.strip(" ])")
    name = re.sub("[ _]", ".", _ALIASES.get(name, name))
    return name or f"column {position}", unit


def _is_row(cells: list[str], units: dict[str, str]) -> bool:
    """Return whether a line's cells are a card's row of the CSV, and not prose around it.

    `units` has the header's columns as its keys. Even a damaged row has several cells and a number.
    """
    figures = [cell for cell in cells if re.fullmatch(r"[-\d.]*\d ?(\wi?b)?|\[.*\]", cell, re.I)]
    is_whole = len(cells) == len(units) and QUANTITY.match(
        cells[list(units).index("memory.total" if "memory.total" in units else "memory.free")]
    )
    return bool(is_whole) or (len(figures) >= min(2, len(units) - 1) and len(cells) > 1)
