"""Read a tool's JSON Schema, which may be malformed or loop, as far as calls need it."""

import functools
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from pydantic_core import from_json

from gateway.text.chat import Json

MAX_OPTIONS = 20_000  # choices within choices multiply, so a small schema can have billions

_JSON_TYPES = {
    str: "string",
    bool: "boolean",
    int: "number",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
_ANNOTATIONS = frozenset(
    {"title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly"}
    | {"$comment", "$id", "$schema", "$defs", "definitions"}
)


class ToolSchema:
    """This is a tool's schema, or one part of it. All parts share the whole one's references."""

    def __init__(self, root: Json | None, part: Any = None) -> None:
        """`root` is the tool's whole JSON Schema. This stands for `part` of it, if given."""
        self.root = root or {}
        self._part = self.root if part is None else part
        self._members: dict[str | None, ToolSchema] = {}

    @functools.cached_property
    def properties(self) -> Json:
        """Return the schema of each property that any of the schema's choices lists, by its key."""
        options = self._options(self._part)
        return {key: each for option in options for key, each in properties_of(option).items()}

    @functools.cached_property
    def types(self) -> set[str | None]:
        """Return the JSON types that the schema allows, where None stands for any."""
        return {type_of(option) for option in self._options(self._part)}

    @property
    def may_be_string(self) -> bool:
        return not self.types.isdisjoint(("string", None))

    def member(self, key: str) -> "ToolSchema":
        """Return the schema of an object's member."""
        listed = key if key in self.properties else None
        if listed not in self._members:
            others = constraints(self._part).get("additionalProperties")
            self._members[listed] = ToolSchema(self.root, self.properties.get(key, others) or {})
        return self._members[listed]

    def fits(self, arguments: str) -> bool:
        """Return whether this JSON has the schema's types and required keys, and no unknown key.

        An unlisted key is unknown unless `additionalProperties` allows it, or is absent from a
        schema that lists no keys. Limits on values, such as `minimum`, are not checked.
        """
        try:
            return self._fits(from_json(arguments), self._part)
        except ValueError:
            return False

    def alternatives(self, schema: Json) -> list[Any] | None:
        """Expand one `$ref`, list of types, `enum` or choice into the schemas that it stands for.

        Return None if the schema has none of those, and so is of a single type.
        """
        rest = constraints(schema)
        options: Any
        if isinstance(path := rest.pop("$ref", None), str):
            options = [self._target(path)]
        elif isinstance(rest.get("type"), list):
            options = [{"type": each} for each in rest.pop("type") if isinstance(each, str)]
        elif isinstance(values := rest.pop("enum", None), list):
            options = [{"const": each} for each in values if type_of(rest) in (None, kind(each))]
        elif isinstance(rest.get("allOf"), list) and len(rest["allOf"]) == 1:
            options = rest.pop("allOf")
        elif not isinstance(options := rest.pop("anyOf", None) or rest.pop("oneOf", None), list):
            return None
        return [_both(rest, each) for each in options if each is not False]

    def _options(self, schema: Any) -> Iterator[Json]:
        """Yield the schemas of one type each that `schema` allows, through references and choices.

        Past `MAX_OPTIONS`, yield `{}`, which allows anything, in place of the rest.
        """
        pending = [constraints(schema)]
        followed: set[str] = set()
        count = 0
        while pending and count <= MAX_OPTIONS:
            schema = pending.pop()
            if isinstance(path := schema.get("$ref"), str):
                if path in followed:
                    continue
                followed.add(path)
            if (options := self.alternatives(schema)) is None:
                yield schema
            else:
                pending += options
                count += len(options)
        if pending:
            yield {}

    def _target(self, path: str) -> Any:
        """Return the part of the root schema that a `$ref` points to."""
        if path != "#" and not path.startswith("#/"):
            return {"allOf": [{}, {"$ref": path}]}  # only pointers are followed
        target: Any = self.root
        for step in unquote(path).split("/")[1:]:
            if isinstance(target, list):
                target = {str(index): each for index, each in enumerate(target)}
            step = step.replace("~1", "/").replace("~0", "~")
            target = target.get(step) if isinstance(target, dict) else None
        return target

    def _fits(self, value: Any, schema: Any) -> bool:
        """Return whether a value has the type and the keys of any of the schema's choices."""
        return any(self._fits_option(value, option) for option in self._options(schema))

    def _fits_option(self, value: Any, option: Json) -> bool:
        """Return whether a value has the type, and the keys, of a schema of a single type."""
        if type_of(option) not in (None, kind(value)):
            return False
        if isinstance(value, list):
            return all(self._fits(item, option.get("items")) for item in value)
        if not isinstance(value, dict):
            return True
        listed = properties_of(option)
        others = option.get("additionalProperties", not listed)
        return (
            value.keys() >= set(required_of(option))
            and (others is not False or value.keys() <= listed.keys())
            and all(self._fits(each, listed.get(key, others)) for key, each in value.items())
        )


ANY = ToolSchema(None)


def kind(value: Any) -> str:
    """Return the JSON Schema type of a value."""
    return _JSON_TYPES[type(value)]


def type_of(option: Json) -> str | None:
    """Return the JSON type that a schema states or implies, if any. An integer is a number."""
    if "const" in option:
        return kind(option["const"])
    implied = "object" if "properties" in option else "array" if "items" in option else None
    stated = option.get("type", implied)
    return "number" if stated == "integer" else stated if isinstance(stated, str) else None


def properties_of(option: Json) -> Json:
    """Return a schema's `properties`, or {} if they are missing or malformed."""
    return listed if isinstance(listed := option.get("properties"), dict) else {}


def required_of(option: Json) -> list[str]:
    """Return a schema's `required` keys, without any that are malformed."""
    listed = option.get("required")
    return [key for key in listed if isinstance(key, str)] if isinstance(listed, list) else []


def constraints(schema: Any) -> Json:
    """Return a schema without the keywords that only describe it."""
    keywords = schema.items() if isinstance(schema, dict) else ()
    return {keyword: value for keyword, value in keywords if keyword not in _ANNOTATIONS}


def _both(outer: Json, inner: Any) -> Json:
    """Merge two schemas. Where they clash the inner stands, and an `allOf` records the clash."""
    inner = constraints(inner)
    merged: Json = outer | inner
    for keyword in outer.keys() & inner.keys():
        if keyword == "required":
            merged[keyword] = list(dict.fromkeys((*required_of(outer), *required_of(inner))))
        elif keyword == "properties" and not properties_of(outer).keys() & properties_of(inner):
            merged[keyword] = properties_of(outer) | properties_of(inner)
        elif keyword != "type" and outer[keyword] != inner[keyword]:
            merged["allOf"] = [{keyword: outer[keyword]}, {keyword: inner[keyword]}]
    return merged
