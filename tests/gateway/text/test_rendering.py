"""A rendering that skips iterations gives the text of one that runs them all."""

import copy
import time
from random import Random

import pytest

from gateway.text import rendering
from gateway.text.chat_template import ChatTemplate
from gateway.text.sandbox import Sandbox
from testbed.published import PUBLISHED, published

SHOW = "{{ m.role }}:{{ m.content }}{{ m.tool_calls | default([]) | tojson }};"
NS = "{% set ns = namespace(n=0, last=none) %}"
LAST_QUESTION = """{% for m in messages %}
{% if m.role == 'user' %}{% set ns.n = loop.index %}{% endif %}
{% endfor %}"""


def loop(body, before="", after="", over="messages"):
    return f"{before}{{% for m in {over} %}}{SHOW}{body}{{% endfor %}}{after}"


RESUMABLE = {
    "plain": loop(""),
    "neighbours": loop(
        "{{ loop.previtem.role if not loop.first }}{{ loop.last or loop.nextitem.role }}"
    ),
    "indexed": loop("{{ messages[loop.index0 + 3] }}{{ messages[0].role }}"),
    "counter": loop("{% set ns.n = ns.n + 1 %}{% set ns.last = m %}{{ ns.n }}", NS, "{{ ns }}"),
    "last question": loop("{{ loop.index > ns.n }}", NS + LAST_QUESTION),
    "macro": loop(
        "{{ f() }}",
        NS + "{% macro f() %}{% set ns.n = ns.n + 2 %}{{ ns.n }}{{ flag }}{% endmacro %}",
    ),
    "inner loop": loop("{% for c in m.content if loop.index %}{{ loop.length }}{% endfor %}"),
    "slice": loop("{{ flag }}", over="messages[1:]"),
    "continue": loop("{% if m.role == 'tool' %}{% continue %}{% endif %}!"),
    "alias": loop(
        "{% set b.n = b.n + 1 %}{{ ns.n }}",
        NS + "{% set b = ns if flag is true else namespace(n=0, last=none) %}",
    ),
}
OTHERS = {
    "length": loop("{{ loop.length }}{{ loop.revindex }}"),
    "count": loop("{{ messages | length }}"),
    "from the end": loop("{{ messages[-1].content }}"),
    "wrapping": loop("{{ messages[loop.index0 - 1].content }}"),
    "future": loop("{{ messages[loop.index:] | length }}"),
    "through a macro": loop("{{ f() }}", "{% macro f() %}{{ messages[-1].content }}{% endmacro %}"),
    "through a copy": loop("{{ all[loop.index0 + 5] }}", "{% set all = messages[1:] %}"),
    "changed": loop("{{ loop.changed(m.role) }}"),
    "cycler": loop("{{ c.next() }}", "{% set c = cycler(1, 2, 3) %}"),
    "append": loop("{{ seen.append(m.role) }}", "{% set seen = [] %}", "{{ seen }}"),
    "mutation": loop("{{ m.update(content=m.content + '!') }}"),
    "identity": loop("{% set ns.last = ns.last or m %}", NS, "{{ ns.last is sameas messages[0] }}"),
    "iterator": loop("{% break %}", "{% set all = messages | select %}", "{{ all | list }}", "all"),
    "break": loop("{% if m.content == 'é' %}{% break %}{% endif %}"),
    "late variable": loop("{{ flag }}", after="{% set flag = 7 %}"),
}


@pytest.fixture(autouse=True)
def short_loops(monkeypatch):
    monkeypatch.setattr(rendering, "MIN_ITEMS", 2)


def conversations(random, count):
    """Yield one conversation as it grows, and as a client now and then edits or trims it."""

    def words():
        return random.choice(["a", "b c", " d\n", "é", "<think>e</think>f"])

    def turn():
        if random.random() < 0.25:
            return [{"role": "assistant", "content": words()}, {"role": "user", "content": words()}]
        arguments = random.choice([{"a": 1, "b": 2}, {"b": 2, "a": 1}, {"a": True, "b": 2.0}])
        call = {
            "id": "0" * 9,
            "type": "function",
            "function": {"name": "f", "arguments": arguments},
        }
        reply = {
            "role": "assistant",
            "content": "",
            "reasoning_content": words(),
            "tool_calls": [call],
        }
        return [reply, {"role": "tool", "tool_call_id": call["id"], "content": words()}]

    messages = [{"role": "system", "content": "s"}, {"role": "user", "content": "q"}]
    for _ in range(count):
        at = 2 * random.randint(1, len(messages) // 2)
        kept = [messages, messages[:at], [*messages[:at], *turn(), *messages[at + 2 :]]]
        messages = [*random.choices(kept, [8, 1, 2])[0], *turn()]
        yield copy.deepcopy(messages) if random.random() < 0.2 else messages


def check_against_whole_runs(source, count):
    random = Random(0)
    tokens = {"bos_token": "<s>", "eos_token": "</s>"}
    template = ChatTemplate(source, tokens)
    whole = Sandbox().from_string(source, {"strftime_now": time.strftime, **tokens})
    function = {
        "name": "f",
        "description": "F.",
        "parameters": {"type": "object", "properties": {}},
    }
    for messages in conversations(random, count):
        flag = random.choice([1, 1, 1, True])
        variables = {
            "flag": flag,
            "enable_thinking": flag is True,
            "tools": [{"type": "function", "function": function}],
        }
        expected = whole.render(
            variables, messages=copy.deepcopy(messages), add_generation_prompt=True
        )
        assert template.render(messages, variables, True, "salt") == expected


@pytest.mark.parametrize("name", RESUMABLE | OTHERS)
def test_any_template_gives_the_text_of_a_whole_run(name):
    check_against_whole_runs((RESUMABLE | OTHERS)[name], 60)


@pytest.mark.templates
@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_template_gives_the_text_of_a_whole_run(name):
    check_against_whole_runs(published(name).template, 60)


@pytest.mark.parametrize("name", RESUMABLE)
def test_a_turn_runs_only_the_last_iterations_unless_its_salt_is_another(name, monkeypatch):
    template = ChatTemplate(RESUMABLE[name], {})
    messages = [{"role": "tool", "content": str(number)} for number in range(100)]
    runs = []
    fields = rendering._loop_fields
    monkeypatch.setattr(rendering, "_loop_fields", lambda *given: runs.append(1) or fields(*given))

    def iterations(count, salt):
        runs.clear()
        template.render(messages[:count], {}, True, salt)
        return len(runs)

    assert iterations(98, "a") >= 97
    assert iterations(100, "a") <= 6
    assert min(iterations(100, salt) for salt in ("b", None, None)) >= 99
