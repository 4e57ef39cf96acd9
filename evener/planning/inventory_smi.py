"""An inventory from pasted `nvidia-smi --query-gpu` output."""

import csv
import difflib
import re

from evener.errors import InputError
from evener.planning.inventory import Device, Host, Inventory

COMMAND = (
    "nvidia-smi --format=csv --query-gpu=index,uuid,name,memory.total,memory.free,"
    "pcie.link.gen.max,pcie.link.width.current,pcie.link.width.max"
)

_DELIMITERS = ",;\t|"
_GIB_PER_UNIT = {"mib": 2**-10, "gib": 1.0, "mb": 1e6 / 2**30, "gb": 1e9 / 2**30}
_ALIASES = {"gpu_name": "name", "gpu_uuid": "uuid"}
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
_QUANTITY = re.compile(r"(?:x|gen ?)?([-+]?\d+(?:\.\d+)?)\s*([a-z]*)")
_UNKNOWN = re.compile(r"\[.*\]|n/a|not supported|")
_FAULT = re.compile(r"requires reset|gpu is lost|err!", re.IGNORECASE)
_LOST = re.compile(r"unable to determine the device handle for gpu ?(\S+?):? ", re.IGNORECASE)


def is_smi_output(text: str) -> bool:
    return _header(text.splitlines()) is not None


def inventory_from_smi(text: str) -> Inventory:
    """Read the rows under the header. Prompts, code fences and prose around them are skipped."""
    lines = text.splitlines()
    if (header := _header(lines)) is None:
        raise InputError(
            "This is neither a JSON or YAML inventory nor nvidia-smi output with a header row, "
            f"and without one the columns are ambiguous. Run:\n  {COMMAND}"
        )
    start, delimiter, units = header
    devices: list[Device] = []
    notes = [f"The card at {bus} is lost, and is left out." for bus in _LOST.findall(text)]
    position = 0
    for number, line in enumerate(lines[start + 1 :], start + 2):
        cells = _cells(line, delimiter)
        if not _is_row(cells, units):
            continue
        if len(cells) < len(units) or any(cells[len(units) :]):
            raise InputError(f"Line {number} has {len(cells)} cells for {len(units)} columns.")
        row = _CsvRow(number, dict(zip(units, cells, strict=False)), units)
        index = row.count("index") if "index" in units else position
        position += 1
        if fault := next(filter(_FAULT.search, cells), None):
            notes.append(f"gpu{index} ({row.cells['name']}) reports {fault}, and is left out.")
        else:
            devices.append(_device(row, position - 1 if index is None else index))
            notes += narrow_link_note(devices[-1], row.count("pcie.link.width.max"))
    if not devices:
        raise InputError(" ".join(["The nvidia-smi output lists no usable card.", *notes]))
    devices.sort(key=lambda device: device.index or 0)
    return Inventory((Host(devices=tuple(devices)),), tuple(notes))


def narrow_link_note(card: Device, max_width: int | None) -> list[str]:
    if card.pcie_width and max_width and card.pcie_width < max_width:
        return [f"{card.id} runs on {card.pcie_width} of its {max_width} PCIe lanes."]
    return []


class _CsvRow:
    def __init__(self, line: int, cells: dict[str, str], units: dict[str, str]) -> None:
        self.line, self.cells, self.units = line, cells, units

    def count(self, column: str) -> int | None:
        value, unit = self._quantity(column)
        if value is not None and (unit not in ("", "x") or not value.is_integer()):
            raise self._error(column, "a whole number")
        return None if value is None else int(value)

    def gib(self, column: str) -> float | None:
        value, unit = self._quantity(column)
        if value is None:
            return None
        scale = _GIB_PER_UNIT.get(unit or self.units[column] or "mib")
        # MiB are whole, so 24.576 MiB holds a thousands separator or is another unit.
        if scale is None or value < 0 or (scale < 0.01 and not value.is_integer()):
            raise self._error(column, "a size such as 24576 MiB")
        return round(value * scale, 3)

    def _quantity(self, column: str) -> tuple[float | None, str]:
        cell = self.cells.get(column, "").lower()
        if _UNKNOWN.fullmatch(cell):
            return None, ""
        if (match := _QUANTITY.fullmatch(cell)) is None:
            raise self._error(column, "a number")
        return float(match[1]), match[2]

    def _error(self, column: str, wanted: str) -> InputError:
        cell = self.cells[column]
        return InputError(f"Line {self.line}: {column} should be {wanted}, not '{cell:.40}'.")


