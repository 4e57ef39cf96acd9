"""Where a chat's later prompts diverge from it, and how much of them a hybrid prefills again."""

import functools

import pytest

from gateway.text.chat import Chat, Message, Tool, ToolCall
from gateway.text.codec import load_codec
from gateway.text.prompt import chat_prompt
from tests.support.fakes.dialects import QWEN_XML, WEATHER
from tests.support.published import PUBLISHED, published

STAND_IN = "stand-in"
TOOLS = [Tool("weather", "Forecasts.", WEATHER)]
SYSTEM = Message("system", "Be brief. " * 20)


def templates(*names):
    marked = (pytest.param(name, marks=pytest.mark.templates) for name in names)
    return pytest.mark.parametrize("template", [STAND_IN, *marked])


@pytest.fixture(scope="module")
def codecs(tmp_path_factory):
    @functools.cache
    def get(name):
        dialect = QWEN_XML if name == STAND_IN else published(name)
        return load_codec(dialect.write(tmp_path_factory.mktemp("model")))

    return get


@pytest.fixture
def codec(codecs, template):
    return codecs(template)


def prompt_of(codec, messages, tools=TOOLS):
    return chat_prompt(codec, Chat(messages, tools), 2**20)


def tool_round(number, reasoning="Hm.", result="warm"):
    call = ToolCall(f"call_{number}", "weather", {"city": f"Zürich {number}"})
    return [
        Message("assistant", "", reasoning, (call,)),
        Message("tool", result, tool_call_id=call.id),
    ]


def shared(first, second):
    pairs = zip(first.tokens, [*second.tokens, None], strict=False)
    return next((at for at, (a, b) in enumerate(pairs) if a != b), len(first.tokens))


@templates("Qwen3.5-4B")
def test_through_a_tool_loop_the_landmarks_of_the_system_prompt_and_the_question_stay(codec):
    messages = [
        SYSTEM,
        Message("user", "Old?"),
        Message("assistant", "Yes."),
        Message("user", "😀"),
    ]
    first = prompt_of(codec, messages)
    system, question = first.landmarks
    assert codec.tokenizer.decode(first.tokens[system:]).startswith("\nOld?")
    assert codec.tokenizer.decode(first.tokens[:question]).rstrip().endswith("😀")
    for number in range(10):
        messages += tool_round(number)
        prompt = prompt_of(codec, messages)
        assert prompt.landmarks[:2] == (system, question)
        assert codec.tokenizer.decode(
            prompt.tokens[prompt.landmarks[2] :]
        ) == codec.tokenizer.decode(first.tokens[question:])
    later = prompt_of(codec, [*messages, Message("assistant", "Done."), Message("user", "Next?")])
    assert 0 <= shared(prompt, later) - question <= len("<assistant\n")
    assert later.landmarks[0] == system and later.landmarks[1] > shared(prompt, later)


# R1's closes the tools' results only in the last round, which moves the end of the last message.
@templates(*(name for name in PUBLISHED if "R1" not in name))
def test_each_kind_of_later_prompt_diverges_just_after_a_landmark(codec):
    messages = [SYSTEM, Message("user", "Weather?"), *tool_round(0), *tool_round(1)]
    prompt = prompt_of(codec, messages)
    for later in (
        [SYSTEM, Message("user", "\nAnother question")],
        [*messages, Message("assistant", "Done.", "Hm."), Message("user", "Next?")],
        [*messages, *tool_round(2)],
    ):
        common = shared(prompt, prompt_of(codec, later))
        resumed = max((at for at in prompt.landmarks if at <= common), default=0)
        assert common - resumed < 40, codec.tokenizer.decode(prompt.tokens[resumed:common], False)


@templates()
def test_a_chat_without_a_system_prompt_or_tools_has_one_landmark(codec):
    assert len(prompt_of(codec, [Message("user", "Hi")], tools=()).landmarks) == 1
