"""What Evener and libllama would give a card, counted on the null CUDA device."""

import argparse
import contextlib
import functools
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import psutil

from bench.client import print_table
from bench.null_cuda.build import built_libraries
from bench.null_cuda.device import CARDS
from bench.null_cuda.engines import ENGINES
from bench.null_cuda.scenarios import COMPARED_ROWS, LONG_PROMPT_ROWS, ROWS, SCENARIOS, Row
from bench.peer import BENCH_FOLDER
from testbed.models.random_gguf import FULL, WIDE_FORMATS, write_sparse_model
from testbed.models.stand_ins import STAND_INS

# An engine takes the host to have 256 GiB, so one that really fills that must be stopped.
_MAX_RESIDENT_GIB = 8
# A card's driver takes this much beside what is allocated, and Evener's --memory-gib includes it.
DRIVER_GIB = 0.375
_COLUMNS = {
    "kernels": "Kernels",
    "waits": "Waits",
    "host_ms": "Host ms",
    "helper_waits": "Helpers' waits",
    "helper_ms": "Helpers' ms",
    "graph_launches": "Graphs",
    "device_copies": "Device copies",
    "link_copies": "Link copies",
}
_MEGABYTE_COLUMNS = {"device_copy_bytes": "Copied MB", "allocated_bytes": "Malloc MB"}


def counts(arguments: Sequence[str]) -> None:
    """Print and save what each engine asks of the null CUDA device: kernels, copies and waits."""
    parser = argparse.ArgumentParser(prog="make bench NAME=counts ARGS=", description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=COMPARED_ROWS)
    parser.add_argument("--engine", choices=ENGINES, help="default: both")
    parser.add_argument("--kernels", action="store_true", help="also count kernels by name")
    options = parser.parse_args(arguments)
    if options.engine != "evener" and not set(options.rows) <= set(COMPARED_ROWS):
        parser.error("only Evener runs the rows of overtaking, so add --engine evener")

    engines = [options.engine] if options.engine else list(ENGINES)
    by_engine = {engine: count(engine, options.rows) for engine in engines}
    by_row = {
        row: {engine: by_engine[engine][row] for engine in engines}
        for row in ROWS
        if row in options.rows
    }
    if options.kernels:
        for name, results in by_row.items():
            _print_kernels(name, results)
    _print_counts(by_row)
    _save(by_row)
    for engine, rows in by_engine.items():
        for fault in dict.fromkeys(fault for row in rows.values() for fault in row["faults"]):
            print(f"{engine}: {fault}")


def count(engine: str, rows: Collection[str]) -> dict[str, Row]:
    """Return an engine's counts by row name, for these rows and their scenarios' earlier ones.

    A row is one counted piece of work, such as "decode_half". `engine` is a key of `ENGINES`.
    """
    results: dict[str, Row] = {}
    for scenario in SCENARIOS:
        if wanted := [row for row in scenario.rows if row in rows]:
            memory_gib = 0.0
            if scenario.matches_memory and engine == "evener":
                memory_gib = matching_gib(count("llama.cpp", wanted)[wanted[-1]])
            results |= _run(engine, scenario.model, wanted[-1], memory_gib)
    return results


def matching_gib(row: Row) -> float:
    """Return the GiB of each of two equal cards that together hold a counted run's peak memory."""
    return float(sum(row["peak_bytes"])) / CARDS / 2**30 + DRIVER_GIB


@functools.cache
def _run(engine: str, model_name: str, last_row: str, memory_gib: float) -> dict[str, Row]:
    """Run a scenario as far as the row `last_row` in a new process, and return counts by row.

    `memory_gib` is the size of each card, or 0 to keep the scenario's share of the experts.
    """
    libraries = built_libraries()
    print(f"Counting {engine} as far as {last_row}", flush=True)
    # Reading a hole takes no page cache in a tmpfs, as it would on a disk.
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        model = Path(folder, "model.gguf")
        if model_name in STAND_INS:
            STAND_INS[model_name].write(model)  # type: ignore[no-untyped-call]
        else:
            write_sparse_model(model, FULL, WIDE_FORMATS)
        output = Path(folder, "rows.json")
        arguments = libraries.device, engine, model, last_row, memory_gib, output
        environment = os.environ | {
            "LD_PRELOAD": str(libraries.host),
            "OPENBLAS_NUM_THREADS": "1",
            "GGML_NO_BACKTRACE": "1",
        }
        command = [sys.executable, "-X", "faulthandler", "-m", "bench.null_cuda", *arguments]
        with subprocess.Popen(list(map(str, command)), env=environment) as process:
            _wait_within_memory(process)
        if process.returncode:
            raise RuntimeError(f"{engine} ended with status {process.returncode}.")
        rows: dict[str, Row] = json.loads(output.read_text())
        return rows


