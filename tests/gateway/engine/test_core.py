"""Requests that outlive their pipelines, with the real core and scheduler, and invented tokens."""

import asyncio
import contextlib
import zlib
from collections import deque

import pytest
from hypothesis import given
from hypothesis import strategies as st

from evener.errors import BusyError, UnavailableError
from evener.pipeline.step import Sampled, Sampling, StepReport
from gateway.engine.core import EngineCore
from gateway.engine.crashes import CRASH_RESET_TOKENS, MAX_CRASHES, MAX_SCATTERED_CRASHES
from gateway.scheduler.kv_manager import Capacity
from gateway.scheduler.request import Output, Request
from gateway.scheduler.scheduler import Policy

LOSS = UnavailableError("A worker died.")


def following(tokens):
    return zlib.crc32(bytes(tokens)) % 256


class FakeDeployment:
    """Each token is a hash of all that its slot holds, so any slip changes the rest.

    It ends when it has no step to run, or when `until` says so: by raising `error`, if given.
    """

    def __init__(self, until=lambda deployment: False, error=None, slots=2, failed_layers=range(4)):
        self.capacity = Capacity(stages=2, slots=slots, chunk=4, swap_budget_tokens=0)
        self.rows, self.finished, self.failed_layers = [], 0, failed_layers
        self._until, self._error = until, error
        self._steps, self._caches = deque(), {}

    @property
    def started(self):
        return list(dict.fromkeys(row.request_id for row in self.rows))

    def take_stored(self):
        return []

    def send(self, step):
        self._steps.append(step)
        self.rows += step.rows

    async def next_finished_step(self):
        if self._until(self) or not self._steps:
            if self._error:
                raise self._error
            return None
        step, caches = self._steps.popleft(), self._caches
        for copy in step.commands:
            caches[copy.target] = caches[copy.source][: copy.tokens]
        for row in step.rows:
            caches[row.slot] = [*caches.get(row.slot, [])[: row.position], *row.tokens]
        sampled = tuple(Sampled(following(caches[row.slot])) for row in step.rows if row.sampling)
        self.finished += 1
        return StepReport(step.id, step.lane, step.tokens, 0, 0, 0, sampled)


class Client:
    def __init__(self, core, id, prompt=(1, 2, 3), max_tokens=100, **others):
        self.request = Request(id, list(prompt), max_tokens, Sampling(), **others)
        with core.reserve():
            self._queue = core.add(self.request)
        self._received = []

    @property
    def received(self):
        while not self._queue.empty():
            self._received.append(self._queue.get_nowait())
        return self._received

    @property
    def outputs(self):
        return [each for each in self.received if isinstance(each, Output)]

    @property
    def error(self):
        return next((each for each in self.received if not isinstance(each, Output)), None)


def run(core, deployment):
    with contextlib.suppress(UnavailableError):
        asyncio.run(core.run(deployment))
    return deployment


def lose(core, until=lambda deployment: True):
    """The ids that the next pipeline starts, before it is lost too."""
    return run(core, FakeDeployment(until, LOSS, slots=3)).started


@pytest.fixture
def core():
    return EngineCore(Policy())


@given(
    st.lists(st.tuples(st.lists(st.integers(0, 2), min_size=1), st.integers(1, 9)), max_size=5),
    st.lists(st.integers(0, 15), max_size=6),
)
def test_however_pipelines_end_no_token_is_lost_or_repeated(requests, lifetimes):
    core = EngineCore(Policy())
    clients = [Client(core, str(n), *request) for n, request in enumerate(requests)]
    for steps in lifetimes:
        run(core, FakeDeployment(lambda deployment, steps=steps: deployment.finished == steps))
    run(core, FakeDeployment())
    for (prompt, count), client in zip(requests, clients, strict=True):
        tokens = list(prompt)
        for _ in range(count):
            tokens.append(following(tokens))
        assert [output.token for output in client.outputs] == tokens[len(prompt) :]
        assert client.outputs[-1].finish == "length"
        assert client.outputs[-1].cached_tokens == client.outputs[0].cached_tokens < len(prompt)


