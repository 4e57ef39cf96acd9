"""What the engines are counted on. Each scenario loads one model, and yields its rows in order."""

import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from bench.null_cuda.device import Counts, NullDevice, total
from bench.null_cuda.engines import Engine, Evener, Rig
from bench.offload.sizes import expert_bytes
from evener.planning.model_shape import ModelShape

Row = dict[str, Any]  # as counts.json holds it

_DEPTH = 8192
_ADAPTING_TOKENS = 500  # after which a cache that began with any half of the experts has settled
# With the 64 that are counted, these end before either engine's next graph for a longer KV.
_SETTLING_TOKENS = 188
_COUNTED_TOKENS = 64
LONG_PROMPT_TOKENS = 65_536
LONG_CONTEXT = LONG_PROMPT_TOKENS + 1024
# With llama.cpp's -ub. CUDA sorts a product's ids in shared memory, and an RTX 3090 holds 25,344.
LONG_PROMPT_ROWS = {"two_cards_65536": 8192, "two_cards_65536_ub16k": 16_384}
_AGENT_DEPTH = 32_768
_AGENT_TURNS = 10
_AGENT_READ_TOKENS = 600
_AGENT_OUTPUT_TOKENS = 200
_MIN_STALL_MS = 10  # a whole token on an H100, so the card has run dry by then


class Conversation:
    """A conversation runs an engine's steps one after another, and counts each."""

    def __init__(self, device: NullDevice, engine: Engine, shape: ModelShape) -> None:
        self.device = device
        self.engine = engine
        self.shape = shape
        self.position = 0

    def step(self, tokens: int) -> Counts:
        """Run and count one step. A step of one token is a decode step."""
        self.device.route(self.shape.top_k, self.position, is_decode=tokens == 1)
        counts = self.device.count(lambda: self.engine.run(self.position, tokens))
        self.position += tokens
        return counts

    def read(self, tokens: int) -> list[Counts]:
        """Prefill this many more tokens in the engine's chunks, and return each chunk's counts."""
        chunk = self.engine.chunk
        return [self.step(min(chunk, tokens - start)) for start in range(0, tokens, chunk)]

    def decode(self, tokens: int) -> list[Counts]:
        return [self.step(1) for _ in range(tokens)]

    def adapt(self) -> None:
        """Decode until the expert cache has learnt the routing, then go back to position 0."""
        self.decode(_ADAPTING_TOKENS)
        self.position = 0

    def decode_with_hit_rate(self, tokens: int) -> tuple[list[Counts], float]:
        """Decode this many tokens. Return each step's counts, and the expert cache's hit rate."""
        self.engine.take_hit_rate()
        steps = self.decode(tokens)
        if (hit_rate := self.engine.take_hit_rate()) is not None:
            return steps, hit_rate
        # libllama does not tell. But it uploads every miss, and hardly anything else.
        shape = self.shape
        routed_bytes = tokens * expert_bytes(shape) * shape.top_k / shape.layers[-1].experts
        return steps, 1 - total(steps).figures["upload_bytes_0"] / routed_bytes


def _row(steps: list[Counts], **more: float) -> Row:
    """Return the counts of the mean step, with the median step's host time and `more` figures."""
    summed = total(steps)
    row: Row = {name: value / len(steps) for name, value in summed.figures.items()}
    row["host_ms"] = statistics.median(step.figures["host_ms"] for step in steps)
    row["by_kernel"] = {name: count / len(steps) for name, count in summed.kernels.items()}
    return row | more


def _chunk_and_token(conversation: Conversation) -> Iterator[Row]:
    """Yield the counts of a long prompt's last chunk, and then those of a decoded token."""
    conversation.adapt()
    yield _row(conversation.read(_DEPTH)[-1:])
    conversation.decode(_SETTLING_TOKENS)
    steps, hit_rate = conversation.decode_with_hit_rate(_COUNTED_TOKENS)
    yield _row(steps, hit_rate=hit_rate)


def _with_short_reads(conversation: Conversation) -> Iterator[Row]:
    """Yield the counts of a chunk, of a decoded token, and of prefills of 64 and 600 tokens."""
    yield from _chunk_and_token(conversation)
    for tokens in (64, 600):
        reads = []
        for _ in range(3):
            reads.append(conversation.step(tokens))
            conversation.decode(32)
        yield _row(reads)


def _one_chunk(conversation: Conversation) -> Iterator[Row]:
    """Yield the counts of a long prompt's last chunk."""
    conversation.adapt()
    yield _row(conversation.read(_DEPTH)[-1:])


def _long_prompt(conversation: Conversation) -> Iterator[Row]:
    """Yield the counts of a whole long prompt, with all of its chunks added up."""
    conversation.adapt()
    yield _row([total(conversation.read(LONG_PROMPT_TOKENS))], chunk=conversation.engine.chunk)


