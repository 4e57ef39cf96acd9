"""The scheduler on simulated stages whose output depends on their cache."""

import random
import sys
from array import array
from dataclasses import replace
from functools import partial
from itertools import pairwise
from unittest import mock

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from evener.pipeline.kv_pool import UNLIMITED, KvPool
from evener.pipeline.step import Lane, Sampling
from gateway.scheduler.conversation import Conversation
from gateway.scheduler.kv_manager import Capacity
from gateway.scheduler.request import Request
from gateway.scheduler.scheduler import Policy, Scheduler
from testbed.fakes.simulation import Simulation, alone
from testbed.scenarios import (
    four_agents,
    four_streams_tps,
    gap_and_prefill,
    once_per_prompt,
    prefill_tps,
    prompt,
    short_wait_s,
    two_cpu_stages,
)

PIECES = ["auto", 0, 256]


def simulation(split_piece="auto", slots=1, budget=100_000, state_tokens=0, **policy):
    capacity = Capacity(
        stages=2, slots=slots, chunk=64, swap_budget_tokens=budget, state_tokens=state_tokens
    )
    return Simulation(
        capacity, Policy(split_piece, **policy), lambda _, s: 0.01 + s.tokens / 1e3, 3
    )


def assert_as_alone(run):
    for reply in run.replies.values():
        assert reply.tokens == alone(reply.prompt, len(reply.tokens), stages=2)


SEEDS = settings(max_examples=120, phases=[Phase.generate])  # a seed does not shrink
CAPACITIES = st.builds(
    Capacity,
    stages=st.integers(1, 4),
    slots=st.integers(1, 4),
    chunk=st.sampled_from([1, 4, 16]),
    swap_budget_tokens=st.sampled_from([0, 60, 200, 10_000]),
    state_tokens=st.sampled_from([0, 5]),
    max_snapshots=st.sampled_from([0, 1, 3, 8]),
)
POLICIES = st.builds(
    Policy,
    split_piece=st.sampled_from(["auto", "auto", 0, 32]),
    batch_groups=st.sampled_from([None, 1, 2, 3]),
    overtake_share=st.sampled_from([0.05, 0.25, 0.9]),
    max_drafts=st.sampled_from([0, 1, 4]),
)


def under_random_load(rng, capacity, policy, faults=(), failure_rate=0):
    """Checks every reply's tokens, and returns those that were not cancelled."""
    run = Simulation(capacity, policy, lambda _, s: rng.expovariate(20) * (1 + s.tokens / 4), 3)
    wanted, cancelled, run.report_delay_s = {}, set(), rng.choice([0, 0.3, 3])
    run.fails = lambda row: failure_rate and rng.random() < failure_rate

    def arrive(name):
        earlier = rng.choice([None, *run.replies.values()])
        history = [*earlier.prompt, *earlier.tokens] if earlier else []
        history = history[: rng.choice([len(history), rng.randint(0, len(history))])]
        fresh = rng.choices(range(3), k=rng.choice([0, 1, 3, 10, 40, 120]))
        wanted[name] = rng.choice([1, 2, 9, 20, 50])
        tokens = (history + fresh)[: capacity.pool.capacity - wanted[name]] or [0]
        checkpoint_positions = rng.randint(0, len(tokens)), len(tokens) - rng.randint(0, 4)
        stop_tokens = frozenset(rng.sample(range(3), k=rng.choice([0, 0, 1])))
        sharing = rng.choice([{}, {}, {}, {"cache_salt": "a"}, {"reuses_cache": False}])
        run.submit(
            name,
            tokens,
            wanted[name],
            checkpoint_positions=checkpoint_positions,
            stop_tokens=stop_tokens,
            **sharing,
        )
        reply = alone(tokens, wanted[name], capacity.stages)
        wanted[name] = next((n for n, x in enumerate(reply, 1) if x in stop_tokens), len(reply))
        if rng.random() < 0.25:
            cancelled.add(name)
            run.after(rng.expovariate(0.3), partial(run.cancel, name))

    for index in range(rng.randint(1, 16)):
        run.after(rng.uniform(0, rng.choice([1, 60])), partial(arrive, str(index)))
    for fault in faults:
        run.after(rng.uniform(0, 80), partial(fault, run))
    run.run()

    for name, reply in run.replies.items():
        assert reply.tokens == alone(reply.prompt, len(reply.tokens), capacity.stages)
        assert name in cancelled or reply.failed or len(reply.tokens) == wanted[name]
    assert not (run.scheduler.requests or run.scheduler.kv.swap.pinned)
    assert not any(slot.is_taken or slot.chunks_in_flight for slot in run.scheduler.kv.slots)
    assert not run.scheduler.has_disk_work
    return [reply for name, reply in run.replies.items() if name not in cancelled]


