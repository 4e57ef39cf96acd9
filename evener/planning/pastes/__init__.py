"""Read an inventory from the pasted output of `nvidia-smi`, `rocm-smi` and `amd-smi`.

Each format's reader picks out its own lines, so prompts, prose and other output around them do no
harm. What they find is joined card by card, so a paste may hold several commands, or a loop of one.
"""

import re
from collections.abc import Iterable, Iterator

from evener.errors import InputError
from evener.planning.inventory import Device, Host, Inventory
from evener.planning.pastes import amd, nvidia, nvidia_csv
from evener.planning.pastes.reading import Reading, Vendor

COMMANDS: dict[Vendor, str] = {
    "nvidia": nvidia_csv.COMMAND,
    "amd": "rocm-smi --showproductname --showmeminfo vram",
}

_MAX_LINE = 10_000  # characters; only JSON has longer ones
_CUT = "..."  # ends a name that nvidia-smi's table had no room for
_FAULT = re.compile(r"requires reset|gpu is lost|err!", re.IGNORECASE)
_LOST = re.compile(r"unable to determine the device handle for gpu ?(\S{1,40}?):? ", re.IGNORECASE)


def inventory_from_paste(text: str) -> Inventory | None:
    """Read the cards in a paste, or return None if it holds none of those tools' output."""
    raw = [line[:_MAX_LINE] for line in text.splitlines()]
    lines = [(at, " ".join(line.lstrip("> ").split())) for at, line in enumerate(raw, 1)]
    readings = [
        *nvidia_csv.readings(raw),
        *nvidia.query_readings(lines),
        *nvidia.table_readings(lines),
        *nvidia.list_readings(lines),
        *amd.amd_smi_readings(lines),
        *amd.json_readings(text),
        *amd.rocm_csv_readings(raw),
        *amd.rocm_readings(lines),
    ]
    notes = [f"The card at {bus} is lost, and is left out." for bus in _LOST.findall(text)]
    if not readings:
        nvidia_csv.explain_header(raw, notes)
        return None

    cards = _joined(readings)
    devices = []
    # As in the probe, NVIDIA's card n is gpu<n>, and the other cards follow.
    nvidia_count = max((card.number + 1 for card in cards if card.vendor == "nvidia"), default=0)
    has_discrete = not all(map(_is_integrated, cards))
    for card in cards:
        id = f"gpu{card.number + (nvidia_count if card.vendor == 'amd' else 0)}"
        label = f"{id} ({name})" if (name := card.text("name")) else id
        if fault := next(filter(_FAULT.search, (x.text for x in card.cells.values())), None):
            notes.append(f"{label} reports {fault}, and is left out.")
        elif not _is_integrated(card):
            devices.append(_device(card, id))
            notes += _doubts(card, devices[-1])
        elif has_discrete:
            notes.append(f"{label} has no memory of its own, and is left out.")
        else:
            raise InputError(
                f"{label} reports no memory of its own: it shares the host's memory. "
                "State how much it may use in a YAML inventory, such as:\n"
                f"  hosts: [{{ram_gib: 128, devices: [{{id: {id}, name: '{name}', "
                "unified: true, memory_gib: 110}]}]"
            )
    if not devices:
        raise InputError(" ".join(["The paste lists no usable card.", *notes]))
    return Inventory((Host(devices=tuple(devices)),), tuple(dict.fromkeys(notes)))


def narrow_link_note(card: Device, max_width: int | None) -> list[str]:
    """Return one warning if the card uses fewer than its `max_width` PCIe lanes, or else none."""
    if card.pcie_width and max_width and card.pcie_width < max_width:
        return [f"{card.id} runs on {card.pcie_width} of its {max_width} PCIe lanes."]
    return []


def _joined(readings: Iterable[Reading]) -> list[Reading]:
    """Merge what several tools' output says of each card into one reading, NVIDIA's cards first.

    Where two readings give the same field, the earlier stands, unless it is a truncated name.
    """
    cards: dict[tuple[bool, int], Reading] = {}
    for new in readings:
        old = cards.setdefault(key := (new.vendor == "amd", new.number), new)
        for field in ("uuid", "pci.bus.id", "name") if new.vendor == "nvidia" else ():
            texts = sorted((each.text(field).lower().rstrip(". ") for each in (old, new)), key=len)
            if not texts[1].startswith(texts[0]):
                raise InputError(
                    f"Lines {old.cells[field].line} and {new.cells[field].line} show different "
                    f"cards as number {new.number}. Paste one host's output at a time."
                )
        known = {field: cell for field, cell in old.cells.items() if old.text(field)}
        if old.text("name").endswith(_CUT) and new.text("name"):
            del known["name"]
        cards[key] = Reading(new.vendor, new.number, {**old.cells, **new.cells, **known})
    return [cards[key] for key in sorted(cards)]


def _is_integrated(card: Reading) -> bool:
    """Return whether the GPU shares the host's memory. `nvidia-smi` then gives memory as N/A."""
    if card.vendor == "amd":
        return amd.is_integrated(card)
    memory_fields = {"memory.total", "memory.free"} & card.cells.keys()
    return bool(memory_fields) and not any(map(card.text, memory_fields))


def _device(card: Reading, id: str) -> Device:
    """Turn a card's merged reading into a device, working out the figures that it lacks."""
    name = card.text("name")
    total, free, used = (card.gib(f"memory.{part}") for part in ("total", "free", "used"))
    if card.vendor == "amd":
        if possible := amd.possible_cards(card):
            name, nominal_gib = possible[0]
            total = total or nominal_gib
        elif (name or total) and not name.upper().startswith("AMD"):
            name = f"AMD {name}".strip()
    if not (name or total or free):
        raise InputError(
            f"The paste gives neither the name nor the memory of {id}. Run:\n"
            f"  {COMMANDS[card.vendor]}"
        )
    if used is None and total and (percent := card.count("used_percent")) is not None:
        used = total * percent / 100
    if free is None and total is not None and used is not None:
        free = round(total - used, 3)
    # An idle card drops to generation 1, so the current generation counts only above that.
    current_gen = card.count("pcie.link.gen.current") or 1
    hip_id = card.count("hip_id")
    return Device(
        id=id,
        name=name,
        uuid=uuid if (uuid := card.text("uuid")).upper().startswith("GPU-") else None,
        index=card.number if hip_id is None else hip_id,
        memory_gib=total,
        free_gib=free,
        pcie_gen=card.count("pcie.link.gen.max") or (current_gen if current_gen > 1 else None),
        pcie_width=card.count("pcie.link.width.current") or None,
    )


def _doubts(card: Reading, device: Device) -> Iterator[str]:
    """Yield a note on whatever in the card's figures may mislead a plan."""
    yield from narrow_link_note(device, card.count("pcie.link.width.max"))
    if device.name.endswith(_CUT):
        yield f"The table cuts {device.id}'s name short. Paste `nvidia-smi -L` with it."
    if card.vendor == "amd" and len(possible := amd.possible_cards(card)) > 1:
        options = ", ".join(f"{name} ({gib} GiB)" for name, gib in possible)
        remedy = (
            "Correct its name in the file that `evener probe FILE` makes of this paste."
            if card.text("memory.total")
            else f"For its name and memory, paste `{COMMANDS['amd']}`."
        )
        yield f"{device.id} is taken for the least of what it may be: {options}. {remedy}"
    total = device.memory_gib
    free = device.free_gib
    if total and free is not None and free < total / 2:
        yield (
            f"{device.id} has only {free:.1f} of its {total:.1f} GiB free. "
            "If a model was loaded, stop it and paste again."
        )