def _agent(conversation: Conversation) -> Iterator[Row]:
    """Yield the counts of an agent's mean turn, a short prefill and a reply, with its stalls.

    A stall is the host time that a decode step takes beyond the median step's, if that is long.
    """
    conversation.adapt()
    conversation.read(_AGENT_DEPTH)
    turns = []
    stalls_ms = []
    hit_rates = []
    for _ in range(_AGENT_TURNS):
        read = conversation.step(_AGENT_READ_TOKENS)
        steps, hit_rate = conversation.decode_with_hit_rate(_AGENT_OUTPUT_TOKENS)
        turns.append(total([read, *steps]))
        hit_rates.append(hit_rate)
        usual_ms = statistics.median(step.figures["host_ms"] for step in steps)
        excesses_ms = (step.figures["host_ms"] - usual_ms for step in steps)
        stalls_ms.append(sum(excess for excess in excesses_ms if excess >= _MIN_STALL_MS))
    row = _row(turns, hit_rate=statistics.mean(hit_rates))
    yield row | {"stalled_turns": sum(map(bool, stalls_ms)), "stalls_ms": stalls_ms}


def _overtaking(conversation: Conversation) -> Iterator[Row]:
    """Run decode steps and short prefills between the layers of long prefill chunks.

    This gives races a chance to show, also while the expert cache is being refilled after a
    prefill. Yield one row, with the counts of the whole run.
    """
    evener = conversation.engine
    assert isinstance(evener, Evener)
    positions = [0, 0, 0]  # of the long prompt's slot, the short prefills' and the decoding one

    def advancing(slot: int, tokens: int) -> Iterator[None]:
        """Run a slot's next step, and restore its routing after each step that overtakes it."""
        position = positions[slot]
        positions[slot] += tokens
        route = partial(conversation.device.route, conversation.shape.top_k, position, tokens == 1)
        route()
        for _ in evener.start(slot, position, tokens):
            yield
            route()

    def overtake(slot: int, tokens: int) -> None:
        """Run a short prefill, which decode steps overtake in their turn."""
        for pause, _ in enumerate(advancing(slot, tokens)):
            if pause % 16 == 0:
                decode(1)

    def decode(tokens: int) -> None:
        for _ in range(tokens):
            list(advancing(2, 1))

    def run() -> None:
        for tokens in (600, 64):
            decode(40)
            for pause, _ in enumerate(advancing(0, evener.chunk)):
                if pause % 7 == 0:
                    decode(2)
                if pause == 10:
                    overtake(1, tokens)
        decode(2)  # so that this prefill begins while the expert cache is being refilled
        overtake(1, 600)
        decode(80)

    yield _row([conversation.device.count(run)])


@dataclass(frozen=True)
class Scenario:
    rows: tuple[str, ...]
    run: Callable[[Conversation], Iterator[Row]]
    rig: Rig
    model: str = "Flash-Next"
    matches_memory: bool = False  # then Evener gets as much as llama.cpp took, on equal cards


_COMPARISONS = (
    Scenario(("prefill_all", "decode_all"), _chunk_and_token, Rig(share=1)),
    Scenario(
        ("prefill_half", "decode_half", "read_64", "read_600"),
        _with_short_reads,
        Rig(context=_DEPTH + 3072),
    ),
    Scenario(
        ("prefill_half_plain", "decode_half_with_breaks"),
        _chunk_and_token,
        Rig(fast_paths=frozenset()),
    ),
    Scenario(("gpt_oss_prefill", "gpt_oss_decode"), _chunk_and_token, Rig(), "gpt-oss-120b"),
    Scenario(("glm_prefill", "glm_decode"), _chunk_and_token, Rig(), "GLM-4.5-Air"),
    Scenario(("two_cards_chunk",), _one_chunk, Rig(cards=2)),
    *(
        Scenario(
            (row,),
            _long_prompt,
            Rig(context=LONG_CONTEXT, chunk=ubatch, cards=2),
            matches_memory=True,
        )
        for row, ubatch in LONG_PROMPT_ROWS.items()
    ),
    Scenario(("agent_turn",), _agent, Rig(context=_AGENT_DEPTH + 8192)),
)
# These are run for their faults, and by Evener alone.
_STRESSES = (
    Scenario(("overtaking_half",), _overtaking, Rig(chunk=4096, slots=3, pcie_frac=None)),
    Scenario(
        ("overtaking_with_breaks",),
        _overtaking,
        Rig(chunk=4096, slots=3, pcie_frac=None, fast_paths=frozenset()),
    ),
    Scenario(("overtaking_tight",), _overtaking, Rig(share=0.01, chunk=4096, slots=3)),
)
SCENARIOS = _COMPARISONS + _STRESSES
COMPARED_ROWS = [row for scenario in _COMPARISONS for row in scenario.rows]
ROWS = [row for scenario in SCENARIOS for row in scenario.rows]
