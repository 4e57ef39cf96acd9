"""The Worker servicer: gRPC on the event loop, and one thread that loads and computes."""

import asyncio
import functools
import gc
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import AsyncExitStack, aclosing
from dataclasses import dataclass
from typing import Any

import structlog

from evener.checkpoint import open_checkpoint
from evener.checkpoint.draft import AUTO
from evener.checkpoint.fingerprint import file_stamps, fingerprint
from evener.checkpoint.locate import canonical
from evener.errors import (
    BusyError,
    DeniedError,
    DeviceError,
    EvenerError,
    InputError,
    NoRoomError,
    UnavailableError,
)
from evener.pipeline import mmproj, wire
from evener.pipeline.stage_spec import PROTOCOL_VERSION, StageSpec
from evener.pipeline.step import StepReport
from evener.rpc.address import Address
from evener.rpc.auth import OPEN, Credentials
from evener.rpc.convert import from_message, to_message
from evener.rpc.server import Context, Server
from evener.v1 import inventory_pb2, step_pb2, worker_pb2, worker_pb2_grpc
from worker_svc.backends.interface import OutOfMemoryError
from worker_svc.backends.progress import Progress
from worker_svc.compute_thread import ComputeThread
from worker_svc.hardware.devices import DeviceChoice, Gpu, Hardware, TorchDevice, open_hardware
from worker_svc.kept_experts import KeptExperts
from worker_svc.kv.disk_cache import DiskCache
from worker_svc.kv.hand_over import HandOver, delete_named_hand_overs
from worker_svc.kv.lasting_cache import lasting_cache
from worker_svc.links import Link, open_link, serve_local_feed
from worker_svc.loader import load_stage, no_room
from worker_svc.probe.hop import probe_hop
from worker_svc.probe.remembered import measure
from worker_svc.probe.speeds import ServedModel, Speeds, with_speeds
from worker_svc.step_loop import Outlets, StepLoop
from worker_svc.vision.convert import open_mmproj
from worker_svc.vision.process import EncoderProcess, EncoderSpec
from worker_svc.watchdog import HANG_S, Watchdog

log = structlog.get_logger()


def worker_server(
    address: Address,
    threads: int,
    allowed_models: Sequence[str] = (),
    device: DeviceChoice | None = None,
    credentials: Credentials = OPEN,
    burst_threads: int | None = None,
    hang_s: float = HANG_S,
) -> "WorkerServer":
    """With no `allowed_models`, the worker loads any model that it is asked for."""
    device = device or DeviceChoice()
    hardware = open_hardware(device, threads, burst_threads)
    watchdog = Watchdog(
        hang_s, lambda: hardware.uploader.sent_bytes if isinstance(hardware, Gpu) else 0
    )
    card = device.name if device.backend == "ggml" and device.name != "cpu" else ""
    servicer = _Servicer(
        hardware,
        watchdog,
        set(map(canonical, allowed_models)),
        credentials,
        card=card,
        encoder_threads=burst_threads or threads,
    )
    return WorkerServer(address, servicer, credentials)


class WorkerServer(Server):
    def __init__(self, address: Address, servicer: "_Servicer", credentials: Credentials) -> None:
        register = functools.partial(worker_pb2_grpc.add_WorkerServicer_to_server, servicer)
        super().__init__(address, "evener.v1.Worker", register, credentials)
        self._servicer, self.watchdog = servicer, servicer.watchdog

    async def __aenter__(self) -> Server:
        self._watching = asyncio.create_task(self.watchdog.run())
        await asyncio.to_thread(delete_named_hand_overs)
        return await super().__aenter__()

    async def __aexit__(self, *_: object) -> None:
        self._watching.cancel()
        await super().__aexit__()
        self._servicer.hand_over.close()

    async def drain(self) -> None:
        """Take no new stage, and work on until the gateway lets go of the one that is loaded."""
        await self.set_serving(False)
        await self._servicer.leave()


@dataclass
class _LoadedStage:
    """The stage that the worker holds, from the start of its loading."""

    pipeline_id: str
    call: asyncio.Task[Any]
    # What to tell the gateway, and then a task that has ended.
    events: asyncio.Queue[worker_pb2.StageEvent | asyncio.Future[Any]]
    steps: StepLoop | None = None
    encoder: EncoderProcess | None = None


