"""The official clients, checking every reply against their own types, over a scripted worker."""

import contextlib
import functools
from unittest import mock

import anthropic
import httpx
import openai
import pytest
from anyio.from_thread import start_blocking_portal

from evener.planning.model_shape import EncoderShape
from evener.rpc.auth import Credentials
from testbed.fakes.dialects import DIALECTS
from testbed.fakes.scripted import scripted_gateway

KEY = "a-key-for-the-tests"
SEEING_HISTORY_BYTES = 2**19


@pytest.fixture(scope="module")
def stack(own_environment):
    """Gateways and clients last for a module, since each takes a while to make."""
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture(scope="module")
def workers(tmp_path_factory, stack):
    """A function from a dialect to the worker behind a gateway for it."""
    portal = stack.enter_context(start_blocking_portal())

    @functools.cache
    def get(dialect, **options):
        model = dialect.write(tmp_path_factory.mktemp("scripted") / "model", top_k=20)
        gateway = scripted_gateway(model, dialect.tokenizer(), clients=Credentials(KEY), **options)
        return stack.enter_context(portal.wrap_async_context_manager(gateway))

    return get


@pytest.fixture(scope="module")
def seeing(tmp_path_factory, stack):
    """The worker behind a gateway whose model has a scripted vision encoder."""
    portal = stack.enter_context(start_blocking_portal())
    dialect = DIALECTS["qwen-json"]
    model = dialect.write(tmp_path_factory.mktemp("seeing") / "model")
    gateway = scripted_gateway(model, dialect.tokenizer(), clients=Credentials(KEY))
    encoder = EncoderShape(weight_bytes=1, buffer_bytes=1, max_tokens=256, min_chunk=0)
    with (
        mock.patch("gateway.settings.encoder_shape", return_value=encoder),
        mock.patch("gateway.engine.engine.MAX_HISTORY_BYTES", SEEING_HISTORY_BYTES),
    ):
        worker = stack.enter_context(portal.wrap_async_context_manager(gateway))
    worker.say("Hi.")
    return worker


@pytest.fixture(scope="module")
def connect(stack):
    options = {"api_key": KEY, "max_retries": 0, "_strict_response_validation": True}
    return functools.cache(lambda kind, url: stack.enter_context(kind(base_url=url, **options)))


@pytest.fixture
def dialect(request):
    """Qwen's JSON, unless the test is marked `every_dialect`."""
    return DIALECTS[getattr(request, "param", "qwen-json")]


@pytest.fixture
def worker(workers, dialect):
    worker = workers(dialect)
    worker.say(dialect.reply("Hi."))
    yield worker
    worker.may_go.set()


@pytest.fixture
def client(connect, worker):
    return connect(openai.OpenAI, f"{worker.url}/v1")


@pytest.fixture
def claude(connect, worker):
    return connect(anthropic.Anthropic, worker.url)


@pytest.fixture
def http(worker):
    with httpx.Client(base_url=worker.url, headers={"x-api-key": KEY}, timeout=60) as http:
        yield http
