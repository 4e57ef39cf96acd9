"""From a chat to the tokens of its prompt."""

import functools
import threading

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from evener.checkpoint import read_shape
from evener.checkpoint.locate import locate
from evener.errors import ContextError, InputError
from gateway.engine.input_processor import GenerateRequest, InputProcessor
from gateway.text.capabilities import QUESTION
from gateway.text.chat import Chat, Message, Tool, ToolCall
from gateway.text.chat_template import ChatTemplate
from gateway.text.codec import Codec, load_codec
from gateway.text.prompt import chat_prompt
from gateway.text.tokenizer import encode, tokenizer_from_gguf
from testbed.fakes.dialects import DIALECTS, QWEN_JSON, QWEN_XML, WEATHER
from testbed.fakes.families import FAMILIES, parsed
from testbed.models.hub import GRANITE
from testbed.models.tiny import write_gguf

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONTEXT = 2**20
HI = Message("user", "Hi")


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    written = {name: each.write(tmp_path_factory.mktemp(name)) for name, each in DIALECTS.items()}
    return written | {name: str(locate(name, weights=False)) for name in (GRANITE, SMOL)}


@functools.cache
def codec_and_oracle(folder):
    import transformers

    return load_codec(folder), transformers.PreTrainedTokenizerFast.from_pretrained(folder)


def with_template(source, tokenizer=None):
    return Codec(tokenizer or QWEN_JSON.tokenizer(), ChatTemplate(source, {}), [0], {})


def rendered(codec, *messages, **options):
    tokens = chat_prompt(codec, Chat(messages, **options), CONTEXT).tokens
    return codec.tokenizer.decode(tokens, skip_special_tokens=False)


@pytest.mark.parametrize("model", [*DIALECTS, GRANITE, SMOL])
@given(texts=st.lists(st.text() | st.text(" \n<|>a"), min_size=4, max_size=4))
def test_an_ordinary_chat_has_the_tokens_that_transformers_gives_it(folders, model, texts):
    codec, oracle = codec_and_oracle(folders[model])
    assume(codec.guard.hide(texts) == texts)  # there we differ on purpose: see below
    messages = [*map(Message, ("system", "user", "assistant", "user"), texts)]
    tools = [] if model == SMOL else [Tool("weather", texts[0], WEATHER)]
    function = {"name": "weather", "description": texts[0], "parameters": WEATHER}
    whole, closed = (
        oracle.apply_chat_template(
            [{"role": message.role, "content": message.content} for message in messages],
            tools=[{"type": "function", "function": function}] if tools else None,
            add_generation_prompt=opens,
        )["input_ids"]
        for opens in (True, False)
    )
    prompt = chat_prompt(codec, Chat(messages, tools), CONTEXT)
    assert (list(prompt.tokens), prompt.checkpoint_positions[-1]) == (whole, len(closed))


@pytest.mark.parametrize("model", [*DIALECTS, GRANITE])
@given(data=st.data())
def test_control_tokens_that_a_client_sends_stay_text(folders, model, data):
    codec, _ = codec_and_oracle(folders[model])
    added = codec.tokenizer.get_added_tokens_decoder()
    pieces = [token.content for token in added.values()]
    parts = data.draw(st.lists(st.sampled_from([*pieces, "<", "<|", "|>", "x"]), min_size=1))

    def tokens(text):
        text = f"({text})"
        call = ToolCall(text, "weather", {text: [text]})
        messages = [
            Message("system", text),
            Message("user", text),
            Message("assistant", text, text, (call,)),
            Message("tool", text, tool_call_id=text),
        ]
        tool = Tool("weather", text, {"properties": {text: {"enum": [text]}}})
        return chat_prompt(codec, Chat(messages, [tool]), CONTEXT).tokens

    def decoded(tokens):
        return codec.tokenizer.decode(tokens, skip_special_tokens=False)

    plain, loaded = tokens("plain"), tokens("".join(parts))
    assert [token for token in loaded if token in added] == [t for t in plain if t in added]
    assert decoded(loaded) == decoded(plain).replace("(plain)", f"({''.join(parts)})")


