"""What one client can learn of another's text from the cache, and what reuse that leaves."""

import dataclasses

import pytest

from evener.pipeline.step import Lane
from gateway.scheduler.kv_manager import Capacity
from gateway.scheduler.scheduler import Policy
from testbed.fakes.simulation import Simulation
from testbed.scenarios import prompt

PIN, CLOSING, OPENING = [4, 8, 2, 1], [990, 991], [992, 993, 994]
TIERS = ["slot", "parked", "disk"]
both_kinds = pytest.mark.parametrize("state_tokens", [0, 100], ids=["attention", "recurrent"])


class Server:
    def __init__(self, state_tokens, **others):
        capacity = Capacity(2, 2, 64, 10**6, state_tokens, disk_budget_tokens=10**6, **others)
        self.run = Simulation(capacity, Policy(), lambda _, step: 0.01 + step.tokens / 1e3, 1)

    def send(self, tokens, max_tokens=4, **others):
        reply = self.run.submit(str(len(self.run.replies)), tokens, max_tokens, **others)
        self.run.run()
        return reply

    def chat(self, system, text, **others):
        tokens = [*system, *text, *CLOSING, *OPENING]
        return self.send(
            tokens, checkpoint_positions=(len(system), len(tokens) - len(OPENING)), **others
        )

    def push_down_to(self, tier):
        if tier != "slot":
            for token in 995, 996:
                self.send([token] * 10)
        if tier == "disk":
            self.run.move()
            self.run.run()

    def observe(self, send):
        """Return the cached tokens of two tries, and the shape of each step that they took."""
        first = len(self.run.steps)
        counts = [send().cached_tokens for _ in range(2)]
        return counts, [
            (
                step.lane,
                [(row.slot, row.position, len(row.tokens), row.snapshots) for row in step.rows],
                [dataclasses.replace(x, name="") if step.load else x for x in step.commands],
            )
            for step in self.run.steps[first:]
        ]


@both_kinds
@pytest.mark.parametrize("tier", TIERS)
@pytest.mark.parametrize("is_chat", [True, False], ids=["chat", "raw"])
def test_a_guess_with_more_right_digits_runs_as_a_wrong_one_however_it_is_padded(
    state_tokens, tier, is_chat
):
    def observed(known, right_digits):
        def send(pin):
            return server.chat([], known + pin) if is_chat else server.send(known + pin)

        server = Server(state_tokens)
        send(PIN)
        server.push_down_to(tier)
        return server.observe(lambda: send([*PIN[:right_digits], *[9] * 80][:80]))

    for padding in range(100, 132):
        known = prompt(padding)
        assert observed(known, 0) == observed(known, 1) == observed(known, 3)


@both_kinds
def test_a_pin_stays_whole_after_later_turns(state_tokens):
    for padding in range(100, 132):
        known, counts = prompt(padding), set()
        for right_digits in range(4):
            server = Server(state_tokens)
            first = server.chat([], known + PIN)
            server.chat([], [*first.prompt, *first.tokens, *prompt(100)])
            counts.add(server.chat([], [*known, *PIN[:right_digits], *[9] * 50]).cached_tokens)
        assert len(counts) == 1


@both_kinds
@pytest.mark.parametrize("is_running", [False, True], ids=["ended", "running"])
def test_a_reply_cannot_be_read_by_extending_its_prompt(state_tokens, is_running):
    question, counts = prompt(70), []
    for right_tokens in range(24):
        server = Server(state_tokens)
        reply = server.run.submit("victim", question, 10**6 if is_running else 25)
        server.run.run(until=lambda reply=reply: len(reply.tokens) >= 25)
        guess = server.run.submit("guess", [*question, *reply.tokens[:right_tokens], 999, 999], 1)
        server.run.run(until=lambda guess=guess: guess.finished)
        counts.append(guess.cached_tokens)
    assert len(set(counts)) == 1


@both_kinds
@pytest.mark.parametrize("tier", TIERS)
def test_only_the_same_salt_reuses_a_conversation(state_tokens, tier):
    server, text = Server(state_tokens), prompt(300)
    server.send(text, cache_salt="alice")
    server.push_down_to(tier)
    salts = "", "bob", "alice"
    assert [server.send(text, cache_salt=salt).cached_tokens for salt in salts] == [0, 0, 299]


def test_a_request_that_reuses_nothing_leaves_nothing_even_after_a_move():
    server, text = Server(0, keeps_on_disk=True), prompt(300)
    server.run.after(2, server.run.move)
    private = server.send(text, 400, reuses_cache=False)
    assert private.prefilled_tokens == 299 and not any(server.run.disks)
    assert server.send(text).cached_tokens == 0


@both_kinds
@pytest.mark.parametrize("tier", TIERS)
@pytest.mark.parametrize("max_snapshots", [3, 8])
class TestReuse:
    def test_an_agents_turn_reuses_all_of_the_last(self, state_tokens, tier, max_snapshots):
        server, system = Server(state_tokens, max_snapshots=max_snapshots), prompt(3001)
        last = server.chat(system, prompt(50))
        for length in 3, 700, 40:
            server.push_down_to(tier)
            history = [*last.prompt, *last.tokens]
            last = server.chat(system, [*history[len(system) :], *prompt(length)])
            assert last.cached_tokens == len(history) - 1

    def test_a_turn_that_rewrites_the_reply_reuses_the_messages_before_it(
        self, state_tokens, tier, max_snapshots
    ):
        server, system = Server(state_tokens, max_snapshots=max_snapshots), prompt(3001)
        first = server.chat(system, prompt(50), max_tokens=200)
        server.push_down_to(tier)
        second = server.chat(system, [*first.prompt[len(system) : -1], *[999] * 30])
        assert second.cached_tokens == len(first.prompt) - len(OPENING)

    def test_a_new_conversation_reuses_the_system_prompt(self, state_tokens, tier, max_snapshots):
        server, system = Server(state_tokens, max_snapshots=max_snapshots), prompt(3001)
        server.chat(system, [1] * 5000)
        server.push_down_to(tier)
        assert server.chat(system, [2] * 50).cached_tokens == len(system)


@both_kinds
def test_a_raw_prompt_whose_last_token_changes_loses_under_64_tokens(state_tokens):
    for length in range(300, 364):
        server, text = Server(state_tokens), prompt(length)
        server.send([*text, 1])
        assert 0 <= length - server.send([*text, 2, 3]).cached_tokens < 64


def test_a_prompt_that_parts_anywhere_loses_under_64_tokens():
    system, text = prompt(150), prompt(120)
    for common in range(270):
        server = Server(0)
        server.chat(system, text)
        parted = [*(system + text)[:common], 998, 997]
        assert common - server.send(parted).cached_tokens < 64


@both_kinds
@pytest.mark.parametrize("length", [2, 20, 64, 300])
def test_requests_with_one_prompt_share_one_prefill_though_they_outnumber_the_slots(
    state_tokens, length
):
    run, text = Server(state_tokens).run, prompt(length)
    replies = [run.submit(str(choice), text, 30) for choice in range(3)]
    run.run()
    assert [len(reply.tokens) for reply in replies] == [30] * 3
    assert sum(step.tokens for step in run.steps if step.lane is not Lane.DECODE) == length - 1


def test_a_request_goes_on_when_the_one_whose_prefill_it_awaits_is_cancelled():
    run, text = Server(0).run, prompt(300)
    run.submit("first", text, 5)
    second = run.submit("second", text, 5)
    run.cancel("first")
    run.run()
    assert len(second.tokens) == 5
