"""Turn the messages that real clients send into those that a chat template expects."""

import itertools
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from gateway.text.capabilities import Capabilities
from gateway.text.chat import Message, ToolCall, check_embedded_json, parse_arguments
from gateway.text.chat_template import ChatTemplate
from gateway.text.reasoning import THINK

# Claude Code opens its system prompt with this line, and a value in it changes with every request.
# Left in, it would keep any turn from reusing the one before.
_BILLING_LINE = "x-anthropic-billing-header:"


def normalise_messages(
    messages: Iterable[Message], template: ChatTemplate, reasons: bool, open_reply: bool
) -> list[Message]:
    """Return the messages in a form that the template renders rightly.

    `reasons` is whether the model has reasoning, and `open_reply` whether a reply is to follow.
    """
    format = template.tool_format
    can = template.capabilities
    messages = _without_billing(_with_arguments_parsed(list(messages)))
    if reasons:
        messages = map(_with_reasoning_apart, messages)
    messages = _with_results_in_order(messages)
    if format and format.call_id:
        messages = _with_call_ids(messages, format.call_id)
    if not can.takes_parallel_calls:
        messages = _with_one_call_each(list(messages))
    if not can.takes_late_system:
        messages = _joined(messages, "system", into=("system", "user", "tool"))
    messages = list(messages)
    if not can.takes_lone_result or not can.takes_users_in_a_row:
        messages = _with_lone_results_as_users(messages)
    has_user = any(message.role == "user" for message in messages)
    if not can.takes_system or not (has_user or can.takes_no_user):
        messages = [each.derived(_as_users) if each.role == "system" else each for each in messages]
    if open_reply and not can.opens_after_reply and messages and messages[-1].role == "assistant":
        messages.append(Message("user"))
    messages = _with_turns_alternating(messages, can)
    if not can.takes_users_in_a_row:
        messages = _joined(messages, "user", into=("user", "tool"))
    if not can.takes_system_before_calls and messages and messages[-1].role != "user":
        messages = _with_system_in_last_question(messages)
    return messages


def _with_arguments_parsed(messages: Sequence[Message]) -> list[Message]:
    """Return the messages with any tool call's arguments that came as JSON text parsed."""
    arguments = (call.arguments for message in messages for call in message.tool_calls)
    check_embedded_json(each for each in arguments if isinstance(each, str))
    return [each.derived(_with_calls_parsed) if each.tool_calls else each for each in messages]


def _with_calls_parsed(message: Message) -> Message:
    def parsed(call: ToolCall) -> ToolCall:
        given = call.arguments
        return replace(call, arguments=parse_arguments(given)) if isinstance(given, str) else call

    return replace(message, tool_calls=tuple(map(parsed, message.tool_calls)))


def _without_billing(messages: Iterable[Message]) -> Iterator[Message]:
    """Drop Claude Code's billing line from the start of each system message."""
    for message in messages:
        if message.role != "system" or not message.content.startswith(_BILLING_LINE):
            yield message
        elif rest := message.content.partition("\n")[2]:
            yield replace(message, content=rest)


def _with_reasoning_apart(message: Message) -> Message:
    """Move reasoning out of a reply's text, where Open WebUI sends it back in `<think>` tags."""
    may_have_reasoning = message.role == "assistant" and THINK.end in message.content
    return (may_have_reasoning and message.derived(_split_at_reasoning)) or message


def _split_at_reasoning(message: Message) -> Message | None:
    """Return the message with its leading `<think>` block as reasoning, or None without one."""
    thought, _, answer = message.content.partition(THINK.end)
    if not thought.lstrip().startswith(THINK.start):
        return None
    reasoning = message.reasoning or thought.strip().removeprefix(THINK.start).strip("\n")
    return replace(message, content=answer.lstrip("\n"), reasoning=reasoning)


def _with_results_in_order(messages: Iterable[Message]) -> list[Message]:
    """Put tools' results in the order of their calls, since most templates print no ids."""
    ordered: list[Message] = []
    start = 0  # of the latest run of results
    for message in itertools.chain(messages, [Message("user")]):
        if message.role != "tool":
            if start and len(ordered) - start > 1:
                places = {call.id: i for i, call in enumerate(ordered[start - 1].tool_calls)}
                ordered[start:] = sorted(
                    ordered[start:], key=lambda result: places.get(result.tool_call_id, len(places))
                )
            start = len(ordered) + 1
        ordered.append(message)
    return ordered[:-1]


