"""Every door of a running `evener serve`, found from the protos and the app and not from a list."""

import base64
import dataclasses
import importlib
import json
import pkgutil
import re
from types import SimpleNamespace

import anthropic
import grpc
import httpx
import openai
import psutil
import pytest
from fastapi.routing import iter_route_contexts
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2
from typer.testing import CliRunner

import evener.v1
from evener.errors import InputError
from evener.planning.plan import PlanOptions
from evener.rpc.address import Address
from evener.rpc.auth import Credentials
from evener.rpc.transport import REQUEST_ID_KEY
from evener.v1 import gateway_pb2, gateway_pb2_grpc, worker_pb2, worker_pb2_grpc
from evener_cli.app import app
from evener_cli.flags.access import ClientFlags, ClusterFlags
from evener_cli.flags.serving import ServingFlags
from gateway.api.app import create_app
from gateway.engine.engine import Engine
from gateway.settings import Settings
from testbed.certificates import https_context, issue, tls_flags
from testbed.models.tiny import write_gguf
from testbed.servers import serve, services
from testbed.waiting import eventually

KEY, PROMPT = "key-of-the-clients", "rosebud"
MESSAGES = [{"role": "user", "content": PROMPT}]
ORIGINS = "http://localhost:3000", "https://chat.example.org"
UNAUTHENTICATED = grpc.StatusCode.UNAUTHENTICATED


def basic(password):
    return "Basic " + base64.b64encode(f"anyone:{password}".encode()).decode()


def bearer(secret):
    return [("authorization", f"Bearer {secret}")]


@pytest.fixture(scope="module")
def locked(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("locked")
    (model,) = write_gguf(tiny("llama"), folder / "tiny.gguf", "q8_0")
    flags = "--api-key", KEY, "--log-level", "debug", *(f"--allow-origin={o}" for o in ORIGINS)
    log = folder / "log"
    with log.open("w") as stderr, serve(model, *flags, stderr=stderr) as served:
        children = psutil.Process(served.process.pid).children()
        token = children[0].environ()["EVENER_CLUSTER_TOKEN"]
        listeners = {
            service: f"127.0.0.1:{connection.laddr.port}"
            for service in ("planner", "worker")
            for child in children
            for connection in child.net_connections()
            if service in child.cmdline() and connection.status == psutil.CONN_LISTEN
        }
        listeners["gateway"] = served.grpc
        yield SimpleNamespace(
            **vars(served),
            model=model,
            log=log,
            children=children,
            token=token,
            listeners=listeners,
        )


def every_route(model):
    nowhere = Address("127.0.0.1", 0)
    policy = ServingFlags().policy()
    engine = Engine(Settings(str(model), nowhere, (nowhere,), "none", PlanOptions(), policy))
    for route in iter_route_contexts(create_app(engine).routes):
        for method in route.methods or ["GET"]:
            yield method, re.sub(r"\{.*?\}", "x", route.path)


def every_method(service):
    modules = [
        importlib.import_module(f"evener.v1.{module.name}")
        for module in pkgutil.iter_modules(evener.v1.__path__)
        if module.name.endswith("_pb2")
    ]
    offered = {
        name.lower(): each
        for module in (*modules, reflection_pb2)
        for name, each in module.DESCRIPTOR.services_by_name.items()
    }
    assert offered.keys() == {"planner", "worker", "gateway", "serverreflection"}
    for each in (offered[service], offered["serverreflection"]):
        yield from (f"/{each.full_name}/{method.name}" for method in each.methods)


def outcome(channel, method, metadata):
    """A stream of one empty message fits every kind of method."""
    call = channel.stream_stream(method)(iter([b""]), metadata=metadata, timeout=60)
    try:
        next(call, None)
    except grpc.RpcError as error:
        return error.code()
    call.cancel()
    return grpc.StatusCode.OK


def test_every_route_but_the_health_checks_refuses_a_missing_or_wrong_key(locked):
    right = {"authorization": f"bearer {KEY}"}, {"x-api-key": KEY}, {"authorization": basic(KEY)}
    wrong = [{}, {"x-api-key": ""}, {"x-api-key": KEY[:-1]}, {"x-api-key": "é".encode()}]
    wrong += [
        {"authorization": each}
        for each in (
            KEY,
            "Bearer",
            f"Bearer {locked.token}",
            basic("no"),
            f"Basic {KEY}",
            "Basic =",
        )
    ]
    routes = set(every_route(locked.model))
    assert {("GET", "/"), ("GET", "/openapi.json"), ("POST", "/v1/completions")} < routes
    with httpx.Client(base_url=locked.url, timeout=60) as http:
        for method, path in routes | {("GET", "/no/such/route"), ("GET", "/health/x")}:
            for headers in wrong:
                reply = http.request(method, path, headers=headers)
                if path in ("/live", "/health", "/ready", "/v1/health"):
                    assert reply.status_code == 200
                else:
                    assert reply.status_code == 401, (method, path, headers)
                    assert reply.headers["www-authenticate"].startswith("Basic ")
            for headers in right:
                assert http.request(method, path, headers=headers).status_code != 401, path


@pytest.mark.parametrize("service", ["planner", "worker", "gateway"])
def test_every_rpc_but_the_health_check_refuses_a_missing_or_wrong_secret(locked, service):
    right, other = (KEY, locked.token) if service == "gateway" else (locked.token, KEY)
    wrong = [], bearer(""), bearer(right[:-1]), bearer(other), [("authorization", right)]
    with grpc.insecure_channel(locked.listeners[service]) as channel:
        for method in every_method(service):
            assert {outcome(channel, method, each) for each in wrong} == {UNAUTHENTICATED}, method
            admitted = outcome(channel, method, bearer(right))
            assert admitted not in (UNAUTHENTICATED, grpc.StatusCode.UNIMPLEMENTED), method
        assert (
            health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest()).status == 1
        )
    assert CliRunner().invoke(app, ["health", locked.listeners[service]]).output == (
        f"The {service} at {locked.listeners[service]} is ready.\n"
    )


