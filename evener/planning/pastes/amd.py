"""Read the output of `rocm-smi` and `amd-smi`, as tables, listings or JSON."""

import contextlib
import itertools
import json
import re
from collections.abc import Iterator, Sequence

from evener.planning.pastes.reading import (
    Cell,
    Line,
    Reading,
    box_rows,
    delimiter_of,
    outlines,
    split_cells,
)

_FIELDS = {
    # rocm-smi
    "card series": "name",
    "device name": "name",
    "device id": "device_id",
    "card model": "device_id",
    "vram total memory (b)": "memory.total",
    "vram total used memory (b)": "memory.used",
    "gfx version": "arch",
    # amd-smi static
    "market_name": "name",
    "device_id": "device_id",
    "target_graphics_version": "arch",
    "max_pcie_width": "pcie.link.width.max",
    "vram/size": "memory.total",
    # amd-smi metric
    "pcie/width": "pcie.link.width.current",
    "total_vram": "memory.total",
    "used_vram": "memory.used",
}
_ROCM_ROW = re.compile(r"(\d{1,4}) (?:\d+ (0x[0-9a-f]{4}),)?.*mhz.* (\d+%|n/a) (?:\d+%|n/a)", re.I)
_ROCM_FIELD = re.compile(r"gpu\[(\d{1,4})\] ?: ([^:]+): ?(.*)", re.I)
_ROCM_CARD = re.compile(r"card(\d{1,4})", re.I)
_AMD_HEADING = re.compile(r"gpu: ?(\d{1,4})", re.I)
_AMD_CARD = re.compile(r"[0-9a-f]{4}:[0-9a-f]{2}:[0-9a-f]{2}\.\d (.+)", re.I)
_JSON_START = re.compile(r'(\[\s*)?\{\s*"(card\d+|gpu|gpu_data)"\s*:')

# The desktop and server cards of each PCI device id, from libdrm 2.4.129's amdgpu.ids, least first.
_CARDS_BY_ID: dict[str, tuple[tuple[str, int], ...]] = {
    "0x66a1": (("Instinct MI50", 16), ("Instinct MI50", 32)),
    "0x738c": (("Instinct MI100", 32),),
    "0x740f": (("Instinct MI210", 64),),
    "0x73df": (("Radeon RX 6700 XT", 12),),
    "0x73bf": (("Radeon RX 6800", 16), ("Radeon RX 6800 XT", 16), ("Radeon RX 6900 XT", 16)),
    "0x73af": (("Radeon RX 6900 XT", 16),),
    "0x7480": (("Radeon RX 7600", 8), ("Radeon RX 7600 XT", 16)),
    "0x747e": (("Radeon RX 7700 XT", 12), ("Radeon RX 7800 XT", 16)),
    "0x744c": (("Radeon RX 7900 GRE", 16), ("Radeon RX 7900 XT", 20), ("Radeon RX 7900 XTX", 24)),
    "0x7448": (("Radeon Pro W7900", 48),),
    "0x7590": (("Radeon RX 9060 XT", 8), ("Radeon RX 9060 XT", 16)),
    "0x7550": (("Radeon RX 9070", 16), ("Radeon RX 9070 XT", 16)),
    "0x7551": (("Radeon AI PRO R9700", 32),),
}
INTEGRATED_ARCHS = re.compile(r"gfx(90[29c]|103[356]|1103|115\d)")
# Renoir, Cezanne, Rembrandt, Raphael, Phoenix (twice), Granite Ridge, Strix Point and Strix Halo.
_INTEGRATED_IDS = re.compile(r"0x(1636|1638|1681|164e|15bf|1900|13c0|150e|1586)", re.I)


def rocm_readings(lines: Sequence[Line]) -> Iterator[Reading]:
    """Read rocm-smi's plain table, which has no names or sizes, and its `--show...` listings."""
    for number, line in lines:
        if row := _ROCM_ROW.fullmatch(line):
            card, device_id, vram_percent = row.groups()
            cells = {
                "device_id": Cell(number, device_id or ""),
                "used_percent": Cell(number, vram_percent),
            }
            yield Reading("amd", int(card), cells)
        elif field := _ROCM_FIELD.fullmatch(line):
            card, key, value = field.groups()
            yield _reading(int(card), number, {key: value})


