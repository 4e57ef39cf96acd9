"""Apps from their makers' packages, in front of a real gateway whose worker has set replies."""

import os
import socketserver
import threading

import pytest
from anyio.from_thread import start_blocking_portal

from evener.rpc.auth import Credentials
from testbed.documented import KEY
from testbed.fakes.dialects import QWEN_JSON
from testbed.fakes.scripted import scripted_gateway


@pytest.fixture
def worker(tmp_path):
    model, tokenizer = QWEN_JSON.write(tmp_path / "model"), QWEN_JSON.tokenizer()
    gateway = scripted_gateway(model, tokenizer, context=131072, clients=Credentials(KEY))
    with start_blocking_portal() as portal, portal.wrap_async_context_manager(gateway) as worker:
        yield worker


@pytest.fixture
def environment(tmp_path):
    """An empty home, and a proxy that forwards nothing and fails the test if it is called."""
    asked = []

    class Refuse(socketserver.StreamRequestHandler):
        def handle(self):
            asked.append(self.rfile.readline())

    with socketserver.TCPServer(("127.0.0.1", 0), Refuse) as proxy:
        threading.Thread(target=proxy.serve_forever).start()
        url = f"http://127.0.0.1:{proxy.server_address[1]}"
        proxies = {"http_proxy": url, "https_proxy": url, "no_proxy": "127.0.0.1"}
        yield {"PATH": os.environ["PATH"], "HOME": str(tmp_path), **proxies}
        proxy.shutdown()
    assert not asked
