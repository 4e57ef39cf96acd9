"""The split moves while the gateway serves, on request or on its own advice."""

import asyncio
import dataclasses
import time

import pytest

from evener.checkpoint.disk_cache import cache_dir
from evener.errors import BusyError, InputError, NoRoomError, UnavailableError
from evener.pipeline.step import Lane
from gateway.api.plan_body import plan_request_from_json
from gateway.cluster import calibration
from testbed.site import LONG, SHORT

ORDER = {"devices": ("cpu0", "cpu1"), "split": (1,)}


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("EVENER_CACHE_DIR", str(tmp_path / "cache"))


def apply(engine, **body):
    return engine.apply(plan_request_from_json(body, engine.serving.plan_request()))


def split(engine):
    return engine.serving.ranking.plans[0].split


def named_files():
    return list(cache_dir().glob("conversations/**/*"))


async def test_four_open_streams_carry_on_and_nothing_is_prefilled_again(site):
    def watch(step):
        time.sleep(0.005)
        prefilled.extend(step.rows if step.lane is not Lane.DECODE else ())

    prefilled, engine = [], await site.serve("a", "b", slots=4, **ORDER)
    requests = [dataclasses.replace(LONG, prompt=[9 + n] * 20, temperature=0) for n in range(4)]
    expected = await asyncio.gather(*map(site.reply, requests))
    site.workers.before_each_step(watch)
    replies = asyncio.gather(*map(site.reply, requests))
    await site.until(lambda s: all(x.state == "decoding" and x.tokens > 25 for x in s.slots))
    moving = asyncio.create_task(apply(engine, layer_split=3))
    await site.until(lambda status: not status.ready)
    assert len(engine.status().queue) == 4
    assert (await moving).plans[0].split == split(engine) == (3,)
    assert await replies == expected
    assert not prefilled and not named_files()


async def test_conversations_follow_their_layers_to_a_worker_that_had_no_stage_and_back(site):
    async def cached_tokens():
        return (await (await engine.generate(request)).whole())[1].cached_tokens

    engine = await site.serve("a", "b", "c", **ORDER, use_all_devices=False)
    request = dataclasses.replace(SHORT, prompt=[9] * 100)
    expected = await site.reply(request)
    for devices in ["cpu2", "cpu0"], ["cpu1", "cpu2"]:
        await apply(engine, devices=devices, layer_split=2)
        assert await cached_tokens() == 99
        assert await site.reply(request) == expected


async def test_a_failed_move_leaves_the_old_plan_serving(site, paced):
    engine = await site.serve("a", "b", **ORDER)
    expected, open_reply = await site.reply(), await site.replying()
    site.workers.refuse_stages_from(2)
    with pytest.raises(NoRoomError, match=r"move failed.*taken the memory"):
        await apply(engine, layer_split=2)
    assert await open_reply == expected
    assert split(engine) == (1,) and not engine.status().advice


async def test_a_recovery_comes_back_to_the_plan_that_was_moved_to(site):
    engine = await site.serve("a", "b", **ORDER)
    await apply(engine, layer_split=2, slots=1)
    moved = engine.serving
    await site.stop("b")
    await site.start("b")
    await site.until(lambda status: status.ready and engine.serving is not moved)
    assert (split(engine), engine.serving.ranking.slots) == ((2,), 1)


async def test_what_cannot_move_is_refused_and_the_plan_in_force_moves_nothing(site):
    engine = await site.serve("a", "b", **ORDER)
    first = engine.serving
    with pytest.raises(InputError, match="cannot change its kv, context"):
        await apply(engine, context=128, kv="f16")
    with pytest.raises(InputError, match="cannot change its park_gib"):
        await apply(engine, park_gib=1)
    with pytest.raises(InputError, match="cannot change its model"):
        await apply(engine, model="gpt-oss-20b:MXFP4")
    assert await apply(engine) is first.ranking and engine.serving is first
    both = (apply(engine, layer_split=at) for at in (2, 3))
    outcomes = await asyncio.gather(*both, return_exceptions=True)
    assert sum(isinstance(each, BusyError | UnavailableError) for each in outcomes) == 1


async def test_rebalancing_takes_each_piece_of_advice_once_and_so_cannot_flap(site, monkeypatch):
    """Here every review advises the other of two splits."""

    async def contrary(reviewer, request):
        other = (3,) if split(engine) == (1,) else (1,)
        options = dataclasses.replace(request.options, split=other)
        return "Move.", await engine.rank(dataclasses.replace(request, options=options))

    monkeypatch.setattr(calibration.PlanReviewer, "_review", contrary)
    engine = await site.serve("a", "b", rebalances=True, **ORDER)
    expected, splits, advised = await site.reply(SHORT), {}, 0
    async with asyncio.timeout(60):
        while advised < 30:
            assert await site.reply(SHORT) == expected
            await asyncio.sleep(0.02)
            if (status := engine.status()).ready:
                splits[status.pipeline_id] = split(engine)
                advised = advised + 1 if status.advice else 0
    assert list(splits.values()) == [(1,), (3,), (1,)]
