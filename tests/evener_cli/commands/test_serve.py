"""`evener serve` and the lone services, as a user runs them."""

import contextlib
import re
import shutil
import signal
import socket
import subprocess

import httpx
import psutil
import pytest

from evener.checkpoint import open_checkpoint
from testbed.models.tiny import byte_tokenizer, write_gguf
from testbed.servers import EVENER, serve, services
from testbed.waiting import eventually


def refusal(*arguments):
    done = subprocess.run(
        [*EVENER, *map(str, arguments)], capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 1
    assert len(done.stderr.splitlines()) == 1, done.stderr
    return done.stderr


def is_gone(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


@pytest.mark.parametrize(
    "model", ["ibm-granite/granite-3.1-1b-a400m-instrct", "granite", "no/such.gguf"]
)
def test_a_mistyped_model_gets_one_message(model):
    assert model in refusal("serve", model, "--port", 0)


def test_an_unsupported_family_gets_one_message(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    assert "'gpt2'" in refusal("serve", tmp_path, "--port", 0)


def test_a_truncated_file_gets_one_message(tiny, tmp_path):
    (file,) = write_gguf(tiny(), tmp_path / "tiny.gguf")
    folder = shutil.copytree(tiny().path, tmp_path / "folder")
    for model, path in ((file, file), (folder, folder / "model.safetensors")):
        path.write_bytes(path.read_bytes()[:100_000])
        assert f"{path} is truncated" in refusal("serve", model, "--port", 0)


def test_a_busy_port_gets_one_message(tiny):
    with socket.create_server(("127.0.0.1", 0)) as holder:
        port = holder.getsockname()[1]
        for command in (
            ("serve", tiny().path, "--port", port),
            ("serve", tiny().path, "--port", 0, "--grpc-port", port),
            ("planner", "--listen", f"127.0.0.1:{port}"),
        ):
            assert f"{port}: address already in use" in refusal(*command)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--layer-split", "30,10"], "must rise"),
        (["--layer-split", 4], "past the model's last layer"),
        (["--layer-split", 2, "--cpu-workers", 3], "2 stages for 3 devices"),
        (["--cpu-workers", 5], "from 1 to 4"),
        (["--context", 10**6], "trained on 8192"),
        (["--split-piece", "big"], "--split-piece"),
        (["--batch-groups", 0], "--batch-groups"),
        (["--host", "0.0.0.0"], "--api-key"),
        (["--devices", "cpu7"], "cpu7"),
    ],
)
def test_a_bad_flag_gets_one_message(tiny, flags, message):
    open_checkpoint(str(tiny().path), "q4_k")  # so that no progress bar is printed
    assert message in refusal("serve", tiny().path, "--port", 0, *flags)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_no_child_outlives_the_command(tiny, number):
    with serve(tiny().path, "--sample") as served:
        for shown in ("Predicted speeds", "Running plan 1: cpu", "tok/s, then", "curl http://127"):
            assert shown in served.greeting
        children = psutil.Process(served.process.pid).children(recursive=True)
        assert len(children) == 4
        served.process.send_signal(number)
        assert served.process.wait(30) == (0 if number == signal.SIGINT else -number)
        eventually(lambda: all(map(is_gone, children)))


def test_a_config_file_reaches_each_service_and_redirected_output_shows_progress(tiny, tmp_path):
    (template := tmp_path / "thinks.jinja").write_text("{{ messages[0].content }}<think>")
    (config := tmp_path / "evener.yaml").write_text(
        "cpu-workers: 1\nthreads: 3\ncontext: 1k\nspec: 3\nalias: mine\nlog-level: info\n"
        f"max-tokens: 40\nreasoning-budget: 20\nchat-template-file: {template}\n"
    )
    with (
        (log := tmp_path / "log").open("w") as stderr,
        serve(tiny().path, "--config", config, stderr=stderr) as served,
    ):
        assert re.search(r"^\d+:\d\d .*loading the stages", served.greeting, re.MULTILINE)
        assert "3 threads" in served.greeting and "1,024 tokens" in served.greeting
        # The stages decode ahead on their own, with drafts, and must still stop at the budget.
        only_x = {byte_tokenizer().token_to_id("x"): 100}
        body = {"messages": [{"role": "user", "content": "A secret"}], "logit_bias": only_x}
        reply = httpx.post(f"{served.url}/v1/chat/completions", json=body).json()
        message = reply["choices"][0]["message"]
        assert (reply["model"], message["reasoning_content"]) == ("mine", "x" * 20)
        assert message["content"] == "x" * (20 - len("\n</think>\n\n"))
    (line,) = (line for line in log.read_text().splitlines() if "/completions" in line)
    assert "request finished" in line and "secret" not in log.read_text()


def test_a_worker_refuses_a_model_that_it_is_not_allowed(tiny):
    with services(("planner",), ("worker", "--allow-model", "org/other")) as (planner, worker):
        peers = "--planner", planner, "--workers", worker, "--listen", "127.0.0.1:0"
        assert "--allow-model" in refusal("gateway", tiny().path, *peers, "--log-level", "error")
