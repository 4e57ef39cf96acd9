"""Parse and validate only those messages of a chat's body that no recent request began with.

The earlier ones are recognised by their text, and come back as the same objects. So what is derived
from each of them is not derived again.
"""

import contextlib
import functools
import json
import re
import secrets
from collections.abc import Callable, Coroutine, Hashable, Sequence
from typing import Any, NamedTuple

from fastapi import APIRouter, Request, Response
from fastapi.routing import APIRoute
from pydantic import BaseModel

from gateway.api.bodies import ChatBody
from gateway.api.replies import documented_reply
from gateway.engine.callers import current_caller
from gateway.engine.chat_images import image_token_bytes
from gateway.text.chat import Chat
from gateway.text.prefix_cache import Found, PrefixCache, count_leading

_SPACE = r"[ \t\n\r]*"
_SALT = re.compile(rf'"cache_salt"{_SPACE}:{_SPACE}("(?:[^"\\]|\\.){{0,2048}}+")')
_COMMA_BEFORE_OBJECT = re.compile(rf"{_SPACE},{_SPACE}(?=\{{)")
_ARRAY_END = re.compile(rf"{_SPACE}\]")
_DECODER = json.JSONDecoder()


class _Item(NamedTuple):
    text: str  # with the comma before it
    value: BaseModel


def chat_route(
    router: APIRouter, path: str, summary: str, reply: Any, field: str, history: PrefixCache[_Item]
) -> Callable[[Callable[..., Any]], None]:
    """Return a decorator that adds a POST route whose bodies list their messages in `field`.

    Leading messages that are in the cache `history` are not parsed or validated again. `summary`
    and the response's type `reply` are for the OpenAPI document.
    """

    class ChatRoute(APIRoute):
        def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
            handle = super().get_route_handler()

            async def handle_chat(request: Request) -> Response:
                return await handle(ChatRequest(request, field, history))

            return handle_chat

    return functools.partial(
        router.add_api_route,
        path,
        methods=["POST"],
        summary=summary,
        responses=documented_reply(reply),
        route_class_override=ChatRoute,
    )


class ChatRequest(Request):
    """This HTTP request takes its body's first messages from the history if it can, unparsed."""

    def __init__(self, request: Request, field: str, history: PrefixCache[_Item]) -> None:
        """Wrap a request whose body lists messages in `field`. `history` caches recent chats."""
        super().__init__(request.scope, request.receive)
        self._field = field
        self._history = history
        self._salt = ""
        self._found = Found[_Item]()  # the cached messages that this body starts with
        self._new_texts: list[str] | None = None  # the JSON of each message that was not cached

    async def json(self) -> Any:
        """Return the body's JSON, with validated models in place of the cached leading messages.

        A body that cannot be read that way is parsed in the ordinary way.
        """
        with contextlib.suppress(ValueError):
            return self._parse((await self.body()).decode())
        return await super().json()

    def remember(self, body: ChatBody, chat: Chat) -> None:
        """Cache the validated messages of `body`, for the conversation's next request to reuse.

        `chat` was made from `body`, and serves only to count the memory that its images will hold.
        Nothing is cached if the body turns `cache_prompt` off, or if `_parse` could not read it.
        """
        may_share = body.cache_prompt is not False and (body.cache_salt or "") == self._salt
        if may_share and self._new_texts is not None:
            known = self._found.parts
            new = map(_Item, self._new_texts, getattr(body, self._field)[len(known) :])
            nbytes = current_caller().memory.nbytes + image_token_bytes(chat.messages)
            self._history.keep(self._key, [*known, *new], nbytes, self._found)

    @property
    def _key(self) -> Hashable:
        """Return what requests must have in common to share parsed messages."""
        return self.scope["path"], current_caller().tenant, self._salt

    def _parse(self, text: str) -> Any:
        """Parse a JSON body, with cached models in place of the leading messages that have them.

        In `{"messages": [A, B, C]}`, if a cached chat starts with A and B, only C is decoded. This
        records the cache salt, the cached messages and the new ones' JSON, for `remember`. It
        raises ValueError unless the body is valid, with an array of objects for its messages.
        """
        # Group 1 is the array's opening bracket. The match ends at the first message.
        opening = re.search(rf'"{self._field}"{_SPACE}:{_SPACE}(\[{_SPACE})(?=\{{)', text)
        if not opening:
            raise ValueError

        def count_shared(kept: Sequence[_Item]) -> int:
            """Return how many leading messages of a cached chat this body repeats exactly."""
            return count_leading((item.text for item in kept), text, opening.end())

        # The first "cache_salt" may be a nested key and not the body's own. Searching under it is
        # still safe, since whoever can write a salt knows it.
        salt = _SALT.match(text, text.find('"cache_salt"'))
        self._salt = json.loads(salt[1]) if salt else ""  # group 1 is the quoted value
        self._found = self._history.find(self._key, count_shared)
        values: list[Any] = [item.value for item in self._found.parts]
        position = opening.end() + sum(len(item.text) for item in self._found.parts)
        new_texts = []
        while not (closing := _ARRAY_END.match(text, position)):
            if not (before := _COMMA_BEFORE_OBJECT.match(text, position) if values else opening):
                raise ValueError
            value, end = _DECODER.raw_decode(text, before.end())
            values.append(value)
            new_texts.append(text[position:end])
            position = end

        # The rest is parsed around a stand-in, which shows that the array was the body's own.
        stand_in = secrets.token_hex(16)
        parsed = json.loads(f'{text[: opening.start(1)]}"{stand_in}"{text[closing.end() :]}')
        if not isinstance(parsed, dict) or parsed.get(self._field) != stand_in:
            raise ValueError
        self._new_texts = new_texts
        return parsed | {self._field: values}
