"""Read the reports that `nvidia-smi` prints for people: the plain table, `-L` and `-q`."""

import itertools
import re
from collections.abc import Iterator, Sequence

from evener.planning.pastes.reading import Cell, Line, Reading, box_rows, outlines

_BUS = r"[0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}\.\d"
# The last word is the persistence mode, or on Windows the driver model.
_TABLE_CARD = re.compile(r"(\d{1,4}) (.+) (?:on|off|wddm|tcc|mcdm|n/a|err!)", re.I)
_LISTED_CARD = re.compile(r"gpu (\d{1,4}): (.+?) \(uuid: ?([^ )]*)\)?", re.I)
_QUERY_HEADING = re.compile(rf"gpu ({_BUS})", re.I)
_QUERY_FIELDS = {
    "product name": "name",
    "gpu uuid": "uuid",
    "fb memory usage/total": "memory.total",
    "fb memory usage/used": "memory.used",
    "fb memory usage/free": "memory.free",
    "pcie generation/max": "pcie.link.gen.max",
    "pcie generation/current": "pcie.link.gen.current",
    "link width/max": "pcie.link.width.max",
    "link width/current": "pcie.link.width.current",
    "performance state": "pstate",
}


def table_readings(lines: Sequence[Line]) -> Iterator[Reading]:
    """Yield each card of `nvidia-smi`'s plain table, from the first two lines of its box."""
    for (number, top), (below, bottom) in itertools.pairwise(box_rows(lines)):
        # They are `NUMBER NAME MODE | BUS_ID ...` above `FAN TEMP STATE ... | USED / TOTAL`.
        card = _TABLE_CARD.fullmatch(top[0])
        bus = re.match(_BUS, top[1], re.I)
        if not (card and bus):
            continue
        used, _, total = re.sub("(?i)n/a", "", bottom[1]).rpartition("/")
        cells = {"name": Cell(number, card[2]), "pci.bus.id": Cell(number, bus[0])}
        cells["memory.used"] = Cell(below, used.strip())
        cells["memory.total"] = Cell(below, total.strip())
        # A working card may show ERR! for its fan or its power, but not for its state.
        if re.match(r"\S+ \S+ err!", bottom[0], re.I):
            cells["pstate"] = Cell(below, "ERR!")
        yield Reading("nvidia", int(card[1]), cells)


def list_readings(lines: Sequence[Line]) -> Iterator[Reading]:
    """Yield each card of `nvidia-smi -L`, from lines like `GPU 0: NAME (UUID: GPU-...)`."""
    for number, line in lines:
        if card := _LISTED_CARD.fullmatch(line):
            cells = {"name": Cell(number, card[2]), "uuid": Cell(number, card[3])}
            yield Reading("nvidia", int(card[1]), cells)


def query_readings(lines: Sequence[Line]) -> Iterator[Reading]:
    """Yield each card of `nvidia-smi -q`, numbered in the order that its PCI bus id appears."""
    numbers: dict[str, int] = {}
    for bus, cells in outlines(lines, _QUERY_HEADING, _QUERY_FIELDS):
        yield Reading("nvidia", numbers.setdefault(bus, len(numbers)), cells)
