"""Finds where later prompts are likely to diverge from a chat's, by rendering some of them."""

import bisect
from collections.abc import Callable, Sequence

from gateway.text.chat import Message

# The messages with no reply opened, or nothing if the template refuses them.
Render = Callable[[Sequence[Message]], str]

_ANSWER = Message("assistant", "!")
_QUESTION = Message("user", "\N{REPLACEMENT CHARACTER}")  # which no real one begins with


def system_end(text: str, system: Sequence[Message], render: Render) -> int:
    """How much of `text` another chat would share that had only its system prompt and tools."""
    shared = _shared_length(text, render([*system, _QUESTION]))
    return len(text[:shared].rstrip())  # white space may merge with a question's first token


def message_ends(text: str, messages: Sequence[Message], render: Render) -> list[int]:
    """Where in `text` the last user's message ends, and where the last of all does.

    At the next user's message, many templates drop the reasoning since the first of these, and
    some move the tools. It is the same through a tool loop, so one snapshot serves all rounds.
    """
    end = _shared_length(text, render(messages))
    users = [index for index, message in enumerate(messages) if message.role == "user"]
    if not users:
        return [end]
    asked = messages[: users[-1] + 1]
    asked_end = end if len(asked) == len(messages) else _shared_length(text, render(asked))
    return [min(asked_end, _shared_length(text, render([*asked, _ANSWER, _QUESTION]))), end]


def _shared_length(text: str, other: str) -> int:
    lengths = range(1, len(other) + 1)
    return bisect.bisect_left(lengths, True, key=lambda length: not text.startswith(other[:length]))