def rocm_csv_readings(lines: Sequence[str]) -> Iterator[Reading]:
    """Yield a reading of each `cardN` row in `rocm-smi --csv`, by the latest header above it."""
    columns: list[str] = []
    delimiter = ","
    for number, line in enumerate(lines, 1):
        if "device" in line.lower():
            cells = [cell.lower() for cell in split_cells(line, delimiter_of(line))]
            if "device" in cells and _FIELDS.keys() & set(cells):
                columns = cells
                delimiter = delimiter_of(line)
        values = dict(zip(columns, split_cells(line, delimiter) if columns else (), strict=False))
        if card := _ROCM_CARD.fullmatch(values.get("device", "")):
            yield _reading(int(card[1]), number, values)


def amd_smi_readings(lines: Sequence[Line]) -> Iterator[Reading]:
    """Read amd-smi's plain table, and the output of `static` and `metric`."""
    for (number, top), (below, bottom) in itertools.pairwise(box_rows(lines)):
        # A card has two lines: `BUS_ID NAME | ...` above `NUMBER HIP_ID ... | ... USED/TOTAL UNIT`.
        card = _AMD_CARD.fullmatch(top[0])
        ids = re.match(r"(\d{1,4}) (\S+)", bottom[0])
        if card and ids and (memory := re.search(r"\b(\d+)/(\d+) ?(\w+)$", bottom[1])):
            cells = {
                "name": Cell(number, card[1].lstrip(".")),  # a long name loses its start
                "hip_id": Cell(below, ids[2]),
                "memory.used": Cell(below, f"{memory[1]} {memory[3]}"),
                "memory.total": Cell(below, f"{memory[2]} {memory[3]}"),
            }
            yield Reading("amd", int(ids[1]), cells)
    for heading, cells in outlines(lines, _AMD_HEADING, _FIELDS):
        yield Reading("amd", int(heading), cells)


def json_readings(text: str) -> Iterator[Reading]:
    """Read either tool's `--json`, of which several may follow each other."""
    end = 0
    while start := _JSON_START.search(text, end):
        line = text.count("\n", 0, start.start()) + 1
        try:
            data, end = json.JSONDecoder().raw_decode(text, start.start())
        except (ValueError, RecursionError):
            return
        cards = data.get("gpu_data", data) if isinstance(data, dict) else data
        for key, values in cards.items() if isinstance(cards, dict) else enumerate(cards or ()):
            with contextlib.suppress(AttributeError, ValueError):  # not a card's entry
                number = values.get("gpu", str(key).removeprefix("card"))
                yield _reading(int(str(number)), line, dict(_flattened(values)))


def _flattened(values: dict[str, object], section: str = "") -> Iterator[tuple[str, str]]:
    """Yield each leaf of nested JSON as text, under its key and also under `section/key`.

    `section` is the key of the object that holds the leaf.
    """
    for key, value in values.items():
        if isinstance(value, dict) and value.keys() == {"value", "unit"}:
            value = f"{value['value']} {value['unit']}"
        if isinstance(value, dict):
            yield from _flattened(value, key)
        else:
            yield from ((key, str(value)), (f"{section}/{key}", str(value)))


def _reading(card: int, line: int, values: dict[str, str]) -> Reading:
    """Rename the fields that AMD's tool gave for a card to `nvidia-smi`'s, and drop the others."""
    known = ((_FIELDS.get(key.strip().lower()), text.strip()) for key, text in values.items())
    return Reading("amd", card, {field: Cell(line, text, "b") for field, text in known if field})


def is_integrated(reading: Reading) -> bool:
    """Return whether the GPU is an APU's, by its architecture, its PCI id or VRAM below 1 GiB."""
    return bool(
        INTEGRATED_ARCHS.fullmatch(reading.text("arch"))
        or _INTEGRATED_IDS.fullmatch(reading.text("device_id"))
        or (reading.gib("memory.total") or 1) < 1
    )


def possible_cards(reading: Reading) -> list[tuple[str, int]]:
    """Return the name and GiB of each card with this PCI id and memory, the weakest first.

    The list is empty if the reading already names a product, and not merely a chip such as Navi 31.
    """
    name = reading.text("name")
    total = reading.gib("memory.total")
    if re.search(r"\d{2}", name) and not re.search(r"/|^0x|^navi|^vega", name, re.I):
        return []
    cards = _CARDS_BY_ID.get(reading.text("device_id").lower(), ())
    return [(f"AMD {name}", gib) for name, gib in cards if total is None or abs(gib - total) < 1]
