"""Find where later prompts are likely to diverge from a chat's, by rendering some of them."""

import bisect
from collections.abc import Callable, Sequence

from gateway.text.chat import Message

# It returns the messages as text, or nothing if the template refuses them.
Render = Callable[[Sequence[Message]], str]

MIN_SKIPPED_MESSAGES = 32  # with fewer, rendering the tools once more may cost what they save

_QUESTION = "\N{REPLACEMENT CHARACTER}"  # which no real one begins with


def system_end(text: str, system: Sequence[Message], render: Render) -> int:
    """Return the length of the start of the prompt `text` that no question could change.

    Any chat with the same `system` messages and tools shares that start. `render` turns messages
    into text with this chat's tools.
    """
    shared = _shared_length(text, render([*system, Message("user", _QUESTION)]))
    return len(text[:shared].rstrip())  # white space may merge with a question's first token


def message_ends(
    text: str, messages: Sequence[Message], render: Render, render_prompt: Render
) -> list[int]:
    """Return where the user's last message, if any, and the last of all end in the prompt `text`.

    Later prompts are likely to diverge at these offsets. Once the user writes again, many templates
    drop the reasoning after the first offset, and some move the tools. That offset stays the same
    through a loop of tool calls, so one snapshot of recurrent state serves all its rounds.

    `render` renders messages with no reply opened, and `render_prompt` in the way that gave `text`.
    """

    def shared_with(count: int, *endings: Sequence[Message]) -> int:
        """Return how much of `text` the first `count` messages keep, whichever ending follows."""

        def shared(prompt: str, start: Sequence[Message]) -> int:
            return min(_shared_length(prompt, render([*start, *ending])) for ending in endings)

        # Counted from the end, the answer is the same without the chat's middle, and far quicker.
        start = _without_middle(messages[:count])
        rest = messages[count:]
        if count - len(start) > MIN_SKIPPED_MESSAGES:
            short = render_prompt([*start, *rest])
            tail = short[shared(short, start) :]
            if short and text.endswith(tail):
                return len(text) - len(tail)
        return shared(text, messages[:count])

    end = shared_with(len(messages), [])
    next_turn = [Message("assistant", "!"), Message("user", _QUESTION)]
    users = [index for index, message in enumerate(messages) if message.role == "user"]
    if not users:
        return [end]
    if users[-1] == len(messages) - 1:
        return [min(end, shared_with(len(messages), next_turn)), end]
    return [shared_with(users[-1] + 1, [], next_turn), end]


def _without_middle(messages: Sequence[Message]) -> Sequence[Message]:
    """Drop the messages from the first reply until the last, which keeps the roles' order valid."""
    replies = [index for index, message in enumerate(messages) if message.role == "assistant"]
    return [*messages[: replies[0]], *messages[replies[-1] :]] if replies else messages


def _shared_length(text: str, other: str) -> int:
    """Return the length of the prefix that two texts share."""
    lengths = range(1, len(other) + 1)
    return bisect.bisect_left(lengths, True, key=lambda length: not text.startswith(other[:length]))
