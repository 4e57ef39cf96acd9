"""The command in a process of its own, under what a shell may do to it."""

import os
import signal
import subprocess
import sys
from subprocess import PIPE

import pytest

from testbed.servers import EVENER, read_until, running

# It stops in the middle of writing a file, or of its imports, and says so.
PAUSED = """
import builtins, pathlib, sys, time
from evener.checkpoint.disk_cache import replacing
from evener_cli.main import main

def load(name, *rest, original=builtins.__import__):
    if name == "evener_cli.app":
        with replacing(pathlib.Path(sys.argv[1], "model.gguf")) as partial:
            partial.touch()
            print("paused", flush=True)
            time.sleep(60)
    return original(name, *rest)

builtins.__import__ = load
main()
"""


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, -15)])
def test_a_signal_at_the_start_leaves_no_traceback_and_no_partial_file(tmp_path, number, status):
    def as_in_a_terminal():  # a job in the background ignores Ctrl-C
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    command = sys.executable, "-c", PAUSED, tmp_path
    with subprocess.Popen(
        command, stdout=PIPE, stderr=PIPE, text=True, preexec_fn=as_in_a_terminal
    ) as process:
        read_until(process, "paused")
        process.send_signal(number)
        assert (process.communicate()[1], process.returncode) == ("", status)
    assert not list(tmp_path.iterdir())


def test_it_serves_on_a_latin_1_terminal_and_warns_of_a_low_limit_on_files(tiny, tmp_path):
    terminal = os.environ | {"PYTHONIOENCODING": "latin-1", "FORCE_COLOR": "1", "TERM": "xterm"}
    shell = "sh", "-c", 'ulimit -n 64 && exec "$@"', "sh"
    flags = "--port", 0, "--cpu-workers", 1, "--threads", 1, "--sample"
    with (
        (tmp_path / "log").open("w") as log,
        running(
            *shell, *EVENER, "serve", tiny().path, *flags, stderr=log, environment=terminal
        ) as process,
    ):
        process.stdout.reconfigure(encoding="latin-1")
        read_until(process, "Serving at")
    assert "only 64 files may be open" in (tmp_path / "log").read_text()


def test_a_misspelt_variable_is_refused_and_an_unrelated_one_is_let_be():
    def presets(*names):
        environment = os.environ | dict.fromkeys(names, "secret")
        return subprocess.run([*EVENER, "presets", "gemma"], env=environment, capture_output=True)

    refused = presets("EVENER_APIKEY")
    assert refused.returncode and b"Did you mean EVENER_API_KEY?" in refused.stderr
    assert b"secret" not in refused.stderr
    assert not presets("EVENER_SERVICE_HOST", "EVENER_CMAKE_ARGS", "EVENER_URL").returncode