def assert_nothing_prefilled_twice(replies):
    assert all(x.cached_tokens + x.prefilled_tokens <= len(x.prompt) - 1 for x in replies)


@SEEDS
@given(st.integers(0, 2**32), CAPACITIES, POLICIES)
def test_under_any_load_each_request_gets_the_tokens_that_it_gets_alone(seed, capacity, policy):
    assert_nothing_prefilled_twice(under_random_load(random.Random(seed), capacity, policy))


@SEEDS
@given(st.integers(0, 2**32), CAPACITIES, POLICIES)
def test_a_pool_that_runs_short_cuts_no_reply_and_never_deadlocks(seed, capacity, policy):
    rng = random.Random(seed)
    pool = KvPool(rng.choice([64, 72, 100, 160]), capacity=64, block=rng.choice([1, 4, 24]))
    replies = under_random_load(rng, replace(capacity, pool=pool), policy)
    if capacity.swap_budget_tokens == 10_000:
        assert_nothing_prefilled_twice(replies)


@SEEDS
@given(st.integers(0, 2**32), CAPACITIES, POLICIES, st.booleans())
def test_moves_and_lost_files_change_no_reply(seed, capacity, policy, loses_files):
    rng = random.Random(seed)
    pool = rng.choice([UNLIMITED, KvPool(tokens=400, capacity=320, block=16)])
    capacity = replace(
        capacity, pool=pool, disk_budget_tokens=10_000, keeps_on_disk=rng.random() < 0.5
    )
    losses = [lambda run: rng.choice(run.disks).clear()] * 5 if loses_files else []
    with mock.patch("gateway.scheduler.scheduler.MIN_SAVED_TOKENS", 8):
        under_random_load(rng, capacity, policy, [Simulation.move] * 3 + losses)


@SEEDS
@given(st.integers(0, 2**32), CAPACITIES, POLICIES)
def test_rows_that_fail_put_no_wrong_token_in_any_reply(seed, capacity, policy):
    rng = random.Random(seed)
    pool = rng.choice([UNLIMITED, KvPool(tokens=400, capacity=320, block=16)])
    capacity = replace(capacity, pool=pool, disk_budget_tokens=10_000, keeps_on_disk=True)
    with mock.patch("gateway.scheduler.scheduler.MIN_SAVED_TOKENS", 8):
        under_random_load(rng, capacity, policy, [Simulation.move], failure_rate=0.005)


def test_a_request_that_fails_ends_alone_though_others_took_up_its_cache_or_share_its_steps():
    run, shared = simulation(slots=3, batch_groups=1), prompt(640)
    run.fails = lambda row: row.request_id == "bad" and row.end > 600
    stream = run.submit("stream", prompt(10), 300)
    bad = run.submit("bad", [*shared, *prompt(100)], 5)
    run.run(until=lambda: bad.prefilled_tokens >= 640)
    follower = run.submit("follower", [*shared, *prompt(20)], 5)
    run.run()
    assert (bad.failed, bad.tokens) == (True, [])
    assert (len(stream.tokens), len(follower.tokens)) == (300, 5)
    again = run.submit("again", bad.prompt, 1)
    run.run()
    assert again.cached_tokens == 0
    assert_as_alone(run)


