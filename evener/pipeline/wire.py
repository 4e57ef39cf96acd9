"""Steps cross the network as frames of bounded size, and reports as protobuf messages."""

import functools
import math
from collections.abc import Callable, Iterator, Sized
from dataclasses import asdict, astuple, dataclass, fields, replace
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from evener.errors import InputError
from evener.pipeline.images import is_image
from evener.pipeline.step import (
    MAX_BREAKER_TAIL,
    MAX_BREAKER_TOKENS,
    MAX_COMMANDS,
    MAX_GRAMMAR_CHARACTERS,
    MAX_LOGIT_BIASES,
    MAX_MASK_BYTES,
    MAX_MESSAGE_ENDS,
    MAX_ROWS,
    MAX_STOP_TOKENS,
    MAX_TOKENIZER_BYTES,
    Breaker,
    Command,
    Copy,
    Forget,
    Free,
    Lane,
    Load,
    Logprobs,
    Resize,
    Row,
    Sampled,
    Sampling,
    Save,
    Step,
    StepLimits,
    StepReport,
)
from evener.planning.conversation_memory import MAX_SNAPSHOTS
from evener.rpc.convert import from_message
from evener.v1 import step_pb2

FRAME_BYTES = 256 * 1024
_MAX_REQUEST_ID = 256  # characters; the id is only logged, so a longer one is cut
_MAX_FAILURE = 1024  # characters
_KEPT_SAMPLINGS = 8  # a reply's settings cross with each of its tokens, and are converted once

Activations = NDArray[np.float32]
Items = TypeVar("Items", bound=Sized)

_VALUE_BYTES = np.float32().nbytes
_REPORT_FIELDS = [x.name for x in fields(StepReport) if x.name not in ("sampled", "drafts")]
_SAMPLING_NUMBERS = [
    x.name for x in fields(Sampling) if x.name not in ("logit_bias", "dry_breakers")
]
_OPTIONAL = {"top_logprobs", "repeat_last_n"}
_COMMAND_MESSAGES: dict[str, type[Command]] = {
    "copy": Copy,
    "resize": Resize,
    "save": Save,
    "load": Load,
}


class Part(NamedTuple):
    """A part is a frame, and beside it the bytes of activations that it carries."""

    frame: step_pb2.Frame
    data: memoryview

    def joined(self) -> step_pb2.Frame:
        """Return the frame with its bytes copied into it, as gRPC needs them."""
        self.frame.data = bytes(self.data)
        return self.frame


def parts(pipeline_id: str, step: Step, x: Activations | None, part_bytes: int) -> Iterator[Part]:
    """Cut a step into frames, each with a view of up to `part_bytes` of its activations `x`.

    A step for the first stage has no activations, and its images' embeddings take their place.
    """
    x = step.embeddings if x is None else x
    first = step_pb2.Frame(pipeline_id=pipeline_id, step_id=step.id, step=_step_message(step))
    if x is not None:
        first.layout.dtype = "float32"
        first.layout.shape[:] = x.shape
    data = memoryview(b"" if x is None else x.data.cast("B"))
    yield Part(first, data[:part_bytes])
    for start in range(part_bytes, len(data), part_bytes):
        frame = step_pb2.Frame(pipeline_id=pipeline_id, step_id=step.id)
        yield Part(frame, data[start : start + part_bytes])


def frames(pipeline_id: str, step: Step, x: Activations | None) -> Iterator[step_pb2.Frame]:
    """Cut a step and its activations `x` into gRPC frames that hold their own bytes."""
    return (part.joined() for part in parts(pipeline_id, step, x, FRAME_BYTES))


@dataclass
class _PartialStep:
    step: Step
    values: Activations
    received: int = 0  # of the values


