"""Records what a release offers to programs, and a sample of each format that it stores.

In the release's checkout, put an inventory.yaml that uses every field in a new folder beside this
file, and run `python -m tests.promises.record FOLDER`.
"""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import evener.v1
from evener.checkpoint import read_shape
from evener_cli.app import app
from gateway.cluster.profiles import ProfileStore
from testbed.models.tiny import make_tiny, write_gguf
from testbed.servers import EVENER, serve
from tests.promises import samples, surface
from worker_svc.hardware import modules

CHECKOUT = Path(__file__).resolve().parents[2]
CACHE = Path("cache")
_SMALL = {
    "num_hidden_layers": 2,
    "hidden_size": 32,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "num_experts_per_tok": 2,
}


def record_surface(folder, model):
    with serve(model, *samples.SERVE_FLAGS) as served:
        lines = surface.flags(app) | surface.served(served.url)
        reply = surface.fetch(f"{served.url}/v1/completions", surface.REQUESTS["/v1/completions"])
    (folder / "surface.txt").write_text("".join(f"{line}\n" for line in sorted(lines)))
    _write_json(folder / "completion.json", json.loads(reply)["choices"][0])
    shutil.copy(next(CACHE.glob("*.gguf")), folder / "small-q8_0.gguf")
    shutil.copy(CHECKOUT / "examples" / "evener.yaml", folder)


def record_protos(folder):
    (folder / "protos.binpb").write_bytes(surface.descriptors().SerializeToString())
    stubs = folder / "stubs" / "evener" / "v1"
    stubs.mkdir(parents=True)
    for name in surface.PUBLIC_PROTOS:
        for stub in Path(evener.v1.__path__[0]).glob(f"{name}_pb2*.py"):
            shutil.copy(stub, stubs)


def record_plan_and_bench(folder, model):
    plan = "plan", model, "--inventory", folder / "inventory.yaml", *samples.PLAN_FLAGS
    (folder / "plan.json").write_bytes(_output(*plan))
    bench = "bench", model, "--cpu-workers", 1, "--output-tokens", 32, "--quantize", "q8_0"
    (folder / "case.json").write_bytes(_output(*bench, *samples.PLAN_FLAGS))
    store = ProfileStore(read_shape(str(model), "q8_0"))
    store.add_routing(range(2), samples.ROUTING_COUNTS)  # only a stage on a card counts its own
    store.save()
    for name in "profiles", "rigs":
        shutil.copytree(CACHE / name, folder / name)


def record_module(folder):
    """The manifest is the release's own. The library is a few bytes, in place of a build."""
    library = Path("library")
    library.write_text("a library\n")
    module = modules.Module("cuda", "86")
    modules.install(module, library, ["-DGGML_CUDA=ON"])
    shutil.copytree(CACHE / "backends", folder / "backends")


def record_conversations(folder):
    """Each model's first turn is stored. After a restart, it is continued and then asked again."""
    hybrid_layers = ["linear_attention", "full_attention"]
    hybrid = make_tiny(
        "qwen3_next", folder / "hybrid", layer_types=hybrid_layers, num_experts=3, **_SMALL
    )
    (hybrid.path / "generation_config.json").unlink()
    window_layers = ["sliding_attention", "full_attention"]
    sizes = _SMALL | {"num_local_experts": 3, "intermediate_size": 32}
    windows = make_tiny("gpt_oss", Path("windows"), layer_types=window_layers, **sizes)
    write_gguf(windows, folder / "windows.gguf")

    prompt = np.random.default_rng(0).integers(2, 258, 280).tolist()
    first_turns = {}
    for name in samples.CONVERSATION_MODELS:
        with serve(folder / name, *samples.DISK_FLAGS) as served:
            first_turns[name] = samples.complete(served.url, prompt)
    shutil.copytree(CACHE / "conversations", folder / "conversations")

    later_turns = {}
    for name, first in first_turns.items():
        prompts = [*prompt, *first["tokens"], 7, 8, 9], prompt
        with serve(folder / name, *samples.DISK_FLAGS) as served:
            later_turns[name] = [samples.complete(served.url, each) for each in prompts]
    _write_json(folder / "turns.json", later_turns)


def _output(*arguments):
    return subprocess.check_output([*EVENER, *map(str, arguments)])


def _write_json(path, value):
    path.write_text(json.dumps(value) + "\n")


def record(folder):
    os.environ["EVENER_CACHE_DIR"] = str(CACHE)
    os.environ["PYTHONPATH"] = str(CHECKOUT)
    # From a scratch folder and by relative paths, so that no path of this host is recorded.
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        model = samples.write_model(Path("small"), seed=0)
        record_protos(folder)
        record_plan_and_bench(folder, model)
        record_surface(folder, model)
        record_module(folder)
        record_conversations(folder)


if __name__ == "__main__":
    record(Path(sys.argv[1]).resolve())
