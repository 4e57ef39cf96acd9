"""The project, installed in clean environments away from the checkout."""

import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from testbed.servers import serve

pytestmark = pytest.mark.packaging

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(("source", "pinned"), [("wheel", ""), ("git", "torch==")])
def test_an_installed_copy_plans_and_serves(tiny, tmp_path, monkeypatch, source, pinned):
    """The wheel gets every tested version. The git install gets the newest, but for torch."""
    monkeypatch.chdir(tmp_path)
    target = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        subprocess.run([sys.executable, "-m", "build", "--outdir", "dist", ROOT], check=True)
        (target,) = tmp_path.glob("dist/*.whl")
    subprocess.run([sys.executable, "-m", "venv", "env"], check=True)
    pins = (ROOT / "constraints.txt").read_text().splitlines()
    Path("pins.txt").write_text("\n".join(pin for pin in pins if pin.startswith(pinned)))
    subprocess.run(["env/bin/pip", "install", "-c", "pins.txt", target], check=True)

    inventory = "hosts: [{devices: [{id: a, name: RTX 3090}, {id: b, name: RTX 4090}]}]"
    plan = ["env/bin/evener", "plan", "qwen3.8-flash-next:IQ3_S", "--inventory", "-"]
    subprocess.run(plan, input=inventory, text=True, check=True)
    with serve(tiny().path, command=["env/bin/evener"]) as served:
        body = {"prompt": "abc", "max_tokens": 3, "ignore_eos": True}
        reply = httpx.post(f"{served.url}/v1/completions", json=body).json()
        dashboard = ROOT / "gateway/monitoring/dashboard"
        for file in dashboard.rglob("*.*"):
            url = f"{served.url}/dashboard/{file.relative_to(dashboard)}"
            assert httpx.get(url).content == file.read_bytes()
    assert reply["usage"]["completion_tokens"] == 3
