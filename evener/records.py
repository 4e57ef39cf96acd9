"""Frozen dataclasses from untrusted JSON-like data, with errors that name the field."""

import difflib
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import TypeVar

from evener.errors import InputError

Record = TypeVar("Record")

# A dataclass sets `__pydantic_config__ = NO_UNKNOWN_KEYS` to be read by `from_json`.
NO_UNKNOWN_KEYS = {"extra": "forbid", "coerce_numbers_to_str": True}
MAX_VALUES = 10_000
MAX_DEPTH = 8


def from_json(
    data: object,
    kind: type[Record],
    *,
    keys: Iterable[str],
    flags: Iterable[str],
    choices: Iterable[str] = (),
) -> Record:
    """Read a `kind`. `keys` are suggested for a misspelt one.

    Only `flags` may be true or false, and the values of `choices` may be in any letter case.
    """
    import pydantic  # Slow to import, and only readers of files and request bodies need it.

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
    wanted = {"dataclass_type": "should be an object", "tuple_type": "should be a list"}.get(
        error["type"], error["msg"].removeprefix("Input ").partition(", unable")[0]
    )
    raise InputError(f"{where} {wanted}, not {error['input']!r:.60}.")


def did_you_mean(word: object, known: Iterable[str]) -> str:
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
    """Lower-case the keys and drop nulls, within limits that also stop YAML aliases that loop."""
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
    path = "".join(f"[{part}]" if isinstance(part, int) else f".{part:.60}" for part in parts)
    return path.lstrip(".") or "The input"
