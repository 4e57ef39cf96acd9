"""`evener serve --ray` over two hosts. Ray runs only there, where nothing has a route out."""

import contextlib
import secrets
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import httpx
import psutil
import pytest

from testbed.certificates import issue, tls_flags
from testbed.servers import EVENER, read_until, running, serve
from testbed.waiting import eventually
from tests.cluster.client import EXACT, PATIENCE_S, is_decoding, stages, streamed, undisturbed

pytestmark = pytest.mark.cluster

RAY = sys.executable, "-m", "ray.scripts.scripts"


@pytest.fixture(scope="module")
def head(hosts):
    """Ray's head on the first host and a node on the second, which claims a card it lacks."""
    a, b = hosts
    # Not under pytest's folder: the paths of Ray's sockets would be too long.
    with tempfile.TemporaryDirectory() as home, pytest.MonkeyPatch.context() as patch:
        # Without this file Ray looks for cloud metadata services, even with statistics off.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        for name, value in {
            "HOME": home,
            "RAY_TMPDIR": home,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(),
        }.items():
            patch.setenv(name, value)
        small = "--num-cpus=1", f"--object-store-memory={80 * 2**20}", "--disable-usage-stats"
        with contextlib.ExitStack() as stack:
            for host, *flags in (
                (a, "--head", "--port=6379", "--include-dashboard=false", "--num-gpus=0"),
                (b, f"--address={a.ip}:6379", "--num-gpus=1"),
            ):
                start = "start", "--block", f"--node-ip-address={host.ip}", *small, *flags
                command = host.command("env", "PYTHONUNBUFFERED=1", *RAY, *start)
                read_until(stack.enter_context(running(*command)), "Ray runtime started")
            yield f"{a.ip}:6379"


def workers(host):
    found = []
    for pid in host.pids():
        with contextlib.suppress(psutil.NoSuchProcess):
            if "evener_cli worker" in " ".join((process := psutil.Process(pid)).cmdline()):
                found.append(process)
    return found


def test_it_places_restarts_and_ends_the_workers(hosts, head, tiny, tmp_path):
    a, b = hosts
    tls = tls_flags("cluster", issue(tmp_path, a.ip, b.ip, "127.0.0.1"))
    flags = "--ray", head, "--cpu-workers", 2, *EXACT, *tls
    with (
        serve(tiny().path, *flags, command=a.command(*EVENER)) as served,
        httpx.Client(base_url=served.url, timeout=PATIENCE_S, trust_env=False) as http,
    ):
        (_,), (first,) = map(workers, hosts)
        assert first.parent().name().startswith("ray::")
        assert first.environ()["EVENER_CLUSTER_TOKEN"]
        assert f"--allow-model={tiny().path}" in first.cmdline()

        def kill():
            assert is_decoding(http)
            first.kill()

        assert streamed(http, kill) == undisturbed(http)
        eventually(lambda: stages(http) == 2, PATIENCE_S)
        (second,) = workers(b)
        assert second.pid != first.pid

        served.process.send_signal(signal.SIGKILL)
        eventually(lambda: not any(map(workers, hosts)), PATIENCE_S)


@pytest.mark.parametrize(
    ("port", "messages"),
    [
        (6379, ["--device is 'cuda:0'", "did not start"]),
        (6378, ["Cannot join the Ray cluster"]),
    ],
)
def test_a_missing_card_or_cluster_is_named(hosts, head, tiny, port, messages):
    a, _ = hosts
    command = a.command(*EVENER, "serve", tiny().path, "--port", 0, "--ray", f"{a.ip}:{port}")
    done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE_S)
    assert done.returncode == 1
    assert all(message in done.stderr for message in messages), done.stderr
    assert "Traceback" not in done.stderr
