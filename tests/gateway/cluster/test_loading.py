"""What workers tell the gateway as they load experts, and what they keep when the split moves."""

import re
import threading
from unittest import mock

import pytest

from gateway.api.plan_body import plan_request_from_json
from testbed.site import SHORT
from worker_svc import service
from worker_svc.backends import progress
from worker_svc.backends.ggml.experts import ram

ORDER = {"devices": ("gpu0", "gpu1"), "split": (2,)}


@pytest.fixture(autouse=True)
def small_cards(site, tmp_path, monkeypatch):
    monkeypatch.setenv("EVENER_CACHE_DIR", str(tmp_path / "cache"))
    site.memory_gib = 0.001


async def test_the_status_tells_how_far_a_stage_has_loaded(site, monkeypatch):
    may_end = threading.Event()

    def load_stage(*arguments, original=service.load_stage):
        runner = original(*arguments)
        assert may_end.wait(60)
        return runner

    monkeypatch.setattr(progress, "_PERIOD_S", 0)
    monkeypatch.setattr(service, "load_stage", load_stage)
    await site.start("planner", "a", "b")
    site.open("a", "b", **ORDER)
    told = r"gpu1 is loading experts into RAM: [\d.]+ of [\d.]+ GiB, at [\d.]+ GB/s\."
    await site.until(lambda status: re.search(told, status.reason))
    may_end.set()
    await site.until(lambda status: status.ready)


async def test_a_move_reads_into_ram_only_the_layers_that_change_workers(site):
    engine = await site.serve("a", "b", **ORDER)
    expected = await site.reply(SHORT)
    with mock.patch.object(ram, "_loaded", wraps=ram._loaded) as loaded:
        await engine.apply(
            plan_request_from_json({"layer_split": 1}, engine.serving.plan_request())
        )
    layers = {call.args[1].parts.down.name.split(".")[1] for call in loaded.call_args_list}
    assert layers == {"1"}
    assert await site.reply(SHORT) == expected
