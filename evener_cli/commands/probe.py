"""`evener probe` prints the inventory of this host, or that of a paste."""

import dataclasses
import json
from collections.abc import Collection
from typing import Annotated

import typer

from evener.errors import EvenerError
from evener.planning.inventory import Device, Inventory, inventory_json
from evener_cli.flags import option
from evener_cli.flags.groups import with_flag_groups
from evener_cli.flags.rig import RigFlags

Paste = Annotated[
    str | None,
    typer.Argument(
        metavar="[FILE]",
        help="Read nvidia-smi, rocm-smi or amd-smi output, and probe nothing; - is standard input.",
    ),
]


@with_flag_groups
def probe(
    rig: RigFlags,
    paste: Paste = None,
    as_json: Annotated[bool, option("json", "Print JSON, not YAML.", panel="Output")] = False,
    untimed: Annotated[
        bool, option("untimed", "Only ask the driver; time no link or kernel.", panel="Output")
    ] = False,
) -> None:
    """Print this host's inventory, or a paste's, in a form that `plan --inventory` reads."""
    import yaml

    from evener.planning.inventory_file import read_inventory

    if paste is None:
        inventory, missing = listed_inventory()
        inventory = inventory if untimed else _timed(inventory, skipped=missing)
    else:
        inventory = read_inventory(paste)
    data = inventory_json(rig.applied(inventory))
    print(json.dumps(data, indent=2) if as_json else yaml.safe_dump(data, sort_keys=False).rstrip())


def listed_inventory() -> tuple[Inventory, Collection[str]]:
    """Return this host's untimed inventory, and the ids of cards whose back end is not built."""
    from worker_svc.hardware.discovery import find_cards
    from worker_svc.hardware.host import available_ram_bytes, host_inventory
    from worker_svc.setup.prepare import missing_backends

    found = find_cards(available_ram_bytes())
    inventory = host_inventory(found)
    missing = missing_backends(found.cards)
    return dataclasses.replace(inventory, notes=(*missing.values(), *inventory.notes)), missing


def _timed(listed: Inventory, skipped: Collection[str]) -> Inventory:
    """Return the inventory with measured speeds for each device whose id is not in `skipped`.

    A device that cannot be timed stays as it was listed, with a note.
    """
    import multiprocessing
    from concurrent.futures import ProcessPoolExecutor

    (host,) = listed.hosts
    notes = list(listed.notes)
    devices: list[Device] = []
    for device in host.devices:
        if device.id in skipped:
            devices.append(device)
            continue
        # A process can open only one card, and a card that crashes it must not end the probe.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            try:
                measured = process.submit(_measure, device.uuid or device.id).result()
            except (EvenerError, RuntimeError) as error:
                notes.append(f"{device.id} was not timed: {error}")
                devices.append(device)
            else:
                notes += [note for note in measured.notes if note not in notes]
                devices.append(measured.devices[0])
                (timed,) = measured.hosts
                host = dataclasses.replace(
                    host, memory_gbps=timed.memory_gbps, disk_gbps=timed.disk_gbps
                )
    return Inventory((dataclasses.replace(host, devices=tuple(devices)),), tuple(notes))


def _measure(name: str) -> Inventory:
    """Open and time the device with this UUID or id, and return an inventory of it alone."""
    from evener.logs import configure_logs
    from worker_svc.hardware.devices import DeviceChoice
    from worker_svc.probe.speeds import measured_inventory

    configure_logs("probe", "warning")  # else they would go into the inventory, on standard output
    return measured_inventory(DeviceChoice(name))
