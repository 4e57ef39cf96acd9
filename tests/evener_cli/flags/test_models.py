"""Which models a server has, and the flags of each."""

import pytest
from typer.testing import CliRunner

from evener.errors import InputError
from evener_cli.app import app
from evener_cli.commands import router


@pytest.fixture
def listed(tmp_path, monkeypatch):
    """A function from a config file's text and more flags to each model's flags, by its names."""
    monkeypatch.chdir(tmp_path)
    models = {}
    monkeypatch.setattr(
        router, "serve_in_turn", lambda got, *_: models.update({m.names: m.flags for m in got})
    )

    def run(text, *flags, encoding="utf-8"):
        (tmp_path / "evener.yaml").write_bytes(text.encode(encoding))
        arguments = ["serve", "--port", "0", "--config", "evener.yaml", *flags]
        CliRunner().invoke(app, arguments, catch_exceptions=False)
        return models

    return run


def test_a_folder_lists_each_model_once_and_none_of_its_companions(listed, tmp_path):
    files = "a.gguf", "b-00001-of-00002.gguf", "b-00002-of-00002.gguf", "mmproj-a.gguf", "._a.gguf"
    for name in (*files, "README.md"):
        (tmp_path / name).touch()
    (tmp_path / "c").mkdir()
    models = listed("models-dir: .")
    assert [*models] == [("a",), ("b",), ("c",)]
    assert models["b",].model == str(tmp_path / files[1])


@pytest.mark.parametrize(("newline", "encoding"), [("\n", "utf-8"), ("\r\n", "utf-8-sig")])
def test_a_models_lines_override_the_files_and_a_flag_overrides_both(
    listed, tmp_path, newline, encoding
):
    (tmp_path / "found.gguf").touch()
    text = """
models-dir: .
slots: 2
models:
  found:
    slots: 3
    seed: 1
    reasoning: off
    log-prompts: prompts.txt
  org/name:Q4: org/name:Q4_K_M
  third:
    model: third.gguf
    alias: [x, y]
    threads: 2
"""
    models = listed(text.replace("\n", newline), "--seed", "7", encoding=encoding)
    assert [*models] == [("found",), ("org/name:Q4",), ("third", "x", "y")]
    found, plain, third = models.values()
    assert [each.serving.slots for each in models.values()] == [3, 2, 2]
    assert (found.requests.seed, found.requests.reasoning) == (7, "off")
    assert found.requests.log_prompts.name == "prompts.txt"
    assert (plain.model, plain.threads, third.threads) == ("org/name:Q4_K_M", None, 2)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("slots: 2", "Give a MODEL"),
        ("models-dir: nowhere", "Cannot read --models-dir nowhere"),
        ("models: [a.gguf, b.gguf]", "line 1: under `models:`, write"),
        ("models:\n  a: a.gguf\n  a: b.gguf", "line 3: the model a is given twice"),
        ("models:\n  a:\n    slots: 2", "'a' needs a name and a `model:`"),
        ("models:\n  a:\n    slot: 2", "line 3: 'slot' is not a flag. Did you mean 'slots'"),
        ("models:\n  a:\n    slots: two", "line 3: slots"),
        ("models:\n  a:\n    max-queue: -1", "a: --max-queue must be"),
        ("models:\n  a:\n    api-key: secret", "api-key is for the whole server"),
        ("models:\n  a: a.gguf\n  b: {model: b.gguf, alias: a}", "Two models are named 'a'"),
        ("alias: x\nmodels:\n  a: a.gguf", "--alias names MODEL"),
        ("model: a.gguf\nsleep-idle-seconds: 0", "must be from 1"),
    ],
)
def test_a_mistake_is_named(listed, text, message):
    with pytest.raises(InputError, match=message):
        listed(text)
