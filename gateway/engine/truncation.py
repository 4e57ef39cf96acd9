"""Drops a chat's oldest messages until it fits, for a client that asks for that."""

import bisect
from collections.abc import Callable, Sequence
from dataclasses import replace

from gateway.text.chat import Chat, Message


def truncated(chat: Chat, fits: Callable[[Chat], bool], step_characters: int) -> Chat:
    """It keeps the leading system messages and the user's last one, even if those do not fit.

    Messages go `step_characters` at a time, so that several turns in a row start alike and can
    reuse each other's prompt.
    """
    if fits(chat):
        return chat
    messages = list(chat.messages)
    start = next((at for at, each in enumerate(messages) if each.role != "system"), len(messages))
    last_user = max((at for at, each in enumerate(messages) if each.role == "user"), default=start)

    def kept(cut: int) -> Chat:
        task = messages[last_user : last_user + 1] if cut > last_user else []
        return replace(chat, messages=[*messages[:start], *task, *messages[cut:]])

    cuts = _cuts(messages, start, last_user, step_characters)
    return kept(cuts[bisect.bisect(cuts, False, hi=len(cuts) - 1, key=lambda at: fits(kept(at)))])


def _cuts(messages: Sequence[Message], start: int, last_user: int, step: int) -> list[int]:
    """Where what is kept may begin: at a user's message, or after the last one at the model's."""
    cuts, latest, dropped = [start], start, 0
    for at, message in enumerate(messages[start:], start):
        if message.role == ("user" if at <= last_user else "assistant"):
            latest = at
            if dropped >= step:
                cuts.append(at)
                dropped = 0
        arguments = sum(len(str(call.arguments)) for call in message.tool_calls)
        dropped += len(message.content) + len(message.reasoning) + arguments
    return [*cuts, latest]
