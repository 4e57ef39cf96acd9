"""Reads the images in a chat, and decides which of those that cannot be read refuse the request.

A client cannot take back an earlier turn, so a refusal of an image there would end its conversation
for good. Such an image becomes a note, which tells the model why it is missing.
"""

import asyncio
import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace

import structlog

from evener.errors import InputError, TooLargeError
from evener.pipeline.images import PromptImage
from gateway.cluster.images import EncoderError, ImageEncoder
from gateway.text.chat import Chat, Message
from gateway.text.images import MAX_IMAGES, file_at, has_images, mark_of, split_at_images

log = structlog.get_logger()


class _Pictured:
    """A message's text, split at its images, and those that were read under a salt in an epoch."""

    def __init__(self, message: Message, salt: str | None, epoch: int) -> None:
        self.parts = split_at_images(message.content)
        self.images: dict[int, PromptImage] = {}  # by their places among the parts


async def with_images_read(
    chat: Chat, encoder: ImageEncoder, salt: str | None, encode: Callable[[str], Sequence[int]]
) -> Chat:
    """Return the chat with a mark or a note in the place of each image's address."""
    pictured = {
        at: message.derived(_Pictured, salt, encoder.epoch)
        for at, message in enumerate(chat.messages)
        if has_images(message.content)
    }
    parts = {at: list(each.parts) for at, each in pictured.items()}
    places = [(at, odd) for at in parts for odd in range(1, len(parts[at]), 2)]
    if not places:
        return chat
    if encoder.is_available and len(places) > MAX_IMAGES:
        raise TooLargeError(
            f"The request has {len(places):,} images, over the limit of {MAX_IMAGES}. Leave out "
            "the oldest."
        )
    first_new = _first_refusable(chat.messages, encoder.is_available)
    images: dict[str, PromptImage] = {}
    reasons: set[str] = set()
    failure: EncoderError | None = None
    for at, odd in reversed(places):  # so that a refusal comes before any other work
        try:
            encoder.check_available()
            if chat.messages[at].role == "assistant":
                raise InputError("An assistant's message can hold no image.")
            if not (image := pictured[at].images.get(odd)):
                if failure:  # each call would try to start the encoder again
                    raise failure
                data = await asyncio.to_thread(file_at, parts[at][odd])
                image = pictured[at].images[odd] = await encoder.prepare(data, salt, encode)
        except (InputError, EncoderError) as error:
            if at >= first_new:
                raise
            reasons.add(str(error))
            why = str(error) if encoder.is_available else "This model reads only text."
            if isinstance(error, EncoderError):
                failure = error
                why = "The vision encoder cannot start."  # its own words may differ in each turn
            parts[at][odd] = f"\n[image: left out. {why}]\n"
        else:
            parts[at][odd] = mark_of(image.key)
            images[parts[at][odd]] = image
    for reason in reasons:
        log.warning("showing the model a note in place of an image", reason=reason)
    messages = list(chat.messages)
    for at, texts in parts.items():
        messages[at] = messages[at].derived(_with_content, "".join(texts))
    return replace(chat, messages=messages, images=images)


def _with_content(message: Message, content: str) -> Message:
    return replace(message, content=content)


def _first_refusable(messages: Sequence[Message], reads_images: bool) -> int:
    """Return where the messages begin that the client has just added, and so can still change.

    An agent must go on with a model that reads no images, whatever its tools return.
    """
    roles = [message.role for message in messages]
    if not reads_images:
        return len(roles) - 1 if roles[-1] == "user" and "tool" not in roles[-2:] else len(roles)
    results = itertools.takewhile(lambda role: role in ("tool", "system"), reversed(roles))
    return len(roles) - max(1, len(list(results)))
