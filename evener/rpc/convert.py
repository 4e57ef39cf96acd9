"""Convert between frozen dataclasses and the protobuf messages with the same field names.

None is an unset field, and a tuple is a repeated one. A repeated field cannot be unset, so an empty
one reads as None where the dataclass allows that.
"""

import dataclasses
import functools
import typing
from typing import Any, TypeVar

from google.protobuf.message import Message

AnyMessage = TypeVar("AnyMessage", bound=Message)
Record = TypeVar("Record")


def to_message(value: Any, kind: type[AnyMessage]) -> AnyMessage:
    return kind(**dataclasses.asdict(value))


def from_message(message: Message, kind: type[Record]) -> Record:
    """Read a message as the dataclass `kind`.

    An unset optional field becomes None if its type allows that, and otherwise takes the
    dataclass's default. An empty repeated field also becomes None where it may.
    """
    values = {}
    for name, (inner, may_be_none) in _fields(typing.cast(type, kind)).items():
        value = getattr(message, name)
        descriptor = message.DESCRIPTOR.fields_by_name[name]
        if typing.get_origin(inner) is tuple:
            items = tuple(_read(item, typing.get_args(inner)[0]) for item in value)
            values[name] = None if may_be_none and not items else items
        elif (
            (descriptor.message_type and not may_be_none)
            or not descriptor.has_presence
            or message.HasField(name)
        ):
            values[name] = _read(value, inner)
        elif may_be_none:
            values[name] = None
    return kind(**values)


def _read(value: Any, kind: Any) -> Any:
    """Return a protobuf field's value, converted to the dataclass `kind` if it is a message."""
    return from_message(value, kind) if isinstance(value, Message) else value


@functools.cache
def _fields(kind: type) -> dict[str, tuple[Any, bool]]:
    """Map a dataclass's field names to their type without `| None`, and whether None is allowed."""
    hints = typing.get_type_hints(kind)
    fields = {}
    for field in dataclasses.fields(kind):
        options = typing.get_args(hints[field.name])
        may_be_none = type(None) in options
        fields[field.name] = (options[0] if may_be_none else hints[field.name], may_be_none)
    return fields
