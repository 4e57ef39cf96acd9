"""Flags that several commands take are declared once, as the fields of a dataclass."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any

from evener_cli.flags import variable


def with_flag_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Offer each field of the command's dataclass parameters as a flag of its own."""
    own = inspect.signature(command).parameters
    groups: dict[str, Any] = {
        name: each.annotation
        for name, each in own.items()
        if dataclasses.is_dataclass(each.annotation)
    }
    fields = {name: inspect.signature(group).parameters for name, group in groups.items()}

    @functools.wraps(command)
    def spread(**values: Any) -> None:
        """Gather the flat flag values back into their dataclasses, and run the command."""
        for name, group in groups.items():
            values[name] = group(**{field: values.pop(field) for field in fields[name]})
        command(**values)

    parameters = [each for name, each in own.items() if name not in groups]
    parameters += [each for group in fields.values() for each in group.values()]
    spread.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    spread.__annotations__ = {each.name: each.annotation for each in parameters}
    return spread


def environment(*groups: object) -> dict[str, str]:
    """Return these dataclasses of flags as variables for a child, leaving out fields of None.

    `top_k=40` gives {"EVENER_TOP_K": "40"}. Unlike arguments, variables do not show in `ps`, so
    they may hold secrets.
    """
    return {
        variable(name): " ".join(value) if isinstance(value, list) else str(value)
        for group in groups
        for name, value in vars(group).items()
        if value is not None
    }
