"""The thread limit, on a simulated host and on the kernel's own figures."""

import os
import subprocess
import sys
import time

import pytest

from worker_svc.cores import SchedulerTimes, ThreadLimit, ThreadTime

STEP_S = 0.01


class Host:
    """Its steps take 40 times as long while any of their threads shares a core."""

    def __init__(self, cores):
        self.cores = cores
        self.busy_processes = 0
        self.now_s = 0.0
        self.idle_s = 0.0
        self.threads = {}
        self.limit = ThreadLimit(cores, self.read_times, lambda: self.now_s)

    def read_times(self):
        return SchedulerTimes(dict(self.threads), self.idle_s)

    def rest(self, seconds):
        self.now_s += seconds
        self.idle_s += seconds * (self.cores - self.busy_processes)

    def decode(self, seconds, serial_s=0.0):
        """Return the speed, as a share of the idle one. All threads but one rest for `serial_s`."""
        start_s = self.now_s
        steps = 0
        while self.now_s < start_s + seconds:
            self._step(self.limit.allow(self.cores))
            self._spend("0", running_s=serial_s)
            self.rest(serial_s)
            steps += 1
        return steps * (STEP_S + serial_s) / (self.now_s - start_s)

    def _step(self, count):
        spare_cores = self.cores - self.busy_processes - count
        step_s = STEP_S * self.cores / count * (40 if spare_cores < 0 else 1)
        for thread in range(count):
            waiting_s = step_s / 2 if thread < -spare_cores else 0.0
            self._spend(str(thread), step_s - waiting_s, waiting_s)
        self.now_s += step_s
        self.idle_s += step_s * max(0, spare_cores)

    def _spend(self, thread, running_s, waiting_s=0.0):
        old = self.threads.get(thread, ThreadTime())
        self.threads[thread] = ThreadTime(old.running_s + running_s, old.waiting_s + waiting_s)


@pytest.mark.parametrize(("cores", "busy_processes"), [(2, 1), (16, 1), (16, 6)])
def test_threads_give_way_to_busy_processes_and_return_after_them(cores, busy_processes):
    host = Host(cores)
    assert host.decode(5) == pytest.approx(1) and not host.limit.is_contended
    host.busy_processes = busy_processes
    host.decode(2)
    assert host.decode(30) == pytest.approx(1 - busy_processes / cores)
    assert host.limit.is_contended
    host.busy_processes = 0
    host.decode(1)
    assert host.decode(5) == pytest.approx(1) and not host.limit.is_contended


def test_a_pause_between_requests_brings_threads_back_only_if_their_cores_were_idle():
    host = Host(2)
    host.busy_processes = 1
    host.decode(2)
    host.rest(60)
    assert host.limit.allow(2) == 1
    host.busy_processes = 0
    host.rest(60)
    assert host.limit.allow(2) == 2


def test_cores_that_idle_while_a_card_computes_do_not_bring_the_collapse_back():
    host = Host(16)
    host.busy_processes = 1
    assert host.decode(120, serial_s=0.02) > 0.85


def test_the_kernel_reports_a_thread_that_shares_its_core():
    cpus = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cpus)})  # which the child inherits
    try:
        with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
            limit = ThreadLimit(2)
            deadline_s = time.monotonic() + 10
            while limit.allow(2) == 2 and time.monotonic() < deadline_s:
                pass
            busy.kill()
    finally:
        os.sched_setaffinity(0, cpus)
    assert limit.allow(2) == 1 and limit.is_contended