def test_the_official_clients_present_the_key_each_in_its_way(locked):
    ask = {"model": "tiny", "messages": MESSAGES, "max_tokens": 2}
    client = openai.OpenAI(base_url=f"{locked.url}/v1", api_key=KEY)
    assert client.chat.completions.create(**ask).usage.completion_tokens
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="wrong").chat.completions.create(**ask)
    client = anthropic.Anthropic(base_url=locked.url, api_key=KEY)
    assert client.messages.create(**ask).usage.output_tokens
    with pytest.raises(anthropic.AuthenticationError):
        client.with_options(api_key="wrong").messages.create(**ask)


def test_only_the_named_origins_reach_the_gateway(locked):
    for origin, status in (*((each, 200) for each in ORIGINS), ("http://localhost:3001", 403)):
        headers = {"origin": origin, "x-api-key": KEY}
        assert httpx.get(f"{locked.url}/v1/models", headers=headers).status_code == status


def test_its_workers_load_no_other_model(locked, tiny):
    spec = worker_pb2.StageSpec(
        model=str(tiny().path), quantize="none", kv="f16", end_layer=1, slots=1, context=8, chunk=8
    )
    with (
        grpc.insecure_channel(locked.listeners["worker"]) as channel,
        pytest.raises(grpc.RpcError, match="--allow-model"),
    ):
        next(worker_pb2_grpc.WorkerStub(channel).RunStage(spec, metadata=bearer(locked.token)))


def test_secrets_and_prompts_stay_out_of_debug_logs_and_childrens_arguments(locked):
    with httpx.Client(base_url=locked.url, headers={"x-api-key": KEY}, timeout=60) as http:
        for path in ("/v1/completions", "/v1/chat/completions", "/v1/messages", "/v1/plan"):
            for body in (
                {"prompt": PROMPT, "messages": MESSAGES, "max_tokens": 2, "stop": PROMPT},
                {"prompt": PROMPT * 2000, "messages": MESSAGES * 2000, "max_tokens": 2},
                {"prompt": {PROMPT: 1}, "messages": [{"role": PROMPT}], "temperature": PROMPT},
            ):
                http.post(f"{path}?{PROMPT}", json=body)
                http.post(path, content=json.dumps(body)[:-1])
                http.post(path, json=body, headers={"x-api-key": PROMPT})
        with grpc.insecure_channel(locked.grpc) as channel:
            request = gateway_pb2.GenerateRequest(text=PROMPT, max_tokens=2)
            metadata = [*bearer(KEY), (REQUEST_ID_KEY, "the-last")]
            list(gateway_pb2_grpc.GatewayStub(channel).Generate(request, metadata=metadata))
        shown = http.get("/v1/status").text + http.get("/metrics").text + locked.greeting
    eventually(lambda: "the-last" in locked.log.read_text())
    shown += locked.log.read_text() + str([child.cmdline() for child in locked.children])
    assert '"level": "debug"' in shown
    for secret in (KEY, basic(KEY), locked.token, PROMPT):
        assert secret not in shown


