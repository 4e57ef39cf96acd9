"""`--config`, sizes, and what is said to llama-server's flags, through the real parser."""

import configparser
import json
import os
import re
import string
from pathlib import Path

import pytest
import typer

from evener.errors import InputError
from evener_cli.app import app
from evener_cli.flags import variable
from evener_cli.flags.access import ClientFlags
from evener_cli.flags.llama_server import ADVICE
from evener_cli.flags.requests import RequestFlags

ROOT = Path(__file__).parents[3]
GROUP = typer.main.get_command(app)
EXPECTED = {
    "model": "model.gguf",
    "context": "131072",
    "kv": "int8",
    "layer_split": "12,24",
    "api_key": "010",
    "reasoning": "off",
    "temperature": 0.6,
    "sample": True,
    "allow_origin": ("http://a:1", "http://b"),
    "chat_template_kwargs": '{"enable_thinking": false}',
}
YAML = """\
model: model.gguf
context: 128k  # of each slot
kv: q8_0
layer-split: [12, 24]
api-key: 010
reasoning: off
temperature: 0.6
sample: true
port:
allow-origin:
  - http://a:1
  - http://b
chat-template-kwargs:
  enable_thinking: false
"""
JSON = """{
\t"model": "model.gguf", "context": 131072, "kv": "int8", "layer_split": "12,24", "api_key": "010",
\t"reasoning": "off", "temperature": 0.6, "sample": true, "port": null,
\t"allow_origin": ["http://a:1", "http://b"], "chat_template_kwargs": {"enable_thinking": false}
}"""
TYPED = """\
# Some of each way to type it.

MODEL = "model.gguf"
--context 128K
EVENER_KV=Q8_0
layer split: 12,24
--api-key=010
reasoning:off
Temperature:\t0.6
--sample
allow_origin = ["http://a:1", "http://b"]
--chat-template-kwargs '{"enable_thinking": false}'
"""


def parse(command, *arguments):
    root = GROUP.make_context("evener", [command])
    return GROUP.commands[command].make_context(command, [*map(str, arguments)], root).params


@pytest.fixture
def config(tmp_path):
    def write(text, encoding="utf-8"):
        (path := tmp_path / "evener.yaml").write_bytes(text.encode(encoding))
        return path

    return write


@pytest.mark.parametrize(
    "text",
    [YAML, "\ufeff" + YAML.replace("\n", "\r\n").replace(": ", ":\xa0"), JSON, TYPED],
    ids=range(4),
)
def test_a_file_gives_the_same_flags_however_it_is_written(config, text):
    values = parse("serve", "--config", config(text))
    values["allow_origin"] = tuple(values["allow_origin"])
    assert {name: values[name] for name in EXPECTED} == EXPECTED and values["port"] == 8080


def test_a_flag_overrides_a_variable_which_overrides_the_file(config, monkeypatch):
    monkeypatch.setenv("EVENER_CONFIG", str(config("model: m\nslots: 1\nport: 1\nseed: 1")))
    monkeypatch.setenv("EVENER_SLOTS", "2")
    monkeypatch.setenv("EVENER_PORT", "2")
    values = parse("serve", "--port", 3)
    assert (values["seed"], values["slots"], values["port"]) == (1, 2, 3)
    assert "EVENER_CONFIG" not in os.environ  # or each child would read it too


def test_another_commands_flags_are_skipped_aloud(config, capsys):
    assert parse("plan", "--config", config(YAML))["context"] == "131072"
    assert "line 7: skipping temperature" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("port: 1\ncontxt: 8k", "line 2: 'contxt' is not a flag. Did you mean 'context'"),
        ("ctx-size = 8192", "llama-server's: write --context"),
        ("top-k: 1\ntop_k: 2", "line 2: top-k is given twice"),
        ("port: eighty", "line 1: port: .*integer"),
        ("chunk: 2kb", "not a size"),
        ("alias:\n  a: b", "takes a plain value"),
        ("My settings\nport: 1", "line 2: this is not YAML"),
        ("--alias a --slots 2", "runs on"),
        ("--api-key k \\\n--slots 2", "runs on"),
        ("alias: a\n  api-key = Xy7kQ2", "runs on"),
        ("insecure: #false", "drops the value of insecure"),
        ("- port", "holds no flags"),
        ("config: other.yaml", "cannot name another"),
    ],
)
def test_a_mistake_in_the_file_is_named(config, text, message):
    with pytest.raises(InputError, match=message):
        parse("serve", "m", "--config", config(text))


