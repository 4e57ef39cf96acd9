"""The scheduler, the wire and real stages in one process: what a request's settings do to its
reply, and that drafts and replays do nothing to it."""

import random
import re
from collections import defaultdict
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

from evener.checkpoint import Checkpoint, open_checkpoint, read_shape
from evener.errors import InputError
from evener.pipeline import wire
from evener.pipeline.decode_loop import drafts_of
from evener.pipeline.step import Sampling, StepReport
from gateway.engine.input_processor import GenerateRequest, InputProcessor
from gateway.engine.masks import update_masks
from gateway.scheduler.kv_manager import Capacity
from gateway.scheduler.request import Request
from gateway.scheduler.scheduler import Policy, Scheduler
from testbed.stages import Stages, family_model, finish
from worker_svc.drafting.lookup import LookupDrafter
from worker_svc.hardware.devices import Cpu

SLOTS, CHUNK = 3, 16
# A random model repeats nothing, unless it has only a few tokens to choose from.
FEW = (1, 7, 8)
GREEDY = Sampling(logit_bias=tuple((token, 20.0) for token in FEW), top_logprobs=2)
SEEDED = replace(GREEDY, temperature=0.7, seed=5, min_p=0.05)
PENALISED = replace(SEEDED, presence_penalty=1, frequency_penalty=0.3, repetition_penalty=1.02)


class Pipeline:
    def __init__(self, model, spec=0, groups=None):
        is_open = isinstance(model, Checkpoint)
        checkpoint = model if is_open else open_checkpoint(str(model.path), "none")
        sizes = {"slots": SLOTS, "chunk": CHUNK, "spec": spec, "draft": "auto" if is_open else ""}
        self._stages = Stages(Cpu(1), checkpoint, split=(2,), **sizes).stages
        state_tokens = 4 * any(
            layer.state_bytes or layer.window for layer in checkpoint.shape.layers
        )
        capacity = Capacity(2, SLOTS, CHUNK, 10_000, state_tokens)
        self.scheduler = Scheduler(capacity, Policy(batch_groups=groups, max_drafts=spec))
        self._stop_id = 0
        self.passes = 0  # that the last stage started

    def replies(self, *requests):
        outputs = defaultdict(list)
        for request in requests:
            self.scheduler.submit(request)
        steps = self._schedule()
        while steps:
            for output in self.scheduler.update(self._run(steps.pop(0), steps)):
                outputs[output.request_id].append(output)
            steps += self._schedule()
        return [outputs[request.id] for request in requests]

    def _schedule(self):
        assert not update_masks(self.scheduler)
        return self.scheduler.schedule()

    def _run(self, step, later_steps):
        x = None
        for stage in self._stages:
            (frame,) = wire.frames("", step, x)
            step, _ = wire.Assembler(stage.limits).add(frame)
            stage.check(step)
            x = finish(stage.run(step, x))
        by_row = stage.sample(step, x) if x is not None else []
        drafts = tuple(stage.propose(step, by_row)) if by_row else ()
        self._stop_id = step.id if step.stops_loops else self._stop_id
        following = step.id > self._stop_id and stage.next_iteration(step, by_row, drafts)
        if continues := bool(following):
            later_steps.append(following)
            drafts = drafts_of(following)
            self.passes += 1
        sampled = tuple(sample for samples in by_row for sample in samples)
        report = StepReport(
            step.id, step.lane, step.tokens, 0, 0, 0, sampled, continues=continues, drafts=drafts
        )
        return wire.parse_report(wire.report_message(report))


class Alternating:
    """Even tokens and odd ones in turn, starting from an even one."""

    def mask(self, output):
        self._length = len(output)
        return self._mask(len(output))

    def _mask(self, length):
        return bytes([0b10101010 if length % 2 else 0b01010101]) * 40

    def draft_masks(self, drafts):
        masks = []
        for draft in drafts:
            if draft % 2 != (self._length + len(masks)) % 2:
                break
            masks.append(self._mask(self._length + len(masks) + 1))
        return masks


def prompt(length, seed=0):
    return random.Random(seed).choices(FEW, k=length)


def tokens(reply):
    return [output.token for output in reply]


def assert_same(reply, expected):
    assert [(o.token, o.finish) for o in reply] == [(o.token, o.finish) for o in expected]
    chosen = [output.logprobs.chosen for output in expected]
    assert [output.logprobs.chosen for output in reply] == pytest.approx(chosen, abs=1e-3)


