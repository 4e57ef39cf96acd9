"""Load and unload models as `turns.py` decides, and make requests wait for theirs."""

import asyncio
import contextlib
import dataclasses
import time
from collections.abc import AsyncIterator, Callable, Sequence
from typing import NoReturn

import structlog

from evener.errors import BusyError, EvenerError, InputError, NotFoundError, UnavailableError
from evener.records import did_you_mean
from evener.rpc.tasks import first_of
from gateway.api.limits import release_memory
from gateway.api.llama import Props, engine_props
from gateway.engine.callers import MAX_REQUEST_BYTES, MemoryBudget
from gateway.monitoring.metrics import Metrics
from gateway.monitoring.status import ModelState, ModelStatus, Status
from gateway.router.instance import Instance, Model, open_instance
from gateway.router.turns import Ticket, Turns

_NOTHING = ""  # a ticket for this asks for the devices to be left empty
_USUAL_SLOTS = 4  # without --slots, only a load says how many there are
_TICK_S = 0.25
_STOPPING = "The gateway is stopping, and only finishes the requests that it has."

log = structlog.get_logger()


class Router:
    def __init__(
        self, models: Sequence[Model], default: Model | None, sleep_after_s: float | None
    ) -> None:
        """Serve `models` one at a time, and unload one that is idle for `sleep_after_s`, if set.

        `default` answers the requests that name no model. The caller is to load it first.
        """
        self.models = models
        self.memory = MemoryBudget()
        self.latest = default or models[0]  # the last to have begun loading
        self.metrics = Metrics()  # of the latest load
        self.props: dict[str, Props] = {}  # by model name: `/props` as of its latest load
        self._default = default
        self._by_alias = {alias: model for model in models for alias in model.settings.aliases}
        self._turns = Turns(sleep_after_s)
        self._state: ModelState = "unloaded"  # of `latest`
        self._instance: Instance | None = None  # while `latest` loads, serves or drains
        self._load_errors: dict[str, str] = {}  # by model name: why its latest load failed
        self._refusals: dict[Ticket, str] = {}  # why each was taken out of the line unserved
        self._changed = asyncio.Event()
        self._is_draining = False

    def find(self, name: str | None) -> Model:
        """Return the model that a request names. A lone model answers to any name."""
        if len(self.models) == 1:
            return self.models[0]
        if model := self._by_alias.get(name) if name else self._default:
            return model
        if not name:
            raise InputError("The request names no model. Give one from /v1/models as `model`.")
        hint = did_you_mean(name, self._by_alias)
        raise NotFoundError(f"There is no model '{name:.100}'.{hint} /v1/models lists them.")

    @contextlib.asynccontextmanager
    async def use(self, model: Model) -> AsyncIterator[Instance]:
        """Wait until the model is loaded, yield its instance, and keep it loaded meanwhile."""
        async with self._turn(model.name):
            yield self.loaded

    async def unload(self, model: Model) -> None:
        """Unload the model once its open requests have ended. Raise if it is unloaded already.

        This waits in line like a request. If another model was asked for first, that one loads.
        """
        if self.state_of(model) == "unloaded":
            raise InputError(f"The model '{model.name}' is not loaded.")

        async def until_nothing_is_loaded() -> None:
            async with self._turn(_NOTHING):
                pass

        await first_of(until_nothing_is_loaded(), self._until(lambda: self.latest is not model))

    @property
    def loaded(self) -> Instance:
        """Return the instance that serves now, or raise. This wakes no model."""
        if self._instance is None or self._turns.model is None:
            raise UnavailableError(self._why_not_loaded)
        return self._instance

    def state_of(self, model: Model) -> ModelState:
        return self._state if model is self.latest else "unloaded"

    def ready_model(self) -> str:
        """Return the name of the model loaded last, or raise if requests cannot be served now.

        A model that is asleep or unloaded counts as ready, since a request would load it. Nothing
        is ready until the default model, if there is one, has loaded once.
        """
        if self._is_draining:
            raise UnavailableError(_STOPPING)
        if self._default and self._default.name not in self.props:  # it has never loaded
            raise UnavailableError(self._why_not_loaded)
        if self._instance and self._turns.model:
            return self._instance.engine.serving.ranking.model
        return self.latest.shape.name

    @property
    def is_ready(self) -> bool:
        with contextlib.suppress(UnavailableError):
            self.ready_model()
            return True
        return False

    async def watch_readiness(self) -> AsyncIterator[bool]:
        """Yield whether requests can be served, at once and then at each change."""
        while True:
            was_ready = self.is_ready
            yield was_ready
            while self.is_ready == was_ready:
                await self._next_change()

    def status(self) -> Status:
        """Return the loaded engine's status, or why there is none, with every model's state."""
        try:
            status = self.loaded.engine.status()
        except UnavailableError as error:
            status = Status(ready=False, reason=str(error))
        models = tuple(map(self.model_status, self.models))
        return dataclasses.replace(status, sleeping=self._state == "sleeping", models=models)

    def model_status(self, model: Model) -> ModelStatus:
        return ModelStatus(
            id=model.name,
            status=self.state_of(model),
            waiting=sum(ticket.model == model.name for ticket in self._turns.waiting),
            error=self._load_errors.get(model.name, ""),
        )

    async def run(self) -> NoReturn:
        """Load, serve and unload the model of the oldest waiting request, again and again.

        A request to unload waits like any other, under the empty name `_NOTHING`, for which no
        model is loaded.
        """
        while True:
            await self._until(lambda: self._turns.waiting)
            if name := self._turns.next_model:
                await self._take_turn(self._by_alias[name])
                release_memory(MAX_REQUEST_BYTES)  # the tokenizer, and what the engine held
            else:
                self._state = "unloaded"
                self._turns.begin(_NOTHING, time.monotonic())
                self._changed.set()
                await self._until(lambda: not self._turns.admitted)
                self._turns.end()

    async def drain(self) -> None:
        """Refuse new and waiting requests, and give the open ones `drain_s` to finish."""
        self._is_draining = True
        for name in {ticket.model for ticket in self._turns.waiting}:
            self._refuse(name, _STOPPING)
        self._changed.set()
        if self._instance:
            await self._instance.engine.drain()

    @contextlib.asynccontextmanager
    async def _turn(self, name: str) -> AsyncIterator[None]:
        """Wait in line until the named model is loaded, and keep it loaded until leaving.

        The name `_NOTHING` waits until no model is loaded. This raises if the line is full, the
        load fails or the gateway is stopping.
        """
        if self._is_draining:
            raise UnavailableError(_STOPPING)
        ticket = Ticket(name)
        try:
            self._turns.arrive(ticket, time.monotonic())
            self._check_line(ticket)
            self._changed.set()
            await self._until(lambda: ticket not in self._turns.waiting)
            if reason := self._refusals.get(ticket):
                raise UnavailableError(reason)
            yield
        finally:
            self._refusals.pop(ticket, None)
            self._turns.leave(ticket, time.monotonic())
            self._changed.set()

    def _check_line(self, ticket: Ticket) -> None:
        """Raise if more requests wait for this request's model than its slots and queue hold."""
        settings = self._by_alias.get(ticket.model, self.latest).settings
        max_waiting = settings.policy.max_queue + (settings.options.slots or _USUAL_SLOTS)
        if sum(each.model == ticket.model for each in self._turns.waiting) > max_waiting:
            raise BusyError(
                f"{max_waiting} requests are waiting for this model to load. Try again shortly, "
                "or serve with a larger --max-queue."
            )

    async def _take_turn(self, model: Model) -> None:
        """Load a model, serve it until it must sleep or make way, and unload it.

        If that fails, the requests that wait for the model are refused.
        """
        self.latest = model
        self._state = "loading"
        self._load_errors.pop(model.name, None)
        self._changed.set()
        log.info("loading a model", model=model.name)
        is_sleeping = False
        try:
            async with open_instance(model, self.memory) as instance:
                self._instance = instance
                self.metrics = instance.engine.metrics
                is_sleeping = await first_of(
                    instance.run(self._changed.set), self._serve(model, instance)
                )
        except (EvenerError, OSError) as error:
            log.warning("a model failed to load", model=model.name, reason=str(error))
            self._load_errors[model.name] = str(error)
            self._refuse(model.name, f"The model '{model.name}' failed to load. {error}")
        finally:
            self._turns.end()
            self._instance = None
            self._state = "sleeping" if is_sleeping else "unloaded"
            self._changed.set()

    async def _serve(self, model: Model, instance: Instance) -> bool:
        """Wait until the model is ready, admit its requests until it is to be unloaded, and drain.

        Return True if it goes to sleep for want of requests, and False if it makes way for one that
        waits.
        """
        await self._until(lambda: instance.engine.status().ready)
        self.props[model.name] = engine_props(instance.engine)
        self._state = "loaded"
        self._turns.begin(model.name, time.monotonic())
        self._changed.set()
        while not self._turns.is_over(time.monotonic()):
            await asyncio.sleep(_TICK_S)
            if self._turns.admitted and instance.is_working:
                self._turns.note_work(time.monotonic())
        is_sleeping = not self._turns.waiting
        self._turns.end()
        self._changed.set()
        log.info("going to sleep" if is_sleeping else "unloading a model", model=model.name)
        await instance.engine.drain()
        return is_sleeping

    def _refuse(self, name: str, reason: str) -> None:
        """Fail every request that waits for the named model, with this reason."""
        self._refusals |= dict.fromkeys(self._turns.take_waiting(name), reason)

    @property
    def _why_not_loaded(self) -> str:
        name = self.latest.name
        match self._state:
            case "loading":
                detail = self._instance.engine.status().reason if self._instance else ""
                return f"The model '{name}' is loading. {detail}".strip()
            case "loaded":
                return f"The model '{name}' is being unloaded."
            case "sleeping":
                return f"The model '{name}' is asleep. The next request wakes it."
        return "No model is loaded. A request loads the one that it names."

    async def _until(self, condition: Callable[[], object]) -> None:
        """Wait until `condition()` is true. It is checked whenever the router's state changes."""
        while not condition():
            await self._next_change()

    async def _next_change(self) -> None:
        self._changed.clear()
        await self._changed.wait()
