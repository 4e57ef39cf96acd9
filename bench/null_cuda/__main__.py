"""Runs one engine through a scenario as far as the given row. `bench.offload.counts` starts it."""

import dataclasses
import json
import os
import sys
from pathlib import Path

from bench.null_cuda.device import NullDevice
from bench.null_cuda.engines import ENGINES, quieten_logs
from bench.null_cuda.scenarios import SCENARIOS, Conversation
from evener.checkpoint import read_shape


def main(
    library: str, engine: str, model: str, last_row: str, memory_gib: str, output: str
) -> None:
    """Run the scenario that has the row `last_row` up to that row, and write JSON to `output`.

    A row is one named set of counts. `library` is the null device's shared library, and `engine` is
    a key of `ENGINES`. `memory_gib` is each card's size, or 0 for the scenario's share of experts.
    """
    quieten_logs()
    (scenario,) = (each for each in SCENARIOS if last_row in each.rows)
    shape = read_shape(model, "none")
    rig = dataclasses.replace(scenario.rig, memory_gib=float(memory_gib) or None)
    device = NullDevice(Path(library))
    device.route(shape.top_k)  # for the steps that an engine runs while it loads
    names = scenario.rows[: scenario.rows.index(last_row) + 1]
    with device.following_thread_pools():
        loaded = ENGINES[engine](device, Path(model), shape, rig)
        rows = zip(names, scenario.run(Conversation(device, loaded, shape)), strict=False)
        # A row has all the faults so far, so that none is lost with a row that is not shown.
        results = {
            name: row | {"faults": list(device.faults), "peak_bytes": device.peak_bytes()}
            for name, row in rows
        }
    Path(output).write_text(json.dumps(results))


main(*sys.argv[1:])
os._exit(0)  # the engines' threads and the library's destructors would race to end
