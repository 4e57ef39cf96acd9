"""What a checkout offers to programs, as lines that can be compared between releases."""

import importlib
import json
import typing

import httpx
import typer
from google.protobuf.descriptor_pb2 import FileDescriptorSet
from prometheus_client.parser import text_string_to_metric_families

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
