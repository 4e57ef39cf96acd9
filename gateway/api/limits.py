"""Limit the size of a request, so that no one request stalls the streams of others."""

import asyncio
import ctypes
import gc
from itertools import accumulate
from typing import Any, NamedTuple

from google.protobuf.message import Message

from evener.errors import InputError, TooLargeError

MAX_BODY_BYTES = 32 * 2**20
MAX_DEPTH = 64
MAX_VALUES = 2**20 + 2**16  # a prompt of a million token ids, and the rest of its request
MAX_DIGITS = 6 * MAX_VALUES
# Each of these may cost microseconds of Python.
MAX_STRINGS = 2**18  # with keys, and numbers' points and exponents
MAX_CONTAINERS = 2**16
MAX_GRPC_BYTES = 8 * 2**20  # some two million tokens
MAX_EXPANSION = 50  # how many times its size a gRPC message may take once parsed, before any check

# What a request keeps in memory: the body, its text at up to four bytes a character, and copies.
_BYTES_PER_BYTE = 12
_BYTES_PER_VALUE = 64
_BYTES_PER_CONTAINER = 2048  # which may become a model of pydantic's, and then a message
_MIN_RELEASED_BYTES = 2**26  # more than an agent's turn claims, which would pay for it each time
_DIGITS = b"0123456789"
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},.eE' + _DIGITS))
_DEPTH_CHANGE = dict(zip(b"[{]}", (1, 1, -1, -1), strict=True))


def check_size(size_bytes: int) -> None:
    if size_bytes > MAX_BODY_BYTES:
        raise TooLargeError(f"The body is over the limit of {MAX_BODY_BYTES // 2**20} MiB.")


class BodyLimiter:
    """A limiter counts what a JSON body holds as it arrives, and raises once that passes a limit.

    Limits on a body's fields would come too late: parsing alone can hold the event loop for
    seconds. Whether the body is valid is left to the parser.
    """

    def __init__(self) -> None:
        self._bytes = 0
        self._digits = 0
        self._values = 0
        self._containers = 0
        self._fractions = 0  # each `.` or `e` outside a string, so `true` and `false` count too
        self._depth = 0
        self._quotes = 0
        self._open_escape = b""  # a backslash that ended the last part

    def add(self, part: bytes) -> None:
        """Count the next part of the body, and raise if the body is then over a limit."""
        self._bytes += len(part)
        check_size(self._bytes)
        if b"\0" in part:  # the parser would take UTF-16, whose quotes cannot be followed here
            raise InputError("The body must be JSON in UTF-8.")
        outside = self._outside_strings(part)
        structure = outside.translate(None, _DIGITS)
        self._digits += len(outside) - len(structure)
        self._values += sum(map(structure.count, b",[{"))
        if self._values > MAX_VALUES or self._digits > MAX_DIGITS:
            raise TooLargeError(
                f"The body holds more than the limit of {MAX_VALUES:,} values, or of "
                f"{MAX_DIGITS:,} digits in its numbers."
            )
        self._fractions += sum(map(structure.count, b".eE"))
        brackets = structure.translate(None, b",.eE")
        self._containers += sum(map(brackets.count, b"[{"))
        if self._containers > MAX_CONTAINERS or self._quotes // 2 + self._fractions > MAX_STRINGS:
            raise TooLargeError(
                f"The body holds more than the limit of {MAX_CONTAINERS:,} arrays and objects, or "
                f"of {MAX_STRINGS:,} strings, fractions and booleans."
            )
        depths = list(accumulate(map(_DEPTH_CHANGE.__getitem__, brackets), initial=self._depth))
        self._depth = depths[-1]
        if max(depths) > MAX_DEPTH:
            raise InputError(f"The body nests deeper than the limit of {MAX_DEPTH} levels.")

    @property
    def parsed_bytes(self) -> int:
        """Return an upper bound on the memory that the body so far will take."""
        return _parsed_bytes(self._bytes, self._values, self._containers)

    def _outside_strings(self, part: bytes) -> bytes:
        """Return the brackets, commas and numbers of the body's next `part` that no string holds.

        A string or an escape that is open at the part's end carries over to the next call.
        """
        # Without escaped backslashes and quotes, every quote opens or closes a string.
        text = (self._open_escape + part).replace(b"\\\\", b"").replace(b'\\"', b"")
        self._open_escape = b"\\" if text.endswith(b"\\") else b""
        runs = text.translate(None, _NOT_STRUCTURE).split(b'"')
        outside = runs[self._quotes % 2 :: 2]
        self._quotes += len(runs) - 1
        return b"".join(outside)


def _parsed_bytes(size_bytes: int, values: int, containers: int) -> int:
    """Return an upper bound on the memory that a request of `size_bytes` takes once parsed.

    `values` counts all its values, and `containers` its arrays and objects, or protobuf messages.
    """
    return (
        _BYTES_PER_BYTE * size_bytes + _BYTES_PER_VALUE * values + _BYTES_PER_CONTAINER * containers
    )


class MessageSize(NamedTuple):
    """These counts hold a gRPC request to the same limits as a JSON body."""

    values: int = 0
    containers: int = 0

    def with_message(self, message: Message) -> "MessageSize":
        """Return these counts plus those of a message and all within it. Raise over a limit."""
        messages = [message]
        values = self.values
        for each in messages:  # nested messages are appended as they are found
            for field, value in each.ListFields():
                is_single = isinstance(value, Message | str | bytes | int | float)
                items: Any = [value] if is_single else value
                is_nested = field.message_type and not field.message_type.GetOptions().map_entry
                values += len(items)
                nested = len(items) if is_nested else 0
                MessageSize(values, self.containers + len(messages) + nested).check()
                if is_nested:
                    messages += items
        return MessageSize(values, self.containers + len(messages))

    def check(self) -> None:
        if self.values > MAX_VALUES or self.containers > MAX_CONTAINERS:
            raise TooLargeError(
                f"The request holds more than the limit of {MAX_VALUES:,} values, or of "
                f"{MAX_CONTAINERS:,} messages."
            )

    def parsed_bytes(self, size_bytes: int) -> int:
        """Return the most memory that a request with these counts and this wire size may take."""
        return _parsed_bytes(size_bytes, self.values, self.containers)


def release_memory(claimed_bytes: int) -> None:
    """Schedule a garbage collection and a `malloc_trim`, if a request that has ended was large.

    `claimed_bytes` estimates the memory that it took. Without this, a refusal's traceback would
    stay in a cycle, and glibc would keep what was freed.
    """

    def release() -> None:
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)

    if claimed_bytes > _MIN_RELEASED_BYTES:
        asyncio.get_running_loop().call_later(0.05, release)
