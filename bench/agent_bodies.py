"""A coding agent's conversation, as each of the four APIs carries it."""

import json
from collections.abc import Sequence
from dataclasses import dataclass

from bench.client import PROSE
from evener.v1 import gateway_pb2
from gateway.text.chat import Json

_SYSTEM = PROSE[:1000]
_TASK = "Find out why the parser drops the last line, and mend it."
_MAX_TOKENS = 256
_RESULT_CHARACTERS = 1600


def _tool(number: int) -> Json:
    properties = {
        f"path_{number}": {"type": "string", "description": "The file to work on."},
        "limit": {"type": "integer", "minimum": 1},
        "mode": {"type": "string", "enum": ["read", "write"]},
    }
    return {
        "name": f"tool_{number}",
        "description": PROSE[80 * number :][:80],
        "parameters": {"type": "object", "properties": properties, "required": [f"path_{number}"]},
    }


TOOLS = [_tool(number) for number in range(60)]


@dataclass(frozen=True)
class Round:
    """In one round the model reasons and calls a tool, and the agent sends the result."""

    id: str
    reasoning: str
    name: str
    arguments: Json
    result: str


def agent_round(number: int) -> Round:
    """Return the made-up reasoning, tool call and result of an agent's round of this number."""
    tool = number % len(TOOLS)
    start = number * _RESULT_CHARACTERS % (len(PROSE) - _RESULT_CHARACTERS)
    return Round(
        id=f"call_{number}",
        reasoning=f"File {number} may hold the answer, so I will read the start of it.",
        name=TOOLS[tool]["name"],
        arguments={f"path_{tool}": f"src/module_{number}.py", "limit": 40},
        result=PROSE[start : start + _RESULT_CHARACTERS],
    )


def chat_body(rounds: Sequence[Round]) -> Json:
    messages: list[Json] = [
        {"role": "system", "content": _SYSTEM},
        {"role": "user", "content": _TASK},
    ]
    for each in rounds:
        function = {"name": each.name, "arguments": json.dumps(each.arguments)}
        call = {"id": each.id, "type": "function", "function": function}
        messages += [
            {"role": "assistant", "reasoning_content": each.reasoning, "tool_calls": [call]},
            {"role": "tool", "tool_call_id": each.id, "content": each.result},
        ]
    return {
        "messages": messages,
        "tools": [{"type": "function", "function": tool} for tool in TOOLS],
        "max_tokens": _MAX_TOKENS,
    }


def responses_body(rounds: Sequence[Round]) -> Json:
    items: list[Json] = [{"role": "user", "content": _TASK}]
    for each in rounds:
        call = {"call_id": each.id, "name": each.name, "arguments": json.dumps(each.arguments)}
        items += [
            {"type": "reasoning", "content": [{"type": "reasoning_text", "text": each.reasoning}]},
            {"type": "function_call", **call},
            {"type": "function_call_output", "call_id": each.id, "output": each.result},
        ]
    return {
        "instructions": _SYSTEM,
        "input": items,
        "tools": [{"type": "function", "strict": False, **tool} for tool in TOOLS],
        "max_output_tokens": _MAX_TOKENS,
    }


def messages_body(rounds: Sequence[Round]) -> Json:
    messages: list[Json] = [{"role": "user", "content": _TASK}]
    for each in rounds:
        thinking = {"type": "thinking", "thinking": each.reasoning, "signature": ""}
        call = {"type": "tool_use", "id": each.id, "name": each.name, "input": each.arguments}
        result = {"type": "tool_result", "tool_use_id": each.id, "content": each.result}
        messages += [
            {"role": "assistant", "content": [thinking, call]},
            {"role": "user", "content": [result]},
        ]
    tools = [
        {
            "name": each["name"],
            "description": each["description"],
            "input_schema": each["parameters"],
        }
        for each in TOOLS
    ]
    return {
        "system": _SYSTEM,
        "messages": messages,
        "tools": tools,
        "thinking": {"type": "adaptive"},
        "max_tokens": _MAX_TOKENS,
    }


def grpc_request(rounds: Sequence[Round]) -> gateway_pb2.GenerateRequest:
    request = gateway_pb2.GenerateRequest(max_tokens=_MAX_TOKENS)
    for tool in TOOLS:
        request.chat.tools.add(
            name=tool["name"],
            description=tool["description"],
            parameters_json=json.dumps(tool["parameters"]),
        )
    messages = request.chat.messages
    messages.add(role="system", content=_SYSTEM)
    messages.add(role="user", content=_TASK)
    for each in rounds:
        reply = messages.add(role="assistant", reasoning=each.reasoning)
        reply.tool_calls.add(id=each.id, name=each.name, arguments_json=json.dumps(each.arguments))
        messages.add(role="tool", content=each.result, tool_call_id=each.id)
    return request
