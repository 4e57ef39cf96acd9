"""llama.cpp built for this CPU, and the model files that both engines are timed on."""

import contextlib
import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

from evener.checkpoint.locate import locate
from evener.models.config import Config
from testbed.models.hub import GRANITE
from testbed.models.random_gguf import write_model
from testbed.servers import free_port, running
from worker_svc.setup.source import llama_cpp_source

BENCH_FOLDER = Path(__file__).parents[1] / ".build" / "bench"
GRANITE_LAYERS = 24
_CMAKE_OPTIONS = [
    "-DCMAKE_BUILD_TYPE=Release",
    "-DGGML_NATIVE=ON",
    "-DGGML_RPC=ON",
    "-DLLAMA_OPENSSL=OFF",
    "-DLLAMA_BUILD_TESTS=OFF",
    "-DLLAMA_BUILD_EXAMPLES=OFF",
    "-DLLAMA_USE_PREBUILT_UI=OFF",
]


def built_program(name: str) -> Path | None:
    """Return llama.cpp's program of this name, or None if it has not been built."""
    path = Path(os.environ.get("LLAMA_BIN") or BENCH_FOLDER / "llama.cpp" / "bin") / name
    return path if path.exists() else None


def build_server() -> None:
    print(llama_program("llama-server"))


def llama_program(name: str) -> Path:
    """Return the path of llama.cpp's program of this name, and build it if it is missing.

    LLAMA_BIN may name a folder of built ones. Published builds are not tuned for this CPU.
    """
    build = BENCH_FOLDER / "llama.cpp"
    if not built_program(name):
        print(f"Building {name}, once", flush=True)
        run_tool("cmake", "-S", llama_cpp_source(), "-B", build, *_CMAKE_OPTIONS)
        run_tool("cmake", "--build", build, "--target", name, "-j", len(os.sched_getaffinity(0)))
    return built_program(name) or build / "bin" / name


@contextlib.contextmanager
def rpc_server(threads: int) -> Iterator[str]:
    """Yield the address of a llama.cpp RPC server, once it accepts connections."""
    port = free_port()
    with running(
        llama_program("ggml-rpc-server"), "-t", threads, "-p", port, stderr=subprocess.DEVNULL
    ) as process:
        while process.poll() is None:
            with (
                contextlib.suppress(ConnectionError),
                socket.create_connection(("127.0.0.1", port)),
            ):
                break
            time.sleep(0.05)
        yield f"127.0.0.1:{port}"


def granite_gguf(quantisation: str = "Q4_K_M") -> Path:
    """Return Granite in this quantisation, which the first call makes."""
    path = BENCH_FOLDER / f"granite-{quantisation}.gguf"
    bf16 = BENCH_FOLDER / "granite-BF16.gguf"
    partial = BENCH_FOLDER / "partial.gguf"
    if not path.exists():
        print(f"Making {path.name}, once", flush=True)
        if not bf16.exists():
            convert_to_gguf(GRANITE, "bf16", bf16)
        run_tool(llama_program("llama-quantize"), bf16, partial, quantisation)
        partial.replace(path)
    return path


def convert_to_gguf(hub_id: str, outtype: str, path: Path) -> None:
    """Run llama.cpp's converter. The file appears at `path` only once it is whole."""
    converter = llama_cpp_source() / "convert_hf_to_gguf.py"
    folder = locate(hub_id, weights=True)
    partial = path.with_suffix(".partial")
    run_tool(sys.executable, converter, folder, "--outtype", outtype, "--outfile", partial)
    partial.replace(path)


def random_gguf(name: str, config: Config, formats: Mapping[str, str], alike: bool = False) -> Path:
    """Return a model of random weights, which the first call with this name makes.

    `formats` has ggml's types by tensor role, with "" for the default. With `alike`, tensors of one
    shape are equal, which is quicker to write.
    """
    if not (path := BENCH_FOLDER / f"{name}.gguf").exists():
        print(f"Making {path.name}, once", flush=True)
        BENCH_FOLDER.mkdir(parents=True, exist_ok=True)
        write_model(BENCH_FOLDER / "partial.gguf", config, formats, alike=alike).replace(path)
    return path


def run_tool(*command: object) -> str:
    """Return what the program printed, or exit with that if it fails."""
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(f"{command[0]} failed:\n{done.stdout[-2000:]}{done.stderr[-2000:]}")
    return done.stdout + done.stderr
