"""The Compose files, as `docker-compose` reads them. No engine is needed, and no image is built."""

import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from testbed.servers import free_port, read_until, running
from testbed.waiting import eventually

pytestmark = pytest.mark.programs

DOCKER = Path(__file__).parents[2] / "docker"
DOCKERFILE = (DOCKER / "Dockerfile").read_text()
ENTRYPOINT = json.loads(re.search(r"^ENTRYPOINT (.*)", DOCKERFILE, re.MULTILINE)[1])
CPU, GPU = ["compose.yaml"], ["compose.yaml", "compose.gpu.yaml"]


@pytest.fixture
def resolve(tmp_path):
    def services(files, **settings):
        folder = tmp_path / "docker"
        shutil.copytree(DOCKER, folder, ignore=shutil.ignore_patterns(".env"))
        if settings:
            (folder / ".env").write_text("".join(f"{k}={v}\n" for k, v in settings.items()))
        chosen = (f"--file={folder / name}" for name in files)
        command = "docker-compose", *chosen, "config", "--format=json"
        environment = {"PATH": os.environ["PATH"], "HOME": str(tmp_path)}
        done = subprocess.run(command, capture_output=True, text=True, env=environment)
        assert (done.returncode, done.stderr) == (0, "")
        return json.loads(done.stdout)["services"]

    return services


def stage(name):
    return DOCKERFILE.partition(f" AS {name}\n")[2].partition("FROM ")[0]


def contained(service, cache):
    """A container's whole environment, with this installation standing in for the image."""
    image = {"PATH": str(Path(sys.executable).parent), "XDG_CACHE_HOME": str(cache)}
    return image | {name: text for name, text in service["environment"].items() if text is not None}


@pytest.mark.parametrize("files", [CPU, GPU], ids=["cpu", "gpu"])
def test_both_variants_are_accepted_and_publish_only_the_gateway(resolve, files):
    services = resolve(files, CUDA_ARCHS="86,120")
    assert services.keys() == {"planner", "worker0", "worker1", "gateway"}
    published = [
        (name, port["host_ip"], port["target"])
        for name, service in services.items()
        for port in service.get("ports", ())
    ]
    assert published == [("gateway", "127.0.0.1", 8080)]
    for name, service in services.items():
        on_card = files == GPU and name.startswith("worker")
        target = service["build"]["target"]
        assert target == ("cuda" if on_card else "cpu")
        assert "USER 1000" in stage(target)
        assert service["restart"] == "unless-stopped"
        if on_card:
            (card,) = service["deploy"]["resources"]["reservations"]["devices"]
            assert card["device_ids"] == [name.removeprefix("worker")]
            assert service["environment"]["EVENER_DEVICE"] == "cuda:0"
            assert service["build"]["args"]["CUDA_ARCHS"] == "86,120"


def test_the_vulkan_variant_gives_each_worker_its_own_card_and_the_right_to_open_it(resolve):
    services = resolve(["compose.yaml", "compose.vulkan.yaml"], RENDER_GID=105, GPU1=2)
    workers = services["worker0"], services["worker1"]
    assert [each["environment"]["EVENER_DEVICE"] for each in workers] == ["vulkan:0", "vulkan:2"]
    for worker in workers:
        assert (worker["build"]["target"], worker["group_add"]) == ("vulkan", ["105"])
        assert "/dev/dri" in json.dumps(worker["devices"])
    assert "USER 1000" in stage("vulkan")


def test_without_its_secret_no_service_starts(resolve, tmp_path):
    for name, service in resolve(CPU).items():
        command, environment = ENTRYPOINT + service["command"], contained(service, tmp_path)
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60)
        assert ("EVENER_API_KEY" if name == "gateway" else "EVENER_CLUSTER_TOKEN") in done.stderr
        assert done.returncode == 1


def on_this_host(services):
    """Containers have an address each, and these share one: each port moves to a free one."""
    ports = {}

    def moved(owner, text):
        def replace(found):
            host = found["host"] or ""
            is_peer = host[:-1] in services
            port = ports.setdefault((host[:-1] if is_peer else owner, found["port"]), free_port())
            return f"{'127.0.0.1:' if is_peer else host}{port}"

        return re.sub(r'(?<=[",])(?P<host>[\w.]+:)?(?P<port>8080|5005\d)(?=[",])', replace, text)

    return {name: json.loads(moved(name, json.dumps(s))) for name, s in services.items()}, ports


def test_the_services_serve_from_their_own_commands_and_pass_their_health_checks(
    resolve, tiny, tmp_path
):
    settings = {"EVENER_API_KEY": "key", "EVENER_CLUSTER_TOKEN": "token", "EVENER_THREADS": 1}
    services, ports = on_this_host(
        resolve(CPU, **settings, EVENER_MODEL=tiny().path, EVENER_SLOTS=3)
    )

    def is_healthy(name):
        kind, *command = services[name]["healthcheck"]["test"]
        assert kind == "CMD"
        environment = contained(services[name], tmp_path)
        return subprocess.run(command, env=environment, capture_output=True).returncode == 0

    url = f"http://127.0.0.1:{ports['gateway', '8080']}"
    with contextlib.ExitStack() as stack:
        http = stack.enter_context(httpx.Client(base_url=url, timeout=60, trust_env=False))
        for name in ("gateway", "worker1", "worker0", "planner"):
            assert not is_healthy(name)
            assert not is_healthy("gateway")
            command, environment = services[name]["command"], contained(services[name], tmp_path)
            process = stack.enter_context(running(*ENTRYPOINT, *command, environment=environment))
            read_until(process, "listening on")
        eventually(lambda: all(map(is_healthy, services)), 180)

        body = {"prompt": "abc", "max_tokens": 3, "ignore_eos": True}
        assert http.post("/v1/completions", json=body).status_code == 401
        http.headers["authorization"] = "Bearer key"
        assert http.post("/v1/completions", json=body).json()["usage"]["completion_tokens"] == 3
        status = http.get("/v1/status").json()
        assert (len(status["stages"]), len(status["slots"])) == (2, 3)
