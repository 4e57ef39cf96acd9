"""An instance holds one model's services, engine and routes, from its load to its unload."""

import asyncio
import contextlib
import dataclasses
import weakref
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from typing import NoReturn, Protocol

from evener.planning.model_shape import ModelShape
from evener.rpc.address import Address
from evener.rpc.tasks import first_of
from gateway.api.app import engine_app
from gateway.engine.callers import MemoryBudget
from gateway.engine.engine import Engine
from gateway.settings import Settings


class Services(Protocol):
    """Each load of a model has these services: a planner and its workers."""

    @property
    def planner(self) -> Address: ...

    @property
    def workers(self) -> tuple[Address, ...]: ...

    async def raise_first_exit(self) -> NoReturn:
        """Wait until one of the processes ends, and raise an error that says so."""
        ...

    async def keep_up(self) -> NoReturn:
        """Restart each planner or worker that ends, until cancelled."""
        ...


@dataclass(frozen=True)
class Model:
    settings: Settings  # its first alias is its name. Each load fills in the services' addresses
    shape: ModelShape
    start_services: Callable[[], contextlib.AbstractAsyncContextManager[Services]]

    @property
    def name(self) -> str:
        return self.settings.aliases[0]


class Instance:
    def __init__(self, settings: Settings, memory: MemoryBudget, services: Services) -> None:
        """Build one model's engine and REST routes, over the planner and workers in `services`.

        `memory` is the budget for open requests, which all of the router's models share.
        """
        self.engine = Engine(settings, memory)
        # FastAPI caches its routes' functions, which would keep every engine and its tokenizer.
        self.app = engine_app(weakref.proxy(self.engine))
        self._services = services

    @property
    def is_working(self) -> bool:
        """Return whether the engine has requests to run, or is busy loading a pipeline."""
        status = self.engine.status()
        has_requests = bool(status.queue) or any(slot.state != "free" for slot in status.slots)
        return has_requests or not status.ready

    async def run(self, on_readiness: Callable[[], None]) -> NoReturn:
        """Load the model, and serve until cancelled.

        `on_readiness` is called once the engine is ready, and whenever its readiness may have
        changed after that.
        """
        await first_of(self.engine.run(), self._watch(on_readiness))
        raise AssertionError("neither returns")

    async def _watch(self, on_readiness: Callable[[], None]) -> None:
        """Raise if the planner or a worker exits during the load, and restart any that exit later.

        `on_readiness` is called once the engine is ready, and whenever its readiness may have
        changed after that.
        """
        changes = self.engine.watch_readiness()

        async def until_ready() -> None:
            while not await anext(changes):
                pass

        async def report() -> None:
            on_readiness()
            async for _ in changes:
                on_readiness()

        # A load that kills its worker would otherwise be tried for ever, while other models wait.
        await first_of(until_ready(), self._services.raise_first_exit())
        await first_of(report(), self._services.keep_up())


@contextlib.asynccontextmanager
async def open_instance(model: Model, memory: MemoryBudget) -> AsyncIterator[Instance]:
    """Start a model's planner and workers, and yield an instance over them that has yet to run.

    `memory` is the budget for open requests, which all of the router's models share.
    """
    async with model.start_services() as services:
        settings = dataclasses.replace(
            model.settings, planner=services.planner, workers=services.workers
        )
        # Reading a tokenizer takes seconds, during which the status must still answer.
        yield await asyncio.to_thread(Instance, settings, memory, services)
