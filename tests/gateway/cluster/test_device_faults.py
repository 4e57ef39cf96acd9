"""A device that hangs, and a model file that changes, take only their own worker out."""

import asyncio
import shutil
import threading

import pytest

from evener.errors import UnavailableError
from testbed.models.tiny import write_gguf
from testbed.site import SHORT, until
from worker_svc import service
from worker_svc.probe.speeds import Speeds

IN_ORDER = {"devices": ("cpu0", "cpu1", "cpu2"), "split": (1, 2)}


def lost(status):
    return {worker.device: worker for worker in status.lost_workers}


@pytest.mark.parametrize("restarts_another", [False, True])
async def test_a_hung_worker_is_named_and_left_out_until_it_answers(site, paced, restarts_another):
    site.workers.hang_s = 0.3
    engine = await site.serve("a", "b", "c", rejoin_s=1, **IN_ORDER)
    expected, open_reply = await site.reply(), await site.replying()
    with site.workers.hanging(first_layer=1) as has_hung:
        await until(has_hung.is_set)
        if restarts_another:
            await site.stop("c")
            await site.start("c")
        await site.until_serving_on("cpu0", "cpu2")
        assert await open_reply == expected
        await site.until(lambda status: "hung" in lost(status)["cpu1"].reason)
        missing = [each for each in engine.status().lost_workers if not each.is_back]
        assert [(x.device, x.address) for x in missing] == [("cpu1", str(site.address("b")))]
    await site.until_serving_on(*IN_ORDER["devices"])
    assert lost(engine.status())["cpu1"].is_back


async def test_a_new_gateway_says_that_a_worker_is_hung(site, paced):
    site.workers.hang_s = 0.3
    await site.serve("a", "b", "c", **IN_ORDER)
    open_reply = await site.replying()
    with site.workers.hanging(first_layer=1) as has_hung:
        await until(has_hung.is_set)
        site.running.cancel()
        await asyncio.gather(site.running, open_reply, return_exceptions=True)
        site.open("a", "b", "c")
        await site.until(
            lambda s: f"{site.address('b')} cannot serve. Its device is hung" in s.reason
        )
        assert [each.address for each in site.engine.status().lost_workers if not each.is_back] == [
            str(site.address("b"))
        ]


async def test_a_worker_that_falls_silent_while_it_is_timed_holds_up_no_other(site, monkeypatch):
    timed, may_end = [], threading.Event()

    def measure(*_):
        timed.append(None)
        if len(timed) == 1:
            may_end.wait(60)
        return Speeds(50, 10, 1, 10)

    monkeypatch.setattr(service, "measure", measure)
    await site.start("planner", "a", "b")
    site.open("a", "b", turn_s=0.1)
    await asyncio.wait_for(until(lambda: len(timed) == 2), 30)
    may_end.set()
    await site.until_serving_on("cpu0", "cpu1")


async def test_a_model_file_may_be_replaced_but_overwriting_it_is_refused(site, tiny, tmp_path):
    def negate(metadata, tensors):
        data, kind = tensors["output.weight"]
        tensors["output.weight"] = (-data.view("f4")).view("u1"), kind

    (ours,) = write_gguf(tiny("mixtral"), tmp_path / "ours.gguf")
    (other,) = write_gguf(tiny("mixtral"), tmp_path / "other.gguf", edit=negate)
    site.model = str(shutil.copy(ours, tmp_path / "served.gguf"))
    engine = await site.serve("a", rejoin_s=0.5)
    expected = await site.reply(SHORT)

    shutil.copyfile(other, site.model)
    with pytest.raises(UnavailableError, match="other weights"):
        await site.reply(SHORT)
    assert "was overwritten" in lost(engine.status())["cpu0"].reason
    shutil.copyfile(ours, site.model)
    await site.until(lambda status: status.ready)

    pipeline = engine.serving
    shutil.move(other, site.model)
    assert await site.reply(SHORT) == expected and engine.serving is pipeline
