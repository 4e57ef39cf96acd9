"""Drop a chat's oldest messages until it fits, for a client that asks for that."""

import bisect
from collections.abc import Callable
from dataclasses import replace

from tokenizers import Tokenizer

from gateway.text.chat import Chat, Message
from gateway.text.images import IMAGE_MARK
from gateway.text.tokenizer import encode

_SAMPLE_CHARACTERS = 1024


def truncated(
    chat: Chat, fits: Callable[[Chat], bool], tokenizer: Tokenizer, step_tokens: int
) -> Chat:
    """Return the chat with enough of its oldest messages dropped that `fits` accepts it.

    The leading system messages and the user's last one stay, even if those do not fit. Messages go
    about `step_tokens` at a time, so that several turns in a row start alike and can reuse each
    other's prompt.
    """
    if fits(chat):
        return chat
    messages = list(chat.messages)
    start = next((i for i, each in enumerate(messages) if each.role != "system"), len(messages))
    last_user = max((i for i, each in enumerate(messages) if each.role == "user"), default=start)

    def kept(cut: int) -> Chat:
        """Return the chat from message `cut` on, with the messages that always stay in front."""
        task = messages[last_user : last_user + 1] if cut > last_user else []
        return replace(chat, messages=[*messages[:start], *task, *messages[cut:]])

    # A cut is before a user's message or, after the user's last, before one of the assistant's.
    cuts = [start]
    latest_cut = start
    dropped_tokens = 0.0  # since the last of `cuts`
    for index, message in enumerate(messages[start:], start):
        if message.role == ("user" if index <= last_user else "assistant"):
            latest_cut = index
            if dropped_tokens >= step_tokens:
                cuts.append(index)
                dropped_tokens = 0
        dropped_tokens += _estimated_tokens(message, tokenizer)
        dropped_tokens += sum(
            len(chat.images[mark].tokens) for mark in IMAGE_MARK.findall(message.content)
        )
    first_fitting = bisect.bisect(cuts, False, key=lambda cut: fits(kept(cut)))
    return kept([*cuts, latest_cut][first_fitting])


def _estimated_tokens(message: Message, tokenizer: Tokenizer) -> float:
    """Estimate a message's tokens from those of its start, without tokenising all of it."""
    arguments = (str(call.arguments) for call in message.tool_calls)
    text = " ".join([message.content, message.reasoning, *arguments])
    sample = text[:_SAMPLE_CHARACTERS]
    return len(encode(tokenizer, sample)) * len(text) / len(sample)
