"""Describe tools to a chat template, so that every parameter of each reaches the prompt.

Templates that write schemas in a notation of their own leave out what they do not expect, such as
what a `$ref` or an `anyOf` holds, and may fail on it.
"""

import hashlib
import json
import re
from collections.abc import Callable
from typing import Any

from evener.errors import InputError
from gateway.text.capabilities import QUESTION
from gateway.text.chat import Json, Tool
from gateway.text.chat_template import ChatTemplate
from gateway.text.control_tokens import ControlTokenGuard
from gateway.text.tool_calls.schema import properties_of

_MAX_REMEMBERED_TOOLS = 4096
# Gemma 4's first template takes a parameter of such a name for the keyword, and skips it.
_KEYWORDS = frozenset({"description", "type", "properties", "required", "nullable"})
_DATA_KEYWORDS = frozenset({"const", "default", "enum", "examples"})  # these hold no schemas


class ToolListing:
    def __init__(self, template: ChatTemplate, guard: ControlTokenGuard) -> None:
        """`guard` keeps the control tokens in a client's tools from reaching the prompt as such."""
        self._template = template
        self._guard = guard
        # Whether the template shows all of a tool's parameters, by a digest of the cache salt and
        # the tool's schema. It is kept because agents resend their tools.
        self._is_whole: dict[bytes, bool] = {}

    def describe(self, tool: Tool, cache_salt: str | None) -> Json:
        """Return a tool in OpenAI's form, for the chat template.

        If the template would omit some parameter, the JSON Schema is added to the description. That
        finding is reused only under the same `cache_salt`, and never under None, so that a
        request's time does not show which tools others have sent.
        """
        description = tool.description
        parameters = tool.parameters
        if parameters and self._template.lists_tools and not self._shows_whole(tool, cache_salt):
            schema = json.dumps(parameters, ensure_ascii=False)
            description = f"{description or ''} Its parameters, as a JSON Schema: {schema}".lstrip()
            if not self._render(tool.name, parameters):
                parameters = _names_alone(parameters)
        return self._function(tool.name, description, parameters)

    def _function(self, name: str, description: str | None, parameters: Json | None) -> Json:
        """Return a tool in OpenAI's form, made safe for the chat template to render.

        Fields that the template insists on are filled in. Control tokens such as `<|im_end|>` are
        hidden behind placeholders, so that they stay plain text. A parameter that is named like a
        schema keyword, such as `type`, is renamed for the rendering, since some templates skip it.
        """
        if self._template.capabilities.wants_descriptions:
            description = description or ""
        if self._template.capabilities.wants_parameters and parameters is None:
            parameters = {"type": "object", "properties": {}}
        stated = {"name": name, "description": description, "parameters": parameters}
        function = {
            key: self._guard.hide(value) for key, value in stated.items() if value is not None
        }
        if parameters:
            function["parameters"] = _renamed(function["parameters"], self._disguised)
        return {"type": "function", "function": function}

    def _disguised(self, name: str) -> str:
        """Return a parameter's name so that the template cannot take it for a keyword like `type`.

        Such a name gets a placeholder after it, which is removed from the rendered prompt.
        """
        return name + self._guard.nothing if name in _KEYWORDS else name

    def _shows_whole(self, tool: Tool, cache_salt: str | None) -> bool:
        """Return whether the template shows every parameter of the tool.

        The answer is cached under `cache_salt`, unless that is None.
        """
        if cache_salt is None:
            return self._shows_each_name(tool.parameters)
        digest = hashlib.sha256(json.dumps([cache_salt, tool.parameters]).encode()).digest()
        if (is_whole := self._is_whole.get(digest)) is None:
            if len(self._is_whole) >= _MAX_REMEMBERED_TOOLS:
                self._is_whole.clear()
            is_whole = self._is_whole[digest] = self._shows_each_name(tool.parameters)
        return is_whole

    def _shows_each_name(self, parameters: Any) -> bool:
        """Return whether the template prints the name of every property in a tool's schema.

        Each property is renamed to a numbered probe, which is looked for in the rendered text.
        """
        names: list[str] = []

        def numbered(name: str) -> str:
            names.append(f"probe{len(names)}_")
            return names[-1]

        text = self._render("f", _renamed(parameters, numbered, keeps_required=False))
        if not text:  # the schema is to blame only if the template takes a plainer one
            return not self._render("f", _names_alone(parameters))
        return set(re.findall(r"probe\d+_", text)) >= set(names)

    def _render(self, name: str, parameters: Json) -> str:
        """Return a prompt that offers this one tool, or "" if the template fails on it."""
        tools = [self._function(name, "", parameters)]
        try:
            return self._template.render([QUESTION], {"tools": tools}, open_reply=True)
        except InputError:
            return ""


def _renamed(schema: Any, rename: Callable[[str], str], keeps_required: bool = True) -> Any:
    """Return a copy of a schema, with each property renamed at every depth.

    Without `keeps_required`, each `required` list is emptied.
    """

    def copy(inner: Any) -> Any:
        return _renamed(inner, rename, keeps_required)

    if isinstance(schema, list):
        return [copy(each) for each in schema]
    if not isinstance(schema, dict):
        return schema
    result: Json = {}
    for keyword, value in schema.items():
        if keyword == "properties" and isinstance(value, dict):
            result[keyword] = {rename(name): copy(each) for name, each in value.items()}
        elif keyword == "required" and isinstance(value, list):
            kept = value if keeps_required else []
            result[keyword] = [rename(name) if isinstance(name, str) else name for name in kept]
        else:
            result[keyword] = value if keyword in _DATA_KEYWORDS else copy(value)
    return result


def _names_alone(parameters: Json) -> Json:
    """Return a schema that keeps only the names of a tool's parameters."""
    return {"type": "object", "properties": {name: {} for name in properties_of(parameters)}}
