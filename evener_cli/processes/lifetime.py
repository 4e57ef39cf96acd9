"""Start a service in this process, say where it listens, and end it."""

import asyncio
import contextlib
import ctypes
import os
import signal
import sys
from collections.abc import Awaitable, Callable, Coroutine
from typing import TYPE_CHECKING, Any, NoReturn

import uvloop

from evener.rpc.address import Address
from evener.rpc.tasks import first_of

if TYPE_CHECKING:
    from evener.rpc.server import Server

EXIT_WITH = "EVENER_EXIT_WITH"  # the id of a parent process that this one must not outlive
_PR_SET_PDEATHSIG = 1

Drain = Callable[[], Awaitable[object]]


def exit_with_parent() -> None:
    """If an Evener process started this one, have the kernel kill it when that parent ends.

    If the parent has ended already, exit now.
    """
    if parent := os.environ.pop(EXIT_WITH, None):
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if str(os.getppid()) != parent:
            sys.exit(1)


def exit_now(status: int) -> NoReturn:
    """Exit without joining threads, since one that waits on a hung card never ends."""
    from evener.checkpoint.disk_cache import remove_partials

    remove_partials()
    os._exit(status)


def announce(service: str, address: Address) -> None:
    print(f"{service} listening on {address}", flush=True)


async def serve_grpc(service: str, server: "Server", drain: Drain | None = None) -> None:
    """Run the server and print its address, until cancelled.

    With `drain`, a SIGTERM awaits that function, which lets open work finish, and then returns.
    """
    async with server:
        announce(service, server.address)
        forever = asyncio.Event().wait()
        await (drain_on_sigterm(forever, drain) if drain else forever)


async def drain_on_sigterm(work: Awaitable[object], drain: Drain) -> None:
    """Await `work`. On SIGTERM, await `drain()` beside it, and cancel the work when that ends.

    A second SIGTERM cancels the calling task at once.
    """
    loop = asyncio.get_running_loop()
    task = asyncio.current_task()
    asked = asyncio.Event()
    assert task

    async def drained() -> None:
        await asked.wait()
        await drain()

    loop.add_signal_handler(
        signal.SIGTERM, lambda: task.cancel() if asked.is_set() else asked.set()
    )
    await first_of(work, drained())


def run_until_signalled(main: Coroutine[Any, Any, None]) -> None:
    """Run `main` on uvloop until it ends, or until SIGINT, SIGTERM or SIGHUP cancels it."""

    async def guarded() -> None:
        task = asyncio.create_task(main)
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if number == signal.SIGHUP and signal.getsignal(number) is signal.SIG_IGN:
                continue  # under nohup
            asyncio.get_running_loop().add_signal_handler(number, task.cancel)
        with contextlib.suppress(asyncio.CancelledError):
            await task

    uvloop.run(guarded())
