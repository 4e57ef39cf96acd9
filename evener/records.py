"""Read what users write, as text files and as dataclasses, with errors that name the fault."""

import dataclasses
import difflib
import functools
import io
import itertools
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar, get_origin

import pydantic
from pydantic_core import ErrorDetails

from evener.errors import InputError

Record = TypeVar("Record")

# A dataclass sets `__pydantic_config__ = NO_UNKNOWN_KEYS` to be read by `from_json`.
NO_UNKNOWN_KEYS = {"extra": "forbid", "coerce_numbers_to_str": True}
MAX_VALUES = 10_000
MAX_DEPTH = 8
MAX_TEXT_MIB = 16


def read_text(path: Path | None, max_mib: int = MAX_TEXT_MIB) -> str:
    """Read a user's text file, or standard input if `path` is None."""
    name = path or "Standard input"
    try:
        with path.expanduser().open("rb") if path else sys.stdin.buffer as file:
            data = file.read(max_mib * 2**20 + 1)
    except OSError as error:
        raise InputError(f"Cannot read {name}: {error.strerror}.") from None
    if len(data) > max_mib * 2**20:
        raise InputError(f"{name} is too large: it may have {max_mib} MiB at most.")
    try:
        return io.TextIOWrapper(io.BytesIO(data), "utf-8-sig").read()  # CRLF becomes LF
    except UnicodeDecodeError:
        raise InputError(f"{name} is not text in UTF-8. Save it as that.") from None


def from_json(
    data: object,
    kind: type[Record],
    *,
    keys: Iterable[str],
    flags: Iterable[str],
    choices: Iterable[str] = (),
) -> Record:
    """Validate JSON-like data as the dataclass `kind`, or raise an error that names the field.

    `keys` are the known keys, from which one is suggested for a misspelt key. Only the keys in
    `flags` may be true or false. The keys in `choices` take their values in any letter case.
    """

    try:
        tidy = _tidy(data, (), set(flags), set(choices), itertools.count())
        return pydantic.TypeAdapter(kind).validate_python(tidy)
    except pydantic.ValidationError as invalid:
        # A misspelt key also makes a required one go missing; the misspelling is the cause.
        error = min(invalid.errors(), key=lambda e: e["type"] != "unexpected_keyword_argument")
    where = _path(error["loc"])
    if error["type"] == "unexpected_keyword_argument":
        raise InputError(f"{where} is not a known field.{did_you_mean(error['loc'][-1], keys)}")
    if error["type"] == "missing":
        raise InputError(f"{where} is missing.")
    raise _wrong_value(where, error)


def check_fields(record: object, label: Callable[[str], str] = str) -> None:
    """Refuse a dataclass with a value outside its `Field`'s bounds or its `Literal`'s choices.

    `label` turns a field's name into what the user calls it.
    """
    kind: type = type(record)
    try:
        _constraints(kind).model_validate(record, from_attributes=True)
    except pydantic.ValidationError as invalid:
        error = invalid.errors()[0]
        raise _wrong_value(label(str(error["loc"][0])), error) from None


@functools.cache
def _constraints(kind: type) -> type[pydantic.BaseModel]:
    """Return a pydantic model of the dataclass's fields that have bounds or choices."""
    constrained: dict[str, Any] = {
        field.name: (field.type, ...)
        for field in dataclasses.fields(kind)
        if get_origin(field.type) in (Annotated, Literal)
    }
    return pydantic.create_model(kind.__name__, **constrained)


def _wrong_value(name: str, error: ErrorDetails) -> InputError:
    """Reword a pydantic error about the field `name`, as in "x should be a list, not 3"."""
    wanted = {"dataclass_type": "should be an object", "tuple_type": "should be a list"}.get(
        error["type"], error["msg"].removeprefix("Input ").partition(", unable")[0]
    )
    return InputError(f"{name} {wanted}, not {error['input']!r:.60}.")


def did_you_mean(word: object, known: Iterable[str]) -> str:
    """Return a sentence that suggests the closest known word, or "" if none is close."""
    close = difflib.get_close_matches(str(word)[:100], list(known), n=1)
    return f" Did you mean '{close[0]}'?" if close else ""


def check_range(name: str, value: float | None, low: float, high: float) -> None:
    """Refuse a stated value outside `low` to `high`. NaN is outside every range."""
    if value is not None and not low <= value <= high:
        raise InputError(f"{name} must be from {low:,} to {high:,}, not {value}.")


def _tidy(
    value: object,
    path: tuple[str | int, ...],
    flags: set[str],
    choices: set[str],
    seen: Iterator[int],
) -> object:
    """Copy JSON-like data, with keys lower-cased, strings stripped and null entries dropped.

    `path` locates `value` in the input. Only the keys in `flags` may hold booleans, and the values
    of the keys in `choices` are lower-cased. `seen` counts the values visited: the limits on that
    and on depth also stop YAML aliases that loop.
    """
    if next(seen) > MAX_VALUES or len(path) > MAX_DEPTH:
        raise InputError(f"The input has over {MAX_VALUES:,} values or {MAX_DEPTH} levels.")
    if isinstance(value, Mapping):
        items = ((str(key).strip().lower(), item) for key, item in value.items())
        return {k: _tidy(x, (*path, k), flags, choices, seen) for k, x in items if x is not None}
    if isinstance(value, list | tuple):
        return [_tidy(x, (*path, index), flags, choices, seen) for index, x in enumerate(value)]
    if isinstance(value, bool) and not flags.intersection(path[-1:]):
        raise InputError(f"{_path(path)} cannot be true or false.")
    if isinstance(value, str):
        return value.strip().lower() if choices.intersection(path[-1:]) else value.strip()
    return value


def _path(parts: Iterable[str | int]) -> str:
    """Write a field's location for a message, as in `hosts[0].devices`."""
    path = "".join(f"[{part}]" if isinstance(part, int) else f".{part:.60}" for part in parts)
    return path.lstrip(".") or "The input"
