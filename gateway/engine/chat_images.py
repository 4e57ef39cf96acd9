"""Read the images in a chat, and decide which of those that cannot be read refuse the request.

A client cannot take back an earlier turn, so a refusal of an image there would end its conversation
for good. Such an image becomes a note, which tells the model why it is missing.
"""

import asyncio
import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import structlog

from evener.errors import InputError, TooLargeError
from evener.pipeline.images import PromptImage
from evener.pipeline.mmproj import MAX_IMAGE_TOKENS
from gateway.cluster.images import EncoderStartError, EncodingError, ImageEncoder
from gateway.text.chat import Chat, Message
from gateway.text.images import MAX_IMAGES, count_images, file_at, mark_of, split_at_images

# An id takes four bytes. The fifth covers the tokens that frame the image, and an array's slack.
_MAX_IMAGE_TOKEN_BYTES = 5 * MAX_IMAGE_TOKENS

log = structlog.get_logger()


class _MessageImages:
    """This holds a message's text, split at its images, and the images read so far.

    The message keeps this for its conversation's next turn, while `salt` and `epoch` stay the same.
    """

    def __init__(self, message: Message, salt: str | None, epoch: int) -> None:
        """Split the message at its images, none of which is read yet.

        `salt` and `epoch` are not used here. They are the key under which `Message.derived` caches
        this object, so that a new cache salt or encoder epoch has the images read again.
        """
        self.parts = split_at_images(message.content)
        self.images: dict[int, PromptImage] = {}  # by the index of their addresses in `parts`


def image_token_bytes(messages: Iterable[Message]) -> int:
    """Return the most memory that these messages will keep for their images' tokens.

    That has no relation to the size of a body, since a tiny file may hold a huge image.
    """
    images = sum(count_images(message.content) for message in messages)
    return min(images, MAX_IMAGES) * _MAX_IMAGE_TOKEN_BYTES


async def with_images_read(
    chat: Chat,
    encoder: ImageEncoder,
    salt: str | None,
    tokenize: Callable[[str], Sequence[int]],
    failures: Sequence[EncodingError] = (),
) -> Chat:
    """Return the chat with its images decoded into `images`, and a key to each in the text.

    An image that cannot be read raises if the client has just added it, and otherwise becomes a
    note to the model. Work is shared with requests of the same cache `salt`, or with none if that
    is None. `tokenize` is for the text that frames an image. `failures` are from this request's
    earlier tries, whose images are not tried again.
    """
    by_message = {
        index: message.derived(_MessageImages, salt, encoder.epoch)
        for index, message in enumerate(chat.messages)
        if count_images(message.content)
    }
    # Each message's text is split so that its images' URLs are the parts at odd indexes.
    parts = {index: list(each.parts) for index, each in by_message.items()}
    addresses = [(index, part) for index in parts for part in range(1, len(parts[index]), 2)]
    if not addresses:
        return chat
    if encoder.is_available and len(addresses) > MAX_IMAGES:
        raise TooLargeError(
            f"The request has {len(addresses):,} images, over the limit of {MAX_IMAGES}. Leave out "
            "the oldest."
        )
    first_new = _first_refusable(chat.messages, encoder.is_available)
    failed = {failure.digest: failure for failure in failures}
    start_failure: EncoderStartError | None = None

    async def read(index: int, part: int) -> PromptImage:
        """Return the image whose URL is this `part` of message `index`, or raise why not."""
        encoder.check_available()
        if chat.messages[index].role == "assistant":
            raise InputError("An assistant's message can hold no image.")
        if not (image := by_message[index].images.get(part)):
            if start_failure:  # each call would try to start the encoder again
                raise start_failure
            data = await asyncio.to_thread(file_at, parts[index][part])
            image = by_message[index].images[part] = await encoder.prepare(data, salt, tokenize)
        if image.digest in failed:
            raise failed[image.digest]
        if index < first_new:  # a new image gets another try, as its client may be retrying
            encoder.check_encodable(image)
        return image

    images: dict[str, PromptImage] = {}
    reasons: set[str] = set()
    for index, part in reversed(addresses):  # so that a refusal comes before any other work
        try:
            image = await read(index, part)
        except (InputError, EncoderStartError, EncodingError) as error:
            if index >= first_new:
                raise
            if isinstance(error, EncoderStartError):
                start_failure = error
            reasons.add(str(error))
            parts[index][part] = f"\n[image: left out. {_why_left_out(error, encoder)}]\n"
        else:
            mark = parts[index][part] = mark_of(image.key)
            images[mark] = image
    for reason in reasons:
        log.warning("showing the model a note in place of an image", reason=reason)
    messages = list(chat.messages)
    for index, texts in parts.items():
        messages[index] = messages[index].derived(_with_content, "".join(texts))
    return replace(chat, messages=messages, images=images)


def _why_left_out(error: Exception, encoder: ImageEncoder) -> str:
    """Return what to tell the model of why an image is missing.

    The text leaves out details that may change between turns, so the cached prefix still matches.
    """
    if not encoder.is_available:
        return "This model reads only text."
    if isinstance(error, EncoderStartError):
        return "The vision encoder cannot start."
    if isinstance(error, EncodingError):
        return "The vision encoder failed on it."
    return str(error)


def _with_content(message: Message, content: str) -> Message:
    return replace(message, content=content)


def _first_refusable(messages: Sequence[Message], reads_images: bool) -> int:
    """Return the index of the first message in which an unreadable image refuses the request.

    That is the last message, or the tool results and system messages at the end, which the client
    can still change. If the model reads no images, it is only a user's own last message, since an
    agent must go on whatever its tools return. `len(messages)` means none.
    """
    roles = [message.role for message in messages]
    if not reads_images:
        is_users_own = roles[-1] == "user" and "tool" not in roles[-2:]
        return len(roles) - 1 if is_users_own else len(roles)
    results = itertools.takewhile(lambda role: role in ("tool", "system"), reversed(roles))
    return len(roles) - max(1, len(list(results)))
