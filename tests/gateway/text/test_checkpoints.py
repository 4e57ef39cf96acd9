"""Where a chat's later prompts diverge from it, and how much of them a hybrid prefills again."""

import functools
import random

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from gateway.scheduler.scheduler import Capacity, Policy
from gateway.text.chat import Chat, Message, Tool, ToolCall
from gateway.text.codec import load_codec
from gateway.text.prompt import chat_prompt
from testbed.fakes.dialects import QWEN_XML, WEATHER
from testbed.fakes.simulation import Simulation, alone
from testbed.published import PUBLISHED, published

STAND_IN = "stand-in"
TOOLS = [Tool("weather", "Forecasts.", WEATHER)]
SYSTEM = Message("system", "Be brief. " * 20)
OPENING_TOKENS = 24  # the most that open a reply or a message, in a vocabulary of bytes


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
def test_through_a_tool_loop_the_checkpoints_of_the_system_prompt_and_the_question_stay(codec):
    messages = [
        SYSTEM,
        Message("user", "Old?"),
        Message("assistant", "Yes."),
        Message("user", "😀"),
    ]
    first = prompt_of(codec, messages)
    system, question = first.checkpoint_positions
    assert codec.tokenizer.decode(first.tokens[system:]).startswith("\nOld?")
    assert codec.tokenizer.decode(first.tokens[:question]).rstrip().endswith("😀")
    for number in range(10):
        messages += tool_round(number)
        prompt = prompt_of(codec, messages)
        assert prompt.checkpoint_positions[:2] == (system, question)
        assert codec.tokenizer.decode(
            prompt.tokens[prompt.checkpoint_positions[2] :]
        ) == codec.tokenizer.decode(first.tokens[question:])
    later = prompt_of(codec, [*messages, Message("assistant", "Done."), Message("user", "Next?")])
    assert 0 <= shared(prompt, later) - question <= len("<assistant\n")
    assert later.checkpoint_positions[0] == system and later.checkpoint_positions[1] > shared(
        prompt, later
    )


# R1's closes the tools' results only in the last round, which moves the end of the last message.
@templates(*(name for name in PUBLISHED if "R1" not in name))
def test_each_kind_of_later_prompt_diverges_just_after_a_checkpoint(codec):
    messages = [SYSTEM, Message("user", "Weather?"), *tool_round(0), *tool_round(1)]
    prompt = prompt_of(codec, messages)
    for later in (
        [SYSTEM, Message("user", "\nAnother question")],
        [*messages, Message("assistant", "Done.", "Hm."), Message("user", "Next?")],
        [*messages, *tool_round(2)],
    ):
        common = shared(prompt, prompt_of(codec, later))
        resumed = max((at for at in prompt.checkpoint_positions if at <= common), default=0)
        assert common - resumed < 40, codec.tokenizer.decode(prompt.tokens[resumed:common], False)


@templates(*PUBLISHED)
@pytest.mark.parametrize("ending", ["question", "short loop", "long loop", "answer"])
def test_skipping_the_middle_of_a_long_chat_finds_the_same_checkpoints(codec, ending, monkeypatch):
    messages = [SYSTEM]
    for number in range(12):
        done = Message("assistant", "Done.", "Hm.")
        messages += [Message("user", f"And {number}?"), *tool_round(number), done]
    if ending != "answer":
        messages.append(Message("user", "Last?"))
    for number in range({"short loop": 2, "long loop": 30}.get(ending, 0)):
        messages += tool_round(100 + number)
    skipping = prompt_of(codec, messages).checkpoint_positions
    monkeypatch.setattr("gateway.text.checkpoints.MIN_SKIPPED_MESSAGES", len(messages) * 2)
    assert skipping == prompt_of(codec, messages).checkpoint_positions


@templates()
def test_a_chat_without_a_system_prompt_or_tools_has_one_checkpoint(codec):
    assert len(prompt_of(codec, [Message("user", "Hi")], tools=()).checkpoint_positions) == 1


class Hybrid:
    """The real scheduler, on simulated stages that can resume only from a snapshot."""

    def __init__(self, codec, slots=1, chunk=512):
        capacity = Capacity(
            stages=2, slots=slots, chunk=chunk, swap_budget_tokens=10**7, state_tokens=100
        )
        self._codec, self._run = codec, Simulation(capacity, Policy(), lambda *_: 0.01, layers=1)
        self._earlier = []

    def send(self, messages):
        """How many tokens were cached, and how many more an earlier prompt had computed."""
        prompt, name = prompt_of(self._codec, messages), str(len(self._earlier))
        reply = self._run.submit(
            name, prompt.tokens, 2, checkpoint_positions=prompt.checkpoint_positions
        )
        self._run.run()
        assert reply.tokens == alone(prompt.tokens, 2, stages=2)
        unchanged = max((shared(prompt, each) for each in self._earlier), default=0)
        self._earlier.append(prompt)
        return reply.cached_tokens, unchanged - reply.cached_tokens


@templates("Qwen3.5-4B")
def test_after_ten_tool_rounds_and_a_new_question_all_that_is_unchanged_is_cached(codec):
    hybrid = Hybrid(codec)
    messages = [Message("system", "s" * 6000), Message("user", "u" * 7000)]
    hybrid.send(messages)
    for number in range(10):
        messages += tool_round(number, "r" * 300, "t" * 1700)
        assert hybrid.send(messages)[1] <= OPENING_TOKENS
    cached, again = hybrid.send(
        [*messages, Message("assistant", "Done."), Message("user", "Next?")]
    )
    assert cached > 13_000 and again <= OPENING_TOKENS


@templates("Qwen3.5-4B")
def test_questions_after_one_system_prompt_reuse_it_from_the_second(codec):
    hybrid, system = Hybrid(codec), Message("system", "s" * 1800)
    first, *others = (hybrid.send([system, Message("user", each * 50)])[0] for each in "abcd")
    assert first == 0 and min(others) > 1800


@templates("Qwen3.5-4B")
@settings(max_examples=8, phases=[Phase.generate])
@given(seed=st.integers(0, 2**32), slots=st.integers(1, 4), chunk=st.sampled_from([16, 512]))
def test_agents_never_prefill_more_than_a_messages_opening_twice(
    codecs, template, seed, slots, chunk
):
    rng, hybrid, histories = random.Random(seed), Hybrid(codecs(template), slots, chunk), []

    def text():
        return f"{rng.getrandbits(32):x}".ljust(rng.choice([10, 40, 300]), "x")

    systems, seen = [Message("system", text()) for _ in range(2)], set()
    for number in range(30):
        move = rng.choices(["start", "ask", "call", "retry"], [1, 2, 12, 1])[0]
        if not histories or (move == "start" and len(histories) < 3):
            histories.append(messages := [rng.choice(systems), Message("user", text())])
        else:
            messages = rng.choice(histories)
            if move == "ask":
                messages += [Message("assistant", text(), text()), Message("user", text())]
            elif move == "call":
                messages += tool_round(number, text(), text())
        again = hybrid.send(messages)[1]
        # A new system prompt may follow the same tools, at a place that nothing could foresee.
        assert again <= OPENING_TOKENS or messages[0] not in seen
        seen.add(messages[0])
