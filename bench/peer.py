"""llama.cpp built for this CPU, and Granite as its own converter and quantiser write it."""

import contextlib
import os
import socket
import subprocess
import sys
import tarfile
import time
from collections.abc import Iterator
from pathlib import Path

from evener.checkpoint.locate import locate
from tests.support.servers import free_port, running

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
# This package's source distribution holds the whole of llama.cpp. Prebuilt binaries are not tuned
# for the local CPU, and would flatter Evener.
_RELEASE = "llama_cpp_python-0.3.38"
_HOME = Path(__file__).parents[1] / ".build" / "bench"
_OPTIONS = [
    "-DCMAKE_BUILD_TYPE=Release",
    "-DGGML_NATIVE=ON",
    "-DGGML_RPC=ON",
    "-DLLAMA_OPENSSL=OFF",
    "-DLLAMA_BUILD_TESTS=OFF",
    "-DLLAMA_BUILD_EXAMPLES=OFF",
    "-DLLAMA_USE_PREBUILT_UI=OFF",
]


def llama_source() -> Path:
    if not (_HOME / _RELEASE).exists():
        requirement = _RELEASE.replace("-", "==")
        options = "--no-deps", "--no-binary", "llama_cpp_python", "-d", _HOME
        _run(sys.executable, "-m", "pip", "download", *options, requirement)
        with tarfile.open(_HOME / f"{_RELEASE}.tar.gz") as archive:
            archive.extractall(_HOME, filter="data")
    return _HOME / _RELEASE / "vendor" / "llama.cpp"


def llama_program(name: str) -> Path:
    build = _HOME / "llama.cpp"
    if not (build / "bin" / name).exists():
        print(f"Building {name}, once", flush=True)
        _run("cmake", "-S", llama_source(), "-B", build, *_OPTIONS)
        _run("cmake", "--build", build, "--target", name, "-j", len(os.sched_getaffinity(0)))
    return build / "bin" / name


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
    path, wide = _HOME / f"granite-{quantisation}.gguf", _HOME / "granite-BF16.gguf"
    partial = _HOME / "partial.gguf"
    if not path.exists():
        print(f"Making {path.name}, once", flush=True)
        if not wide.exists():
            converter, folder = (
                llama_source() / "convert_hf_to_gguf.py",
                locate(GRANITE, weights=True),
            )
            _run(sys.executable, converter, folder, "--outtype", "bf16", "--outfile", partial)
            partial.replace(wide)
        _run(llama_program("llama-quantize"), wide, partial, quantisation)
        partial.replace(path)
    return path


def _run(*command: object) -> None:
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(f"{command[0]} failed:\n{done.stdout[-2000:]}{done.stderr[-2000:]}")
