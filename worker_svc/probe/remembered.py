"""Let a worker that `evener serve` starts again skip the timing of its device."""

import dataclasses
import json
import os
from pathlib import Path

from evener.checkpoint.disk_cache import replacing
from worker_svc.hardware.devices import Hardware
from worker_svc.probe import SPEEDS_FILE, speeds
from worker_svc.probe.speeds import ServedModel, Speeds


def measure(hardware: Hardware, served: ServedModel | None) -> Speeds:
    """Return the device's speeds on the model `served`, or on a random model if that is None.

    If EVENER_SPEEDS_FILE is set, a served model's speeds are kept in that file, so that a restarted
    worker need not measure them again.
    """
    if served is None or SPEEDS_FILE not in os.environ:
        return speeds.measure(hardware, served)
    path = Path(os.environ[SPEEDS_FILE])
    if path.exists():
        return Speeds(**json.loads(path.read_text()))
    measured = speeds.measure(hardware, served)
    path.parent.mkdir(mode=0o700, exist_ok=True)  # a cleaner of temporary files may have come by
    with replacing(path) as partial:
        partial.write_text(json.dumps(dataclasses.asdict(measured)))
    return measured
