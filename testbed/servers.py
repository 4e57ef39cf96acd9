"""Run servers as real processes, each stopped when its `with` block ends."""

import contextlib
import re
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import httpx

EVENER = (sys.executable, "-m", "evener_cli")
_START_TIMEOUT_S = 600


@dataclass(frozen=True)
class Served:
    process: subprocess.Popen[str]
    url: str
    grpc: str = ""
    greeting: str = ""


@contextlib.contextmanager
def running(
    *command: object,
    stderr: int | IO[str] | None = None,
    environment: Mapping[str, str] | None = None,
) -> Iterator[subprocess.Popen[str]]:
    """Start a command and yield its process, with stdout piped. Stop it when the block ends."""
    arguments = [str(part) for part in command]
    with subprocess.Popen(
        arguments, stdout=subprocess.PIPE, stderr=stderr, env=environment, text=True
    ) as process:
        try:
            yield process
        finally:
            process.terminate()
            try:
                process.wait(10)
            except subprocess.TimeoutExpired:
                process.kill()


def read_until(process: subprocess.Popen[str], pattern: str) -> re.Match[str]:
    """Read the process's output until it matches `pattern`, and return the match.

    The pattern is searched for in all that this call has read, so it may span lines.
    """
    assert process.stdout
    text = ""
    for line in process.stdout:
        text += line
        if found := re.search(pattern, text):
            return found
    raise RuntimeError(f"{process.args!r} ended after printing: {text}")


@contextlib.contextmanager
def serve(
    model: object,
    *flags: object,
    command: Sequence[object] = EVENER,
    stderr: IO[str] | None = None,
    environment: Mapping[str, str] | None = None,
) -> Iterator[Served]:
    """Run `evener serve` on a free port, and yield its process and addresses once it is serving.

    `command` is how `evener` itself is started.
    """
    arguments = *command, "serve", model, "--port", 0, *flags
    with running(*arguments, stderr=stderr, environment=environment) as process:
        found = read_until(process, r"Serving at (\S+)/v1 \(gRPC at (\S+)\).*\n.*curl")
        yield Served(process, found[1], found[2], found.string)


@contextlib.contextmanager
def services(*commands: Sequence[object]) -> Iterator[list[str]]:
    """Start a planner or worker for each list of `evener` arguments, and yield their addresses."""
    quiet = "--listen", "127.0.0.1:0", "--log-level", "warning"
    with contextlib.ExitStack() as stack:
        started = [stack.enter_context(running(*EVENER, *each, *quiet)) for each in commands]
        yield [read_until(process, r"listening on (\S+)")[1] for process in started]


@contextlib.contextmanager
def llama_server(
    program: Path, model: Path, *flags: object, environment: Mapping[str, str] | None = None
) -> Iterator[Served]:
    port = free_port()
    command = program, "-m", model, "--host", "127.0.0.1", "--port", port, "--log-disable", *flags
    with running(*command, stderr=subprocess.DEVNULL, environment=environment) as process:
        served = Served(process, f"http://127.0.0.1:{port}")
        wait_for(served, "/health")
        yield served


def wait_for(served: Served, path: str, status: int = 200) -> None:
    """Poll until a GET of `path` answers with `status`. Raise if the server ends or time is up."""
    deadline = time.monotonic() + _START_TIMEOUT_S
    while served.process.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(httpx.TransportError):
            if httpx.get(served.url + path, trust_env=False).status_code == status:
                return
        time.sleep(0.1)
    raise RuntimeError(f"{served.process.args!r} never answered {path} with {status}")


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def peak_bytes(pid: int) -> int:
    """Return the most memory that a process has had resident."""
    status = Path(f"/proc/{pid}/status").read_text()
    return 1024 * int(status.partition("VmHWM:")[2].split()[0])
