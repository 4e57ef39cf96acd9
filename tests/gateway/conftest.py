import httpx
import openai
import pytest

from testbed.servers import serve


@pytest.fixture(scope="package")
def served(tiny):
    """A tiny model in f32, on two workers, all in processes of their own."""
    exact = "--quantize", "none", "--kv", "f32"
    with serve(tiny().path, *exact, "--slots", 2, "--max-queue", 2, "--chunk", 64) as server:
        yield server


@pytest.fixture
def client(served):
    with openai.OpenAI(base_url=f"{served.url}/v1", api_key="unused", max_retries=0) as client:
        yield client


@pytest.fixture
def http(served):
    with httpx.Client(base_url=served.url, timeout=60) as http:
        yield http