def test_suspects_get_their_last_try_one_at_a_time_and_only_the_guilty_one_ends(core):
    innocent, guilty = Client(core, "innocent"), Client(core, "guilty", prompt=(4, 5, 6))
    for _ in range(MAX_CRASHES - 1):
        assert lose(core) == ["innocent", "guilty"]
    late = Client(core, "late", prompt=(7, 8, 9))

    def until_cleared(deployment):
        is_cleared = len(innocent.outputs) == CRASH_RESET_TOKENS
        assert is_cleared or deployment.started == ["innocent"]
        return is_cleared

    assert lose(core, until_cleared) == ["innocent", "guilty"]
    assert "3 times in a row" in str(guilty.error) and str(LOSS) in str(guilty.error)
    assert innocent.error is late.error is None
    assert set(lose(core)) == {"innocent", "late"}


def test_a_request_that_gets_on_between_losses_outlives_any_number_of_them(core):
    client = Client(core, "long", max_tokens=1000)
    for done in range(0, 10 * CRASH_RESET_TOKENS, CRASH_RESET_TOKENS):
        goal = done + CRASH_RESET_TOKENS
        deployment = FakeDeployment(lambda _, goal=goal: len(client.outputs) == goal, LOSS)
        first_decode = next(row for row in run(core, deployment).rows if row.sampling)
        assert (first_decode.position, first_decode.output_start) == (2 + done, 3)
    assert client.error is None
    run(core, FakeDeployment())
    assert len(client.outputs) == 1000


@pytest.mark.parametrize("losses", [MAX_SCATTERED_CRASHES - 1, MAX_SCATTERED_CRASHES])
def test_a_long_prefill_is_not_blamed_for_a_few_losses_at_different_places(core, losses):
    client = Client(core, "long", prompt=[1] * 400)
    for loss in range(losses):
        lose(core, lambda deployment, at=90 - 9 * loss: deployment.finished == at)
    assert (client.error is None) == (losses < MAX_SCATTERED_CRASHES)


def test_one_that_crashes_at_one_place_deep_in_its_prompt_ends_at_the_third_loss(core):
    client = Client(core, "long", prompt=[1] * 400)
    for _ in range(MAX_CRASHES):
        assert client.error is None
        lose(core, lambda deployment: deployment.finished == 50)
    assert "3 times in a row" in str(client.error)


@pytest.mark.parametrize(
    ("stages", "is_blamed"),
    [
        ([(0, 2), (2, 4), (2, 4)], False),
        ([(0, 2), (1, 3), (2, 4)], False),
        ([(0, 2), (2, 4), (2, 4), (2, 4)], True),
        ([(1, 2), (0, 2), (0, 4)], True),  # as the survivors take its layers over
    ],
)
def test_a_request_is_blamed_only_for_losses_that_share_a_layer(core, stages, is_blamed):
    client = Client(core, "a")
    for layers in stages:
        assert client.error is None
        run(core, FakeDeployment(lambda _: True, LOSS, failed_layers=range(*layers)))
    assert (client.error is not None) == is_blamed


def test_the_limit_counts_requests_that_wait_and_those_being_prepared():
    core = EngineCore(Policy(max_queue=1))
    run(core, FakeDeployment(slots=1))
    first = Client(core, "a")
    with core.reserve(), pytest.raises(BusyError, match="2 requests"):
        Client(core, "b")
    Client(core, "b")
    core.abort(first.request)
    core.abort(first.request)
    Client(core, "c")
    assert [queued.request_id for queued in core.status().queue] == ["b", "c"]


def test_tokens_after_a_replys_end_are_dropped(core):
    client = Client(core, "a")

    def abort_after_a_token(deployment):
        if client.outputs:
            core.abort(client.request)

    deployment = run(core, FakeDeployment(abort_after_a_token))
    assert sum(bool(row.sampling) for row in deployment.rows) == 2
    assert len(client.outputs) == 1
    assert not core.status().queue


def test_aborting_an_ended_request_spares_a_later_one_with_its_id(core):
    first = Client(core, "a", max_tokens=1)
    run(core, FakeDeployment())
    second = Client(core, "a", max_tokens=3)
    core.abort(first.request)
    run(core, FakeDeployment())
    assert len(second.outputs) == 3


def test_a_constraint_that_raises_ends_only_its_own_request(core):
    class Broken:
        def mask(self, output):
            return b"" if len(output) < 2 else 1 / 0

    broken, other = Client(core, "broken", constraint=Broken()), Client(core, "other")
    deployment = run(core, FakeDeployment())
    assert [output.finish for output in broken.outputs] == [None, None, "error"]
    assert isinstance(broken.outputs[-1].error, ZeroDivisionError)
    assert sum(row.request_id == "broken" for row in deployment.rows if row.sampling) == 2
    assert len(other.outputs) == 100
