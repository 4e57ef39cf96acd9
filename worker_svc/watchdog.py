"""Notice a compute thread that has stopped making progress.

A hung card still answers pings, since gRPC's own threads do that. So the thread says when it starts
each layer, and the event loop checks that it ends in time.
"""

import asyncio
import contextlib
import resource
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NoReturn

import psutil
import structlog

from evener.errors import DeviceError

HANG_S = 30.0
# Work is hung after this many times its measured time, if that is longer than `hang_s`.
_TIMES_MEASURED = 20
# Work that has never been timed may compile kernels, and gets this many times `hang_s`.
_TIMES_HANG_S = 10
_CHECKS = 10  # in each `hang_s`
_FILLED_BYTES = 2**30  # of RAM, which count as progress in loading

log = structlog.get_logger()


@dataclass
class _Work:
    usual_s: float | None
    stalled_s: float = 0.0


class Watchdog:
    def __init__(self, hang_s: float, link_bytes: Callable[[], int]) -> None:
        """`hang_s` is the least time without progress that counts as a hang, and 0 never finds one.

        `link_bytes` returns how many bytes have been sent to the card so far.
        """
        self._hang_s = hang_s
        self._link_bytes = link_bytes
        self._work: _Work | None = None
        self._is_lost = False
        self.fault = ""  # what is wrong with the device, while something is
        self._has_fault = asyncio.Event()

    @contextlib.contextmanager
    def watching(self, usual_s: float | None = None) -> Iterator[None]:
        """Watch a piece of the compute thread's work, which took `usual_s` when last timed."""
        self._work = _Work(usual_s)
        try:
            yield
        finally:
            self._work = None

    def lose_device(self, last_words: str) -> None:
        """Mark the device as failed. Unlike a hang, that lasts until the process ends."""
        log.critical("the device is lost", reason=last_words)
        self._is_lost = True
        self._set_fault(f"Its device failed: {last_words}")

    async def raise_fault(self) -> NoReturn:
        """Wait until the device has a fault, and raise that as a DeviceError."""
        while not self.fault:
            await self._has_fault.wait()
        raise DeviceError(self.fault)

    async def run(self) -> None:
        """Look for hangs in the compute thread's work, until the device is lost.

        Traffic on the link or a disk counts as progress, so a slow transfer is not taken for a
        hang.
        """
        period_s = self._hang_s / _CHECKS
        traffic = self._traffic()
        while period_s and not self._is_lost:
            work = self._work
            earlier = traffic
            traffic = self._traffic()
            if work and traffic != earlier:
                work.stalled_s = 0
            if work and work.stalled_s >= self._limit_s(work):
                await self._report_hang(work, period_s)
            await asyncio.sleep(period_s)
            if work:  # periods are counted, since the clock runs on while the process is frozen
                work.stalled_s += period_s

    def _limit_s(self, work: _Work) -> float:
        """Return how long this work may go without progress before the device counts as hung."""
        if work.usual_s is None:
            return _TIMES_HANG_S * self._hang_s
        return max(self._hang_s, _TIMES_MEASURED * work.usual_s)

    async def _report_hang(self, work: _Work, period_s: float) -> None:
        """Report a hang as the fault, and clear it if `work` ends. Check that every `period_s`."""
        usual = "" if work.usual_s is None else f", on work that takes {work.usual_s:.2g} s"
        self._set_fault(
            f"Its device is hung: it has made no progress in {work.stalled_s:.3g} s{usual}. "
            "Restart the worker, or raise its --hang-s if it is only slow."
        )
        log.error("the device is hung", reason=self.fault)
        while self._work is work:  # noqa: ASYNC110
            await asyncio.sleep(period_s)
        if not self._is_lost:
            log.warning("the device answers again")
            self._set_fault("")

    def _set_fault(self, fault: str) -> None:
        self.fault = fault
        if fault:
            self._has_fault.set()
        else:
            self._has_fault.clear()

    def _traffic(self) -> tuple[int, ...]:
        """Return counters that change while this process fills RAM or uses the link or a disk."""
        used = resource.getrusage(resource.RUSAGE_SELF)
        filled = psutil.Process().memory_info().rss // _FILLED_BYTES
        return self._link_bytes(), filled, used.ru_majflt, used.ru_inblock, used.ru_oublock
