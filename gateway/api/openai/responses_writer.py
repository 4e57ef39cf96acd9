"""Write a reply in OpenAI's Responses API, with an output item for each part."""

import itertools
import json
import secrets
import time
from collections.abc import Iterator, Sequence
from typing import Any, Literal

from typing_extensions import TypedDict

from gateway.api.client_tools import RESPONSES_TOOLS, custom_input
from gateway.api.errors import ApiError
from gateway.api.openai.common import logprobs_json
from gateway.api.openai.responses_body import ResponsesBody
from gateway.api.replies import event
from gateway.text.chat import Json, parse_arguments
from gateway.text.reply import Call, Delta, Finish, Part, joined
from gateway.text.tool_calls.schema import ToolSchema

_ID_PREFIXES = {
    "message": "msg",
    "reasoning": "rs",
    "function_call": "fc",
    "custom_tool_call": "ctc",
    "shell_call": "sh",
    "local_shell_call": "lsh",
    "apply_patch_call": "apc",
}


class ResponseUsage(TypedDict):
    input_tokens: int
    input_tokens_details: dict[str, int]
    output_tokens: int
    output_tokens_details: dict[str, int]
    total_tokens: int


class ModelResponse(TypedDict):
    id: str
    object: Literal["response"]
    created_at: int
    completed_at: int | None
    model: str
    status: Literal["in_progress", "completed", "incomplete", "failed"]
    output: list[Json]
    usage: ResponseUsage | None
    error: Json | None
    incomplete_details: Json | None
    instructions: str | None
    max_output_tokens: int | None
    metadata: Json
    parallel_tool_calls: bool
    store: bool
    temperature: float | None
    text: Json
    tool_choice: str | Json
    tools: list[Json]
    top_p: float | None