def _device(row: _CsvRow, index: int) -> Device:
    name = row.cells["name"]
    total, free, used = (row.gib(f"memory.{part}") for part in ("total", "free", "used"))
    if total is None and free is None:
        raise InputError(
            f"gpu{index} ({name}) reports no memory of its own: it shares the host's memory. "
            "State how much it may use in a YAML inventory, such as:\n"
            f"  hosts: [{{ram_gib: 128, devices: [{{id: gpu{index}, name: {name}, "
            "unified: true, memory_gib: 110}]}]"
        )
    if free is None and total is not None and used is not None:
        free = round(total - used, 3)
    # An idle card drops to generation 1, so the current generation counts only above that.
    current_gen = row.count("pcie.link.gen.current") or 1
    return Device(
        id=f"gpu{index}",
        name=name,
        uuid=uuid if (uuid := row.cells.get("uuid", "")).upper().startswith("GPU-") else None,
        index=index,
        memory_gib=total,
        free_gib=free,
        pcie_gen=row.count("pcie.link.gen.max") or (current_gen if current_gen > 1 else None),
        pcie_width=row.count("pcie.link.width.current") or None,
    )


def _header(lines: list[str]) -> tuple[int, str, dict[str, str]] | None:
    """The header's line index, its delimiter, and its columns with their units."""
    for index, line in enumerate(lines):
        # The command above a paste lists the same names as its header.
        if "mem" not in line.lower() or re.search("nvidia-smi|--[a-z]", line):
            continue
        delimiter = max(_DELIMITERS, key=line.count)
        columns = [_column(cell, at) for at, cell in enumerate(_cells(line, delimiter))]
        units = dict(columns)
        if "name" in units and any(column.startswith("mem") and "." in column for column in units):
            _check_spelling(index + 1, units)
            if len(units) < len(columns):
                raise InputError(f"Line {index + 1} names a column twice.")
            return index, delimiter, units
    return None


def _check_spelling(line: int, columns: dict[str, str]) -> None:
    """Other columns are ignored, so a misspelt one would silently become an unknown figure."""
    for column in columns.keys() - {*_READ_COLUMNS, *_SIMILAR_COLUMNS}:
        if close := difflib.get_close_matches(column, _READ_COLUMNS, n=1, cutoff=0.9):
            raise InputError(f"Line {line}: '{column}' is no column. Did you mean '{close[0]}'?")
    if not {"memory.total", "memory.free"} & columns.keys():
        raise InputError(f"Line {line} has no memory.total or memory.free. Run:\n  {COMMAND}")


def _column(cell: str, position: int) -> tuple[str, str]:
    name, _, unit = cell.lower().replace("(", "[").partition("[")
    name, unit = name.strip(), unit.strip(" ])")
    name = re.sub("[ _]", ".", _ALIASES.get(name, name))
    return name or f"column {position}", unit


def _cells(line: str, delimiter: str) -> list[str]:
    try:
        cells = next(csv.reader([line.strip(" >")], delimiter=delimiter, skipinitialspace=True))
    except csv.Error:
        return []
    return [" ".join(cell.split()) for cell in cells]


def _is_row(cells: list[str], units: dict[str, str]) -> bool:
    """A card's row, even a damaged one, has several cells and a figure; prose has no such cell."""
    figures = [cell for cell in cells if re.fullmatch(r"[-\d.]*\d ?(\wi?b)?|\[.*\]", cell, re.I)]
    is_whole = len(cells) == len(units) and _QUANTITY.match(
        cells[list(units).index("memory.total" if "memory.total" in units else "memory.free")]
    )
    return bool(is_whole) or (len(figures) >= min(2, len(units) - 1) and len(cells) > 1)
