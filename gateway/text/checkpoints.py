"""Find where later prompts are likely to diverge from a chat's, by rendering some of them."""

import bisect
from collections.abc import Callable, Sequence

from gateway.text.chat import Message

# It returns the messages as text, or nothing if the template refuses them.
Render = Callable[[Sequence[Message]], str]

MIN_SKIPPED_MESSAGES = 32  # with fewer, rendering the tools once more may cost what they save

_QUESTION = "\N{REPLACEMENT CHARACTER}"  # which no real one begins with


def system_end(text: str, system: Sequence[Message], render: Render) -> int:
    """Return how much of `text` any chat with the same system prompt and tools would share."""
    shared = _shared_length(text, render([*system, Message("user", _QUESTION)]))
    return len(text[:shared].rstrip())  # white space may merge with a question's first token


def message_ends(
    text: str, messages: Sequence[Message], render: Render, render_prompt: Render
) -> list[int]:
    """Return where in `text` the last user's message ends, and where the last of all does.

    At the next user's message, many templates drop the reasoning since the first of these, and
    some move the tools. It is the same through a tool loop, so one snapshot serves all rounds.
    `render_prompt` renders messages in the way that gave `text`.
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
    """Skip from the first reply to the last, which leaves the roles in an order that is valid."""
    replies = [index for index, message in enumerate(messages) if message.role == "assistant"]
    return [*messages[: replies[0]], *messages[replies[-1] :]] if replies else messages


def _shared_length(text: str, other: str) -> int:
    """Return the length of the prefix that two texts share."""
    lengths = range(1, len(other) + 1)
    return bisect.bisect_left(lengths, True, key=lambda length: not text.startswith(other[:length]))
