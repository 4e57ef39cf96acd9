"""A budget, in each family's way of marking reasoning, with and without a grammar."""

import json

import pytest

from evener.checkpoint import read_shape
from evener.pipeline.step import Sampled
from gateway.engine.input_processor import GenerateRequest, InputProcessor
from gateway.engine.masks import next_masks
from gateway.text.chat import Chat, Message, Tool
from gateway.text.reply import Call, joined
from testbed.fakes.dialects import END, WEATHER
from testbed.fakes.families import FAMILIES
from testbed.fakes.scripted import allowed_tokens

BUDGET = 40
CALL = ("weather", {"city": "Oslo"})


def generate(family, folder, thought, answer, tool_choice):
    """A model that would go on with `thought`, and turns to `answer` once it has been stopped."""
    model = family.write(folder)
    chat = Chat([Message("user", "?")], [Tool("weather", parameters=WEATHER)], tool_choice)
    inputs = InputProcessor(model, read_shape(model, "none"))
    request, processor = inputs.prepare(GenerateRequest(chat, reasoning_budget=BUDGET), "id", 9999)
    thinking, answering = (
        iter(family.tokenizer().encode(text).ids)
        for text in (family.thinks.partition("{}")[0] + thought, answer)
    )
    deltas, finish, script = [], None, thinking
    while not finish:
        mask = next_masks(request).next_token
        if request.reasoning_budget.free_until <= request.output_tokens:
            (token,), script = allowed_tokens(mask), answering
        else:
            token = next(script, END)
            assert not mask or token in allowed_tokens(mask)
        more, finish = processor.process(request.append(Sampled(token)))
        deltas += more
    return joined(deltas)


@pytest.mark.parametrize("family", [each for each in FAMILIES.values() if each.thinks], ids=str)
def test_the_answer_or_a_required_call_follows_reasoning_that_was_closed(family, tmp_path):
    reasoning, text = generate(family, tmp_path, "x" * 99, family.reply("Rain."), "auto")
    assert reasoning.part == "reasoning" and BUDGET - 1 <= len(reasoning.text) <= BUDGET
    assert (text.part, text.text) == ("text", "Rain.")
    _, call = generate(family, tmp_path, "x" * 99, family.reply(calls=[CALL]), "required")
    assert (call.part.name, json.loads(call.text)) == CALL


@pytest.mark.parametrize("name", ["qwen3", "qwen3.5"])
def test_a_call_that_the_budget_cuts_stays_reasoning(name, tmp_path):
    family = FAMILIES[name]
    drafted = family.reply(calls=[("weather", {"city": "O" * 99})])
    rest = drafted[drafted.rindex("O") :]
    parts = generate(family, tmp_path, drafted, rest, "auto")
    assert parts[0].part == "reasoning" and not any(isinstance(each.part, Call) for each in parts)