class _Servicer:
    def __init__(
        self,
        hardware: Hardware,
        watchdog: Watchdog,
        allowed_models: set[str],
        credentials: Credentials,
        *,
        card: str,
        encoder_threads: int,
    ) -> None:
        """`card` is the --device by which a vision encoder can open the hardware too, if any."""
        self._hardware = hardware
        self._allowed_models = allowed_models
        self._card = card
        self._encoder_threads = encoder_threads
        self._credentials = credentials
        self.watchdog, self._compute = watchdog, ComputeThread(watchdog)
        self._measuring: asyncio.Future[Speeds] | None = None
        self._measured_on: ServedModel | None = None
        self._loaded: _LoadedStage | None = None
        self._is_leaving = False
        self._kept = KeptExperts(self._compute)
        self._backend = "torch" if isinstance(hardware, TorchDevice) else "ggml"
        self.hand_over = HandOver(self._backend, credentials)

    async def leave(self) -> None:
        self._is_leaving = True
        if (held := self._loaded) and held.steps:
            log.warning("stopping once the gateway lets go; a second signal stops at once")
            held.events.put_nowait(worker_pb2.StageEvent(leaving=worker_pb2.WorkerLeaving()))
            await asyncio.wait([held.call])

    async def Join(
        self, request: worker_pb2.JoinRequest, context: Context
    ) -> worker_pb2.JoinResponse:
        if request.protocol != PROTOCOL_VERSION:
            return worker_pb2.JoinResponse(protocol=PROTOCOL_VERSION)
        if request.keeps_stage:
            self._check_allowed(request.model)
            if self._loaded and self._loaded.steps:
                for file in self._loaded.steps.runner.files:
                    file.check_in_place()
                self._kept.expect_move()
        else:
            await self._become_free(request)
        ours = await asyncio.to_thread(fingerprint, request.model, fetch=True)
        return worker_pb2.JoinResponse(
            protocol=PROTOCOL_VERSION, checkpoint=to_message(ours, worker_pb2.Fingerprint)
        )

    async def _become_free(self, request: worker_pb2.JoinRequest) -> None:
        # A worker that was cut off may not have noticed that its gateway gave up the call.
        if (held := self._loaded) and held.pipeline_id == request.abandoned_pipeline_id:
            held.call.cancel()
            await asyncio.wait([held.call])
        self._check_free_for(request.model)
        # The gateway describes its workers in turn, so any wait for this one's device comes here.
        await self._compute.run(lambda: None)

    async def Describe(
        self, request: worker_pb2.DescribeRequest, context: Context
    ) -> worker_pb2.DescribeResponse:
        model = from_message(request, ServedModel) if request.model else None
        if model and model != self._measured_on and not self._loaded:
            self._check_free_for(request.model)
            # Unwatched, since it may wait long for another worker of this host to quantise.
            await asyncio.to_thread(open_checkpoint, request.model, model.quantize)
            self._measuring, self._measured_on = None, model
        speeds = await self._speeds()
        if not self._loaded:
            await self._compute.run(gc.collect)
        # Off the event loop, since it asks the driver, which may hang.
        inventory = with_speeds(await asyncio.to_thread(self._hardware.inventory), speeds)
        inventory = self._kept.with_own_ram(inventory)
        return worker_pb2.DescribeResponse(inventory=to_message(inventory, inventory_pb2.Inventory))

    async def ProbeHop(
        self, request: worker_pb2.ProbeHopRequest, context: Context
    ) -> worker_pb2.ProbeHopResponse:
        return await probe_hop(Address.parse(request.worker), self._credentials)

    async def Echo(
        self, request: worker_pb2.EchoRequest, context: Context
    ) -> worker_pb2.EchoResponse:
        return worker_pb2.EchoResponse()

    async def RunStage(
        self, request: worker_pb2.StageSpec, context: Context
    ) -> AsyncIterator[worker_pb2.StageEvent]:
        spec = from_message(request, StageSpec)
        self._check_free_for(spec.model)
        if spec.draft not in ("", AUTO):
            self._check_free_for(spec.draft)
        if spec.mmproj not in ("", mmproj.AUTO):
            self._check_free_for(spec.mmproj)
        call = asyncio.current_task()
        assert call
        self._loaded = loaded = _LoadedStage(spec.pipeline_id, call, asyncio.Queue())
        self._kept.begin_stage()
        try:
            async with (
                AsyncExitStack() as held,
                aclosing(self._hold(spec, loaded, held)) as events,
            ):
                async for event in events:
                    yield event
        except OutOfMemoryError as error:
            raise no_room(spec, error) from None
        finally:
            self._loaded = loaded.steps = None
            self._kept.end_stage()
            self._compute.run_later(gc.collect)  # gives back its memory, for the next plan

    def _check_allowed(self, model: str) -> None:
        if self._allowed_models and canonical(model) not in self._allowed_models:
            raise DeniedError(f"This worker may not load {model}. Add it with --allow-model.")

    def _check_free_for(self, model: str) -> None:
        self._check_allowed(model)
        if self.watchdog.fault:
            raise DeviceError(self.watchdog.fault)
        if self._is_leaving:
            raise UnavailableError("It is stopping.")
        if self._loaded:
            raise BusyError("This worker already holds a stage of another pipeline.")

    async def _hold(
        self, spec: StageSpec, loaded: _LoadedStage, held: AsyncExitStack
    ) -> AsyncGenerator[worker_pb2.StageEvent, None]:
        if not self._measuring:
            self._measured_on = ServedModel(spec.model, spec.quantize, spec.kv)
        link_gbps = (await self._speeds()).h2d_gbps
        stamps = await asyncio.to_thread(file_stamps, spec.model)
        disk = await self._open_disk_cache(spec, held)
        loop = asyncio.get_running_loop()
        events = loaded.events

        def tell(words: str) -> None:
            loop.call_soon_threadsafe(events.put_nowait, worker_pb2.StageEvent(progress=words))

        arguments = spec, self._hardware, link_gbps, disk, self._kept.stacks, Progress(tell)
        loading = asyncio.create_task(self._compute.run(load_stage, *arguments))
        loading.add_done_callback(events.put_nowait)
        held.callback(loading.cancel)
        while isinstance(event := await events.get(), worker_pb2.StageEvent):
            yield event
        runner = loading.result()
        if await asyncio.to_thread(file_stamps, spec.model) != stamps:  # the cache is the old one's
            raise UnavailableError(f"{spec.model} was replaced while it was being loaded.")
        if runner.model.is_last == bool(spec.next_worker):
            raise InputError("Every stage but the last needs a next worker.")
        log.info("stage loaded", layers=f"{spec.first_layer}-{spec.end_layer - 1}")
        if spec.mmproj:
            loaded.encoder = await self._start_encoder(spec, held)

        if runner.disk and runner.model.is_first:
            for stored in await self._compute.run(runner.disk.conversations):
                message = to_message(stored, worker_pb2.StoredConversation)
                yield worker_pb2.StageEvent(stored=message)

        link = await self._open_link(spec, held)

        def report(reports: Sequence[StepReport]) -> None:
            loop.call_soon_threadsafe(events.put_nowait, _reports_event(reports))

        def count_routing(counts: Sequence[float]) -> None:
            event = worker_pb2.StageEvent(routing=worker_pb2.RoutingCounts(counts=counts))
            loop.call_soon_threadsafe(events.put_nowait, event)

        outlets = Outlets(report, count_routing, link.send if link else None)
        steps = StepLoop(
            runner, spec.overtake_share, outlets, self._hardware.use_cores, self.watchdog
        )
        tasks = [asyncio.create_task(self._compute.run_unwatched(steps.run))]
        tasks += [asyncio.create_task(link.watch())] if link else []
        for task in tasks:
            task.add_done_callback(events.put_nowait)  # they end only by failing
        loaded.steps = steps
        try:
            yield worker_pb2.StageEvent(loaded=worker_pb2.StageLoaded())
            while isinstance(event := await events.get(), worker_pb2.StageEvent):
                yield event
            event.result()
        except DeviceError:
            raise
        except UnavailableError as error:
            yield worker_pb2.StageEvent(link_lost=str(error))
        finally:
            steps.stop()
            for task in tasks:
                if not task.cancel() and not task.cancelled():
                    task.exception()  # the first failure is the one to report
            log.info("stage released")

    async def _start_encoder(self, spec: StageSpec, held: AsyncExitStack) -> EncoderProcess:
        """If it cannot start, text is still served, and each image is told why it is not."""

        def find_spec() -> EncoderSpec:
            path = open_mmproj(spec.model, spec.mmproj)
            card = self._card if spec.encodes_on_card else ""
            log.info("starting the vision encoder", mmproj=str(path), device=card or "cpu")
            return EncoderSpec(path, spec.image_max_tokens, self._encoder_threads, card)

        encoder = EncoderProcess(find_spec)
        held.callback(encoder.close)
        try:
            await encoder.start()
        except EvenerError as error:
            log.warning("images cannot be read", reason=str(error))
        return encoder

    async def _open_disk_cache(self, spec: StageSpec, held: AsyncExitStack) -> DiskCache | None:
        if not spec.disk_cache_bytes:
            return None
        if not spec.keeps_on_disk:
            return await self.hand_over.open(spec)
        self.hand_over.close()
        # Unwatched, since it may read the whole model, or wait while another worker does.
        return await asyncio.to_thread(held.enter_context, lasting_cache(spec, self._backend))

    async def _open_link(self, spec: StageSpec, links: AsyncExitStack) -> Link | None:
        """To the next stage, or from the last one back to the first."""
        if not (to := spec.next_worker or (spec.first_layer and spec.first_worker)):
            return None
        link = await links.enter_async_context(
            open_link(Address.parse(to), spec, self._credentials)
        )
        if spec.next_worker or link.has_answered:
            return link
        log.warning("the first stage cannot be reached, so each token passes the gateway", at=to)
        return None

    async def Feed(
        self, frames: AsyncIterator[step_pb2.Frame], context: Context
    ) -> worker_pb2.FeedResponse:
        assembler = None
        async for frame in frames:
            # A frozen sender's call may outlast the stage, so it must not keep that in memory.
            assembler = assembler or wire.Assembler(self._step_loop(frame).runner.limits)
            if complete := assembler.add(frame):
                self._step_loop(frame).submit(*complete)
        return worker_pb2.FeedResponse()

    async def LocalFeed(
        self, request: worker_pb2.LocalFeedRequest, context: Context
    ) -> AsyncIterator[worker_pb2.LocalFeedOffer]:
        async with aclosing(serve_local_feed(self._step_loop)) as offers:
            async for offer in offers:
                yield offer

    async def ReadHandOver(
        self, request: worker_pb2.HandOverRequest, context: Context
    ) -> AsyncIterator[worker_pb2.FilePiece]:
        async for piece in self.hand_over.serve(request):
            yield piece

    async def LayOutImage(
        self, request: worker_pb2.ImageRequest, context: Context
    ) -> worker_pb2.ImageLayout:
        layout = await self._encoder(request).lay_out(request.data)
        return to_message(layout, worker_pb2.ImageLayout)

    async def EncodeImage(
        self, request: worker_pb2.ImageRequest, context: Context
    ) -> AsyncIterator[worker_pb2.EmbeddingsPiece]:
        encoder = self._encoder(request)
        if (await encoder.lay_out(request.data)).digest != request.digest:
            raise NoRoomError("The mmproj has changed since an image was read. Send it again.")
        data = (await encoder.encode(request.data)).data.cast("B")
        for start in range(0, len(data), wire.FRAME_BYTES):
            yield worker_pb2.EmbeddingsPiece(data=bytes(data[start : start + wire.FRAME_BYTES]))

    def _encoder(self, request: worker_pb2.ImageRequest) -> EncoderProcess:
        if (held := self._loaded) and held.pipeline_id == request.pipeline_id and held.encoder:
            return held.encoder
        raise UnavailableError(f"This worker holds no encoder of pipeline '{request.pipeline_id}'.")

    def _step_loop(self, frame: step_pb2.Frame) -> StepLoop:
        if (held := self._loaded) and held.pipeline_id == frame.pipeline_id and held.steps:
            return held.steps
        raise InputError(f"This worker holds no stage of pipeline '{frame.pipeline_id}'.")

    async def _speeds(self) -> Speeds:
        """Measured once for each model, and before any stage takes the compute thread."""
        self._measuring = self._measuring or asyncio.create_task(
            self._compute.run(measure, self._hardware, self._measured_on)
        )
        try:
            return await asyncio.shield(self._measuring)
        except (OutOfMemoryError, NoRoomError):
            self._measuring = None
            raise NoRoomError(
                "The device is too full to be timed. Stop what else uses it."
            ) from None
        except Exception:  # a fault of that model's, which the next call may not have
            self._measuring = self._measured_on = None
            raise


def _reports_event(reports: Sequence[StepReport]) -> worker_pb2.StageEvent:
    messages = [wire.report_message(report) for report in reports]
    return worker_pb2.StageEvent(reports=worker_pb2.StepReports(reports=messages))