class Assembler:
    """An assembler joins interleaved frames into steps. It checks sizes before it allocates."""

    def __init__(self, limits: StepLimits, part_bytes: int = FRAME_BYTES) -> None:
        """Prepare to rebuild steps within `limits`, from frames of up to `part_bytes`."""
        self._limits = limits
        self._part_bytes = part_bytes
        self._partial: dict[int, _PartialStep] = {}

    def add(self, frame: step_pb2.Frame) -> tuple[Step, Activations | None] | None:
        """Take in a frame. If it completes a step, return that step and its activations, if any."""
        data = frame.data

        def copy_into(target: memoryview) -> None:
            target[:] = data

        return self.add_part(frame, len(data), copy_into)

    def add_part(
        self, frame: step_pb2.Frame, nbytes: int, read_into: Callable[[memoryview], None]
    ) -> tuple[Step, Activations | None] | None:
        """Take in a frame. If it completes a step, return that step and its activations, if any.

        The frame's `nbytes` of activations travel outside it, and `read_into` fills a buffer with
        them. On the first stage they are images' embeddings, which are put in the step's rows.
        """
        try:
            partial = self._partial_step(frame)
            self._receive(partial, nbytes, read_into)
        except InputError as error:
            raise InputError(f"Step {frame.step_id} is refused. {error}") from None
        if partial.received < len(partial.values):
            return None
        step = self._partial.pop(frame.step_id).step
        if not partial.received:
            return step, None
        if self._limits.width:
            return step, partial.values.reshape(step.tokens, -1)
        embeddings = partial.values.reshape(-1, self._limits.embedding_width)
        return _with_embeddings(step, embeddings), None

    def _partial_step(self, frame: step_pb2.Frame) -> _PartialStep:
        """Return the step that this frame begins or continues."""
        if frame.HasField("step"):
            self._partial[frame.step_id] = self._begin(frame)
        elif frame.step_id not in self._partial or frame.HasField("layout"):
            raise InputError("Its first frame must come first, and alone has the step and layout.")
        return self._partial[frame.step_id]

    def _begin(self, frame: step_pb2.Frame) -> _PartialStep:
        """Parse a step's first frame, and allocate the activations that must follow it."""
        limits = self._limits
        if frame.step_id in self._partial:
            raise InputError("It has begun already.")
        if len(self._partial) >= limits.steps:
            raise InputError(f"{limits.steps} steps are half sent already.")
        step = _parse_step(frame.step_id, frame.step, limits)
        if limits.width:  # 0 on the first stage, which gets only images' embeddings
            sizes = [step.tokens, limits.width]
        else:
            sizes = [sum(_image_token_counts(step)), limits.embedding_width]
        count = math.prod(sizes)
        dtype, shape = ("float32", sizes) if count else ("", [])
        if (frame.layout.dtype, frame.layout.shape[:3]) != (dtype, shape):
            wanted = f"{dtype} activations of shape {shape}" if count else "no activations"
            raise InputError(f"It must have {wanted}.")
        return _PartialStep(step, np.empty(count, np.float32))

    def _receive(
        self, partial: _PartialStep, nbytes: int, read_into: Callable[[memoryview], None]
    ) -> None:
        """Read the next bytes of a step's activations into place, and check them."""
        missing = partial.values[partial.received :]
        if nbytes > (limit := min(self._part_bytes, missing.nbytes)):
            raise InputError(f"It has {nbytes:,} bytes in a frame, and may have {limit:,}.")
        if nbytes % _VALUE_BYTES:
            raise InputError("A frame must hold whole values.")
        values = missing[: nbytes // _VALUE_BYTES]
        read_into(values.view(np.uint8).data)
        if not np.isfinite(values).all():
            raise InputError("Its activations must be finite.")
        partial.received += len(values)


def _image_token_counts(step: Step) -> list[int]:
    """Return how many image tokens each row has."""
    if step.lane is Lane.DECODE:  # only a prefill may have any
        return []
    return [int(np.count_nonzero(is_image(row.tokens))) for row in step.rows]


def _with_embeddings(step: Step, embeddings: Activations) -> Step:
    """Return the step with each row given the embeddings of its own image tokens."""
    by_row = np.split(embeddings, np.cumsum(_image_token_counts(step))[:-1])
    rows = (replace(row, embeddings=own) for row, own in zip(step.rows, by_row, strict=True))
    return replace(step, rows=tuple(rows))


# Every token passes through the functions below, so they avoid the slower `rpc.convert`.
def report_message(report: StepReport) -> step_pb2.StepReport:
    message = step_pb2.StepReport(**{name: getattr(report, name) for name in _REPORT_FIELDS})
    for sampled in report.sampled:
        logprobs = None
        if found := sampled.logprobs:
            logprobs = step_pb2.Logprobs(
                chosen=found.chosen,
                top_tokens=[token for token, _ in found.top],
                top_logprobs=[logprob for _, logprob in found.top],
            )
        message.sampled.add(token=sampled.token, logprobs=logprobs)
    for tokens in report.drafts:
        message.drafts.add(tokens=tokens)
    return message


def parse_report(message: step_pb2.StepReport) -> StepReport:
    values = {name: getattr(message, name) for name in _REPORT_FIELDS}
    values["lane"] = Lane(message.lane)
    values["failures"] = tuple(message.failures)
    drafts = tuple(tuple(each.tokens) for each in message.drafts)
    return StepReport(sampled=tuple(map(_parse_sampled, message.sampled)), drafts=drafts, **values)


def _parse_sampled(message: step_pb2.Sampled) -> Sampled:
    if not message.HasField("logprobs"):
        return Sampled(message.token)
    top = zip(message.logprobs.top_tokens, message.logprobs.top_logprobs, strict=True)
    return Sampled(message.token, Logprobs(message.logprobs.chosen, tuple(top)))


def _step_message(step: Step) -> step_pb2.Step:
    message = step_pb2.Step(
        lane=f"LANE_{step.lane.name}",
        stops_loops=step.stops_loops,
        is_alone=step.is_alone,
        tokenizer=step.tokenizer,
    )
    for command in step.commands:
        # In the message, a free is a bare handle and a forget is a bare name.
        value = astuple(command)[0] if isinstance(command, Free | Forget) else asdict(command)
        message.commands.add(**{type(command).__name__.lower(): value})
    for row in step.rows:
        message.rows.add(
            slot=row.slot,
            position=row.position,
            tokens=row.tokens,
            sampling=row.sampling and _sampling_message(row.sampling),
            request_id=row.request_id,
            snapshots=row.snapshots,
            output_start=row.output_start,
            mask=row.mask,
            draft_masks=row.draft_masks,
            budget=row.budget,
            next_token=row.next_token,
            stop_tokens=row.stop_tokens,
            failure=row.failure,
            grammar=row.grammar,
        )
    return message


@functools.lru_cache(_KEPT_SAMPLINGS)
def _sampling_message(sampling: Sampling) -> step_pb2.Sampling:
    """Convert sampling settings to a message, which is cached and so must not be changed."""
    numbers = {name: getattr(sampling, name) for name in _SAMPLING_NUMBERS}
    breakers = [step_pb2.Breaker(heads=x.heads, tail=x.tail) for x in sampling.dry_breakers]
    return step_pb2.Sampling(logit_bias=dict(sampling.logit_bias), dry_breakers=breakers, **numbers)


def _parse_step(step_id: int, message: step_pb2.Step, limits: StepLimits) -> Step:
    """Read a step from its message, and refuse one that exceeds any limit on its size."""
    if not min(Lane) <= message.lane <= max(Lane):
        raise InputError("It has no lane.")
    lane = Lane(message.lane)
    rows = _at_most(MAX_ROWS, message.rows, "rows")
    _at_most(limits.tokens(lane), range(sum(len(row.tokens) for row in rows)), "tokens")
    _at_most(MAX_GRAMMAR_CHARACTERS, "".join(row.grammar for row in rows), "characters of grammars")
    commands = _at_most(MAX_COMMANDS, message.commands, "commands")
    return Step(
        step_id,
        lane,
        rows=tuple(map(_parse_row, rows)),
        commands=tuple(map(_parse_command, commands)),
        stops_loops=message.stops_loops,
        is_alone=message.is_alone,
        tokenizer=_at_most(MAX_TOKENIZER_BYTES, message.tokenizer, "bytes of a tokenizer"),
    )


def _parse_row(row: step_pb2.Row) -> Row:
    masks = row.mask, *_at_most(len(row.tokens), row.draft_masks, "masks for drafts in a row")
    _at_most(MAX_MASK_BYTES, max(masks, key=len), "bytes in a mask")
    samples = row.HasField("sampling")
    return Row(
        slot=row.slot,
        position=row.position,
        tokens=list(row.tokens),
        sampling=_parse_sampling(row.sampling.SerializeToString()) if samples else None,
        request_id=row.request_id[:_MAX_REQUEST_ID],
        snapshots=tuple(_at_most(MAX_SNAPSHOTS, row.snapshots, "snapshots in a row")),
        output_start=row.output_start,
        mask=masks[0],
        draft_masks=masks[1:],
        budget=row.budget,
        next_token=row.next_token,
        stop_tokens=frozenset(_at_most(MAX_STOP_TOKENS, row.stop_tokens, "stop tokens in a row")),
        failure=row.failure[:_MAX_FAILURE],
        grammar=row.grammar,
    )


@functools.lru_cache(_KEPT_SAMPLINGS)
def _parse_sampling(data: bytes) -> Sampling:
    """Parse a serialised message. Unlike the message itself, its bytes can key the cache."""
    message = step_pb2.Sampling.FromString(data)
    unset = {name for name in _OPTIONAL if not message.HasField(name)}
    numbers = {name: getattr(message, name) for name in _SAMPLING_NUMBERS if name not in unset}
    biases = _at_most(MAX_LOGIT_BIASES, message.logit_bias, "logit biases in a row")
    breakers = _at_most(MAX_BREAKER_TOKENS, message.dry_breakers, "sequence breakers in a row")
    return Sampling(
        logit_bias=tuple(sorted(biases.items())),
        dry_breakers=tuple(map(_parse_breaker, breakers)),
        **numbers,
    )


def _parse_breaker(message: step_pb2.Breaker) -> Breaker:
    """Read a sequence breaker of the DRY sampler: any one of `heads`, and then `tail`."""
    if len(message.heads) % np.uint32().nbytes:
        raise InputError("A sequence breaker must hold whole ids.")
    tail = _at_most(MAX_BREAKER_TAIL, message.tail, "tokens in a sequence breaker's tail")
    return Breaker(message.heads, tuple(tail))


def _parse_command(command: step_pb2.Command) -> Command:
    if (kind := command.WhichOneof("command")) in _COMMAND_MESSAGES:
        message = getattr(command, kind)
        _at_most(MAX_SNAPSHOTS, getattr(message, "snapshots", ()), "snapshots in a command")
        _at_most(MAX_MESSAGE_ENDS, getattr(message, "message_ends", ()), "message ends in a save")
        return from_message(message, _COMMAND_MESSAGES[kind])
    return Forget(command.forget) if kind == "forget" else Free(command.free)


def _at_most(limit: int, items: Items, what: str) -> Items:
    """Return `items`, or refuse the step if there are more than `limit` of them."""
    if len(items) > limit:
        raise InputError(f"It has {len(items):,} {what}, and may have {limit:,}.")
    return items
