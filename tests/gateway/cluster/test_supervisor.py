"""A gateway keeps serving while its workers and its planner come and go."""

import asyncio
import contextlib
import dataclasses
import json
import time
from pathlib import Path

import pytest

from evener.errors import BusyError, InputError, UnavailableError
from evener.planning.plan import PlanOptions
from gateway.cluster import supervisor
from gateway.cluster.planning import fallbacks
from gateway.cluster.workers import log as workers_log
from gateway.engine.input_processor import GenerateRequest
from testbed.site import LONG, SHORT, until

MARKED = dataclasses.replace(SHORT, prompt=[200] * 9)


def is_marked(step):
    return any(list(row.tokens) == MARKED.prompt[:-1] for row in step.rows)


def change_weights(site):
    """Swap the last two, which a second call undoes."""
    path = Path(site.model, "model.safetensors")
    whole = path.read_bytes()
    path.write_bytes(whole[:-8] + whole[-4:] + whole[-8:-4])


async def test_services_may_start_in_any_order_and_the_gateway_says_what_it_waits_for(site):
    engine = site.open("a", "b")
    await site.start("b")
    await site.until(lambda status: str(site.address("a")) in status.reason)
    with pytest.raises(UnavailableError, match=str(site.address("a"))):
        await engine.generate(SHORT)
    await site.start("a")
    await site.until(lambda status: f"planner at {site.address('planner')}" in status.reason)
    await site.start("planner")
    await site.until_serving_on("cpu0", "cpu1")


async def test_a_worker_with_other_weights_of_the_same_shape_is_named(site):
    site.open("a")
    change_weights(site)
    await site.start("a")
    with pytest.raises(InputError, match=f"{site.address('a')} holds another .* other weights"):
        await site.running


async def test_a_gateway_without_weights_holds_its_workers_to_the_first_ones(site, monkeypatch):
    real = supervisor.fingerprint
    monkeypatch.setattr(
        supervisor, "fingerprint", lambda *a, **k: dataclasses.replace(real(*a, **k), weights="")
    )
    await site.start("a")
    site.open("a", "b")
    await until(lambda: site.engine._supervisor._workers.present)
    change_weights(site)
    await site.start("b")
    with pytest.raises(InputError, match=f"than the worker at {site.address('a')}"):
        await site.running


async def test_a_worker_of_another_protocol_or_another_service_is_named(site):
    site.workers.speak_protocol(7)
    await site.start("a", "planner")
    for name, message in (("a", "speaks protocol 7"), ("planner", "is some other service")):
        site.open(name)
        with pytest.raises(InputError, match=f"{site.address(name)} {message}"):
            await site.running


async def test_requests_wait_for_a_returning_worker_and_it_needs_no_planner(site, paced):
    engine = await site.serve("a", "b")
    await site.stop("planner")
    expected, open_reply = await site.reply(), await site.replying()
    await site.stop("b")
    await site.until(lambda status: not status.ready)
    waiting = [asyncio.create_task(site.reply(SHORT)) for _ in range(2)]
    await site.until(lambda status: len(status.queue) == 3)
    with pytest.raises(BusyError):
        await engine.generate(SHORT)
    await site.start("b")
    assert await open_reply == expected
    assert [tokens for _, tokens in await asyncio.gather(*waiting)] == [2, 2]
    assert b"evener_pipeline_losses_total 1.0" in engine.metrics.render(engine.status())


async def test_schemas_and_drafts_carry_on_through_a_replay(site, paced):
    schema = {"type": "array", "items": {"enum": ["ab", "cd"]}, "minItems": 12, "maxItems": 12}
    bound = dataclasses.replace(LONG, max_tokens=250, ignore_eos=False, schema=schema)
    repetitive = GenerateRequest([9, 8, 7], 200, 0, ignore_eos=True, logit_bias={50: 9, 60: 9})
    engine = await site.serve("a", spec=2)
    expected = await asyncio.gather(site.reply(bound), site.reply(repetitive))
    open_replies = asyncio.gather(site.reply(bound), site.reply(repetitive))
    await site.until(lambda s: all(x.state == "decoding" and x.tokens > 30 for x in s.slots))
    await site.stop("a")
    await site.until(lambda status: not status.ready and len(status.queue) == 2)
    await site.start("a")
    assert await open_replies == expected
    assert len(json.loads(expected[0][0])) == 12
    assert engine.status().accepted_tokens


