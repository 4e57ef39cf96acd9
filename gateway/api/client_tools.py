"""Turn tools that a provider defines and the client runs into functions that open models know.

A request names such a tool by its type alone, since the provider's own models were trained on it.
"""

from gateway.text.chat import Json, Tool, parse_arguments

_INPUT = "input"  # the one parameter of a custom tool, which takes free text
_TEXT = {"type": "string"}
_COUNT = {"type": "integer"}
_TEXTS = {"type": "array", "items": _TEXT}


def custom_tool(name: str, description: str | None, grammar: str | None) -> Tool:
    """Return OpenAI's custom tool, which takes free text, as a function with one parameter.

    `grammar` is only shown to the model, in the parameter's description. It is not enforced.
    """
    text = _TEXT | ({"description": f"Plain text in this grammar:\n{grammar}"} if grammar else {})
    return Tool(name, description, _object({_INPUT: text}, _INPUT))


def custom_arguments(text: str) -> Json:
    """Return the free text of a call to OpenAI's custom tool as a function's arguments."""
    return {_INPUT: text}


def custom_input(arguments: str) -> str:
    """Return the free text of a call to OpenAI's custom tool, given its arguments as JSON.

    If the model did not write the tool's one parameter, return the whole JSON text.
    """
    return str(parse_arguments(arguments).get(_INPUT, arguments))


def _object(properties: Json, *required: str) -> Json:
    return {"type": "object", "properties": properties, "required": list(required)}


def _described(schema: Json, description: str) -> Json:
    return schema | {"description": description}


def _one_of(*values: str) -> Json:
    return _TEXT | {"enum": list(values)}


# OpenAI's Responses API, by type.
RESPONSES_TOOLS = {
    "shell": Tool(
        "shell",
        "Runs shell commands, one after another, and returns their output.",
        _object(
            {"commands": _TEXTS, "timeout_ms": _COUNT, "max_output_length": _COUNT}, "commands"
        ),
    ),
    "local_shell": Tool(
        "local_shell",
        "Runs a program, and returns its output.",
        _object(
            {
                "command": _described(_TEXTS, 'With its arguments, as in ["bash", "-c", "ls"].'),
                "working_directory": _TEXT,
                "timeout_ms": _COUNT,
                "env": {"type": "object", "additionalProperties": _TEXT},
            },
            "command",
        ),
    ),
    "apply_patch": Tool(
        "apply_patch",
        "Creates, changes or deletes one file.",
        _object(
            {
                "type": _one_of("create_file", "update_file", "delete_file"),
                "path": _TEXT,
                "diff": _described(
                    _TEXT,
                    "To create: every line, each after a +. To update: hunks, each a line @@ and "
                    "then lines that start with a space to stay, - to go or + to be added. It has "
                    "no file headers or line numbers.",
                ),
            },
            "type",
            "path",
        ),
    ),
}

_EDITS = {
    "path": _TEXT,
    "view_range": _described(
        {"type": "array", "items": _COUNT}, "view: first and last line, from 1."
    ),
    "file_text": _described(_TEXT, "create: the whole file."),
    "old_str": _described(_TEXT, "str_replace: text that the file holds exactly once."),
    "new_str": _described(_TEXT, "str_replace: what replaces it."),
    "insert_line": _described(_COUNT, "insert: the line to insert after, or 0."),
}
_COMMANDS = ("view", "create", "str_replace", "insert")
_INSERTED = {"insert_text": _described(_TEXT, "insert: the new lines.")}


def _editor(name: str, commands: tuple[str, ...], more: Json) -> Tool:
    """Return one version of Anthropic's text editor tool as a function.

    `more` has the schemas of the parameters that this version adds or redefines, by name.
    """
    properties = {"command": _one_of(*commands), **_EDITS, **more}
    return Tool(name, "Views, creates and edits files.", _object(properties, "command", "path"))


_NEW_STR = {"new_str": _described(_TEXT, "str_replace: what replaces it. insert: the new lines.")}
# Anthropic's Messages API, by the start of the type. The first that fits is used.
_MESSAGES_TOOLS = {
    "bash_": Tool(
        "bash",
        "Runs a command in a bash session that keeps its state, or restarts that session.",
        _object({"command": _TEXT, "restart": {"type": "boolean"}}),
    ),
    "text_editor_2024": _editor("str_replace_editor", (*_COMMANDS, "undo_edit"), _NEW_STR),
    "text_editor_20250124": _editor("str_replace_editor", (*_COMMANDS, "undo_edit"), _NEW_STR),
    "text_editor_20250429": _editor("str_replace_based_edit_tool", _COMMANDS, _NEW_STR),
    "text_editor_": _editor("str_replace_based_edit_tool", _COMMANDS, _INSERTED),
    "memory_": Tool(
        "memory",
        "Keeps notes for later conversations, as files under /memories.",
        _object(
            {
                "command": _one_of(*_COMMANDS, "delete", "rename"),
                **_EDITS,
                **_INSERTED,
                "old_path": _described(_TEXT, "rename: the present path."),
                "new_path": _described(_TEXT, "rename: the new one."),
            },
            "command",
        ),
    ),
}


def messages_tool(kind: str) -> Tool | None:
    """Return the function for an Anthropic tool type that clients run, or None for any other.

    `kind` is the tool's `type` in the request, such as `bash_20250124`.
    """
    return next((tool for start, tool in _MESSAGES_TOOLS.items() if kind.startswith(start)), None)
