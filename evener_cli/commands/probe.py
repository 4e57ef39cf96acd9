"""`evener probe`: this host's inventory."""

import dataclasses
import json
from typing import Annotated

from evener.errors import EvenerError
from evener.planning.inventory import Device, Inventory, inventory_json
from evener_cli.flags import option


def probe(
    as_json: Annotated[bool, option("json", "Print JSON, not YAML.", panel="Output")] = False,
    untimed: Annotated[
        bool, option("untimed", "Only ask the driver; time no link or kernel.", panel="Output")
    ] = False,
) -> None:
    """Print this host's inventory, in a form that `plan --inventory` reads."""
    import yaml

    from worker_svc.probe.host import probe_host

    data = inventory_json(probe_host() if untimed else _timed(probe_host()))
    print(json.dumps(data, indent=2) if as_json else yaml.safe_dump(data, sort_keys=False).rstrip())


def _timed(listed: Inventory) -> Inventory:
    """A device that cannot be timed stays as it was listed, with a note."""
    import multiprocessing
    from concurrent.futures import ProcessPoolExecutor

    (host,), notes = listed.hosts, list(listed.notes)
    devices: list[Device] = []
    for number, device in enumerate(host.devices):
        name = "cpu" if device.kind == "cpu" else device.uuid or f"cuda:{number}"
        # A process can open only one card, and a card that crashes it must not end the probe.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            try:
                measured = process.submit(_measure, name).result()
            except (EvenerError, RuntimeError) as error:
                notes.append(f"{device.id} was not timed: {error}")
            else:
                notes += [note for note in measured.notes if note not in notes]
                if measured.devices[0].kind == device.kind:
                    device = measured.devices[0]
                    host = dataclasses.replace(host, memory_gbps=measured.hosts[0].memory_gbps)
        devices.append(device)
    return Inventory((dataclasses.replace(host, devices=tuple(devices)),), tuple(notes))


def _measure(name: str) -> Inventory:
    from worker_svc.hardware import DeviceChoice
    from worker_svc.probe.speeds import measured_inventory

    return measured_inventory(DeviceChoice(name))