def test_every_listener_can_ask_for_a_certificate(tiny, tmp_path):
    cluster, clients = issue(tmp_path / "a", "127.0.0.1"), issue(tmp_path / "b", "127.0.0.1")
    inside = tls_flags("cluster", cluster)
    with (
        services(("worker", *inside), ("worker", *inside)) as workers,
        serve(
            tiny().path, "--workers", ",".join(workers), *inside, *tls_flags("tls", clients)
        ) as served,
    ):
        assert "Running plan 1" in served.greeting
        url, body = f"{served.url}/v1/completions", {"prompt": "a", "max_tokens": 1}
        assert httpx.post(url, json=body, verify=https_context(clients)).status_code == 200
        pems = (path.read_bytes() for path in (clients.ca, clients.key, clients.cert))
        with grpc.secure_channel(served.grpc, grpc.ssl_channel_credentials(*pems)) as channel:
            request = gateway_pb2.GenerateRequest(text="a", max_tokens=1)
            assert list(gateway_pb2_grpc.GatewayStub(channel).Generate(request))

        anonymous, of_the_cluster = (
            Credentials(ca=clients.ca),
            dataclasses.replace(cluster, ca=clients.ca),
        )
        for stranger in (anonymous, of_the_cluster):
            with pytest.raises(httpx.TransportError):
                httpx.post(url, json=body, verify=https_context(stranger))
        with pytest.raises(httpx.TransportError):
            httpx.post(url.replace("https", "http"), json=body)
        for address, ca in ((served.grpc, clients.ca), (workers[0], cluster.ca)):
            refused = CliRunner().invoke(app, ["health", address, f"--cluster-ca={ca}"])
            assert "is unavailable" in str(refused.exception)
        assert CliRunner().invoke(app, ["health", workers[0], *inside]).exit_code == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("planner --listen 0.0.0.0:0", "--cluster-token.*--insecure"),
        ("worker --listen [::]:0 --allow-model a/b", "--cluster-token.*--insecure"),
        ("worker --listen 0.0.0.0:0 --cluster-token t", "--allow-model"),
        ("gateway a/b --workers 127.0.0.1:1 --listen 0.0.0.0:0 --cluster-token t", "--api-key"),
        ("serve a/b --api-key pässword", "--api-key must be printable ASCII"),
        ("serve a/b --tls-cert {cert}", "--tls-key go together"),
        ("serve a/b --tls-ca {ca}", "needs --tls-cert"),
        ("serve a/b --port 0 --cluster-ca {ca}", "needs --cluster-cert"),
        ("planner --cluster-cert {ca} --cluster-key {key}", "its own key"),
        ("planner --cluster-cert {cert} --cluster-key {key}.gone", "No such file"),
        (
            "planner --cluster-cert {cert} --cluster-key {key} --cluster-ca {key}",
            "PEM certificates",
        ),
    ],
)
def test_unsafe_or_broken_access_flags_are_refused(arguments, message, tmp_path):
    files = vars(issue(tmp_path, "localhost"))
    result = CliRunner().invoke(app, arguments.format(**files).split())
    assert isinstance(result.exception, InputError)
    assert re.search(message, str(result.exception))
    assert "pässword" not in str(result.exception)


def test_a_secret_mutual_tls_or_the_explicit_flag_allows_listening_beyond_loopback(tmp_path):
    files, everywhere = issue(tmp_path, "localhost"), "0.0.0.0:1"
    for group, secret, prefix in (
        (ClientFlags, "api_key", "tls"),
        (ClusterFlags, "cluster_token", "cluster"),
    ):
        one_way = {f"{prefix}_cert": files.cert, f"{prefix}_key": files.key}
        assert group().listen_address(everywhere, insecure=True)
        for enough in ({secret: "s"}, one_way | {f"{prefix}_ca": files.ca}):
            assert group(**enough).listen_address(everywhere, insecure=False)
        for too_little in ({secret: ""}, one_way):
            with pytest.raises(InputError, match="--insecure"):
                group(**too_little).listen_address(everywhere, insecure=False)