@pytest.mark.parametrize("flag", ["api-key", "cluster-token"])
@pytest.mark.parametrize("form", ["{}: {}", "{} = {}", "--{} {}"])
def test_a_secret_in_a_file_is_taken_as_written_or_refused_without_being_shown(config, flag, form):
    for secret in [*(f"{mark}Xy7kQ2" for mark in string.punctuation), "~/Xy7kQ2", "!!Xy7kQ2"]:
        try:
            values = parse("serve", "m", "--config", config(form.format(flag, secret)))
        except InputError as refusal:
            assert "Xy7kQ2" not in str(refusal)
            assert "in quotes" in str(refusal), secret
            values = parse("serve", "m", "--config", config(f"{flag}: {json.dumps(secret)}"))
        is_separator = form.startswith("--") and secret[0] in ":="
        assert values[flag.replace("-", "_")] == secret[is_separator:]


@pytest.mark.parametrize("flag", ["api-key", "cluster-token", "api-key-file", "tls-ca"])
def test_an_empty_guard_is_refused_from_a_file_a_flag_or_a_variable(config, monkeypatch, flag):
    for empty in ("", "''", "null", "~", "[]", "|", "# to do"):
        with pytest.raises(InputError, match=f"line 1: {flag}: it is empty"):
            parse("serve", "m", "--config", config(f"{flag}: {empty}"))
    if flag in ("api-key", "cluster-token"):  # an empty path is the folder, which is no such file
        with pytest.raises(InputError, match="is empty"):
            parse("serve", "m", f"--{flag}", "")
    monkeypatch.setenv(variable(flag), "")
    with pytest.raises(InputError, match="is empty"):
        parse("serve", "m")


def test_keys_come_from_a_list_and_a_file_and_a_comma_never_makes_a_short_one(config):
    def accepted(*tried, **flags):
        return [key for key in tried if ClientFlags(**flags).credentials().accepts(key)]

    alice, bob = "a" * 16, "b" * 16
    both = f"{alice},{bob}"
    assert accepted(alice, bob, both, "c", "", api_key=both) == [alice, bob, both]
    assert accepted("Xy", bob, f"Xy,{bob}", api_key=f"Xy,{bob}") == [f"Xy,{bob}"]
    keys = config("\ufeff#Ann's\r\nx,y \r\n\r\nz")
    assert accepted("k", "x", "x,y", "z", "#Ann's", api_key="k", api_key_file=keys) == [
        "k",
        "x,y",
        "z",
    ]
    for text, message in (("#Xy7kQ2\n", "holds no key"), ("a\nb # Bob's", "line 2: a key must")):
        with pytest.raises(InputError, match=message):
            accepted("a", api_key_file=config(text))


def test_a_file_that_cannot_be_read_is_named(config, tmp_path):
    for path, message in ((config(YAML, "utf-16"), "UTF-8"), (tmp_path / "none", "No such file")):
        with pytest.raises(InputError, match=message):
            parse("serve", "m", "--config", path)


def test_the_example_unit_starts_with_the_example_file_and_outwaits_the_drain():
    unit = configparser.ConfigParser(interpolation=None)
    unit.read(ROOT / "examples" / "evener.service")
    _, *arguments = unit["Service"]["ExecStart"].replace("/etc", str(ROOT / "examples")).split()
    values = parse(*arguments)
    assert values["reasoning_budget"] == 4096
    assert values["drain_s"] + 5 < unit["Service"].getint("TimeoutStopSec")


def test_a_pasted_command_of_llama_servers_is_answered_whole():
    with pytest.raises(InputError) as refusal:
        parse("serve", "-hf", "a/b", "--ctx-size=4096", "-ngl", -1, "--top-k", 20, "-ctk", "q8_0")
    _, *lines = str(refusal.value).splitlines()
    assert [line.split()[0] for line in lines] == ["-hf", "--ctx-size", "-ngl", "-ctk"]


def test_advice_names_only_flags_that_exist_and_the_page_has_each():
    own = {name for each in GROUP.commands["serve"].params for name in each.opts}
    advised = set(re.findall(r"--[\w-]+", " ".join(ADVICE.values())))
    page = (ROOT / "docs" / "llama-server.md").read_text()
    assert advised <= own and advised <= set(re.findall(r"--[\w-]+", page))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"top_p": 2}, "top_p"),
        ({"max_tokens": 0}, "--max-tokens"),
        ({"reasoning_effort": "heroic"}, "--reasoning-effort"),
        ({"chat_template_kwargs": "{enable_thinking: false}"}, "JSON object"),
        ({"chat_template_file": "{{ a }}{% if %}"}, "cannot read"),
        ({"chat_template_file": "<html>Not found</html>"}, "not a Jinja chat template"),
        ({"chat_template_file": '{"chat_template": "{{ messages }}\\n"}'}, "is JSON"),
    ],
)
def test_a_bad_default_is_refused_before_anything_starts(config, flags, message):
    if source := flags.get("chat_template_file"):
        flags = {"chat_template_file": config(source)}
    with pytest.raises(InputError, match=message):
        RequestFlags(**flags).defaults()
