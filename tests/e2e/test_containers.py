"""Builds the real Dockerfile, and runs the real Compose file, on Docker or Podman.

`ENGINE` names which. `BASE_IMAGE`, `TORCH_INDEX_URL` and `CUDA_ARCHS` are the Dockerfile's, and
`PREBUILT` is a folder of modules that spares their builds.
"""

import contextlib
import json
import os
import re
import shutil
import subprocess
import uuid
from pathlib import Path

import httpx
import pytest

from testbed.models.tiny import byte_tokenizer
from testbed.servers import free_port, running
from testbed.waiting import eventually

pytestmark = pytest.mark.containers

ROOT = Path(__file__).parents[2]
ENGINE = os.environ.get("ENGINE", "docker")
CUDA_ARCHS = os.environ.get("CUDA_ARCHS", "61")
SERVICES = "planner", "worker0", "worker1", "gateway"
PROMPT = "Once upon"
START_S = 1800  # on lavapipe, the self-test and the probe first compile their shaders
EXACT = {"EVENER_QUANTIZE": "none", "EVENER_KV": "f32", "EVENER_API_KEY": "key"}
LOAD_CUDA = """
import glob
from evener.ggml import lib
(library,) = glob.glob("/opt/backends/*/cuda-*/libggml-cuda.so")
print(lib.backend_reg_name(lib.backend_load(library.encode())).decode())
"""


def output(*command, environment=None):
    return subprocess.check_output(list(map(str, command)), env=environment, text=True).strip()


def image(target):
    """Build a target, print its size, and return its name."""
    name = f"evener-test:{target}"
    flags = ["--target", target, "--tag", name, "--build-arg", f"CUDA_ARCHS={CUDA_ARCHS}"]
    for argument in os.environ.keys() & {"BASE_IMAGE", "TORCH_INDEX_URL"}:
        flags += "--build-arg", f"{argument}={os.environ[argument]}"
    if prebuilt := os.environ.get("PREBUILT"):
        flags += "--build-context", f"prebuilt={prebuilt}"
    command = ENGINE, "build", "--network=host", "--file=docker/Dockerfile", *flags, "."
    subprocess.run(command, cwd=ROOT, check=True)
    size = int(output(ENGINE, "image", "inspect", "--format={{.Size}}", name))
    print(f"The {target} image takes {size / 1e9:.2f} GB.")
    return name


@pytest.fixture(scope="module")
def models(tiny, tmp_path_factory):
    """A folder with one model, which the containers' user can read."""
    folder = tmp_path_factory.mktemp("models")
    shutil.copytree(tiny().path, folder / "tiny")
    output("chmod", "-R", "a+rX", folder)
    return folder


@pytest.fixture
def http():
    url = f"http://127.0.0.1:{free_port()}"
    headers = {"authorization": "Bearer key"}
    with httpx.Client(base_url=url, headers=headers, timeout=START_S, trust_env=False) as client:
        yield client


@pytest.fixture
def compose(models, http, tmp_path):
    """A function that runs Compose on a project of its own, which is removed afterwards."""
    shutil.copytree(ROOT / "docker", tmp_path / "docker", ignore=shutil.ignore_patterns(".env"))
    settings = EXACT | {
        "EVENER_CLUSTER_TOKEN": "token",
        "EVENER_MODEL": "/models/tiny",
        "EVENER_REJOIN_S": 10,
        "MODEL_DIR": models,
        "PUBLISH": http.base_url.netloc.decode(),
    }
    (tmp_path / "docker/.env").write_text("".join(f"{k}={v}\n" for k, v in settings.items()))
    project = f"evener-test-{uuid.uuid4().hex[:8]}"
    environment = dict(os.environ)

    def run(*arguments):
        flags = "--project-name", project, "--file", tmp_path / "docker/compose.yaml"
        return output("docker-compose", *flags, *arguments, environment=environment)

    with contextlib.ExitStack() as stack:
        cpu = image("cpu")
        for service in SERVICES:  # Compose looks for these names
            output(ENGINE, "tag", cpu, f"{project}-{service}")
            stack.callback(output, ENGINE, "rmi", f"{project}-{service}")
        if ENGINE == "podman":
            socket = tmp_path / "api"
            environment["DOCKER_HOST"] = f"unix://{socket}"
            stack.enter_context(running(ENGINE, "system", "service", "-t0", f"unix://{socket}"))
            eventually(socket.exists)
        stack.callback(run, "down", "--volumes")
        stack.callback(lambda: print(run("logs", "--tail=20")))
        yield run


