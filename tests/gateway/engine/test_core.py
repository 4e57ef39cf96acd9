"""Requests that outlive their pipelines, with the real scheduler and invented tokens."""

import zlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from evener.errors import BusyError, UnavailableError
from evener.pipeline.step import Sampled, Sampling
from gateway.engine.core import CLEARING_TOKENS, MOST_LOSSES, Ledger
from gateway.monitoring.metrics import Metrics
from gateway.scheduler.request import Request
from gateway.scheduler.scheduler import Capacity, Output, Policy, Scheduler

LOSS = UnavailableError("A worker died.")


class Reader:
    """Stands in for a generation."""

    finish = error = None

    def __init__(self):
        self.outputs = []

    def take(self, output):
        self.outputs.append(output)
        return output.finish is not None

    def fail(self, error):
        self.error = error


def open_request(ledger, id, prompt=(1, 2, 3), max_tokens=100):
    reader = Reader()
    with ledger.reserving():
        ledger.open(Request(id, list(prompt), max_tokens, Sampling()), reader)
    return reader


def new_ledger(limit=10):
    ledger = Ledger(Metrics())
    ledger.limit = limit
    return ledger


def following(tokens):
    return zlib.crc32(bytes(tokens)) % 256


def run_pipeline(ledger, rounds):
    """Each token is a hash of all that its slot holds, so any slip changes the rest."""
    scheduler = Scheduler(Capacity(stages=2, slots=2, chunk=4, park_budget_tokens=0), Policy())
    held = {}
    for _ in range(rounds):
        ended, starting = ledger.changes()
        for id in ended:
            scheduler.cancel(id)
        for request in starting:
            scheduler.submit(request)
        for step in scheduler.next_steps():
            for copy in step.commands:
                held[copy.target] = held[copy.source][: copy.tokens]
            for row in step.rows:
                held[row.slot] = [*held.get(row.slot, [])[: row.position], *row.tokens]
            sampled = [Sampled(following(held[row.slot])) for row in step.rows if row.sampling]
            for output in scheduler.record(step.id, sampled):
                ledger.take(output)
    ledger.recall()


@given(
    st.lists(st.tuples(st.lists(st.integers(0, 2), min_size=1), st.integers(1, 9)), max_size=5),
    st.lists(st.integers(0, 9), max_size=6),
)
def test_however_pipelines_end_no_token_is_lost_or_repeated(requests, lifetimes):
    ledger = new_ledger()
    readers = [open_request(ledger, str(n), *request) for n, request in enumerate(requests)]
    for rounds in [*lifetimes, 200]:
        run_pipeline(ledger, rounds)
    for (prompt, count), reader in zip(requests, readers, strict=True):
        tokens = list(prompt)
        for _ in range(count):
            tokens.append(following(tokens))
        assert [output.token for output in reader.outputs] == tokens[len(prompt) :]
        assert reader.outputs[-1].finish == "length"
        assert reader.outputs[-1].cached_tokens == reader.outputs[0].cached_tokens < len(prompt)


def lose(ledger):
    """The ids that the next pipeline is given, before it is lost too."""
    started = [request.id for request in ledger.changes()[1]]
    ledger.recall()
    ledger.blame(started, LOSS)
    return started


def test_suspects_get_their_last_try_one_at_a_time_and_only_the_guilty_one_ends():
    ledger = new_ledger()
    innocent, guilty = open_request(ledger, "innocent"), open_request(ledger, "guilty")
    for _ in range(MOST_LOSSES - 1):
        assert lose(ledger) == ["innocent", "guilty"]
    late = open_request(ledger, "late")
    assert [request.id for request in ledger.changes()[1]] == ["innocent"]
    for _ in range(CLEARING_TOKENS):
        assert ledger.changes() == ([], [])
        ledger.take(Output("innocent", 7, None, 0))
    assert lose(ledger) == ["guilty"]
    assert "3 times in a row" in str(guilty.error) and str(LOSS) in str(guilty.error)
    assert innocent.error is late.error is None
    assert lose(ledger) == ["innocent", "late"]


def test_a_request_that_gets_on_between_losses_outlives_any_number_of_them():
    ledger = new_ledger()
    reader = open_request(ledger, "long", max_tokens=1000)
    for done in range(0, 10 * CLEARING_TOKENS, CLEARING_TOKENS):
        (request,) = ledger.changes()[1]
        assert (request.replayed, request.max_tokens) == (done, 1000 - done)
        for _ in range(CLEARING_TOKENS):
            ledger.take(Output("long", 7, None, 0))
        ledger.recall()
        ledger.blame(["long"], LOSS)
    assert reader.error is None


def test_the_limit_counts_requests_that_wait_and_those_being_prepared():
    ledger = new_ledger(limit=2)
    reader = open_request(ledger, "a")
    with ledger.reserving(), pytest.raises(BusyError, match="2 requests"):
        open_request(ledger, "b")
    open_request(ledger, "b")
    reader.cancel()
    reader.cancel()
    open_request(ledger, "c")
    assert [queued.request_id for queued in ledger.queue()] == ["b", "c"]


def test_tokens_after_a_replys_end_are_dropped():
    ledger = new_ledger()
    reader = open_request(ledger, "a")
    ledger.changes()
    for finish in ("stop", None):
        ledger.take(Output("a", 7, finish, 0))
    assert len(reader.outputs) == 1
    assert ledger.changes() == (["a"], [])