def _with_call_ids(messages: Iterable[Message], form: str) -> Iterator[Message]:
    """Give each tool call and its result an id that the template accepts.

    `form` is a format string with the fields `name` and `index`. Calls are numbered through the
    conversation, so the prompt's start stays as it was.
    """
    numbers = itertools.count()
    ids: dict[str, str] = {}  # by the client's
    unknown = form.format(name="unknown", index=0)
    for message in messages:
        new = [form.format(name=call.name, index=next(numbers)) for call in message.tool_calls]
        ids.update(zip((call.id for call in message.tool_calls), new, strict=True))
        answered = ids.get(message.tool_call_id, unknown) if message.role == "tool" else ""
        yield message.derived(_with_ids, new, answered)


def _with_ids(message: Message, ids: Sequence[str], answered: str) -> Message:
    """Return the message with `ids` for its tool calls, and `answered` as its `tool_call_id`."""
    calls = (replace(call, id=id) for call, id in zip(message.tool_calls, ids, strict=True))
    return replace(message, tool_calls=tuple(calls), tool_call_id=answered)


def _with_lone_results_as_users(messages: Iterable[Message]) -> list[Message]:
    """Turn each tool result that follows no call into a user's message.

    A client may leave such a result when it trims a conversation.
    """
    kept: list[Message] = []
    for message in messages:
        follows_call = kept and (kept[-1].tool_calls or kept[-1].role == "tool")
        is_lone = message.role == "tool" and not follows_call
        kept.append(Message("user", message.content) if is_lone else message)
    return kept


def _with_turns_alternating(messages: Sequence[Message], can: Capabilities) -> list[Message]:
    """Add an empty message wherever the template insists on one from the other side.

    That may be a result for each unanswered call, a user's message between two replies, or a user's
    message before a first reply.
    """
    has_user = any(message.role == "user" for message in messages)
    takes_reply_first = can.takes_reply_first and (has_user or can.takes_no_user)
    kept: list[Message] = []
    is_first = True
    for message in messages:
        before = kept[-1] if kept else Message("system")
        if before.tool_calls and message.role != "tool" and not can.takes_users_in_a_row:
            kept += [Message("tool", tool_call_id=call.id) for call in before.tool_calls]
        elif message.role == "assistant" and before.role == "assistant":
            kept += [] if can.takes_replies_in_a_row else [Message("user")]
        elif message.role in ("assistant", "tool") and is_first and not takes_reply_first:
            kept.append(Message("user"))
        kept.append(message)
        is_first = is_first and message.role == "system"
    return kept


def _with_system_in_last_question(messages: list[Message]) -> list[Message]:
    """Move the system message into the user's last one.

    Mistral Nemo's template puts it there itself, but drops it once anything follows that message.
    """
    users = [index for index, message in enumerate(messages) if message.role == "user"]
    if messages[0].role != "system" or not users:
        return messages
    last = users[-1]
    content = _paragraphs(messages[0].content, messages[last].content)
    return [*messages[1:last], replace(messages[last], content=content), *messages[last + 1 :]]


def _with_one_call_each(messages: Sequence[Message]) -> Iterator[Message]:
    """Split a turn of several calls into a turn for each, with its result after it."""
    waiting = deque[Message]()
    for message in messages:
        if message.role == "tool":
            yield message
            if waiting:
                yield waiting.popleft()
        else:
            yield from waiting
            waiting = deque(message.derived(_turn_for_each_call))
            yield waiting.popleft()
    yield from waiting


def _turn_for_each_call(message: Message) -> list[Message]:
    """Split a message into one for each tool call. The first keeps the text and the reasoning."""
    first = replace(message, tool_calls=message.tool_calls[:1])
    later = message.tool_calls[1:]
    return [first, *(Message("assistant", tool_calls=(call,), name=message.name) for call in later)]


def _joined(messages: Iterable[Message], role: str, into: Sequence[str]) -> list[Message]:
    """Merge each message of `role` into the one before it, if that one's role is among `into`.

    If not, it becomes a user's message, unless it is the very first. Merging is preferred, since a
    user's message begins a new turn, at which templates drop earlier reasoning, and so the prompt's
    start would change.
    """
    kept: list[Message] = []
    added = defaultdict[int, list[Message]](list)  # those that join each message, by its place
    for message in messages:
        if message.role != role or not kept:
            kept.append(message)
        elif kept[-1].role in into:
            added[len(kept) - 1].append(message)
        else:
            kept.append(message.derived(_as_users))
    for index, later in added.items():
        kept[index] = kept[index].joined(_with_paragraphs, later)
    return kept


def _as_users(message: Message) -> Message:
    """Return a copy of the message with the role "user"."""
    return replace(message, role="user")


def _with_paragraphs(message: Message, *later: Message) -> Message:
    """Return the message with the text of each `later` one appended as a paragraph."""
    return replace(message, content=_paragraphs(*(each.content for each in (message, *later))))


def _paragraphs(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))