class ResponsesWriter:
    def __init__(self, id: str, model: str, body: ResponsesBody) -> None:
        self._offered = body.offered  # each tool and its namespace, by the name that the model sees
        sent = body.model_dump(
            include={"text", "tool_choice", "tools"}, by_alias=True, exclude_unset=True
        )
        self._response = ModelResponse(
            id=f"resp_{id}",
            object="response",
            created_at=int(time.time()),
            completed_at=None,
            model=model,
            status="in_progress",
            output=[],
            usage=None,
            error=None,
            incomplete_details=None,
            instructions=body.instructions,
            max_output_tokens=body.max_output_tokens,
            metadata=body.metadata or {},
            parallel_tool_calls=body.parallel_tool_calls is not False,
            store=False,
            temperature=body.temperature,
            text=sent.get("text") or {"format": {"type": "text"}},
            tool_choice=sent.get("tool_choice") or "auto",
            tools=sent.get("tools") or [],
            top_p=body.top_p,
        )
        self._id_stem = secrets.token_hex(12)  # of its items' ids
        self._sequence = itertools.count()
        self._done: list[Json] = []  # the items that have ended
        self._open: list[Delta] = []  # the deltas of the item that is being streamed

    def whole(self, parts: Sequence[Delta], finish: Finish) -> ModelResponse:
        for part in parts:
            was_cut = part is parts[-1] and finish.reason == "length"
            self._done.append(self._item(part, "incomplete" if was_cut else "completed"))
        return self._finished(finish)

    def start(self) -> Iterator[bytes]:
        yield self._event("created", response=self._response)
        yield self._event("in_progress", response=self._response)

    def add(self, delta: Delta) -> Iterator[bytes]:
        """Yield a delta's events. Each run of text, of reasoning or of one call is an output item.

        A call to a shell or to `apply_patch` is held back until it ends, and so is the input of a
        custom tool.
        """
        if not self._open or delta.part != self._open[0].part:
            yield from self._close_item("completed")
            if not self._typed_tool(delta.part):
                yield from self._open_item(Delta(delta.part, ""))
        self._open.append(delta)
        if self._typed_tool(delta.part):  # only its whole arguments tell which item it is
            return
        if (kind := self._kind(delta)) == "message":
            logprobs = logprobs_json(delta.logprobs)
            yield self._content_event(
                kind, "output_text.delta", delta=delta.text, logprobs=logprobs
            )
        elif kind == "reasoning":
            yield self._content_event(kind, "reasoning_text.delta", delta=delta.text)
        elif kind == "function_call" and delta.text:
            yield self._item_event(kind, "function_call_arguments.delta", delta=delta.text)

    def end(self, finish: Finish) -> Iterator[bytes]:
        yield from self._close_item("incomplete" if finish.reason == "length" else "completed")
        response = self._finished(finish)
        yield self._event(response["status"], response=response)

    def fail(self, failure: ApiError) -> Iterator[bytes]:
        code = "invalid_prompt" if failure.status == 400 else "server_error"
        error = {"code": code, "message": failure.message}
        failed = self._response | {"status": "failed", "output": self._done, "error": error}
        yield self._event("failed", response=failed)

    def keep_alive(self) -> Iterator[bytes]:
        """Send an event, since Codex does not see comments and gives up after 300 seconds."""
        yield self._event("in_progress", response=self._response | {"output": self._done})

    def _finished(self, finish: Finish) -> ModelResponse:
        """Return the response object in its final state, with its output and usage."""
        was_cut = finish.reason == "length"
        return self._response | {
            "status": "incomplete" if was_cut else "completed",
            "completed_at": int(time.time()),
            "incomplete_details": {"reason": "max_output_tokens"} if was_cut else None,
            "output": self._done,
            "usage": {
                "input_tokens": finish.prompt_tokens,
                "input_tokens_details": {
                    "cached_tokens": finish.cached_tokens,
                    "cache_write_tokens": 0,
                },
                "output_tokens": finish.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": finish.reasoning_tokens},
                "total_tokens": finish.prompt_tokens + finish.completion_tokens,
            },
        }

    def _open_item(self, empty: Delta) -> Iterator[bytes]:
        """Yield the events that begin an output item, of the kind of `empty`, a textless delta."""
        item = self._item(empty, "in_progress")
        added = item | {"content": []} if "content" in item else item
        yield self._event("output_item.added", output_index=len(self._done), item=added)
        for part in item.get("content", ()):
            yield self._content_event(item["type"], "content_part.added", part=part)

    def _close_item(self, status: str) -> Iterator[bytes]:
        """Yield the events that end the item being streamed, if any, and move it to `_done`.

        `status` is "completed" or "incomplete". What was held back is sent now: the whole item for
        a call to a shell or to `apply_patch`, or the input of a custom tool.
        """
        for whole in joined(self._open):
            item = self._item(whole, status)
            if self._typed_tool(whole.part):
                added = item | {"status": "in_progress"}
                yield self._event("output_item.added", output_index=len(self._done), item=added)
            if (kind := item["type"]) == "message":
                logprobs = logprobs_json(whole.logprobs)
                yield self._content_event(
                    kind, "output_text.done", text=whole.text, logprobs=logprobs
                )
            elif kind == "reasoning":
                yield self._content_event(kind, "reasoning_text.done", text=whole.text)
            elif kind == "function_call":
                done = {"name": item["name"], "arguments": whole.text}
                yield self._item_event(kind, "function_call_arguments.done", **done)
            elif kind == "custom_tool_call":
                yield self._item_event(kind, "custom_tool_call_input.delta", delta=item["input"])
                yield self._item_event(kind, "custom_tool_call_input.done", input=item["input"])
            for part in item.get("content", ()):
                yield self._content_event(kind, "content_part.done", part=part)
            yield self._event("output_item.done", output_index=len(self._done), item=item)
            self._done.append(item)
        self._open = []

    def _item(self, whole: Delta, status: str) -> Json:
        """Return the next entry of the response's `output`: a message, reasoning or a tool call.

        `whole` has all the item's text, which for a call is its arguments. A valid call to a shell
        or to `apply_patch` is always "completed", whatever `status` is.
        """
        kind = self._kind(whole)
        part = whole.part
        text = whole.text
        item: Json = {"type": kind, "id": self._item_id(kind), "status": status}
        if part == "reasoning":
            return item | {"summary": [], "content": [{"type": "reasoning_text", "text": text}]}
        if part == "text":
            content = {"type": "output_text", "text": text, "annotations": []}
            logprobs = {"logprobs": logprobs_json(whole.logprobs)}
            return item | {"role": "assistant", "content": [content | logprobs]}
        if kind not in ("function_call", "custom_tool_call"):
            return item | {"call_id": part.id, "status": "completed"} | _action(kind, text)
        tool, namespace = self._offered.get(part.name, (part, None))
        item |= {"call_id": part.id, "name": tool.name or part.name}
        item |= {"namespace": namespace} if namespace else {}
        if kind == "function_call":
            return item | {"arguments": text}
        return item | {"input": custom_input(text)}

    def _kind(self, delta: Delta) -> str:
        """Return the `type` of the output item for a delta, such as "message" or "shell_call".

        A call to a shell or to `apply_patch` is a plain "function_call" unless the delta holds
        whole, valid arguments.
        """
        if not isinstance(part := delta.part, Call):
            return "message" if part == "text" else "reasoning"
        if (typed := self._typed_tool(part)) and _is_valid(typed, delta.text):
            return f"{typed}_call"
        is_custom = part.name in self._offered and self._offered[part.name][0].type == "custom"
        return "custom_tool_call" if is_custom else "function_call"

    def _typed_tool(self, part: Part) -> str:
        """Return "shell", "local_shell" or "apply_patch" for a call to that tool, or else ''."""
        offered = self._offered.get(part.name) if isinstance(part, Call) else None
        return offered[0].type if offered and offered[0].type in RESPONSES_TOOLS else ""

    def _item_id(self, kind: str) -> str:
        return f"{_ID_PREFIXES[kind]}_{self._id_stem}{len(self._done)}"

    def _content_event(self, kind: str, what: str, **fields: Any) -> bytes:
        """Return the event `response.{what}` for the content of the open item, of type `kind`."""
        return self._item_event(kind, what, content_index=0, **fields)

    def _item_event(self, kind: str, what: str, **fields: Any) -> bytes:
        """Return the event `response.{what}` for the item being streamed, whose type is `kind`."""
        return self._event(
            what, item_id=self._item_id(kind), output_index=len(self._done), **fields
        )

    def _event(self, what: str, **fields: Any) -> bytes:
        return event(f"response.{what}", sequence_number=next(self._sequence), **fields)


def _is_valid(tool_type: str, text: str) -> bool:
    """Return whether these arguments make a valid call to a shell or to `apply_patch`.

    An invalid one is sent as a function's call, which a client can answer and will not run.
    """
    if not ToolSchema(RESPONSES_TOOLS[tool_type].parameters).fits(text):
        return False
    arguments = json.loads(text)
    if tool_type != "apply_patch" or arguments["type"] == "delete_file":
        return True
    return arguments["type"] in ("create_file", "update_file") and "diff" in arguments


def _action(kind: str, text: str) -> Json:
    """Return the field that carries a call's arguments in an item of type `kind`.

    `text` is the arguments as JSON. A "shell_call" gives `{"action": {"commands": ["ls"]}}`.
    """
    arguments = parse_arguments(text)
    if kind == "apply_patch_call":
        return {"operation": arguments}
    if kind == "shell_call":
        return {"action": arguments}
    return {"action": {"type": "exec", "env": {}} | arguments}
