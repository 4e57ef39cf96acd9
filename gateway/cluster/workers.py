"""Track which workers are present. An absent one is called again and again, until it answers."""

import asyncio
import contextlib
from collections.abc import Callable, Iterable, Iterator

import grpc
import structlog

from evener.checkpoint.fingerprint import Fingerprint
from evener.checkpoint.locate import canonical
from evener.errors import DeviceError, EvenerError, InputError, UnavailableError
from evener.pipeline.stage_spec import PROTOCOL_VERSION
from evener.planning.inventory import Inventory
from evener.rpc.address import Address
from evener.rpc.client import connect, remote_errors
from evener.rpc.convert import from_message
from evener.v1 import worker_pb2, worker_pb2_grpc
from gateway.cluster.state_machine import is_transient
from gateway.settings import Settings

_DESCRIBE_TIMEOUT_S = 900  # a worker may first have to quantise the model

log = structlog.get_logger()


class WorkerRegistry:
    def __init__(self, settings: Settings, checkpoint: Fingerprint) -> None:
        """`checkpoint` is the fingerprint of the model's files, which every worker must match."""
        self.present: dict[Address, Inventory] = {}  # each as it was while it held no stage
        self.absent: dict[Address, EvenerError] = {}  # and why, once that is known
        self.losses: dict[Address, EvenerError] = {}  # the cause of each one's latest loss
        self._explained: set[Address] = set()  # those that have not been back since that loss
        self._settings = settings
        self._checkpoint = checkpoint  # which every worker must hold
        self._checkpoint_owner = "the gateway"  # or the first worker, if the gateway has no weights
        self._calling: dict[Address, asyncio.Task[None]] = {}
        self._pipeline_ids: dict[Address, str] = {}  # the last that each was given a stage of
        self._backing_off: set[Address] = set()
        self._changed = asyncio.Event()
        self._is_starting = True  # meanwhile, an error that will last is raised, and not logged
        # Workers time their devices in turn, since those on one host would disturb each other.
        self._describing = asyncio.Lock()

    async def wait_for_all(self) -> None:
        """Wait for every worker. Raise an error that will last, such as a different checkpoint."""

        def lasting_errors() -> list[EvenerError]:
            return [error for error in self.absent.values() if not is_transient(error)]

        for worker in self._settings.workers:
            if worker not in self._backing_off:
                self._call(worker)
        await self.wait_until(
            lambda: len(self.present) == len(self._settings.workers) or lasting_errors()
        )
        if lasting_errors():
            raise lasting_errors()[0]
        self._is_starting = False

    async def recheck_workers(self) -> None:
        """Call the workers that were present again, and give them `rejoin_s` to answer."""
        expected = set(self.present)
        for worker in expected:
            self._call(worker)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._settings.rejoin_s):
                await self.wait_until(lambda: expected <= self.present.keys())
        async with self._describing:  # those that have answered may still be timing their devices
            for worker in expected - self.present.keys():
                silent = UnavailableError(f"The worker at {worker} does not answer.")
                self.absent.setdefault(worker, silent)

    async def check_model(self, workers: Iterable[Address]) -> None:
        """Raise unless each worker could load the served model again. Their stages stay loaded."""
        model = canonical(self._settings.model)
        request = worker_pb2.JoinRequest(protocol=PROTOCOL_VERSION, model=model, keeps_stage=True)
        for worker in workers:
            async with connect(worker, self._settings.cluster) as channel:
                with _errors_of(worker):
                    self._verify(worker, await worker_pb2_grpc.WorkerStub(channel).Join(request))

    async def wait_until(self, condition: Callable[[], object]) -> None:
        """Wait until `condition` is true. It is tested again after each try to reach a worker."""
        while not condition():
            self._changed.clear()
            await self._changed.wait()

    def note_loading(self, workers: Iterable[Address], pipeline_id: str) -> None:
        """Note the workers' pipeline, so that the next call to each tells it to drop that stage."""
        self._pipeline_ids |= dict.fromkeys(workers, pipeline_id)

    def note_loss(self, worker: Address, cause: EvenerError) -> None:
        """Record why a worker was lost, so that later failures to reach it do not hide that."""
        self.losses[worker] = type(cause)(str(cause))  # without the traceback, and all it holds
        self._explained.add(worker)

    def back_off(self, worker: Address, seconds: float, error: EvenerError) -> None:
        """Count a worker as absent because of `error`, and call it again only after `seconds`."""
        self._call(worker, after_s=seconds)
        self.absent[worker] = error

    def shorten_backoffs(self) -> None:
        """Restart the wait of each worker that is left out for failed loads, at its shortest."""
        for worker in list(self._backing_off):
            self._call(worker, after_s=self._settings.intervals.backoff_s[0])
        self._backing_off.clear()

    async def close(self) -> None:
        for task in self._calling.values():
            task.cancel()
        await asyncio.gather(*self._calling.values(), return_exceptions=True)

    def _call(self, worker: Address, after_s: float = 0) -> None:
        """Count a worker as not present, and call it in the background until it answers.

        The first call comes after `after_s` seconds, during which the worker counts as backing off.
        """
        self.present.pop(worker, None)
        if after_s:
            self._backing_off.add(worker)
        if earlier := self._calling.get(worker):
            earlier.cancel()
        self._calling[worker] = asyncio.create_task(self._keep_calling(worker, after_s))

    async def _keep_calling(self, worker: Address, pause_s: float) -> None:
        """After `pause_s`, call a worker until it has joined, and record why each try failed."""
        await asyncio.sleep(pause_s)
        self._backing_off.discard(worker)
        while True:
            try:
                self.present[worker] = await self._join(worker)
            except EvenerError as error:
                # gRPC words one outage in many ways, so only a new kind of error is logged.
                is_news = type(error) is not type(self.absent.get(worker))
                if is_news and (is_transient(error) or not self._is_starting):
                    log.warning("waiting for a worker", reason=str(error))
                self.absent[worker] = error
                is_new_loss = not (self._is_starting or worker in self._explained)
                if is_new_loss or isinstance(error, DeviceError):
                    self.note_loss(worker, error)
                intervals = self._settings.intervals
                pause_s = (
                    intervals.worker_retry_s
                    if is_transient(error)
                    else intervals.refused_worker_retry_s
                )
            else:
                self.absent.pop(worker, None)
                self._explained.discard(worker)
                return
            finally:
                self._changed.set()
            await asyncio.sleep(pause_s)

    async def _join(self, worker: Address) -> Inventory:
        """Check a worker's version and checkpoint, and return its inventory."""
        request = worker_pb2.JoinRequest(
            protocol=PROTOCOL_VERSION,
            model=canonical(self._settings.model),
            abandoned_pipeline_id=self._pipeline_ids.get(worker),
        )
        served = worker_pb2.DescribeRequest(
            model=request.model, quantize=self._settings.quantize, kv=self._settings.options.kv
        )
        async with connect(worker, self._settings.cluster) as channel:
            stub = worker_pb2_grpc.WorkerStub(channel)
            with _errors_of(worker):
                joined = await stub.Join(request)  # no deadline, as it may download the model
                self._verify(worker, joined)
                async with self._describing:
                    described = stub.Describe(served, timeout=_DESCRIBE_TIMEOUT_S)
                    await self._take_turn(described)
                return from_message((await described).inventory, Inventory)

    async def _take_turn(self, call: grpc.aio.Call) -> None:
        """Wait for a worker's `Describe` call to end, for at most `turn_s` seconds.

        Workers time their devices one at a time, so a silent one would hold up all the others.
        """
        has_ended = asyncio.Event()
        call.add_done_callback(lambda _: has_ended.set())
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(has_ended.wait(), self._settings.intervals.turn_s)

    def _verify(self, worker: Address, joined: worker_pb2.JoinResponse) -> None:
        """Raise unless the worker has this gateway's protocol, and the same checkpoint as all.

        If the gateway holds no weights, the first worker's fingerprint becomes the one to match.
        """
        if joined.protocol != PROTOCOL_VERSION:
            raise InputError(
                f"The worker at {worker} speaks protocol {joined.protocol}, and this gateway "
                f"speaks {PROTOCOL_VERSION}. Install the same version of Evener on both."
            )
        theirs = from_message(joined.checkpoint, Fingerprint)
        if difference := theirs.difference(self._checkpoint):
            raise InputError(
                f"The worker at {worker} holds another {self._settings.model} than "
                f"{self._checkpoint_owner}: it has {difference}. Copy the same files to every host."
            )
        if not self._checkpoint.weights:
            self._checkpoint = theirs
            self._checkpoint_owner = f"the worker at {worker}"


@contextlib.contextmanager
def _errors_of(worker: Address) -> Iterator[None]:
    """Make each error that is raised inside say which worker it is about."""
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