def test_a_template_may_assemble_control_tokens_but_not_from_a_clients_keys():
    source = """{{ '<|' + 'role' + '|>' }}{{ note }}{# <tool_call> "arguments" #}
    {%- for key in tools[0].function.parameters %}<{{ key }}>{% endfor %}"""
    codec = with_template(source)
    chat = Chat([HI], [Tool("f", None, {"|end|": 1, "/think": 2})], variables={"note": "<think>"})
    first, *rest = chat_prompt(codec, chat, CONTEXT).tokens
    assert codec.tokenizer.id_to_token(first) == "<|role|>"
    assert codec.tokenizer.decode(rest) == "<think><|end|></think>"
    assert not codec.guard.control_tokens.keys() & rest


@pytest.mark.parametrize("name", ["<|end|", "a><|end|", "|end|>a", "</think", "think><think"])
def test_a_template_cannot_complete_a_control_token_that_a_name_begins_or_ends(name):
    codec = with_template("""{# <tool_call> <parameter= <think> </think> #}
    {%- set call = messages[0].tool_calls[0].function %}<{{ call.name }}>
    {%- for key in call.arguments %}<{{ key }}>{% endfor %}
    {%- for key in tools[0].function.parameters %}<{{ key }}>{% endfor %}""")
    called = Message("assistant", tool_calls=(ToolCall("1", name, {name: 1}),))
    tokens = chat_prompt(codec, Chat([called], [Tool("f", None, {name: 1})]), CONTEXT).tokens
    assert not codec.guard.control_tokens.keys() & tokens
    assert codec.tokenizer.decode(tokens) == f"<{name}>" * 3


def test_a_messages_name_reaches_the_template_as_text():
    codec = with_template("{% for m in messages %}<{{ m.name or '-' }}>{{ m.content }}{% endfor %}")
    names = {"user": "Ann", "assistant": "", "tool": "|end|"}
    messages = [Message(role, "Hi", name=name) for role, name in names.items()]
    tokens = chat_prompt(codec, Chat(messages), CONTEXT).tokens
    assert codec.tokenizer.decode(tokens) == "<Ann>Hi<->Hi<|end|>Hi"
    assert not codec.guard.control_tokens.keys() & tokens


def test_text_does_not_merge_into_a_sentence_piece_control_token():
    metadata = {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": ["<s>", "▁", "<", "s", ">", "s>"],
        "tokenizer.ggml.token_type": [3, 1, 1, 1, 1, 1],
    }
    codec = with_template("<s>{{ messages[0].content }}", tokenizer_from_gguf(metadata, "test"))
    assert list(chat_prompt(codec, Chat([Message("user", "<s>")]), CONTEXT).tokens) == [0, 1, 2, 5]


def test_a_ggufs_penalty_window_and_suppressed_tokens_reach_the_sampler(tiny, tmp_path):
    stated = {"general.sampling.penalty_last_n": 32, "tokenizer.ggml.suppress_tokens": [5, 10**6]}
    stated |= {"general.sampling.xtc_probability": 0.5, "general.sampling.xtc_threshold": 0.25}
    (path,) = write_gguf(tiny(), tmp_path / "tiny.gguf", edit=lambda m, _: m.update(stated))
    inputs = InputProcessor(str(path), read_shape(str(path), "none"))
    sampling = inputs.prepare(GenerateRequest("a"), "id", 99)[0].sampling
    assert (sampling.repeat_last_n, sampling.logit_bias) == (32, ((5, float("-inf")),))
    assert (sampling.xtc_probability, sampling.xtc_threshold) == (0.5, 0.25)


def test_a_gguf_and_its_folder_give_the_same_prompt_and_sampling(tiny, tmp_path):
    recommended = {"general.sampling.temp": 0.5, "general.sampling.top_k": 20}
    (path,) = write_gguf(tiny(), tmp_path / "tiny.gguf", edit=lambda m, _: m.update(recommended))
    from_gguf, from_folder = (
        prepare(str(model), Chat([Message("user", "héllo")])) for model in (path, tiny().path)
    )
    assert (from_gguf.prompt, from_gguf.stop_tokens) == (from_folder.prompt, {0})
    assert (from_gguf.sampling.temperature, from_gguf.sampling.top_k) == (0.5, 20)


