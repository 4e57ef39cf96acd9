"""Run a model's chat template in a sandbox."""

import functools
import re
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from typing import Any

import jinja2

from evener.errors import ContextError, InputError
from gateway.text.capabilities import QUESTION, find_capabilities
from gateway.text.chat import EFFORTS, Json
from gateway.text.loop_rewrite import RENDERING, with_resumable_loops
from gateway.text.prefix_cache import PrefixCache
from gateway.text.reasoning import THINK, find_reasoning_format
from gateway.text.rendering import (
    MAX_CACHE_BYTES,
    ImpureTemplateError,
    Iteration,
    Rendering,
    raise_exception,
)
from gateway.text.sandbox import PureSandbox, Sandbox
from gateway.text.tool_calls.formats import find_tool_format

# Some four million tokens. A template may repeat what it is given any number of times.
MAX_PROMPT_CHARACTERS = 2**24


class ChatTemplate:
    """This compiled template knows its formats, and what trial renderings show that it accepts."""

    def __init__(self, source: str | None, special_tokens: Mapping[str, str]) -> None:
        """Compile the Jinja `source`, and find out by trial renderings what it accepts.

        `special_tokens` maps variables such as `bos_token` to their text. A missing or broken
        source raises nothing here, but is described in `fault`.
        """
        self.source = source or ""
        self.special_tokens = special_tokens
        self._iterations = PrefixCache[Iteration](MAX_CACHE_BYTES)
        self._given = {
            **special_tokens,
            "raise_exception": raise_exception,
            "strftime_now": lambda format: datetime.now().strftime(format),
        }
        self._template = None
        self.fault = "" if source else "has no chat template"  # it follows "This model"
        try:
            self._template = _compiled(source) if source else None
        except jinja2.TemplateError as error:
            self.fault = f"has a chat template that Evener cannot read ({error})"

        # Some vision models' templates take a message's content only as a list of parts.
        self._wants_parts = False
        if QUESTION["content"] not in self._attempt(QUESTION):
            self._wants_parts = QUESTION["content"] in self._attempt(_in_parts(QUESTION))
        self.tool_format = find_tool_format(self.source)
        self.reasoning_format = find_reasoning_format(self.source)
        self.lists_tools = re.search(r"\btools\b", self.source) is not None
        self.writes_calls = "tool_calls" in self.source
        self._efforts = self._known_efforts()
        self.capabilities = find_capabilities(
            self._attempt, takes_tools=self.tool_format is not None
        )

    def nearest_effort(self, effort: str) -> str:
        """Return the nearest reasoning effort that the template knows, or of two, the higher."""
        return min(
            reversed(self._efforts),
            key=lambda known: abs(EFFORTS.index(known) - EFFORTS.index(effort)),
            default=effort,
        )

    def render(
        self, messages: Sequence[Json], variables: Json, open_reply: bool, salt: str | None = None
    ) -> str:
        """Render the messages as a prompt. `open_reply` is transformers' `add_generation_prompt`.

        The output of the template's loops is cached and reused among calls with the same `salt`,
        unless that is None. The cache refers to the messages, so none may change afterwards.
        """
        if self._template is None:
            raise InputError(
                f"This model {self.fault}. Send it text, at /v1/completions, or serve it with "
                "--chat-template-file and the chat_template.jinja from its publisher's repo."
            )
        shown = list(map(_in_parts, messages) if self._wants_parts else messages)
        given = variables | self._given | {"messages": shown, "add_generation_prompt": open_reply}
        try:
            try:
                rendering = Rendering(self._iterations, salt)
                output = self._template.generate(given | {RENDERING: rendering})
                return _collected(output, rendering.parts)
            except ImpureTemplateError:  # it gets copies, since later requests share the messages
                return _collected(self._plain_template.generate(_copied(given)), [])
        except ContextError:
            raise
        except Exception as error:  # it is a program, and may fail in any way on what it is given
            raise InputError(f"The model's chat template refused the messages: {error}") from None

    @functools.cached_property
    def _plain_template(self) -> jinja2.Template:
        """Return the template compiled with no loop cache, so that it may change its input."""
        return Sandbox().from_string(self.source)

    def _known_efforts(self) -> list[str]:
        """Return the reasoning efforts that the template neither refuses nor turns into another.

        A trial prompt is rendered with each. If all come out the same, the list is empty.
        """
        prompts = {
            effort: self._attempt(QUESTION, enable_thinking=True, reasoning_effort=effort)
            for effort in (self.reasoning_format or THINK).efforts
        }
        named = [
            effort for effort, prompt in prompts.items() if re.search(rf"(?i)\b{effort}\b", prompt)
        ]
        taken = {"", *(prompts[effort] for effort in named)}
        is_ignored = len(set(prompts.values())) == 1
        return [
            effort
            for effort in prompts
            if not is_ignored and (effort in named or prompts[effort] not in taken)
        ]

    def _attempt(self, *messages: Json, **variables: Any) -> str:
        """Return the messages' prompt, or "" if the template refuses them."""
        try:
            return self.render(messages, {"tools": None} | variables, open_reply=True)
        except InputError:
            return ""


def _compiled(source: str) -> jinja2.Template:
    """Compile a template so that its loops can skip the iterations that they have made before."""
    sandbox = PureSandbox()
    tree = with_resumable_loops(sandbox.parse(source))
    tree.set_environment(sandbox)
    return sandbox.from_string(tree)


def _collected(output: Iterable[str], parts: list[str]) -> str:
    """Append a template's output to `parts` as it comes, and return all the parts joined.

    Raise if they are too long. The template's loops may add cached output to `parts` meanwhile.
    """
    length = 0
    for part in output:
        parts.append(part)
        if (length := length + len(part)) > MAX_PROMPT_CHARACTERS:
            break
    if sum(map(len, parts)) > MAX_PROMPT_CHARACTERS:
        raise ContextError(f"The prompt is too long: over {MAX_PROMPT_CHARACTERS:,} characters.")
    return "".join(parts)


def _in_parts(message: Json) -> Json:
    """Return a message with its content as a list of one text part."""
    return message | {"content": [{"type": "text", "text": message["content"] or ""}]}


def _copied(value: Any) -> Any:
    """Copy a JSON value, several times as fast as `copy.deepcopy` does."""
    if isinstance(value, dict):
        return {key: _copied(item) for key, item in value.items()}
    return [_copied(item) for item in value] if isinstance(value, list) else value
