"""The what-if flags change a rig, or make one, with no inventory file to edit."""

import dataclasses
import itertools
import re
from dataclasses import dataclass
from typing import Annotated, Any

from evener.errors import InputError
from evener.planning.inventory import Device, Host, Inventory
from evener.records import check_range, did_you_mean
from evener_cli.flags import gib, option

_EXAMPLE = '"RTX 3090", "RTX 3090:x4", "2x RTX 5060 Ti:16GB:gen3:x8"'
_COUNT = re.compile(r"(?:([1-9]\d?) ?[x*] ?)?(.*)", re.I | re.S)
_SETTINGS = re.compile(
    r"(?:(?:(?:gen|pcie) ?(?P<gen>\d)(?:\.0)?|x ?(?P<width>\d\d?)|(?P<gib>\d+(?:\.\d+)?) ?gi?b?)"
    r"[: ]*)*",
    re.I,
)
_LINK_IN_NAME = re.compile(r" (?=(?:x\d\d?|gen ?\d)\b)", re.I)


@dataclass(frozen=True, kw_only=True)
class RigFlags:
    card: Annotated[
        list[str] | None,
        option("card", "Add a card: 'RTX 3090:x16'. May be repeated.", "NAME:...", "What if"),
    ] = None
    without: Annotated[
        list[str] | None,
        option("without", "Take this card out, or all. May be repeated.", "ID|all", "What if"),
    ] = None
    ram: Annotated[
        float | None,
        option("ram", "The RAM that the stages may use.", "GIB", "What if", parser=gib),
    ] = None

    def applied(self, rig: Inventory | None) -> Inventory:
        """Return the inventory `rig` as --without, --card and --ram would change it.

        Cards and RAM go to its first host. With no `rig`, the added cards make up a new host.
        """
        check_range("--ram", self.ram, 0.01, 16_384)
        hosts = list(rig.hosts if rig else [Host()])
        devices = rig.devices if rig else ()
        removed = self._removed([device.id for device in devices])
        if self.card and all(device.kind == "cpu" for device in devices):
            removed = {device.id for device in devices}  # a CPU is listed only for want of a card
        notes = rig.notes if rig else ()
        # A note begins with its card's id, also where that card was left out.
        taken = {device.id for device in devices} | {note.split(" ")[0] for note in notes}
        new_ids = (id for number in itertools.count() if (id := f"gpu{number}") not in taken)
        added = [Device(next(new_ids), **card) for text in self.card or () for card in _cards(text)]
        for at, host in enumerate(hosts):
            kept = tuple(device for device in host.devices if device.id not in removed)
            hosts[at] = dataclasses.replace(host, devices=kept)
        hosts[0] = dataclasses.replace(
            hosts[0], devices=(*hosts[0].devices, *added), ram_gib=self.ram or hosts[0].ram_gib
        )
        if not any(host.devices for host in hosts):
            raise InputError("--without leaves no device. Add one with --card.")
        return Inventory(tuple(hosts), tuple(x for x in notes if x.split(" ")[0] not in removed))

    def _removed(self, ids: list[str]) -> set[str]:
        """Return those of the devices' ids that --without names, and refuse an unknown one."""
        named = {id.strip() for text in self.without or () for id in text.split(",")}
        if unknown := sorted(named - {"all", *ids}):
            among = f" among {', '.join(ids)}" if ids else ""
            raise InputError(f"--without: there is no '{unknown[0]:.60}'{among}.")
        return set(ids) if "all" in named else named


def _cards(text: str) -> list[dict[str, Any]]:
    """Parse one `--card`, such as "2x RTX 3090:gen3:x8", into each card's `Device` fields."""
    from planner_svc.hardware.catalog import card_names, find_card, memory_in_name

    parts = _COUNT.fullmatch(text.strip())
    assert parts
    count, description = parts.groups()
    name, _, settings = _LINK_IN_NAME.sub(":", description).partition(":")
    name = name.strip()
    if not name or (given := _SETTINGS.fullmatch(settings.strip())) is None:
        raise InputError(f"--card is '{text:.60}'. Write the like of {_EXAMPLE}.")
    listed = find_card(name)
    memory_gib = float(given["gib"]) if given["gib"] else memory_in_name(name)
    if not (memory_gib or (listed and listed.memory_gib)):
        cause = "comes in several sizes" if listed else "is not in the catalog"
        hint = "" if listed else did_you_mean(name.upper(), card_names())
        raise InputError(f"--card: '{name:.60}' {cause}. State its memory, as in :16GB.{hint}")

    def link(stated: str | None, card_limit: int | None) -> int | None:
        """Return the stated PCIe generation or width, capped at what the card supports."""
        return min(int(stated), card_limit or int(stated)) if stated else None

    card = {
        "name": name,
        "memory_gib": memory_gib,
        "pcie_gen": link(given["gen"], listed.pcie_gen if listed else None),
        "pcie_width": link(given["width"], listed.pcie_width if listed else None),
    }
    return [card] * int(count or 1)
