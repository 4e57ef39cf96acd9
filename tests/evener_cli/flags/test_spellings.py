"""Flags as people type or paste them."""

import pytest
import typer
from typer.main import get_command

from evener.errors import InputError
from evener_cli.app import app
from evener_cli.flags import gib


def parsed(*arguments):
    group = get_command(app)
    return (
        group.commands["serve"].make_context("serve", list(arguments), typer.Context(group)).params
    )


@pytest.mark.parametrize("text", ["64", "64G", "64GB", "64 gb", " 64GiB", "65536MB", "0.0625 TiB"])
def test_memory_may_carry_its_unit(text):
    assert gib(text) == 64


@pytest.mark.parametrize("text", ["", "GB", "64 kB", "lots"])
def test_what_is_no_amount_of_memory_is_refused(text):
    with pytest.raises(typer.BadParameter, match="as 64GB is"):
        gib(text)


def test_a_choice_may_be_written_in_capitals(tmp_path):
    (config := tmp_path / "evener.yaml").write_text("log-level: INFO\n")
    values = parsed("m.gguf", "--config", str(config), "--quantize", "Q8_0")
    assert (values["log_level"], values["quantize"]) == ("info", "q8_0")


def test_every_foreign_flag_of_a_pasted_command_is_named_and_no_value():
    with pytest.raises(InputError) as refusal:
        parsed("m.gguf", "-ngl", "99", "--api-key", "-secret", "--prio", "-1", "--poll=0", "-dio")
    named = [line.split()[0] for line in str(refusal.value).splitlines()[1:]]
    assert named == ["-ngl", "--prio", "--poll", "-dio"]