@pytest.mark.parametrize("state_tokens", [0, 5])
def test_a_move_prefills_nothing_again_of_streams_prefills_or_idle_conversations(state_tokens):
    capacity = Capacity(2, 3, 64, 100_000, state_tokens, disk_budget_tokens=100_000)
    run = Simulation(capacity, Policy(), lambda _, s: 0.01 + s.tokens / 1e3, 3)
    idle = [run.submit(f"idle{n}", prompt(300), 4) for n in range(4)]
    run.run()
    shared = prompt(100)
    streams = [run.submit(name, [*shared, ord(name)], 400) for name in "ab"]
    prefill = run.submit("prefill", prompt(4000), 4)
    for seconds in (3, 6):
        run.after(seconds, run.move)
    run.run()
    assert prefill.times_s[0] > streams[0].times_s[0] + 6
    assert_nothing_prefilled_twice([*streams, prefill])
    turns = [run.submit(str(n), [*x.prompt, *x.tokens, 7], 1) for n, x in enumerate(idle)]
    run.run()
    assert [turn.cached_tokens for turn in turns] == [303] * 4
    assert_as_alone(run)


class TestKvPool:
    def run(self, budget=100_000):
        pool = KvPool(tokens=4096, capacity=4096, block=64)
        capacity = Capacity(2, slots=4, chunk=64, swap_budget_tokens=budget, pool=pool)
        return Simulation(capacity, Policy(), lambda _, s: 0.01 + s.tokens / 1e3, 3)

    @pytest.mark.parametrize("budget", [0, 100_000])
    def test_four_streams_that_outgrow_it_all_finish_oldest_first(self, budget):
        run = self.run(budget)
        replies = [run.submit(name, prompt(900), 800) for name in "abcd"]
        run.run()
        assert [len(reply.tokens) for reply in replies] == [800] * 4
        assert replies[3].times_s[0] < replies[0].times_s[-1] < replies[3].times_s[-1]
        assert [x.prefilled_tokens > 899 for x in replies] == [False, False, not budget, not budget]
        assert_as_alone(run)

    def test_a_request_that_needs_it_all_is_not_starved_by_short_ones(self):
        run = self.run()

        def keep_coming(name, reply=None):
            if reply is None or reply.finished:
                run.submit(name, prompt(100), 20, partial(keep_coming, name + "+"))

        for name in "abc":
            keep_coming(name)
        whole = run.submit("whole", prompt(4090), 2)
        run.run(until=lambda: whole.finished or run.now_s > 300)
        assert whole.finished and whole.prefilled_tokens == 4089

    def test_an_edit_reuses_a_conversation_that_neither_it_nor_the_swap_space_can_copy(self):
        run, first = self.run(budget=0), prompt(3000)
        run.submit("first", first, 2)
        run.run()
        edited = run.submit("edited", [*first[:2000], 999, *prompt(1000)], 2)
        run.run()
        assert edited.cached_tokens == 1984


class TestDecodeLoops:
    def test_streams_that_run_alone_take_no_steps_from_the_gateway(self):
        run = simulation(slots=4)
        replies = [run.submit(name, prompt(10), 500) for name in "abcd"]
        run.run()
        assert all(len(reply.tokens) == 500 for reply in replies) and len(run.steps) < 30
        assert_as_alone(run)

    @pytest.mark.parametrize("groups", [1, 2])
    def test_a_newcomer_waits_for_a_pass_and_not_for_a_budget(self, groups):
        run = simulation(slots=3, batch_groups=groups)
        streams = [run.submit(name, prompt(10), 10**6) for name in "ab"]
        run.after(5, partial(run.submit, "late", prompt(10), 3))
        run.run(until=lambda: run.now_s > 7)
        assert run.replies["late"].finished and run.replies["late"].first_token_s < 0.7
        assert all(stream.times_s[-1] > 6.8 for stream in streams)

    def test_a_recurrent_slot_is_reused_rightly_though_its_loop_outran_a_cancellation(self):
        run = simulation(state_tokens=5)
        run.report_delay_s, first = 1, run.submit("first", prompt(10), 10**6)
        run.after(5, partial(run.cancel, "first"))
        run.run()
        held = run.scheduler.kv.slots[0].conversation.computed_tokens
        assert held > 10 + len(first.tokens) + 5
        again = run.submit("again", [*first.prompt, *alone(first.prompt, held, stages=2)], 5)
        run.run()
        assert again.cached_tokens == held
        assert_as_alone(run)


