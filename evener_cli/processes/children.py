"""Run services as child processes, none of which outlives this one."""

import asyncio
import contextlib
import os
import signal
import sys
import time
from asyncio.subprocess import DEVNULL, PIPE, Process
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NoReturn

import structlog

from evener.errors import UnavailableError
from evener.logs import configure_logs
from evener.rpc.address import Address
from evener.rpc.tasks import first_of
from evener_cli.processes.lifetime import EXIT_WITH, drain_on_sigterm

_GRACE_S = 3
# The backoff before a restart doubles up to this. It resets once a child has run for as long.
_MAX_PAUSE_S = 30

log = structlog.get_logger()


@dataclass
class _Child:
    service: str
    arguments: Sequence[str]
    environment: Mapping[str, str]
    process: Process
    address: Address | None = None  # once it has said where it listens

    def signal(self, number: int) -> None:
        if self.process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.process.pid, number)

    def describe_exit(self) -> str:
        status = self.process.returncode or 0
        how = f"ended with status {status}" if status else "was stopped"
        if status < 0:
            how = f"was ended by {signal.Signals(-status).name}"
        return f"The {self.service} (process {self.process.pid}) {how}."

    def failure(self) -> Exception:
        """Return the error to raise for this child's exit, a silent one if it printed its own."""
        printed_its_error = (self.process.returncode or 0) > 0
        return ChildFailedError() if printed_its_error else UnavailableError(self.describe_exit())


class Children:
    """This context manager starts services as child processes, and stops them on exit."""

    def __init__(self, log_level: str, owns_logs: bool = True) -> None:
        """With `owns_logs`, also configure this process's logging. Children get `log_level` too."""
        if owns_logs:
            configure_logs("serve", log_level)
        self._log_level = log_level
        self._children: list[_Child] = []

    async def __aenter__(self) -> "Children":
        return self

    async def __aexit__(self, *_: object) -> None:
        """Stop the children, the latest first, and kill any that outlast the grace period.

        A child that would drain its requests on SIGTERM gets SIGINT, which stops it at once.
        """
        # If the gateway runs in this process, workers may not yet have seen it disconnect, and
        # would wait for it.
        has_gateway = any(child.service == "gateway" for child in self._children)
        try:
            # The gateway goes first, so that it does not report the others as lost.
            async with asyncio.timeout(_GRACE_S):
                for child in reversed(self._children):
                    would_drain = child.address and (child.service == "gateway" or not has_gateway)
                    child.signal(signal.SIGINT if would_drain else signal.SIGTERM)
                    await child.process.wait()
        except TimeoutError:
            pass
        finally:
            for child in self._children:
                child.signal(signal.SIGKILL)
            await asyncio.gather(*(child.process.wait() for child in self._children))

    async def start(
        self, service: str, *arguments: str, environment: Mapping[str, str] | None = None
    ) -> Process:
        """Start `evener SERVICE ARGUMENTS` as a child, with `environment` added to this one's."""
        process = await self._spawn(service, arguments, environment or {}, PIPE)
        self._children.append(_Child(service, arguments, environment or {}, process))
        return process

    async def next_address(self, process: Process) -> Address:
        """Wait for the next address that the child says it listens on."""
        (child,) = (child for child in self._children if child.process is process)
        assert process.stdout
        while line := (await process.stdout.readline()).decode():
            if " listening on " in line:
                child.address = Address.parse(line.split()[-1])
                return child.address
        await process.wait()
        raise child.failure()

    async def watch(self) -> None:
        """Restart the planner and workers whenever they end, for as long as the gateway runs.

        After a SIGTERM this drains the gateway and returns. Any other end of the gateway raises.
        """
        (gateway,) = (child for child in self._children if child.service == "gateway")
        is_draining = False

        async def drain() -> None:
            nonlocal is_draining
            is_draining = True
            gateway.signal(signal.SIGTERM)
            await gateway.process.wait()

        await drain_on_sigterm(first_of(gateway.process.wait(), self.keep_up()), drain)
        if gateway.process.returncode or not is_draining:
            raise gateway.failure()

    async def keep_up(self) -> NoReturn:
        """Restart each planner or worker that ends, until cancelled."""
        others = [child for child in self._children if child.service != "gateway"]
        await first_of(_forever(), *map(self._restart_forever, others))
        raise AssertionError("none of them returns")

    async def first_exit(self) -> str:
        """Wait until a child ends, and return how it did."""

        async def exit_of(child: _Child) -> str:
            await child.process.wait()
            return child.describe_exit()

        return await first_of(_forever(), *map(exit_of, self._children))

    async def _restart_forever(self, child: _Child) -> NoReturn:
        """Restart the child whenever it exits, on the address that the gateway knows it by."""
        arguments = [*child.arguments, "--listen", str(child.address)]
        pause_s = 0.0
        while True:
            started_s = time.monotonic()
            await child.process.wait()
            if time.monotonic() - started_s > _MAX_PAUSE_S:
                pause_s = 0
            log.warning("restarting a service", reason=child.describe_exit(), after_s=pause_s)
            await asyncio.sleep(pause_s)
            pause_s = min(max(1, 2 * pause_s), _MAX_PAUSE_S)
            child.process = await self._spawn(child.service, arguments, child.environment, DEVNULL)

    async def _spawn(
        self, service: str, arguments: Sequence[str], environment: Mapping[str, str], stdout: int
    ) -> Process:
        return await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", "evener_cli", service, "--log-level", self._log_level),
            *arguments,
            env={**os.environ, **environment, EXIT_WITH: str(os.getpid())},
            stdin=DEVNULL,
            stdout=stdout,
            start_new_session=True,  # Ctrl-C reaches this process alone, which stops them in order
        )


def _forever() -> asyncio.Future[NoReturn]:
    return asyncio.get_running_loop().create_future()


class ChildFailedError(Exception):
    """A child ended with an error of its own on standard error."""