async def test_a_fixed_split_is_set_aside_until_its_workers_are_back(site, paced):
    order = "cpu2", "cpu0", "cpu1"
    engine = await site.serve("a", "b", "c", rejoin_s=1, devices=order, split=(1, 2))
    expected, open_reply = await site.reply(), await site.replying()
    await site.stop("a")
    await site.until_serving_on("cpu2", "cpu1")
    assert engine.serving.ranking.plans[0].devices == ("cpu2", "cpu1")
    assert f"without cpu0 at {site.address('a')}" in engine.status().advice
    await site.stop("planner")
    await site.start("a")
    await site.until_serving_on(*order)
    assert await open_reply == expected
    assert engine.serving.ranking.plans[0].split == (1, 2)
    assert not engine.status().advice


async def test_a_worker_that_returns_with_another_checkpoint_is_not_taken_back(site):
    engine = await site.serve("a", rejoin_s=1)
    await site.stop("a")
    change_weights(site)
    await site.start("a")
    await site.until(lambda status: "cannot be served" in status.reason)
    with pytest.raises(UnavailableError, match="other weights"):
        await engine.generate(SHORT)
    change_weights(site)
    await site.until(lambda status: status.ready)


async def test_if_nothing_fits_requests_end_with_the_reason_until_something_does(site, paced):
    site.memory_gib = 0.0014
    engine = await site.serve("a", "b", rejoin_s=1, slots=1, context=1024)
    open_reply = await site.replying()
    await site.stop("b")
    with pytest.raises(UnavailableError, match=f"Nothing fits.*{site.address('b')}"):
        await open_reply
    with pytest.raises(UnavailableError, match="Nothing fits"):
        await engine.generate(SHORT)
    await site.start("b")
    await site.until_serving_on("gpu0", "gpu1")


async def test_survivors_give_up_slots_and_never_context(site):
    site.memory_gib = 0.0035
    engine = await site.serve("a", "b", rejoin_s=1, slots=4, context=1024, kv_tokens=4096)
    await site.stop("a")
    await site.until_serving_on("gpu1")
    assert (engine.serving.ranking.slots, engine.serving.ranking.context) == (2, 1024)


def test_only_named_devices_stand_in_for_named_devices():
    options = PlanOptions(devices=("b", "a"), split=(3,), slots=3)
    assert [(x.devices, x.split, x.slots) for x in fallbacks(options, ["a", "c"])] == [
        (("a",), None, 3),
        (("a",), None, 1),
    ]
    assert not list(fallbacks(options, ["c"]))


async def test_a_worker_that_still_holds_an_abandoned_stage_is_taken_back(site, monkeypatch):
    """The relay hangs up on the gateway alone, as a cut link does."""
    near_ends, far_ends, target = [], [], site.address("a")

    async def copy(reader, writer):
        with contextlib.suppress(OSError):
            while data := await reader.read(2**16):
                if not writer.is_closing():
                    writer.write(data)

    async def relay(reader, writer):
        far_reader, far_writer = await asyncio.open_connection(target.host, target.port)
        near_ends.append(writer)
        far_ends.append(far_writer)
        await asyncio.gather(copy(reader, far_writer), copy(far_reader, writer))

    async with await asyncio.start_server(relay, "127.0.0.1", site.address("relay").port):
        await site.start("planner", "a")
        engine = site.open("relay")
        await site.until(lambda status: status.ready)
        refusals = []
        monkeypatch.setattr(workers_log, "warning", lambda _, reason: refusals.append(reason))
        first = engine.serving
        for writer in near_ends:
            writer.close()
        await site.until(lambda status: status.ready and engine.serving is not first)
        assert not [reason for reason in refusals if "already holds" in reason]
        for writer in near_ends + far_ends:
            writer.close()