class TestSpeedOnSimulatedStages:
    def test_a_prefill_that_starts_beside_a_slot_recovers_unless_it_is_decided_once(self):
        for policy in (Policy("auto"), Policy(0), Policy(512)):
            assert prefill_tps(policy, beside_tokens=8) >= 0.8 * prefill_tps(policy)
        assert prefill_tps(Policy(), beside_tokens=8) >= 0.9 * prefill_tps(Policy())
        assert prefill_tps(once_per_prompt(), beside_tokens=8) < 0.6 * prefill_tps(
            once_per_prompt()
        )

    def test_auto_prefills_as_fast_as_one_piece(self):
        assert (
            prefill_tps(Policy()) >= 0.97 * prefill_tps(Policy(0)) > 1.1 * prefill_tps(Policy(512))
        )

    def test_a_short_request_overtakes_a_long_prefill(self):
        assert short_wait_s(Policy()) <= short_wait_s(Policy(0)) / 5

    @pytest.mark.parametrize("chunk", [128, 1024])
    def test_a_stream_waits_for_a_layer_and_not_for_a_chunk(self, chunk):
        gap, prefill = gap_and_prefill(Policy(), chunk)
        chunk_gap, chunk_prefill = gap_and_prefill(Policy(chunk), chunk)
        assert gap <= chunk_gap / 3
        assert prefill >= chunk_prefill

    def test_two_batch_groups_keep_both_stages_busy(self):
        assert four_streams_tps(2) >= 1.3 * four_streams_tps(1)

    @pytest.mark.parametrize("share", [0.1, 0.25, 0.5])
    def test_overtaking_takes_no_more_than_its_share_of_a_prefill(self, share):
        run = two_cpu_stages(Policy(overtake_share=share))

        def keep_coming(name, _=None):
            run.submit(name, prompt(100), 1, partial(keep_coming, name + "+"))

        prefill = run.submit("prefill", prompt(8192), 1)
        run.submit("stream", prompt(8), 10**6)
        keep_coming("a")
        keep_coming("b")
        run.run(until=lambda: prefill.tokens)
        idle_s = 8192 / prefill_tps(Policy())
        assert idle_s / prefill.first_token_s == pytest.approx(1 - share, abs=0.04)


@pytest.mark.parametrize("split_piece", ["auto", 256])
class TestPreemption:
    def test_a_long_prefill_gives_up_the_only_slot_and_prefills_nothing_twice(self, split_piece):
        run = simulation(split_piece)
        prefill = run.submit("prefill", prompt(4000), 4)
        run.after(3, partial(run.submit, "short", prompt(20), 4))
        run.run()
        assert run.replies["short"].times_s[-1] < prefill.times_s[0] / 2
        assert (prefill.prefilled_tokens, prefill.cached_tokens) == (3999, 0)
        assert_as_alone(run)

    def test_a_prefill_that_cannot_be_swapped_out_keeps_its_slot(self, split_piece):
        run = simulation(split_piece, budget=100)
        prefill = run.submit("prefill", prompt(4000), 4)
        run.after(3, partial(run.submit, "short", prompt(20), 4))
        run.run()
        assert run.replies["short"].times_s[0] > prefill.times_s[-1]
        assert prefill.prefilled_tokens == 3999

    def test_a_request_of_like_length_waits_its_turn(self, split_piece):
        run = simulation(split_piece, slots=2)
        first, second = run.submit("first", prompt(2000), 1), run.submit("second", prompt(1000), 1)
        run.run()
        assert first.times_s < second.times_s

    @pytest.mark.parametrize("slots", [1, 3])
    def test_a_flood_of_short_requests_cannot_starve_it(self, split_piece, slots):
        run = simulation(split_piece, slots)

        def keep_coming(name, reply=None):
            if reply is None or reply.finished:
                run.submit(name, prompt(10), 2, partial(keep_coming, name + "+"))

        prefill = run.submit("prefill", prompt(2000), 1)
        for name in "abcdef":
            keep_coming(name)
        run.run(until=lambda: prefill.tokens or run.now_s > 100)
        assert prefill.tokens
        assert sum(reply.finished for reply in run.replies.values()) > 20


