"""Check and convert only those messages of a gRPC chat that no recent request began with."""

import base64
from collections.abc import Sequence
from typing import NamedTuple

from evener.v1 import gateway_pb2
from gateway.api.limits import MessageSize
from gateway.engine.callers import current_caller
from gateway.engine.chat_images import image_token_bytes
from gateway.text import images
from gateway.text.chat import Message, ToolCall
from gateway.text.prefix_cache import PrefixCache


class _Item(NamedTuple):
    data: bytes
    message: Message
    size: MessageSize  # of this one and all before it


def take_messages(
    request: gateway_pb2.GenerateRequest, history: PrefixCache[_Item]
) -> list[Message]:
    """Return a request's chat messages, converted, and clear them from `request`.

    Leading messages that match a recent chat in the cache `history` are reused, and this chat is
    cached in turn. This also checks the request's size and charges it to the memory budget.
    """
    given = request.chat.messages
    size_bytes = request.ByteSize()
    MessageSize(containers=len(given)).check()
    serialized = [message.SerializeToString() for message in given]

    def count_shared(kept: Sequence[_Item]) -> int:
        """Return how many leading messages of a cached chat equal this request's."""
        pairs = enumerate(zip(kept, serialized, strict=False))
        return next(
            (i for i, (old, new) in pairs if old.data != new), min(len(kept), len(serialized))
        )

    caller = current_caller()
    key = "gRPC", caller.tenant, request.cache_salt
    found = history.find(key, count_shared)
    items = list(found.parts)
    new = given[len(items) :]
    sizes = [items[-1].size if items else MessageSize()]
    for message in new:
        sizes.append(sizes[-1].with_message(message))
    if given:
        request.chat.ClearField("messages")
    caller.memory.add(sizes[-1].with_message(request).parsed_bytes(size_bytes))
    items += map(_Item, serialized[len(items) :], map(_message, new), sizes[1:])
    messages = [item.message for item in items]
    if items and (request.cache_prompt or not request.HasField("cache_prompt")):
        history.keep(key, items, caller.memory.nbytes + image_token_bytes(messages), found)
    return messages


def _message(message: gateway_pb2.ChatMessage) -> Message:
    calls = tuple(ToolCall(c.id, c.name, c.arguments_json) for c in message.tool_calls)
    texts = [message.content] if message.content else []
    content = images.join_parts(texts + [_part(part) for part in message.parts])
    return Message(message.role, content, message.reasoning, calls, message.tool_call_id)


def _part(part: gateway_pb2.ContentPart) -> str:
    """Return a part's text, or for an image a placeholder that holds it as a `data:` URL."""
    if not part.HasField("image"):
        return part.text
    return images.as_text(images.data_url(base64.b64encode(part.image).decode()))
