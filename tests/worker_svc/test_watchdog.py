"""On a clock that the test moves: each sleep of the watchdog's is one tick."""

import asyncio
import itertools

import pytest

from evener.errors import DeviceError
from worker_svc import watchdog as module
from worker_svc.watchdog import Watchdog

HANG_S = 30


@pytest.fixture
def run_for(monkeypatch):
    monkeypatch.setattr(Watchdog, "_traffic", lambda self: (self._link_bytes(),))

    async def run(watchdog, seconds):
        async def sleep(period_s):
            nonlocal seconds
            if (seconds := seconds - period_s) < 0:
                raise TimeoutError

        with monkeypatch.context() as patch, pytest.raises(TimeoutError):
            patch.setattr(module.asyncio, "sleep", sleep)
            await watchdog.run()
        return watchdog.fault

    return run


@pytest.mark.parametrize(
    ("usual_s", "limit_s"), [(0.01, 30), (6, 120), (None, 300)], ids=["quick", "slow", "untimed"]
)
async def test_work_is_hung_at_a_multiple_of_its_measured_time(run_for, usual_s, limit_s):
    for seconds, is_hung in ((limit_s - 1, False), (limit_s + 1, True)):
        watchdog = Watchdog(HANG_S, lambda: 0)
        with watchdog.watching(usual_s):
            assert ("hung" in await run_for(watchdog, seconds)) == is_hung


async def test_a_link_that_still_moves_bytes_is_left_alone(run_for):
    watchdog = Watchdog(HANG_S, itertools.count().__next__)
    with watchdog.watching(0.01):
        assert not await run_for(watchdog, 3600)


async def test_an_idle_thread_is_not_hung(run_for):
    assert not await run_for(Watchdog(HANG_S, lambda: 0), 3600)


async def test_a_lost_device_stays_lost():
    watchdog = Watchdog(HANG_S, lambda: 0)
    watchdog.lose_device("out of order")
    await asyncio.wait_for(watchdog.run(), 30)
    with pytest.raises(DeviceError, match="out of order"):
        await watchdog.raise_fault()
