"""Two hosts with mutual TLS at every listener, and a link that is cut and healed."""

import contextlib

import httpx
import pytest
import trustme

from testbed.certificates import https_context, issue, tls_flags
from testbed.servers import EVENER, read_until, running
from testbed.waiting import eventually
from tests.cluster.client import EXACT, PATIENCE_S, is_decoding, stages, streamed, undisturbed

pytestmark = pytest.mark.cluster


@pytest.fixture(scope="module")
def http(hosts, tiny, tmp_path_factory):
    """The gateway starts first. Each host has its own certificate, and the clients another."""
    (a, b), folder, authority = hosts, tmp_path_factory.mktemp("tls"), trustme.CA()
    own = {h: issue(folder / h.name, h.ip, authority=authority) for h in hosts}
    clients = issue(folder / "clients", a.ip)
    worker = "--allow-model", tiny().path, "--threads", 1
    peers = "--planner", f"{a.ip}:50050", "--workers", f"{a.ip}:50051,{b.ip}:50051"
    with contextlib.ExitStack() as stack:
        for host, service, port, *flags in (
            (a, "gateway", 8080, tiny().path, *peers, *EXACT, *tls_flags("tls", clients)),
            (b, "worker", 50051, *worker),
            (a, "worker", 50051, *worker),
            (a, "planner", 50050),
        ):
            flags += "--listen", f"0.0.0.0:{port}", *tls_flags("cluster", own[host])
            process = stack.enter_context(running(*host.command(*EVENER, service, *flags)))
            read_until(process, "listening on")
        url, tls = f"https://{a.ip}:8080", https_context(clients)
        with httpx.Client(base_url=url, verify=tls, timeout=PATIENCE_S, trust_env=False) as http:
            eventually(lambda: stages(http) == 2, PATIENCE_S)
            yield http


def test_a_stream_outlasts_a_cut_that_heals(hosts, http):
    def cut_until_noticed():
        hosts[1].set_link("down")
        assert is_decoding(http)
        eventually(lambda: stages(http) != 2, 15)
        hosts[1].set_link("up")

    assert streamed(http, cut_until_noticed) == undisturbed(http)
    eventually(lambda: stages(http) == 2, PATIENCE_S)


def test_a_stream_ends_on_the_survivor_and_the_healed_host_is_taken_back(hosts, http):
    expected = undisturbed(http)
    assert streamed(http, lambda: hosts[1].set_link("down")) == expected
    assert stages(http) == 1
    hosts[1].set_link("up")
    eventually(lambda: stages(http) == 2, PATIENCE_S)
    assert undisturbed(http) == expected
