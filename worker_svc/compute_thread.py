"""The event loop reaches the one thread that touches the device through this handle."""

import asyncio
import contextvars
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from evener.errors import DeviceError
from evener.rpc.tasks import first_of
from worker_svc.watchdog import Watchdog

Result = TypeVar("Result")


class ComputeThread:
    """Jobs run in order. If the device hangs or fails, their callers get a DeviceError at once."""

    def __init__(self, watchdog: Watchdog) -> None:
        self._watchdog = watchdog
        self._executor = ThreadPoolExecutor(1, "compute")

    async def run(self, job: Callable[..., Result], *arguments: object) -> Result:
        """Run `job(*arguments)` on the compute thread, with the watchdog looking for a hang."""

        def watched() -> Result:
            with self._watchdog.watching():
                return job(*arguments)

        return await self.run_unwatched(watched)

    async def run_unwatched(self, job: Callable[[], Result]) -> Result:
        """Run a job on the compute thread. The job itself must tell the watchdog of its progress.

        Raise DeviceError as soon as the watchdog finds a fault, even if the job has not ended. A
        DeviceError from the job marks the device as lost.
        """
        loop = asyncio.get_running_loop()
        context = contextvars.copy_context()
        running = loop.run_in_executor(self._executor, context.run, job)
        try:
            return await first_of(running, self._watchdog.raise_fault())
        except DeviceError as error:
            if not self._watchdog.fault:
                self._watchdog.lose_device(str(error))
            raise DeviceError(self._watchdog.fault) from None

    def run_later(self, job: Callable[[], object]) -> None:
        """Queue a job under the watchdog, and do not wait for it."""
        self._executor.submit(self._watchdog.watching()(job))