@pytest.mark.parametrize("split_piece", PIECES)
class TestReuse:
    def side_requests(self, run, count):
        for _ in range(count):
            run.submit(f"side{len(run.replies)}", prompt(30), 3)
            run.run()

    def test_the_next_turn_prefills_only_its_new_tokens_after_losing_its_slot(self, split_piece):
        run = simulation(split_piece, slots=2)
        first = run.submit("first", prompt(4000), 10)
        run.run()
        self.side_requests(run, 5)
        second = run.submit("second", [*first.prompt, *first.tokens, *prompt(40)], 5)
        run.run()
        assert (second.cached_tokens, second.prefilled_tokens) == (4009, 40)
        assert second.first_token_s < first.first_token_s / 10
        assert_as_alone(run)

    def test_a_cancelled_prefill_is_taken_up_where_it_stopped(self, split_piece):
        run = simulation(split_piece)
        first = run.submit("first", prompt(4000), 10)
        run.after(5, partial(run.cancel, "first"))
        run.after(5, partial(run.submit, "again", first.prompt, 5))
        run.run()
        assert 1000 < run.replies["again"].cached_tokens == first.prefilled_tokens < 3000
        assert_as_alone(run)

    def test_conversations_that_share_a_system_prompt_both_survive(self, split_piece):
        run, system = simulation(split_piece), prompt(1000)
        histories = [system + prompt(200), system + prompt(200)]
        for turn in range(4):
            history = histories[turn % 2]
            history += prompt(20)
            reply = run.submit(str(turn), list(history), 1)
            run.run()
            assert reply.prefilled_tokens <= [1219, 227, 20, 20][turn]

    def test_the_least_recently_used_conversation_leaves_a_full_budget(self, split_piece):
        run, prompts = simulation(split_piece, budget=1100), [prompt(500) for _ in range(4)]
        for index, tokens in enumerate(prompts):
            run.submit(str(index), tokens, 1)
            run.run()
        reusable = [
            run.scheduler.kv.cached_prefix(Conversation(array("I", p), 500)) for p in prompts
        ]
        assert [count > 400 for count in reusable] == [False, True, True, True]


def test_a_stream_does_not_wait_for_the_chunks_of_a_prefill_that_gave_up_its_slot():
    run, opening = two_cpu_stages(Policy(), chunk=1024), prompt(8)
    streams = [run.submit(name, opening + prompt(8), 10**6) for name in "abc"]
    prefill = run.submit("prefill", prompt(8192), 1)
    run.after(15, partial(run.submit, "short", opening + prompt(8), 1))
    run.run(until=lambda: prefill.tokens)
    assert run.replies["short"].times_s[0] < prefill.times_s[0]
    assert max(b - a for stream in streams for a, b in pairwise(stream.times_s)) < 5


def test_a_tiny_request_overtakes_a_prompt_of_one_large_chunk():
    run = two_cpu_stages(Policy(), chunk=4096)
    turn = run.submit("turn", prompt(4000), 1)
    run.after(1, partial(run.submit, "title", prompt(32), 1))
    run.run()
    assert run.replies["title"].first_token_s < turn.first_token_s / 5


@pytest.mark.parametrize(("tokens", "lane"), [(8192, Lane.MEDIUM), (8193, Lane.LONG)])
def test_only_a_prompt_that_workers_keep_room_for_overtakes_a_large_chunk(tokens, lane):
    scheduler = Scheduler(Capacity(stages=2, slots=2, chunk=32_768, swap_budget_tokens=0), Policy())
    scheduler.submit(Request("turn", prompt(tokens + 1), 1, Sampling()))
    assert next(step.lane for step in scheduler.schedule() if step.rows) is lane