@pytest.mark.parametrize(
    ("variant", "groups"),
    [
        *(("llama", 1), ("granitemoe", 2), ("gemma4", 2)),
        *(("qwen3_next", 2), ("qwen3_5_moe", 3), ("qwen4_exp", 1)),
    ],
)
def test_drafts_change_no_reply_and_no_later_turn(tiny, variant, groups):
    def converse(pipeline):
        first = [
            Request("greedy", prompt(30), 18, GREEDY),
            Request("seeded", prompt(20, 1), 18, SEEDED),
            Request("penalised", prompt(9, 2), 18, PENALISED),
            Request("stopped", prompt(25, 3), 18, SEEDED, stop_tokens=frozenset([8])),
        ]
        replies = pipeline.replies(*first)
        second = [
            replace(request, prompt=[*request.prompt, *tokens(reply), 7], max_tokens=4)
            for request, reply in zip(first, replies, strict=True)
        ]
        return replies + pipeline.replies(*second)

    drafting = Pipeline(tiny(variant), spec=4, groups=groups)
    replies = converse(drafting)
    for reply, expected in zip(replies, converse(Pipeline(tiny(variant))), strict=True):
        assert_same(reply, expected)
    assert replies[4][0].cached_tokens == 30 + 17
    assert 5 < drafting.scheduler.accepted < drafting.scheduler.drafted - 5


@pytest.mark.parametrize(
    ("family", "groups"), [("qwen4_exp", 1), ("qwen3_5_moe", 2), ("glm4_moe", 3), ("glm5_next", 1)]
)
def test_a_draft_layer_changes_no_reply_and_no_later_turn(tmp_path, family, groups):
    """Both heads know only a few tokens, so that many of the layer's guesses are right."""
    model = family_model(tmp_path, family, has_draft=True)
    head = model.tensors["output.weight"]
    rows = np.memmap(head.path, np.float32, "r+", head.offset, head.shape)
    rows[[token not in FEW for token in range(len(rows))]] = 0
    rows.flush()

    def converse(pipeline):
        first = [
            Request("greedy", prompt(30), 25, GREEDY),
            Request("seeded", prompt(20, 1), 25, PENALISED),
            Request("constrained", prompt(9, 2), 25, SEEDED, constraint=Alternating()),
            Request("to the end", prompt(240, 3), 16, GREEDY),
        ]
        replies = pipeline.replies(*first)
        again = replace(first[0], prompt=[*first[0].prompt, *tokens(replies[0]), 7], max_tokens=4)
        return replies + pipeline.replies(again)

    drafting = Pipeline(model, spec=4, groups=groups)
    with mock.patch.object(LookupDrafter, "propose", return_value=[]):
        replies = converse(drafting)
    for reply, expected in zip(replies, converse(Pipeline(model)), strict=True):
        assert_same(reply, expected)
    assert replies[4][0].cached_tokens == 30 + 24
    assert 5 < drafting.scheduler.accepted < drafting.scheduler.drafted - 5


def test_drafts_stop_short_of_the_contexts_end(tiny):
    only_sevens = Sampling(logit_bias=((7, 100),))
    pipeline = Pipeline(tiny(), spec=4)
    (reply,) = pipeline.replies(Request("a", [7] * 243, 13, only_sevens))
    assert tokens(reply) == [7] * 13
    assert pipeline.scheduler.drafted == pipeline.scheduler.accepted == 8


def test_logprobs_are_the_models_own_whatever_the_settings(tiny):
    request = Request("a", prompt(20), 6, PENALISED, constraint=Alternating())
    (reply,) = Pipeline(tiny()).replies(request)
    expected = tiny().logits([*request.prompt, *tokens(reply)])[19:-1].log_softmax(-1)
    for output, row in zip(reply, expected, strict=True):
        assert output.logprobs.chosen == pytest.approx(float(row[output.token]), abs=1e-3)
        ids, values = zip(*output.logprobs.top, strict=True)
        assert list(ids) == row.topk(2).indices.tolist()
        assert values == pytest.approx(row.topk(2).values.tolist(), abs=1e-3)


def test_a_constrained_reply_obeys_its_masks_with_drafts_as_without(tiny):
    request = Request("a", prompt(20), 24, SEEDED, constraint=Alternating())
    drafting = Pipeline(tiny(), spec=4)
    (reply,), (plain,) = drafting.replies(request), Pipeline(tiny()).replies(replace(request))
    assert [token % 2 for token in tokens(reply)] == [0, 1] * 12
    assert_same(reply, plain)
    assert 2 < drafting.scheduler.accepted < drafting.scheduler.drafted


@pytest.fixture
def under_grammar(tiny):
    inputs = InputProcessor(str(tiny().path), read_shape(str(tiny().path), "none"))

    def prepare(id, grammar='root ::= ("ab" [cd] "e"?){12}', seed=3, **changes):
        asked = GenerateRequest("abcabdabc", 99, seed=seed, grammar=grammar, top_logprobs=0)
        request, processor = inputs.prepare(asked, id, 256)
        prepare.processors[id] = processor
        return replace(request, **changes)

    prepare.processors = {}
    return prepare


