"""Runs one engine through a scenario as far as the given row. `bench.offload.counts` starts it."""

import json
import os
import sys
from pathlib import Path

from bench.null_cuda.device import NullDevice
from bench.null_cuda.engines import ENGINES, Rig, quieten_logs
from bench.null_cuda.scenarios import CHUNK, SCENARIOS, Conversation


def main(library: str, engine: str, model: str, last_row: str, output: str) -> None:
    quieten_logs()
    (scenario,) = (each for each in SCENARIOS if last_row in each.rows)
    chunk = scenario.chunks.get(engine, CHUNK)
    rig = Rig(Path(model), scenario.share, scenario.context, chunk, scenario.cards)
    device = NullDevice(Path(library))
    device.route(rig.shape.top_k)  # for the steps that an engine runs while it loads
    conversation = Conversation(device, ENGINES[engine](device, rig), rig)
    names = scenario.rows[: scenario.rows.index(last_row) + 1]
    rows = zip(names, scenario.run(conversation), strict=False)
    # A row's faults are all that came before it, so that none is lost with a row that is left out.
    results = {name: row | {"faults": list(device.faults)} for name, row in rows}
    Path(output).write_text(json.dumps(results))


main(*sys.argv[1:])
os._exit(0)  # the engines' threads and the library's destructors would race to end