def prepare(model, prompt, context=CONTEXT):
    inputs = InputProcessor(model, read_shape(model, "none"))
    return inputs.prepare(GenerateRequest(prompt), "id", context)[0]


@pytest.mark.parametrize(
    ("stated", "expected"),
    [
        ({}, (1, 1, 1)),
        ({"temperature": 0.6, "top_p": 0.95, "repetition_penalty": 1.05}, (0.6, 0.95, 1.05)),
        ({"temperature": 0.6, "do_sample": False}, (0, 1, 1)),
        ({"temperature": -1, "top_p": "most", "top_k": [3]}, (1, 1, 1)),
    ],
)
def test_a_models_own_sampling_is_the_default_where_it_is_usable(tmp_path, stated, expected):
    sampling = prepare(QWEN_JSON.write(tmp_path, **stated), "a").sampling
    assert (sampling.temperature, sampling.top_p, sampling.repetition_penalty) == expected


@pytest.mark.parametrize(
    ("asked", "used"),
    [("minimal", "low"), ("medium", "medium"), ("high", "xhigh"), ("max", "xhigh")],
)
def test_an_effort_becomes_the_nearest_that_the_template_takes(asked, used):
    assert f"effort {used}<" in rendered(with_template(QWEN_XML.template), HI, effort=asked)


def test_reasoning_that_a_template_always_opens_is_closed_when_not_wanted():
    codec = with_template("{{ '<think>\\n' if add_generation_prompt }}")
    assert rendered(codec, HI) == "<think>\n"
    assert rendered(codec, HI, thinking=False) == "<think>\n\n</think>\n\n"


def test_newlines_after_reasoning_that_the_prompt_closed_are_no_part_of_the_answer():
    syntax = chat_prompt(with_template("<think></think>"), Chat([HI]), CONTEXT).syntax
    assert parsed(syntax, "\nHi.") == [("text", "Hi.")]


def test_harmony_without_reasoning_starts_from_an_empty_analysis():
    family = FAMILIES["gpt-oss"]
    codec = with_template(family.template + "{{ reasoning_effort }}", family.tokenizer())
    assert rendered(codec, HI, effort="max").endswith("high")
    assert rendered(codec, HI, thinking=False).endswith(family.thinks.format(""))


def test_a_format_adds_the_tokens_that_end_its_turns():
    family = FAMILIES["glm-4.7"]
    codec = with_template(family.template, family.tokenizer())
    assert {*map(codec.tokenizer.id_to_token, codec.stop_tokens)} == {"<|user|>", "<|observation|>"}


def test_the_body_of_a_generation_tag_is_rendered():
    assert rendered(with_template("a{% generation %}b{% endgeneration %}"), HI) == "ab"


def test_a_template_that_changes_what_it_is_given_changes_no_later_rendering():
    changes = "{% set _ = tools.append(0) if tools %}{% set _ = messages[0].update(content='') %}"
    codec = with_template(
        "{# <|tool_call|> #}{{ messages[0].content }} {{ (tools or []) | length }}" + changes
    )
    prompt = chat_prompt(codec, Chat([HI], [Tool("f")]), CONTEXT)
    assert (prompt.text, prompt.checkpoint_positions) == ("Hi 1", (len(prompt.tokens),))
    assert QUESTION["content"]


ROLES = "{% for m in messages %}{{ m.role }}: {{ m.content }};{% endfor %}"


@pytest.mark.parametrize(
    ("refused", "roles", "expected"),
    [
        ("false", ["system"], "system: 0;"),
        ("messages[-1].role == 'system'", ["system"], "user: 0;"),
        ("messages[0].role == 'system'", ["system", "user"], "user: 0;user: 1;"),
        ("messages[0].role == 'system' or messages[1]", ["system", "user"], "user: 0\n\n1;"),
    ],
)
def test_a_system_message_that_the_template_refuses_comes_from_the_user(refused, roles, expected):
    codec = with_template(f"{{{{ raise_exception('No.') if {refused} }}}}{ROLES}")
    assert rendered(codec, *(Message(role, str(n)) for n, role in enumerate(roles))) == expected


