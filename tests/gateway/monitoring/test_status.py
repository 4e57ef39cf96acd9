"""What a stage's history makes of invented reports."""

from types import SimpleNamespace

import pytest

from evener.pipeline.step import Lane, Row, Sampled, Step, StepReport
from gateway.monitoring.stage_history import RECENT_SPANS, StageHistory

PLANNED = SimpleNamespace(
    device="gpu0",
    name="A card",
    first_layer=0,
    end_layer=4,
    prompt_ms=1.0,
    decode_ms=1.0,
    fast_paths=("one_graph",),
)


def chunk(id, lane=Lane.LONG):
    return Step(id, lane, (Row(id, 8 * id, [0] * 8, request_id="read"),))


def decode(id):
    return Step(id, Lane.DECODE, (Row(0, 0, [0]),))


def finish(history, step, at_s, seconds, paused_s=0, **figures):
    if step.id not in history.unreported:
        history.expect(step, 0)
    report = StepReport(
        step.id, step.lane, step.tokens, 0, 1e3 * seconds, 1e3 * paused_s, **figures
    )
    history.add(report, at_s)


def test_a_stage_names_its_fast_paths():
    assert StageHistory(PLANNED, 8).status(0).fast_paths == ("one_graph",)


def test_a_chunk_opens_on_a_stage_once_it_has_arrived_and_the_one_before_has_left():
    first, second = StageHistory(PLANNED, 8), StageHistory(PLANNED, 8)

    def opened():
        statuses = first.status(20), second.status(20, first)
        return [s.open_chunk and (s.open_chunk.step_id, s.open_chunk.started_s) for s in statuses]

    for step in chunk(1), chunk(2), chunk(3, Lane.SHORT):
        first.expect(step, 1)
        second.expect(step, 1)
    assert opened() == [(1, 1), None]
    finish(first, chunk(1), at_s=3, seconds=2)
    assert opened() == [(2, 3), (1, 3)]
    finish(first, chunk(3, Lane.SHORT), at_s=4, seconds=1)  # it overtook, so 2 had begun
    finish(first, chunk(2), at_s=6, seconds=2, paused_s=1)
    assert opened() == [None, (1, 3)]
    finish(second, chunk(1), at_s=8, seconds=5)
    assert opened() == [None, (2, 8)]


def test_a_stage_stays_busy_through_a_chunk_longer_than_the_window():
    history = StageHistory(PLANNED, 8)
    history.expect(chunk(2), 0)
    finish(history, chunk(1), at_s=17, seconds=17, link_busy_ms=8500)
    finish(history, decode(3), at_s=30, seconds=0.02)
    status = history.status(30)
    assert (status.busy_share, status.link_busy_share) == (1, 0.5)
    finish(history, chunk(2), at_s=34, seconds=17)
    assert [history.status(now_s).busy_share for now_s in (40, 50)] == [0.4, 0]


def test_the_decode_hit_rate_outlasts_a_long_read():
    history = StageHistory(PLANNED, 8)
    finish(history, decode(1), at_s=1, seconds=1, expert_lookups=8, expert_hits=6)
    finish(history, chunk(2), at_s=60, seconds=59, expert_lookups=64, expert_hits=0)
    assert history.status(60).decode_hit_rate == 0.75


def test_decode_steps_gather_into_a_few_spans_that_keep_their_totals():
    history = StageHistory(PLANNED, 8)
    for id in range(1, 1001):
        finish(history, decode(id), at_s=id / 16, seconds=1 / 32, sampled=(Sampled(0),) * 2)
    spans = history.status(63).decode_spans
    assert len(spans) == RECENT_SPANS
    assert spans[-1].finished_s == 62.5
    for span in spans[:-1]:
        assert (span.steps, span.sampled_tokens, span.compute_ms) == (16, 32, 500)
        assert span.finished_s - span.started_s == pytest.approx(31 / 32, abs=2e-3)


def test_the_mean_step_leaves_out_warming_up_and_keeps_ordinary_slow_steps():
    history = StageHistory(PLANNED, 8)
    for id, ms in enumerate([15, 70, 10, 10, 30, 10]):
        finish(history, decode(id), at_s=id, seconds=ms / 1e3, cpu_experts_ms=ms / 5)
    mean = history.meter.decode.value()
    assert (mean.total_ms, mean.compute_ms) == pytest.approx((15, 12))
