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
from tests.support.models.hub import GRANITE
from tests.support.models.random_gguf import write_model
from tests.support.servers import free_port, running
from worker_svc.setup.source import llama_cpp_source

BENCH_FOLDER = Path(__file__).parents[1] / ".build" / "bench"
GRANITE_LAYERS = 24
_OPTIONS = [
    "-DCMAKE_BUILD_TYPE=Release",
    "-DGGML_NATIVE=ON",
    "-DGGML_RPC=ON",
    "-DLLAMA_OPENSSL=OFF",
    "-DLLAMA_BUILD_TESTS=OFF",
    "-DLLAMA_BUILD_EXAMPLES=OFF",
    "-DLLAMA_USE_PREBUILT_UI=OFF",
]


def built_program(name: str) -> Path | None:
    path = Path(os.environ.get("LLAMA_BIN") or BENCH_FOLDER / "llama.cpp" / "bin") / name
    return path if path.exists() else None


def build_server() -> None:
    print(llama_program("llama-server"))


def llama_program(name: str) -> Path:
    """Built here unless LLAMA_BIN has it, since published binaries are not tuned for this CPU."""
    build = BENCH_FOLDER / "llama.cpp"
    if not built_program(name):
        print(f"Building {name}, once", flush=True)
        run_tool("cmake", "-S", llama_cpp_source(), "-B", build, *_OPTIONS)
        run_tool("cmake", "--build", build, "--target", name, "-j", len(os.sched_getaffinity(0)))
    return built_program(name) or build / "bin" / name


@contextlib.contextmanager
def rpc_server(threads: int) -> Iterator[str]:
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
    path, wide = BENCH_FOLDER / f"granite-{quantisation}.gguf", BENCH_FOLDER / "granite-BF16.gguf"
    partial = BENCH_FOLDER / "partial.gguf"
    if not path.exists():
        print(f"Making {path.name}, once", flush=True)
        if not wide.exists():
            converter, folder = (
                llama_cpp_source() / "convert_hf_to_gguf.py",
                locate(GRANITE, weights=True),
            )
            run_tool(sys.executable, converter, folder, "--outtype", "bf16", "--outfile", partial)
            partial.replace(wide)
        run_tool(llama_program("llama-quantize"), wide, partial, quantisation)
        partial.replace(path)
    return path


def random_gguf(name: str, config: Config, formats: Mapping[str, str], alike: bool = False) -> Path:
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