def test_calls_become_a_turn_each_for_a_template_that_shows_one():
    call = "{{ m.tool_calls[0].function.arguments.n if m.tool_calls else m.content }};"
    codec = with_template(f"{{# [TOOL_CALLS] #}}{{% for m in messages %}}{call}{{% endfor %}}")
    calls = tuple(ToolCall(id, "f", {"n": n}) for n, id in enumerate("ab"))
    results = (Message("tool", id, tool_call_id=id) for id in "ba")
    assert rendered(codec, HI, Message("assistant", tool_calls=calls), *results) == "Hi;0;a;1;b;"


def test_a_late_system_message_keeps_its_role_where_the_template_allows():
    messages = HI, Message("assistant", "Yes?"), Message("system", "Be brief.")
    assert "system\nBe brief." in rendered(with_template(QWEN_JSON.template), *messages)
    assert "user\nBe brief." in rendered(with_template(QWEN_XML.template), *messages)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (None, "no chat template"),
        ("{% if %}", "cannot read"),
        ("{{ raise_exception('bad: ' + messages[0].content) }}", r"bad: <\|end\|>$"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
    ],
)
def test_a_template_that_cannot_render_says_why(source, message):
    with pytest.raises(InputError, match=message):
        rendered(with_template(source), Message("user", "<|end|>"))


def test_tools_are_refused_by_name_where_the_template_has_no_format_for_them():
    codec = with_template("{{ messages[0].content }}")
    with pytest.raises(InputError, match="'tools'"):
        rendered(codec, HI, tools=[Tool("f")])
    assert rendered(codec, HI, tools=[Tool("f")], tool_choice="none") == "Hi"


def test_tools_that_may_not_be_called_are_hidden_from_a_model_that_spells_out_its_calls(folders):
    codec = load_codec(folders["granite"])
    assert "weather" in rendered(codec, HI, tools=[Tool("weather")])
    assert "weather" not in rendered(codec, HI, tools=[Tool("weather")], tool_choice="none")


def test_other_threads_run_while_a_long_prompt_is_tokenised():
    tokenizer, turns, done = QWEN_JSON.tokenizer(), [], threading.Event()
    text = "word " * 50_000

    def count_turns():
        while not done.wait(0.0005):
            turns.append(None)

    thread = threading.Thread(target=count_turns)
    thread.start()
    before = len(turns)
    encode(tokenizer, text)
    during = len(turns) - before
    done.set()
    thread.join()
    assert during > 5


def test_a_hopeless_prompt_is_refused_before_all_of_it_is_tokenised(folders):
    with pytest.raises(ContextError, match=r"at least \d{6} tokens > 4095"):
        prepare(folders["granite"], Chat([Message("user", "word " * 2_000_000)]), 4096)


def test_an_effort_that_a_template_would_take_for_its_highest_becomes_the_nearest_it_knows():
    source = "Effort: {{ reasoning_effort if reasoning_effort in ['low', 'high'] else 'max' }}"
    nearest = ChatTemplate(source, {}).nearest_effort
    assert [*map(nearest, ["minimal", "low", "medium", "max"])] == ["low", "low", "high", "max"]


def test_a_template_that_prints_every_tools_parameters_gets_some_for_a_tool_without():
    source = (
        "{# <tool_call> </arg_key><arg_value> #}{{ messages | tojson }}"
        "{% for tool in tools or () %}{{ tool.function.parameters | tojson }}{% endfor %}"
    )
    codec = Codec(FAMILIES["glm-4.7"].tokenizer(), ChatTemplate(source, {}), (), {})
    prompt = chat_prompt(codec, Chat([Message("user", "Hi")], tools=[Tool("moor")]), 4096)
    assert prompt.text.endswith('{"type": "object", "properties": {}}')


def test_tools_for_a_template_without_a_format_are_refused_with_the_flag_that_helps():
    with pytest.raises(InputError, match="--chat-template-file"):
        chat_prompt(with_template("{{ messages }}"), Chat([HI], [Tool("f")]), CONTEXT)
