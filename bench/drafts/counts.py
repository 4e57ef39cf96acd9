"""What a window of drafts gives a card, beside one token, counted on the null CUDA device."""

import argparse
import dataclasses
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unittest import mock

from bench.client import print_table
from bench.drafts.constructed import draft_layer_metadata
from bench.null_cuda.build import built_libraries
from bench.null_cuda.device import NullDevice, total
from bench.null_cuda.engines import Rig, load_hollow_stage, open_card, quieten_logs
from bench.offload.sizes import expert_bytes
from bench.offload.stage_spec import stage_spec
from evener.checkpoint import read_shape
from evener.checkpoint.convert import write_gguf
from evener.models.families.qwen4_exp import Qwen4ExpConfig
from evener.pipeline.step import Lane, Row, Sampling, Step
from evener.planning.plan import AUTO_DRAFTS
from testbed.models.random_gguf import FULL, WIDE_FORMATS
from worker_svc.drafting.lookup import LookupDrafter
from worker_svc.probe.random_model import tensor_table

PARTS = {
    "all": Rig(share=1),
    "half": Rig(),
    "half_with_breaks": Rig(fast_paths=frozenset()),
}
_DEPTH = 8192
_CHUNK = 2048
_LINK_GBPS = 50  # an H100's
_SETTLING_STEPS = 100
_COUNTED_STEPS = 20
_ACCEPTED = 2  # of each window's drafts
_COLUMNS = {
    "kernels": "Kernels",
    "device_copies": "Device copies",
    "host_ms": "Host ms",
    "waits": "Waits",
    "graph_launches": "Graphs",
}


def draft_counts(arguments: Sequence[str]) -> None:
    """Print what a decode step asks of a card with draft tokens and without, side by side."""
    parser = argparse.ArgumentParser(prog="make bench NAME=draft-counts ARGS=", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--kernels", action="store_true", help="also count kernels by name")
    options = parser.parse_args(arguments)
    for part in options.parts:
        token = count(part, 0)
        window = count(part, AUTO_DRAFTS)
        if options.kernels:
            columns = token["by_kernel"], window["by_kernel"]
            names = sorted(set().union(*columns))
            rows = ([name, *(f"{each.get(name, 0):.0f}" for each in columns)] for name in names)
            print_table(part, ["Kernel", "Token", "Window"], rows)
        print_table(
            f"{part}: counted on the null device, from the step to its next drafts",
            ["", "One token", f"A token and {AUTO_DRAFTS} drafts", "Ratio"],
            (
                [name, f"{token[key]:.4g}", f"{window[key]:.4g}", f"{window[key] / token[key]:.2f}"]
                for key, name in _COLUMNS.items()
            ),
        )
        for fault in token["faults"] + window["faults"]:
            print(fault)


def count(part: str, drafts: int) -> dict[str, Any]:
    """Count decode steps with `drafts` draft tokens on the null CUDA device, in a new process.

    `part` is a key of `PARTS`. Return the mean step's kernels, copies and waits by name, with the
    median step's host time, and the races and bad ids that were found under "faults".
    """
    libraries = built_libraries()
    environment = os.environ | {"LD_PRELOAD": str(libraries.host), "OPENBLAS_NUM_THREADS": "1"}
    # Reading a hole takes no page cache in a tmpfs, as it would on a disk.
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        model = Path(folder, "model.gguf")
        _write_sparse_model(model)
        output = Path(folder, "row.json")
        command = sys.executable, "-m", __name__, libraries.device, model, part, drafts, output
        subprocess.run(list(map(str, command)), env=environment, check=True)
        row: dict[str, Any] = json.loads(output.read_text())
        return row


def _write_sparse_model(path: Path) -> None:
    """Write the header of a model with a draft layer, and leave a hole for its weights."""
    assert isinstance(FULL, Qwen4ExpConfig)
    infos = tensor_table(FULL, WIDE_FORMATS, has_draft=True)
    write_gguf(path, FULL, [(info, []) for info in infos], draft_layer_metadata(FULL))
    # Each tensor may need up to 32 bytes of padding, for GGUF's alignment.
    os.truncate(path, path.stat().st_size + sum(info.nbytes + 32 for info in infos))


class _Reply:
    """A reply is decoded on a stage whose drafts are free, so that every window is full."""

    def __init__(self, device: NullDevice, model: Path, rig: Rig, drafts: int) -> None:
        """Load the model as one stage with the `rig`'s settings, and `drafts` drafts a step."""
        spec = stage_spec(
            model,
            range(FULL.layers),
            context=_DEPTH + _CHUNK,
            chunk=_CHUNK,
            cache_bytes=int(rig.share * expert_bytes(read_shape(str(model), "none"))),
            pcie_frac=rig.pcie_frac,
            spec=drafts,
            draft="auto",
        )
        self._device = device
        self._stage = load_hollow_stage(spec, open_card(device, 0, rig, None), _LINK_GBPS)
        self._row = Row(0, 0, [1], Sampling())
        # Logits that follow the states in one output are all zero here, which would fail the row.
        mock.patch.object(self._stage, "_check_logits").start()
        # Lookups would stand in for the draft layer, and so spare its passes.
        mock.patch.object(LookupDrafter, "propose", lambda *_: []).start()

    def prefill(self) -> None:
        for position in range(0, _DEPTH, _CHUNK):
            self._device.route(FULL.top_k, position)
            self._stage.run_whole(Step(0, Lane.LONG, (Row(0, position, [1] * _CHUNK),)))
        self._row = dataclasses.replace(self._row, position=_DEPTH)

    def step(self) -> None:
        """Run one decode step of a token and its drafts, and draft the next step's tokens.

        The null device's logits mean nothing, so they are set to accept `_ACCEPTED` drafts.
        """
        row = self._row
        self._device.route(FULL.top_k, row.position, is_decode=True)
        step = Step(0, Lane.DECODE, (row,))
        logits = self._stage.run_whole(step)
        accepted = row.tokens[1 : 1 + _ACCEPTED]
        for index, token in enumerate([*accepted, 2 + row.position % 4096]):
            logits[index, token] = 2
        (drawn,) = self._stage.sample(step, logits)
        (drafts,) = self._stage.propose(step, [drawn]) or [()]
        assert len(drafts) == self._stage.limits.spec, "a window is not full"
        position = row.position + len(drawn)
        self._row = dataclasses.replace(row, position=position, tokens=[drawn[-1].token, *drafts])


def _run(library: str, model: str, part: str, drafts: str, output: str) -> None:
    """Count decode steps in the process that `count` starts, write JSON to `output`, and exit.

    `library` is the null device's shared library, `part` is a key of `PARTS`, and `drafts` is the
    number of draft tokens in a step.
    """
    quieten_logs()
    device = NullDevice(Path(library))
    device.route(FULL.top_k)  # for the steps that the stage runs while it loads
    with device.following_thread_pools():
        reply = _Reply(device, Path(model), PARTS[part], int(drafts))
        reply.prefill()
        steps = [device.count(reply.step) for _ in range(_SETTLING_STEPS + _COUNTED_STEPS)]
    steps = steps[_SETTLING_STEPS:]
    summed = total(steps)
    row: dict[str, Any] = {name: value / len(steps) for name, value in summed.figures.items()}
    row["host_ms"] = statistics.median(step.figures["host_ms"] for step in steps)
    row["by_kernel"] = {name: value / len(steps) for name, value in summed.kernels.items()}
    Path(output).write_text(json.dumps(row | {"faults": device.faults}))
    os._exit(0)  # the stage's threads and the library's destructors would race to end


if __name__ == "__main__":
    _run(*sys.argv[1:])
