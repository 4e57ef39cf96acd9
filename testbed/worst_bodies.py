"""Build the costliest requests that the gateway's limits allow, for every field of every route.

Most are made from the OpenAPI document, so a new field gets its own. The others play one part of
a request against another.
"""

import json
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from evener.v1 import gateway_pb2
from gateway.api.limits import (
    MAX_BODY_BYTES,
    MAX_CONTAINERS,
    MAX_DIGITS,
    MAX_GRPC_BYTES,
    MAX_STRINGS,
    MAX_VALUES,
)
from gateway.text.chat import MAX_EMBEDDED_VALUES
from gateway.text.lark import MAX_AREA, MAX_CHARACTERS

Json = dict[str, Any]
Wrap = Callable[[Any], Any]  # from a field's value to a whole body

_HOLE = "<hole>"
_SPARE = 1000  # of each limit, for the rest of a body
_ASK = {"role": "user", "content": "Hi"}


class Body(NamedTuple):
    route: str
    name: str
    content: bytes


def _dump(value: object) -> str:
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False)


def _most(item: str, share: float) -> int:
    """Return how many copies of the JSON text `item` fit in `share` of every limit on a body."""
    containers = item.count("[") + item.count("{")
    cost_by_limit = {
        MAX_BODY_BYTES: len(item) + 1,
        MAX_CONTAINERS: containers,
        MAX_DIGITS: 0 if '"' in item else sum(map(str.isdigit, item)),
        MAX_STRINGS: item.count('"') // 2
        + (0 if '"' in item else item.count(".") + item.count("e")),
        MAX_VALUES: 1 + containers + item.count(","),
    }
    return int(
        share * min((limit - _SPARE) // cost for limit, cost in cost_by_limit.items() if cost)
    )


def _array(item: object, share: float, last: str = "") -> str:
    """Return a JSON array that repeats `item` up to `share` of the limits on a body.

    `last`, if given, is the JSON text of one more item that ends the array.
    """
    text = _dump(item)
    return f"[{f'{text},' * _most(text, share)}{last or text}]"


def _text(unit: str, share: float) -> str:
    """Return a JSON string that repeats `unit` up to `share` of the largest body's size."""
    return f'"{unit * int(share * (MAX_BODY_BYTES - _SPARE) / len(unit.encode()))}"'


def _keys(share: float) -> str:
    """Return a JSON object with as many keys as fit in `share` of the limits on a body."""
    return "{" + ",".join(f'"{n}":"a"' for n in range(_most('"":""', share))) + "}"


class _Fields:
    """Walks the request schemas. A field that several routes share is met once."""

    def __init__(self, document: Json, share: float) -> None:
        """Take the OpenAPI `document`, and the `share` of each limit that a body is to use."""
        self._schemas, self._share = document["components"]["schemas"], share
        self._seen: set[str] = set()

    def fillings(self, schema: Json, wrap: Wrap, name: str) -> Iterator[tuple[str, str]]:
        """Yield a label and a JSON body for each way to fill a field under `schema` to the limits.

        `wrap` builds the whole body around a value of this schema, and `name` is that value's path.
        """
        if "$ref" in schema and not self._is_new(schema["$ref"]):
            return
        schema = self._resolved(schema)
        for option in schema.get("anyOf") or schema.get("oneOf") or ():
            yield from self.fillings(option, wrap, name)
        for kind, filling in self._values(schema):
            yield f"{name}: {kind}", _dump(wrap(_HOLE)).replace(_dump(_HOLE), filling)
        if "items" in schema:
            yield from self.fillings(schema["items"], lambda item: wrap([item]), f"{name}[]")
        for key, field in schema.get("properties", {}).items():
            if self._is_new(key + _dump(field)):
                least = self._least(schema)

                def in_object(value: Any, key: str = key, least: Json = least) -> Any:
                    return wrap(least | {key: value})

                yield from self.fillings(field, in_object, f"{name}.{key}".lstrip("."))

    def _values(self, schema: Json) -> Iterator[tuple[str, str]]:
        """Yield a label and JSON text for each kind of huge value, right or wrong, of this type."""
        share = self._share
        match schema.get("type"):
            case "string" if not schema.keys() & {"enum", "const"}:
                yield "long text", _text("é word ", share)
            case "array":
                yield "many items", _array(self._least(schema.get("items", {})), share)
                yield "many wrong items", _array(None, share)
            case "object" if "properties" not in schema:
                yield "many keys", _keys(share)
                yield "many numbers", f'{{"a":{_array(10**5, share)}}}'

    def _least(self, schema: Json) -> Any:
        """Return a minimal value of the schema's type, with only its required fields."""
        schema = self._resolved(schema)
        if options := schema.get("anyOf") or schema.get("oneOf"):
            return self._least(options[0])
        if "const" in schema or "enum" in schema:
            choices = schema.get("enum") or [schema["const"]]
            return "user" if "user" in choices else choices[0]
        if schema.get("type") == "object":
            fields = schema.get("properties", {})
            return {key: self._least(fields[key]) for key in schema.get("required", ())}
        if schema.get("type") == "array":
            return [*map(self._least, schema.get("prefixItems") or [schema.get("items", {})])]
        return {"string": "a", "boolean": True}.get(schema.get("type", ""), 1)

    def _resolved(self, schema: Json) -> Json:
        return self._schemas[schema["$ref"].rpartition("/")[2]] if "$ref" in schema else schema

    def _is_new(self, key: str) -> bool:
        """Return whether this is the first call with `key`, and remember the key."""
        is_new = key not in self._seen
        self._seen.add(key)
        return is_new


def each_field(document: Json, share: float = 1) -> Iterator[Body]:
    """Yield bodies that each fill one field of a POST route in the OpenAPI `document`.

    `share` is how much of each of the gateway's limits they use.
    """
    fields = _Fields(document, share)
    for route, methods in document["paths"].items():
        if request := methods.get("post", {}).get("requestBody"):
            schema = request["content"]["application/json"]["schema"]
            brief = {} if "plan" in route else {"stream": True, "n_predict": 1}
            for name, body in fields.fillings(schema, lambda body, x=brief: x | body, ""):
                yield Body(route, name, body.encode())


def _tool(name: str, parameters: Json) -> Json:
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def _object(properties: Json, **more: Any) -> Json:
    return {"type": "object", "properties": properties, **more}


def combinations(control_token: str, longest_token: int, share: float = 1) -> Iterator[Body]:
    """Yield costly bodies that the schemas alone do not suggest, such as huge grammars.

    `control_token` is the text of one of the model's special tokens, and `longest_token` is the id
    of its longest token. `share` is how much of each of the gateway's limits the bodies use.
    """

    def body(route: str, name: str, fields: Json, *fillings: str) -> Body:
        """Return a body of these fields, with each `_HOLE` replaced by the next filling's JSON."""
        text = _dump({"stream": True, "n_predict": 1} | fields)
        for filling in fillings:
            text = text.replace(_dump(_HOLE), filling, 1)
        return Body(route, name, text.encode())

    def chat(name: str, *fillings: str, **fields: Any) -> Body:
        return body("/v1/chat/completions", name, {"messages": [_ASK]} | fields, *fillings)

    def count(most: int) -> range:
        return range(int(share * most))

    said = [{"role": "user", "content": _HOLE}]
    yield body("/v1/completions", "ids, then a null", {"prompt": _HOLE}, _array(100, share, "null"))
    yield body("/v1/completions", "a long number", {"prompt": "a", "seed": _HOLE}, "9" * 2**20)
    yield body(
        "/v1/completions",
        "unknown fields",
        {"prompt": "a"} | {f"k{n}": 1 for n in count(MAX_STRINGS - _SPARE)},
    )
    for kind, number in (("fractions", 1 / 3), ("long numbers", 10**639)):
        echoed = {"input": "a", "metadata": {"a": _HOLE}}
        yield body("/v1/responses", f"{kind} to echo", echoed, _array(number, share))
    yield body("/tokenize", "pieces", {"content": "1," * int(share * 2**19), "with_pieces": True})
    for size in (1_590_000, MAX_BODY_BYTES - _SPARE):
        dense = [{"role": "user", "content": "1," * int(share * size / 2)}]
        yield chat(f"{size} tokens of one byte", messages=dense)
    yield body("/detokenize", "long tokens", {"tokens": [longest_token] * int(share * 2**19)})
    yield chat("one long word", _text("a", share), messages=said)
    yield chat("only spaces", _text(" ", share), messages=said)
    yield chat("control tokens", _text(control_token, share), messages=said)
    yield chat(
        "a prompt that fits", messages=[{"role": "user", "content": "word " * int(share * 390_000)}]
    )
    yield chat(
        "system messages to join",
        _array({"role": "system", "content": "a" * 600}, share),
        messages=_HOLE,
    )
    for lists in (MAX_EMBEDDED_VALUES // 2 - _SPARE, MAX_BODY_BYTES // 4):
        arguments = '{"a":[' + "[]," * int(share * lists) + "1]}"
        call = {"function": {"name": "f", "arguments": arguments}}
        yield chat(
            f"{lists} lists in a call", messages=[_ASK, {"role": "assistant", "tool_calls": [call]}]
        )

    item = {"type": "function_call", "call_id": "a", "name": "f", "arguments": "a" * 1000}
    yield body("/v1/responses", "items of one turn", {"input": _HOLE}, _array(item, share))
    turns = _array({"role": "user", "content": "word " * 120}, share)
    yield body("/v1/responses", "truncation", {"input": _HOLE, "truncation": "auto"}, turns)
    result = {"type": "tool_result", "tool_use_id": "a", "content": _HOLE}
    yield body(
        "/v1/messages",
        "references to a long tool",
        {
            "messages": [{"role": "user", "content": [result]}],
            "tools": [{"name": "f", "description": "a" * 2**20}],
        },
        _array({"type": "tool_reference", "tool_name": "f"}, share),
    )

    integer, forced = {"type": "integer"}, {"tool_choice": "required"}
    for size in (400, 1000):
        references = {f"p{n}": {"$ref": f"#/$defs/d{n}"} for n in count(size)}
        definitions = {f"d{n}": _object({f"q{n}": integer}) for n in count(size)}
        schema = _object(references, **{"$defs": definitions})
        yield chat(f"a forced tool with {size} references", tools=[_tool("f", schema)], **forced)
    for size in (499, 1000):
        optional = _object({f"p{n}": integer for n in count(size)})
        yield chat(f"{size} optional properties", json_schema=optional)
    for size in (800, 10_000):
        tools = [_tool(f"f{n}", _object({f"p{n}": integer})) for n in count(size)]
        yield chat(f"{size} forced tools", tools=tools, **forced)
    yield chat(
        "a long pattern",
        json_schema={
            "type": "string",
            "pattern": "(a|b)" * int(share * (MAX_CHARACTERS - _SPARE) / 5),
        },
    )
    yield chat(
        "a long constant", json_schema={"const": "a" * int(share * (MAX_CHARACTERS - _SPARE))}
    )
    yield chat(
        "a repeated repetition", json_schema={"type": "string", "pattern": "^((a{999}){999}){999}$"}
    )
    choices = {"pattern": "a" * (MAX_AREA // 10_100), "enum": [*map(str, count(10_000))]}
    yield chat("choices times a pattern", tools=[_tool("f", _object({"a": choices}))], **forced)
    many = {"type": "array", "items": integer, "minItems": 10**9}
    yield chat("a long array", tools=[_tool("f", _object({"a": many}))], **forced)


def grpc_requests(share: float = 1) -> Iterator[Body]:
    """Yield the costliest serialised Generate requests, each using `share` of the limits."""

    def request(name: str, **fields: Any) -> Body:
        message = gateway_pb2.GenerateRequest(max_tokens=1, **fields)
        return Body("Generate", name, message.SerializeToString())

    size = int(share * (MAX_GRPC_BYTES - _SPARE))
    yield request("text", text="word " * (size // 5))
    yield request("ids", token_ids={"ids": [1] * size})
    yield request("stop strings", text="a", stop=[""] * (size // 2))
    yield request("biases", text="a", logit_bias=dict.fromkeys(range(size // 16), 1))
    yield request("a schema of lists", text="a", schema_json='{"a":[' + "[]," * (size // 3) + "1]}")
    for most in (MAX_CONTAINERS - _SPARE, size // 8):
        yield request(f"{most} messages", chat={"messages": [{"role": "user"}] * int(share * most)})
    yield request("empty messages", chat={"messages": [gateway_pb2.ChatMessage()] * (size // 2)})