def test_a_decode_step_lists_its_rows_by_slot():
    orders = set()

    def layer_seconds(_, step):
        orders.add(tuple(row.slot for row in step.rows))
        return 0.01

    run = Simulation(Capacity(2, 4, 64, 100_000), Policy(batch_groups=1), layer_seconds, 3)
    for index in range(12):
        run.submit(str(index), prompt(10 + index), 5 + 7 * index % 11)
    run.run()
    assert (0, 1, 2, 3) in orders
    assert all(list(order) == sorted(order) for order in orders)
    assert_as_alone(run)


class TestRecurrentReuse:
    def second_turn(self, kept):
        """After a 30,000-token prompt whose last 5 tokens open the reply, and a side request."""
        run, first = simulation(state_tokens=100), prompt(30_000)
        for name, tokens in (
            ("first", first),
            ("side", prompt(30)),
            ("second", first[:kept] + [7] * 20),
        ):
            reply = run.submit(name, tokens, 3, checkpoint_positions=(len(tokens) - 5,))
            run.run()
        assert_as_alone(run)
        return reply.cached_tokens

    def test_a_turn_that_rewrites_the_reply_resumes_at_the_last_message(self):
        assert self.second_turn(kept=29_997) == 29_995

    @pytest.mark.parametrize("kept", [15_000, 22_000, 28_000])
    def test_an_earlier_edit_goes_back_no_further_than_twice_as_far(self, kept):
        assert 30_000 - 2 * (30_000 - kept) - 2048 <= self.second_turn(kept) <= kept

    def test_a_checkpoint_outlives_any_amount_of_thinning(self):
        run, history = simulation(state_tokens=100), prompt(1300)
        for turn in range(12):
            reply = run.submit(
                str(turn), history, 3, checkpoint_positions=(1000, 1290, len(history) - 5)
            )
            run.run()
            history = [*history, *reply.tokens, *prompt(2500)]
        for kept in (1295, 1003):
            reply = run.submit(f"from {kept}", history[:kept] + [999] * 20, 3)
            run.run()
            assert reply.cached_tokens == kept // 10 * 10
        assert_as_alone(run)

    def test_prompts_that_were_seen_to_part_resume_there_from_the_third_on(self):
        run, system, cached = simulation(state_tokens=100, slots=2), prompt(1800), []
        for index in range(4):
            reply = run.submit(str(index), [*system, 900 + index, *prompt(90)], 3)
            run.run()
            cached.append(reply.cached_tokens)
        assert cached == [0, 0, 1792, 1792]
        assert_as_alone(run)


@pytest.mark.parametrize("split_piece", PIECES)
def test_a_cancelled_prefill_frees_the_pipeline_within_its_chunks_in_flight(split_piece):
    run = simulation(split_piece)
    run.submit("prefill", prompt(40_000), 1)
    run.after(1, partial(run.cancel, "prefill"))
    run.run()
    assert run.now_s < 2


def test_clients_that_leave_at_once_cannot_flood_the_stages_with_steps():
    run = simulation(slots=2)
    for name in map(str, range(500)):
        run.submit(name, prompt(10), 5)
        run.cancel(name)
    reply = run.submit("patient", prompt(10), 5)
    run.run()
    assert reply.finished
    assert sum(bool(each.prefilled_tokens) for each in run.replies.values()) < 30


def test_four_conversations_grow_to_400_000_tokens_with_no_more_work_for_each_step():
    run = four_agents(turn_tokens=100_000, end_tokens=400_000)
    lines = [0]

    def count(frame, event, _):
        if "gateway/scheduler" not in frame.f_code.co_filename:
            return None
        lines[0] += event == "line"
        return count

    def lines_for_turns(turns):
        before = lines[0]
        run.run(until=lambda: sum(reply.finished for reply in run.replies.values()) >= turns)
        return lines[0] - before

    previous = sys.gettrace()
    sys.settrace(count)
    try:
        work = [lines_for_turns(turns) for turns in (4, 8, 12, 16)]
    finally:
        sys.settrace(previous)
    assert work[3] < 1.2 * work[0]
    assert max(len(reply.prompt) for reply in run.replies.values()) >= 400_000
    assert all(reply.prefilled_tokens <= 100_000 for reply in run.replies.values())