def _wait_within_memory(process: subprocess.Popen[bytes]) -> None:
    """Wait for the process to end. Kill it and raise if it takes too much resident memory."""
    while process.poll() is None:
        if psutil.Process(process.pid).memory_info().rss > _MAX_RESIDENT_GIB * 2**30:
            process.kill()
            raise RuntimeError(f"The engine took over {_MAX_RESIDENT_GIB} GiB of real memory.")
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(0.2)


def _save(by_row: Mapping[str, Mapping[str, Row]]) -> None:
    """Write counts.json. A row holds Evener's figures, and libllama's under a key of their own."""
    document = {
        name: results.get("evener", {}) | {"llama.cpp": results.get("llama.cpp")}
        for name, results in by_row.items()
    }
    BENCH_FOLDER.mkdir(parents=True, exist_ok=True)
    (BENCH_FOLDER / "counts.json").write_text(json.dumps(document, indent=1))


def _print_counts(by_row: Mapping[str, Mapping[str, Row]]) -> None:
    """Print a table of the counts, which are given by row name and then by engine."""
    lines = []
    for name, results in by_row.items():
        for engine, row in results.items():
            links = [
                f"{_megabytes(row[f'upload_bytes_{card}'])} + "
                f"{_megabytes(row[f'download_bytes_{card}'])}"
                for card in range(CARDS)
                if row[f"upload_bytes_{card}"]
            ]
            figures = [_rounded(row[key]) for key in _COLUMNS]
            hits = f"{row['hit_rate']:.1%}" if "hit_rate" in row else ""
            sizes = [_megabytes(row[key]) for key in _MEGABYTE_COLUMNS]
            lines.append([name, engine, *figures, *sizes, "\n".join(links), hits])
    headers = [
        "Row",
        "Engine",
        *_COLUMNS.values(),
        *_MEGABYTE_COLUMNS.values(),
        "Links' MB, up + down",
        "Hits",
    ]
    title = "Counted on the null device, with half of the experts unless the row says all"
    print_table(title, [header.replace(" ", "\n", 1) for header in headers], lines)

    for name in LONG_PROMPT_ROWS:
        for engine, row in by_row.get(name, {}).items():
            peaks = " + ".join(f"{nbytes / 2**30:.1f}" for nbytes in row["peak_bytes"])
            print(f"{name}: {engine} read chunks of {row['chunk']:,} tokens in {peaks} GiB.")
    for engine, row in by_row.get("agent_turn", {}).items():
        stalls = ", ".join(f"{stall_ms:.0f}" for stall_ms in row["stalls_ms"])
        print(
            f"agent_turn: {engine} stalled decode in {row['stalled_turns']} turns (ms: {stalls}), "
            f"and captured {row['graph_captures']:.1f} CUDA graphs a turn."
        )


def _print_kernels(name: str, results: Mapping[str, Row]) -> None:
    """Print how often each engine launched each kernel in the row `name`, most frequent first."""
    columns = [row["by_kernel"] for row in results.values()]
    kernels = sorted(set().union(*columns), key=lambda x: [-each.get(x, 0) for each in columns])
    lines = [[kernel, *(_rounded(each.get(kernel, 0)) for each in columns)] for kernel in kernels]
    print_table(name, ["Kernel", *results], lines)


def _megabytes(nbytes: float) -> str:
    return _rounded(nbytes / 1e6)


def _rounded(value: float) -> str:
    """Format a number with two decimals below 10, with one below 100, and otherwise with none."""
    return f"{value:,.0f}" if value >= 100 else f"{round(value, 2 if value < 10 else 1):g}"
