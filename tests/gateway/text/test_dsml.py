"""What is particular to DeepSeek's DSML. The tests of all formats cover the rest."""

import json

import pytest

from gateway.text.chat import Tool
from gateway.text.control_tokens import ControlTokenGuard
from gateway.text.markup import DSML
from gateway.text.tokenizer import tokenizer_from_gguf
from testbed.fakes.families import FAMILIES, parsed, read

DIALECTS = [FAMILIES["deepseek-v4"], FAMILIES["deepseek-v4.1"]]
EITHER = {"type": ["string", "integer", "null"]}
TOOLS = [Tool("store", parameters={"properties": {"either": EITHER, "any": {}}})]


@pytest.mark.parametrize("dialect", DIALECTS, ids=str)
@pytest.mark.parametrize("value", ["7", 7, "null", None])
def test_the_markup_tells_a_values_type_where_the_schema_does_not(dialect, value):
    arguments = {"either": value, "any": value}
    ((_, written),) = parsed(dialect.syntax(TOOLS), dialect.reply(calls=[("store", arguments)]))
    assert json.loads(written) == arguments


@pytest.mark.parametrize("dialect", DIALECTS, ids=str)
def test_calls_end_reasoning_that_was_never_closed(dialect):
    text = "Hm.\n\n" + dialect.reply(calls=[("store", {"any": 1})])
    tokenizer = dialect.tokenizer()
    found = read(tokenizer, dialect.syntax(TOOLS, reasoning="open"), tokenizer.encode(text).ids)
    assert found == [("reasoning", "Hm."), ((0, "store"), '{"any": 1}')]


def test_a_client_cannot_write_the_token_even_if_the_vocabulary_does_not_call_it_special():
    tokens = list(DIALECTS[0].tokenizer().get_vocab().keys() - set(DIALECTS[0].tokens))
    metadata = {"model": "gpt2", "pre": "joyai-llm", "tokens": [DSML, *tokens], "token_type": [4]}
    tokenizer = tokenizer_from_gguf({f"tokenizer.ggml.{k}": v for k, v in metadata.items()}, "")
    guard = ControlTokenGuard(tokenizer, DIALECTS[0].template)
    assert guard.encode(DSML) == [0]
    assert 0 not in guard.encode(guard.hide(f"<{DSML}tool_calls>"))
