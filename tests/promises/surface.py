"""What a checkout offers to programs. Only its public parts are used, so any release will do.

To record a release, install it, put an inventory.yaml of its own in a new folder, and run
`python surface.py FOLDER`.
"""

import contextlib
import importlib.util
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import typing
from pathlib import Path

import httpx
import numpy as np
import safetensors.numpy
import typer
from google.protobuf.descriptor_pb2 import FileDescriptorSet
from prometheus_client.parser import text_string_to_metric_families
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import evener.v1

EVENER = sys.executable, "-m", "evener_cli"
SERVE_FLAGS = "--quantize", "q8_0", "--cpu-workers", "2", "--context", "256", "--kv", "f32"
PLAN_FLAGS = "--context", "256", "--json"
PUBLIC_PROTOS = "inventory", "planner", "status", "gateway"  # each after those that it imports
ASK = [{"role": "user", "content": "Hi"}]
REQUESTS = {
    "/v1/completions": {"prompt": "Once", "max_tokens": 8, "temperature": 0, "logprobs": 1},
    "/v1/chat/completions": {"messages": ASK, "max_tokens": 2, "temperature": 0},
    "/v1/responses": {"input": ASK, "max_output_tokens": 2, "temperature": 0},
    "/v1/messages": {"messages": ASK, "max_tokens": 2, "temperature": 0},
    "/v1/messages/count_tokens": {"messages": ASK},
    "/v1/plan": {"layer_split": "auto"},
    **dict.fromkeys(("/v1/models", "/v1/status", "/health", "/ready")),
}


def write_model(folder, seed):
    """A Mixtral of two small layers, whose tokens are bytes."""
    config = {
        "model_type": "mixtral",
        "vocab_size": 257,
        "hidden_size": 64,
        "intermediate_size": 32,
    }
    config |= {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1}
    config |= {"num_local_experts": 2, "num_experts_per_tok": 2, "max_position_embeddings": 256}
    config |= {"rms_norm_eps": 1e-5, "rope_theta": 1e4, "eos_token_id": 256}
    layer = {f"self_attn.{name}_proj": (64 if name in "qo" else 32, 64) for name in "qkvo"}
    layer |= {"input_layernorm": (64,), "post_attention_layernorm": (64,)}
    layer |= {"block_sparse_moe.gate": (2, 64)}
    for name, shape in {"w1": (32, 64), "w2": (64, 32), "w3": (32, 64)}.items():
        layer |= {f"block_sparse_moe.experts.{n}.{name}": shape for n in range(2)}
    shapes = {"model.embed_tokens": (257, 64), "lm_head": (257, 64), "model.norm": (64,)}
    shapes |= {f"model.layers.{n}.{name}": shape for n in range(2) for name, shape in layer.items()}
    rng = np.random.default_rng(seed)
    tensors = {
        f"{name}.weight": rng.standard_normal(shape, np.float32) / (8 if shape[1:] else 1)
        for name, shape in shapes.items()
    }
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "<|end|>"]
    tokenizer = Tokenizer(models.BPE({token: id for id, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(tokens[-1:])
    folder.mkdir(parents=True)
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "chat_template.jinja").write_text(
        "{% for m in messages %}{{ m.content }}{% endfor %}"
    )
    return folder


def flags(app):
    """One line for each flag, variable, argument and choice of each command."""
    lines = set()
    for name, command in typer.main.get_command(app).commands.items():
        for place, each in enumerate(command.params):
            is_flag = each.opts[0].startswith("-")
            takes = "" if getattr(each, "is_flag", False) else " VALUE"
            spellings = [*each.opts, *each.secondary_opts] if is_flag else [f"argument {place}"]
            choices = typing.get_args(each.type_descriptor.annotation)
            values = [each.envvar, *(choice for choice in choices if isinstance(choice, str))]
            lines |= {f"{name} {spelling}{takes}" for spelling in spellings}
            lines |= {f"{name} {spellings[0]}: {value}" for value in values if value}
    return lines


def descriptors():
    files = FileDescriptorSet()
    for name in PUBLIC_PROTOS:
        importlib.import_module(f"evener.v1.{name}_pb2").DESCRIPTOR.CopyToProto(files.file.add())
    return files


def fetch(url, body=None):
    reply = httpx.request("GET" if body is None else "POST", url, json=body, trust_env=False)
    assert reply.is_success, (url, reply.text)
    return reply.text


def fields(value, path):
    """The path of each field in some JSON."""
    if isinstance(value, dict):
        inner = {f"{path}.{key}": each for key, each in value.items() if "top_logprobs" not in path}
        return set(inner).union(*(fields(each, name) for name, each in inner.items()))
    return (
        set().union(*(fields(each, path) for each in value)) if isinstance(value, list) else set()
    )


def served(url):
    """One line for each route, each field of its request and its reply, and each metric."""
    lines, document = set(), json.loads(fetch(f"{url}/openapi.json"))
    for path, methods in document["paths"].items():
        for method, operation in methods.items():
            lines.add(f"{method.upper()} {path}")
            if request := operation.get("requestBody"):
                schema = request["content"]["application/json"]["schema"]
                if "$ref" in schema:
                    schema = document["components"]["schemas"][schema["$ref"].rpartition("/")[2]]
                lines |= {f"{path} takes {name}" for name in schema.get("properties", ())}
    for path, body in REQUESTS.items():
        lines |= fields(json.loads(fetch(url + path, body)), f"{path} gives ")
    for family in text_string_to_metric_families(fetch(f"{url}/metrics")):
        lines.add(f"metric {family.name} is a {family.type}")
        lines |= {f"metric {x.name} has {sorted(x.labels)}" for x in family.samples}
    return lines


def record(folder, scratch):
    """Run from `scratch`, so that no path of this host is recorded."""
    os.chdir(scratch)
    os.environ["EVENER_CACHE_DIR"] = "cache"
    model, inventory = write_model(Path("small"), seed=0), folder / "inventory.yaml"
    module = next(filter(importlib.util.find_spec, ("evener_cli.app", "evener_cli.main")))
    lines = flags(importlib.import_module(module).app)
    command = *EVENER, "serve", model, "--port", "0", *SERVE_FLAGS
    with (
        subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process,
        contextlib.ExitStack() as stack,
    ):
        stack.callback(process.terminate)
        url = next(filter(None, (re.match(r"Serving at (\S+)/v1", x) for x in process.stdout)))[1]
        lines |= served(url)
        reply = json.loads(fetch(f"{url}/v1/completions", REQUESTS["/v1/completions"]))
    plan = subprocess.check_output([*EVENER, "plan", model, "--inventory", inventory, *PLAN_FLAGS])
    (folder / "plan.json").write_bytes(plan)
    (folder / "surface.txt").write_text("".join(f"{line}\n" for line in sorted(lines)))
    (folder / "protos.binpb").write_bytes(descriptors().SerializeToString())
    (folder / "completion.json").write_text(json.dumps(reply["choices"][0]) + "\n")
    stubs = folder / "stubs" / "evener" / "v1"
    stubs.mkdir(parents=True)
    for name in PUBLIC_PROTOS:
        for stub in Path(evener.v1.__path__[0]).glob(f"{name}_pb2*.py"):
            shutil.copy(stub, stubs)
    shutil.copy(next(Path("cache").glob("*.gguf")), folder / "small-q8_0.gguf")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        record(Path(sys.argv[1]).resolve(), scratch)