async def test_another_gateway_cannot_take_a_workers_stage(site):
    first, first_running = await site.serve("a"), site.running
    site.open("a")
    await site.until(lambda status: "already holds a stage" in status.reason)
    assert first.status().ready
    first_running.cancel()
    await site.until(lambda status: status.ready)


async def test_a_worker_that_its_neighbour_cannot_reach_is_planned_without(site):
    await site.serve("a", "b", devices=("cpu0", "cpu1"))
    site.workers.send_steps_to(site.address("nowhere"))
    await site.stop("a")
    await site.start("a")
    await site.until_serving_on("cpu0")
    assert (await site.reply(SHORT))[1] == 2


async def test_a_worker_that_keeps_failing_is_not_tried_while_a_request_is_open(site):
    engine = await site.serve("a", "b", backoff_s=(1.0,), devices=("cpu0", "cpu1"))
    site.workers.send_steps_to(site.address("nowhere"))
    await site.stop("a")
    await site.start("a")
    await site.until_serving_on("cpu0")
    site.workers.before_each_step(lambda step: time.sleep(0.03))  # the reply outlasts the backoff
    alone, open_reply = engine.serving, await site.replying()
    await site.until(lambda status: open_reply.done() or not status.ready)
    assert sum(span.steps for span in alone.stages[0].status(0).decode_spans) >= LONG.max_tokens


async def test_a_host_that_reaches_no_other_is_left_out(site):
    site.workers.pose_as_separate_hosts()
    await site.serve("a", "b", "c", rejoin_s=0.5)
    site.workers.misdirect_hop_probes(meant_for=site.address("a"), to=site.address("nowhere"))
    await site.stop("b")
    await site.until(lambda status: len(status.stages) == 1)
    assert (await site.reply(SHORT))[1] == 2


async def test_a_first_plan_that_never_loads_ends_the_gateway_with_the_reason(site):
    site.workers.send_steps_to(site.address("nowhere"))
    await site.start("planner", "a", "b")
    site.open("a", "b", backoff_s=(0.1,))
    with pytest.raises(UnavailableError, match=f"Steps cannot leave .*{site.address('nowhere')}"):
        await site.running


async def test_a_plan_that_no_longer_fits_is_made_anew(site):
    site.memory_gib = 0.0035
    engine = await site.serve("a", slots=2, context=1024, kv_tokens=2048)
    site.workers.lose_memory(free_gib=0.002, most_slots=1)
    await site.stop("a")
    await site.start("a")
    await site.until(lambda status: len(status.slots) == 1)
    assert engine.serving.ranking.context == 1024
    assert "no longer fits" in engine.status().advice


async def test_a_request_that_breaks_every_pipeline_ends_and_spares_the_others(site, paced):
    def crash(step):
        if is_marked(step):
            raise ZeroDivisionError

    site.workers.before_each_step(crash)
    engine = await site.serve("a")
    expected, innocent = await site.reply(), await site.replying()
    with pytest.raises(UnavailableError, match="lost 3 times in a row"):
        await site.reply(MARKED)
    assert await innocent == expected
    assert b"evener_pipeline_losses_total 3.0" in engine.metrics.render(engine.status())


async def test_a_worker_that_is_asked_to_stop_first_lets_open_requests_finish(site, paced):
    engine = await site.serve("a", drain_s=60)
    open_reply = await site.replying()
    await site.drain("a")
    assert open_reply.result()[1] == LONG.max_tokens
    assert b"evener_pipeline_losses_total 0.0" in engine.metrics.render(engine.status())


@pytest.mark.recovery
async def test_a_stage_that_is_merely_slow_is_left_alone(site):
    site.workers.before_each_step(lambda step: time.sleep(16) if is_marked(step) else None)
    engine = await site.serve("a")
    first = engine.serving
    assert (await site.reply(MARKED))[1] == 2
    assert engine.serving is first
