"""Keep a worker's CPU threads to the cores that other programs leave free.

ggml's threads meet at a barrier after each operation, and spin there. If one of them has to wait
for a core, all wait, at each of a token's thousand barriers: one busy process beside two threads
on two cores makes decode tens of times slower. One thread fewer costs only its share.
"""

import contextlib
import math
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

_REVIEW_S = 0.2
# A thread that shares its core with a busy process waits half the time. The gateway costs less.
_MAX_WAITING_THREADS = 1 / 3
_MIN_BUSY_SHARE = 0.1  # a worker that computed for less of the time was at rest
# A thread is withheld this long, and twice as long after each time that it came back in vain.
_MIN_HOLD_S = 0.2
_MAX_HOLD_S = 8.0


@dataclass(frozen=True)
class ThreadTime:
    running_s: float = 0.0
    waiting_s: float = 0.0  # ready to run, with no core


@dataclass(frozen=True)
class SchedulerTimes:
    """The kernel keeps these running totals."""

    threads: dict[str, ThreadTime]  # this process's, by thread id
    idle_s: float  # summed over the cores that this process may use


def read_scheduler_times() -> SchedulerTimes:
    """Read from /proc how long each of our threads has run and waited, and our cores have idled."""
    threads = {}
    for task in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):  # the thread has ended
            running_ns, waiting_ns, _ = (task / "schedstat").read_bytes().split()
            threads[task.name] = ThreadTime(int(running_ns) / 1e9, int(waiting_ns) / 1e9)
    own = {f"cpu{number}" for number in os.sched_getaffinity(0)}
    rows = (line.split() for line in Path("/proc/stat").read_text().splitlines())
    idle_ticks = sum(int(row[4]) + int(row[5]) for row in rows if row[0] in own)  # idle and iowait
    return SchedulerTimes(threads, idle_ticks / os.sysconf("SC_CLK_TCK"))


class ThreadLimit:
    """The limit falls while threads wait for cores, and rises again once cores lie idle."""

    def __init__(
        self,
        max_threads: int,
        read_times: Callable[[], SchedulerTimes] = read_scheduler_times,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """Allow all of `max_threads` at first. The limit falls while other programs take cores.

        `read_times` gives the kernel's scheduling statistics, from which that is judged.
        """
        self.is_contended = False  # while so, timings say little about the device
        self._max_threads = max_threads
        self._read_times = read_times
        self._clock = clock
        self._limit = max_threads
        self._wanted = 1  # the most that any step asked for since the last review
        self._hold_s = _MIN_HOLD_S
        self._held_until_s = 0.0
        self._reviewed_s = clock()
        self._times = read_times()

    def allow(self, wanted: int) -> int:
        """Return how many threads the next step may use. Call this before every step."""
        if self._max_threads > 1 and self._clock() - self._reviewed_s >= _REVIEW_S:
            self._review()
        self._wanted = max(self._wanted, wanted)
        return min(wanted, self._limit)

    def _review(self) -> None:
        """Adjust the thread limit by how long threads have waited for a core since the last review.

        If the worker was nearly at rest, waits say little. The limit is then only lifted, once
        there is an idle core for every thread.
        """
        now_s = self._clock()
        times = self._read_times()
        elapsed_s = now_s - self._reviewed_s
        ggml_threads = _busiest(self._times, times, min(self._wanted, self._limit))
        busy_s = max((each.running_s + each.waiting_s for each in ggml_threads), default=0.0)
        idle_cores = round((times.idle_s - self._times.idle_s) / elapsed_s)
        if busy_s >= _MIN_BUSY_SHARE * elapsed_s:
            self._adjust(sum(each.waiting_s for each in ggml_threads) / busy_s, idle_cores, now_s)
        elif idle_cores >= self._max_threads:
            self._limit = self._max_threads
            self.is_contended = False
        self._reviewed_s = now_s
        self._times = times
        self._wanted = 1

    def _adjust(self, waiting_threads: float, idle_cores: int, now_s: float) -> None:
        """Lower the thread limit if threads wait for cores, or else raise it into idle cores.

        `waiting_threads` is the mean number of threads that were ready to run but had no core.
        After a cut, the limit cannot rise for `_hold_s`. That delay doubles with each rise, and is
        reset once the limit allows all the threads that steps ask for.
        """
        if waiting_threads > _MAX_WAITING_THREADS:
            surplus = math.ceil(waiting_threads - _MAX_WAITING_THREADS)
            self._limit = max(1, min(self._wanted, self._limit) - surplus)
            self._held_until_s = now_s + self._hold_s
            self.is_contended = True
        elif self._limit >= self._wanted:
            self._hold_s = _MIN_HOLD_S
            self.is_contended = False
        elif idle_cores and now_s >= self._held_until_s:
            self._limit += idle_cores
            self._hold_s = min(2 * self._hold_s, _MAX_HOLD_S)


def _busiest(before: SchedulerTimes, after: SchedulerTimes, count: int) -> list[ThreadTime]:
    """Return the time that each of the `count` busiest threads spent between two readings.

    The busiest are those that ran or waited for a core the longest. They are taken to be ggml's.
    """
    spent = []
    for thread_id, total in after.threads.items():
        start = before.threads.get(thread_id, ThreadTime())
        spent.append(
            ThreadTime(total.running_s - start.running_s, total.waiting_s - start.waiting_s)
        )
    return sorted(spent, key=lambda each: each.running_s + each.waiting_s)[-count:]
