"""Decode under a JSON Schema, beside plain decode."""

import statistics

import httpx

from bench.client import ROUNDS, connect, print_table
from bench.peer import granite_gguf
from testbed.servers import serve

TOKENS = 128

_PERSON = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "born": {"type": "integer"}},
    "required": ["name", "born"],
    "additionalProperties": False,
}
_PROMPT = "Forty famous scientists and their years of birth, as JSON:\n"
# Neither schema lets a reply end within TOKENS.
_BODIES: dict[str, dict[str, object]] = {
    "Plain": {"ignore_eos": True},
    "A list of objects": {"json_schema": {"type": "array", "items": _PERSON, "minItems": 40}},
    "A list of free texts": {
        "json_schema": {"type": "array", "items": {"type": "string"}, "minItems": TOKENS}
    },
}


def schema() -> None:
    """Print decode's rate under two JSON Schemas, beside that of unconstrained decode."""
    with (
        serve(granite_gguf(), "--cpu-workers", 1, "--context", "2k", "--slots", 1) as served,
        connect(served.url) as http,
    ):
        rounds = [
            {name: _decode_tps(http, body) for name, body in _BODIES.items()}
            for _ in range(4 * ROUNDS + 1)
        ]
    print_table(
        f"Granite Q4_K_M, decode of {TOKENS} tokens on one stage",
        ["Reply", "tok/s", "Ratio to plain"],
        (
            [
                name,
                f"{statistics.median(each[name] for each in rounds):.1f}",
                f"{statistics.median(each[name] / each['Plain'] for each in rounds):.3f}",
            ]
            for name in _BODIES
        ),
    )


def _decode_tps(http: httpx.Client, fields: dict[str, object]) -> float:
    body = {"prompt": _PROMPT, "n_predict": TOKENS, "temperature": 0} | fields
    timings = http.post("/completion", json=body).raise_for_status().json()["timings"]
    return float(timings["predicted_per_second"])
