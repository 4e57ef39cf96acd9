"""Rewrite a JSON Schema for llguidance, so that what it allows always satisfies the original.

Zod and Pydantic write keywords that llguidance refuses even where they constrain nothing.
"""

from collections.abc import Callable
from typing import Any

from gateway.text.chat import Json

_ANYTHING: tuple[Any, ...] = (True, {})
# The values at which each keyword constrains nothing.
_NEUTRAL_VALUES: dict[str, tuple[Any, ...]] = {
    "dependentRequired": ({},),
    "dependentSchemas": ({},),
    "format": ("binary", "directory-path", "file-path", "password", "path"),
    "not": (False,),
    "propertyNames": (*_ANYTHING, {"type": "string"}),
    "unevaluatedItems": _ANYTHING,
    "unevaluatedProperties": _ANYTHING,
    "uniqueItems": (False,),
}
_MAPS_OF_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_SCHEMAS = ("items", "prefixItems", "additionalProperties", "allOf", "anyOf", "oneOf")


def simplified(schema: Any, is_enforceable: Callable[[Json], bool]) -> Any:
    """Return a copy of a JSON Schema without the keywords that constrain nothing.

    The choices of an `anyOf` that fail `is_enforceable` go too, unless only null would be left. A
    schema with `"not": {}`, which allows nothing, becomes False.
    """
    if isinstance(schema, list):
        return [simplified(each, is_enforceable) for each in schema]
    if not isinstance(schema, dict):
        return schema
    if schema.get("not", False) in _ANYTHING:
        return False
    result: Json = {}
    for keyword, value in schema.items():
        if keyword in _MAPS_OF_SCHEMAS and isinstance(value, dict):
            result[keyword] = {
                key: simplified(inner, is_enforceable) for key, inner in value.items()
            }
        elif keyword in _SCHEMAS:
            result[keyword] = simplified(value, is_enforceable)
        elif value not in _NEUTRAL_VALUES.get(keyword, ()):
            result[keyword] = value
    if isinstance(choices := result.get("anyOf"), list):
        result["anyOf"] = _enforceable_choices(choices, is_enforceable)
    return result


def _enforceable_choices(choices: list[Any], is_enforceable: Callable[[Json], bool]) -> list[Any]:
    """Return the choices of an `anyOf` that can be enforced.

    All stay if only null would be left, since the model could then never give a value.
    """
    possible = [each for each in choices if each is not False] or choices
    kept = [each for each in possible if not isinstance(each, dict) or is_enforceable(each)]
    has_value = any(not isinstance(each, dict) or each.get("type") != "null" for each in kept)
    return kept if has_value else possible