def wait_until_ready(http):
    def is_ready():
        with contextlib.suppress(httpx.TransportError):
            return http.get("/ready").is_success

    eventually(is_ready, START_S)


def greedy(count):
    return {"prompt": PROMPT, "max_tokens": count, "temperature": 0, "ignore_eos": True}


def assert_answers_as_transformers(http, tiny):
    tokenizer = byte_tokenizer()
    expected = tiny().greedy(tokenizer.encode(PROMPT).ids, 16)
    reply = http.post("/v1/completions", json=greedy(16)).raise_for_status().json()
    assert reply["choices"][0]["text"] == tokenizer.decode(expected)


def stream(http, body, after_first_piece=lambda: None):
    """Return the text, and why it ended."""
    choices = []
    with http.stream("POST", "/v1/completions", json=body | {"stream": True}) as reply:
        for line in reply.raise_for_status().iter_lines():
            if line.startswith("data: {"):
                choices += json.loads(line.removeprefix("data: "))["choices"]
                if len(choices) == 1:
                    after_first_piece()
    return "".join(choice["text"] for choice in choices), choices[-1]["finish_reason"]


def test_compose_serves_outlives_a_worker_and_keeps_its_cache(compose, http, tiny):
    def stages():
        return len(http.get("/v1/status").json()["stages"])

    def cached_weights():
        script = "stat -c '%n %i %y' /cache/evener/*.gguf"
        return compose("exec", "-T", "worker0", "sh", "-c", script)

    def kill_worker():
        output(ENGINE, "kill", worker)
        eventually(lambda: http.get("/ready").status_code == 503)

    compose("up", "--detach", "--no-build")
    wait_until_ready(http)
    assert stages() == 2
    assert_answers_as_transformers(http, tiny)
    assert http.get("/v1/models", headers={"authorization": ""}).status_code == 401
    for name, service in json.loads(compose("config", "--format=json"))["services"].items():
        compose("exec", "-T", name, *service["healthcheck"]["test"][1:])

    worker = compose("ps", "--quiet", "worker1")
    interrupted = stream(http, greedy(1000), kill_worker)
    assert stages() == 1  # so the reply outlasted the wait for the worker, and the new plan
    assert interrupted == (stream(http, greedy(1000))[0], "length")

    weights = cached_weights()
    compose("down")
    compose("up", "--detach", "--no-build")
    wait_until_ready(http)
    assert stages() == 2
    assert_answers_as_transformers(http, tiny)
    assert cached_weights() == weights


def test_the_vulkan_image_serves_on_lavapipe_as_one_container(models, http, tiny):
    settings = EXACT | {"GGML_VK_VISIBLE_DEVICES": "0"}
    container = output(
        *(ENGINE, "run", "--detach", "--init", "--volume", f"{models}:/models:ro"),
        *("--publish", f"{http.base_url.netloc.decode()}:8080"),
        *(f"--env={name}={value}" for name, value in settings.items()),
        *(image("vulkan"), "serve", "/models/tiny", "--host", "0.0.0.0"),
    )
    try:
        wait_until_ready(http)
        assert [stage["device"] for stage in http.get("/v1/status").json()["stages"]] == ["gpu0"]
        assert_answers_as_transformers(http, tiny)
    finally:
        subprocess.run([ENGINE, "logs", container])
        output(ENGINE, "rm", "--force", container)


def test_the_cuda_image_loads_its_module(tmp_path):
    run = ENGINE, "run", "--rm", "--network=none"
    name = image("cuda")
    # NVIDIA's container toolkit would mount a driver. This one has only the module's names for it.
    library = tmp_path / "module.so"
    with library.open("wb") as file:
        script = "cat /opt/backends/*/cuda-*/libggml-cuda.so"
        subprocess.run([*run, "--entrypoint=sh", name, "-c", script], stdout=file, check=True)
    needed = re.findall(r" U (cu[A-Z]\w*)", output("nm", "--dynamic", library))
    (tmp_path / "driver.c").write_text("".join(f"int {x}() {{ return 100; }}\n" for x in needed))
    output("cc", "-shared", "-fPIC", "-o", tmp_path / "libcuda.so.1", tmp_path / "driver.c")
    driver = f"--volume={tmp_path}/libcuda.so.1:/usr/lib/libcuda.so.1:ro"
    loaded = output(*run, driver, "--entrypoint=python", name, "-c", LOAD_CUDA)
    assert loaded.splitlines()[-1] == "CUDA"
