"""Which workers are there. One that is not is asked again and again, until it is."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator

import grpc
import structlog

from evener.checkpoint.fingerprint import Fingerprint
from evener.checkpoint.locate import canonical
from evener.errors import BusyError, EvenerError, InputError, UnavailableError
from evener.pipeline.stage_spec import PROTOCOL_VERSION
from evener.planning.inventory import Inventory
from evener.rpc.address import Address
from evener.rpc.client import connect, remote_errors
from evener.rpc.convert import from_message
from evener.v1 import worker_pb2, worker_pb2_grpc
from gateway.settings import Settings

_DESCRIBE_TIMEOUT_S = 900  # a worker first finishes loading any stage that it was asked for
_RETRY_S = 0.25
_RETRY_REFUSED_S = 2.0
# A worker that keeps failing to load its stage is left alone for a time, which doubles.
_REST_S = 5.0, 10.0, 20.0, 40.0, 80.0, 160.0, 320.0

log = structlog.get_logger()


def may_pass(error: EvenerError) -> bool:
    """Whether waiting alone may cure it."""
    return isinstance(error, UnavailableError | BusyError)


class Roster:
    def __init__(self, settings: Settings, checkpoint: Fingerprint) -> None:
        self.present: dict[Address, Inventory] = {}  # each as it was while it held no stage
        self.absent: dict[Address, EvenerError] = {}  # and why, once that is known
        self._settings = settings
        self._checkpoint, self._witness = checkpoint, "the gateway"
        self._calling: dict[Address, asyncio.Task[None]] = {}
        self._pipeline_ids: dict[Address, str] = {}  # the last that each was given a stage of
        self._failed_loads = Counter[Address]()
        self._resting: set[Address] = set()
        self._changed = asyncio.Event()
        self._is_assembling = True  # when a lasting refusal is raised, and so not logged
        # One at a time, since workers on a host would disturb each other's timings.
        self._describing = asyncio.Lock()

    async def assemble(self) -> None:
        """Wait for every worker. Raises a refusal that waiting will not cure."""

        def refusals() -> list[EvenerError]:
            return [error for error in self.absent.values() if not may_pass(error)]

        for worker in self._settings.workers:
            if worker not in self._resting:
                self._call(worker)
        await self.until(lambda: len(self.present) == len(self._settings.workers) or refusals())
        if refusals():
            raise refusals()[0]
        self._is_assembling = False

    async def muster(self) -> None:
        """Check again on those that were there, and give them `rejoin_s` to answer."""
        expected = set(self.present)
        for worker in expected:
            self._call(worker)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._settings.rejoin_s):
                await self.until(lambda: expected <= self.present.keys())
        async with self._describing:  # those that have answered may still be timing their devices
            for worker in expected - self.present.keys():
                silent = UnavailableError(f"The worker at {worker} does not answer.")
                self.absent.setdefault(worker, silent)

    async def until(self, condition: Callable[[], object]) -> None:
        while not condition():
            self._changed.clear()
            await self._changed.wait()

    def note_loading(self, workers: Iterable[Address], pipeline_id: str) -> None:
        self._pipeline_ids |= dict.fromkeys(workers, pipeline_id)

    def note_loaded(self, workers: Iterable[Address]) -> None:
        for worker in workers:
            del self._failed_loads[worker]

    def note_failed_load(self, worker: Address, error: EvenerError) -> int:
        """Returns how many that makes in a row. From the second on, the worker is rested."""
        self._failed_loads[worker] += 1
        if rests := _REST_S[: self._failed_loads[worker] - 1]:
            self._call(worker, after_s=rests[-1])
            self.absent[worker] = error
        return self._failed_loads[worker]

    def any_failed_to_load(self, workers: Iterable[Address]) -> bool:
        return any(self._failed_loads[worker] for worker in workers)

    def shorten_rests(self) -> None:
        for worker in list(self._resting):
            self._call(worker, after_s=_REST_S[0])
        self._resting.clear()

    async def close(self) -> None:
        for task in self._calling.values():
            task.cancel()
        await asyncio.gather(*self._calling.values(), return_exceptions=True)

    def _call(self, worker: Address, after_s: float = 0) -> None:
        self.present.pop(worker, None)
        if after_s:
            self._resting.add(worker)
        if earlier := self._calling.get(worker):
            earlier.cancel()
        self._calling[worker] = asyncio.create_task(self._keep_calling(worker, after_s))

    async def _keep_calling(self, worker: Address, pause_s: float) -> None:
        await asyncio.sleep(pause_s)
        self._resting.discard(worker)
        while True:
            try:
                self.present[worker] = await self._admit(worker)
            except EvenerError as error:
                # gRPC words one outage in many ways.
                is_news = type(error) is not type(self.absent.get(worker))
                if is_news and (may_pass(error) or not self._is_assembling):
                    log.warning("waiting for a worker", reason=str(error))
                self.absent[worker] = error
                pause_s = _RETRY_S if may_pass(error) else _RETRY_REFUSED_S
            else:
                self.absent.pop(worker, None)
                return
            finally:
                self._changed.set()
            await asyncio.sleep(pause_s)

    async def _admit(self, worker: Address) -> Inventory:
        request = worker_pb2.JoinRequest(
            protocol=PROTOCOL_VERSION,
            model=canonical(self._settings.model),
            abandoned_pipeline_id=self._pipeline_ids.get(worker),
        )
        async with connect(worker, self._settings.cluster) as channel:
            stub = worker_pb2_grpc.WorkerStub(channel)
            with _errors_of(worker):
                joined = await stub.Join(request)  # no deadline, as it may download the model
                self._verify(worker, joined)
                async with self._describing:
                    described = await stub.Describe(
                        worker_pb2.DescribeRequest(), timeout=_DESCRIBE_TIMEOUT_S
                    )
        return from_message(described.inventory, Inventory)

    def _verify(self, worker: Address, joined: worker_pb2.JoinResponse) -> None:
        if joined.protocol != PROTOCOL_VERSION:
            raise InputError(
                f"The worker at {worker} speaks protocol {joined.protocol}, and this gateway "
                f"speaks {PROTOCOL_VERSION}. Install the same version of Evener on both."
            )
        theirs = from_message(joined.checkpoint, Fingerprint)
        if difference := theirs.difference(self._checkpoint):
            raise InputError(
                f"The worker at {worker} holds another {self._settings.model} than "
                f"{self._witness}: it has {difference}. Copy the same files to every host."
            )
        if not self._checkpoint.weights:
            self._checkpoint, self._witness = theirs, f"the worker at {worker}"


@contextlib.contextmanager
def _errors_of(worker: Address) -> Iterator[None]:
    """Makes each error say which worker it is about."""
    peer = f"The worker at {worker}"
    try:
        with remote_errors(peer):
            try:
                yield
            except grpc.aio.AioRpcError as error:
                if error.code() != grpc.StatusCode.UNIMPLEMENTED:
                    raise
                raise InputError(f"{peer} is some other service. Check --workers.") from None
    except EvenerError as error:
        if str(error).startswith(peer):
            raise
        raise type(error)(f"{peer} refuses: {error}") from None