@pytest.mark.parametrize("spec", [0, 4])
def test_the_last_stage_masks_a_loop_as_the_gateway_would(tiny, under_grammar, spec):
    def converse(pipeline, **changes):
        """The slots are used again, for the same grammar and for another."""
        replies = pipeline.replies(
            under_grammar("a", **changes),
            under_grammar("b", "root ::= [0-9]{20}", **changes),
            Request("free", prompt(20), 25, SEEDED),
        )
        later = (under_grammar(str(seed), seed=seed, **changes) for seed in range(SLOTS))
        return replies + pipeline.replies(*later)

    by_gateway = converse(Pipeline(tiny()), stage_grammar="")
    looping = Pipeline(tiny(), spec=spec, groups=1)
    replies = converse(looping)
    for reply, expected in zip(replies, by_gateway, strict=True):
        assert_same(reply, expected)
    parsed = map(under_grammar.processors["a"].process, replies[0])
    text = "".join(delta.text for deltas, _ in parsed for delta in deltas)
    assert re.fullmatch("(ab[cd]e?){12}", text)
    assert looping.passes > 30
    assert bool(looping.scheduler.accepted) == bool(spec)


def test_a_replay_carries_a_grammar_on_in_a_loop_on_the_next_pipeline(tiny, under_grammar):
    (whole,) = Pipeline(tiny()).replies(under_grammar("a"))
    interrupted = under_grammar("a")
    interrupted.tokens.extend(tokens(whole[:13]))
    interrupted.restart()
    pipeline = Pipeline(tiny())
    (replayed,) = pipeline.replies(interrupted)
    assert_same(replayed, whole[13:])
    assert pipeline.passes == len(replayed) - 1


@pytest.mark.parametrize(
    "fault", [{"stage_grammar": "start: ("}, {"packed_tokenizer": b"?"}, {"packed_tokenizer": b""}]
)
def test_the_gateway_masks_the_tokens_that_a_stage_cannot(tiny, under_grammar, fault):
    (expected,) = Pipeline(tiny()).replies(under_grammar("a"))
    pipeline = Pipeline(tiny())
    (reply,) = pipeline.replies(under_grammar("a", **fault))
    assert_same(reply, expected)
    assert not pipeline.passes


def test_the_gateway_refuses_a_token_that_a_stage_should_have_masked(tiny, under_grammar):
    request = under_grammar("a", stage_grammar="start: /a+/", max_tokens=5)
    (reply,) = Pipeline(tiny()).replies(request)
    with pytest.raises(InputError, match="grammar failed at token 2"):
        list(map(under_grammar.processors["a"].process, reply))


def test_a_grammar_that_is_slow_to_compile_stays_in_the_gateway(tiny, under_grammar):
    with mock.patch("gateway.text.grammar._MAX_STAGE_COMPILE_S", -1):
        request = under_grammar("a")
    assert request.constraint and not request.loop_budget


def test_a_constraint_that_allows_nothing_ends_the_reply(tiny):
    class Stuck:
        def mask(self, output):
            return bytes(40) if len(output) == 2 else b""

    request = Request("a", prompt(5), 9, GREEDY, frozenset([200]), constraint=Stuck())
    (reply,) = Pipeline(tiny()).replies(request)
    assert [output.finish for output in reply] == [None, None, "stop"]


@pytest.mark.parametrize("constraint", [None, Alternating()], ids=["free", "constrained"])
def test_a_replayed_request_carries_on_as_if_nothing_had_happened(tiny, constraint):
    sampling = replace(PENALISED, frequency_penalty=2, temperature=1.5)
    request = Request("a", prompt(20), 30, sampling, constraint=constraint)
    (whole,) = Pipeline(tiny()).replies(request)
    again = replace(request, prompt=[*request.prompt, *tokens(whole[:13])], max_tokens=17)
    interrupted = replace(request)
    interrupted.tokens.extend(tokens(whole[:13]))
    interrupted.restart()
    replayed, as_prompt = Pipeline(tiny()).replies(interrupted, replace(again, id="b"))
    assert_same(replayed, whole[13:])
    assert tokens(as_prompt) != tokens(replayed)


def test_the_repetition_penalty_knows_a_prompt_that_was_parked_and_never_read_again(tiny):
    penalised = Request("a", [*range(2, 130)], 12, Sampling(repetition_penalty=50, top_logprobs=0))
    (fresh,) = Pipeline(tiny()).replies(penalised)
    pipeline = Pipeline(tiny())
    (plain,) = pipeline.replies(replace(penalised, sampling=Sampling()))
    pipeline.replies(*(Request(str(n), [200 + n] * 130, 2, PENALISED) for n in range(SLOTS)))
    (reused,) = pipeline.replies(replace(penalised))
    assert reused[0].cached_tokens == 127
    assert_same(reused, fresh)
    assert tokens(plain) != tokens(fresh)
