"""The Worker service answers gRPC on the event loop, while one thread loads and computes."""

import asyncio
import functools
import gc
from collections.abc import AsyncIterator, Sequence
from contextlib import aclosing

import structlog

from evener.checkpoint import open_checkpoint
from evener.checkpoint.draft import AUTO
from evener.checkpoint.fingerprint import fingerprint
from evener.checkpoint.locate import canonical
from evener.errors import (
    BusyError,
    DeniedError,
    DeviceError,
    InputError,
    NoRoomError,
    UnavailableError,
)
from evener.pipeline import mmproj, wire
from evener.pipeline.stage_spec import PROTOCOL_VERSION, StageSpec
from evener.rpc.address import Address
from evener.rpc.auth import OPEN, Credentials
from evener.rpc.convert import from_message, to_message
from evener.rpc.server import Context, Server
from evener.v1 import inventory_pb2, step_pb2, worker_pb2, worker_pb2_grpc
from worker_svc.backends.interface import OutOfMemoryError
from worker_svc.backends.progress import Progress
from worker_svc.compute_thread import ComputeThread
from worker_svc.hardware.devices import DeviceChoice, Gpu, TorchDevice, open_hardware
from worker_svc.held_stage import HeldStage, WorkerParts
from worker_svc.kept_experts import KeptExperts
from worker_svc.kv.disk_cache import DiskCache
from worker_svc.kv.hand_over import HandOver, delete_named_hand_overs
from worker_svc.links import serve_local_feed
from worker_svc.loader import load_stage, no_room
from worker_svc.model_runner import ModelRunner
from worker_svc.probe.hop import probe_hop
from worker_svc.probe.remembered import measure
from worker_svc.probe.speeds import ServedModel, Speeds, with_speeds
from worker_svc.step_loop import StepLoop
from worker_svc.vision.process import EncoderProcess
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
    """Open the device and return a worker's server, which is not yet started.

    With no `allowed_models`, it loads any model it is asked for. `burst_threads` replaces `threads`
    in a step that is alone in the pipeline. A device counts as hung after at least `hang_s` without
    progress, and 0 turns that check off.
    """
    device = device or DeviceChoice()
    hardware = open_hardware(device, threads, burst_threads)
    watchdog = Watchdog(
        hang_s, lambda: hardware.uploader.sent_bytes if isinstance(hardware, Gpu) else 0
    )
    backend = "torch" if isinstance(hardware, TorchDevice) else "ggml"
    parts = WorkerParts(
        hardware=hardware,
        watchdog=watchdog,
        compute=ComputeThread(watchdog),
        credentials=credentials,
        hand_over=HandOver(backend, credentials),
        backend=backend,
        encoder_card=device.name if device.backend == "ggml" and device.name != "cpu" else "",
        encoder_threads=burst_threads or threads,
    )
    servicer = _Servicer(parts, set(map(canonical, allowed_models)))
    return WorkerServer(address, servicer, credentials)


class WorkerServer(Server):
    def __init__(self, address: Address, servicer: "_Servicer", credentials: Credentials) -> None:
        register = functools.partial(worker_pb2_grpc.add_WorkerServicer_to_server, servicer)
        super().__init__(address, "evener.v1.Worker", register, credentials)
        self._servicer = servicer
        self.watchdog = servicer.parts.watchdog

    async def __aenter__(self) -> Server:
        """Start the watchdog, delete an earlier release's temporary files, and start serving."""
        self._watching = asyncio.create_task(self.watchdog.run())
        await asyncio.to_thread(delete_named_hand_overs)
        return await super().__aenter__()

    async def __aexit__(self, *_: object) -> None:
        """Stop the watchdog and the server, and discard the temporary store of conversations."""
        self._watching.cancel()
        await super().__aexit__()
        self._servicer.parts.hand_over.close()

    async def drain(self) -> None:
        """Take no new stage, and work on until the gateway lets go of the one that is loaded."""
        await self.set_serving(False)
        await self._servicer.leave()


class _Servicer:
    def __init__(self, parts: WorkerParts, allowed_models: set[str]) -> None:
        self.parts = parts
        self._hardware = parts.hardware
        self._compute = parts.compute
        self._allowed_models = allowed_models  # empty allows any
        self._measuring: asyncio.Future[Speeds] | None = None  # the device's timing, even once done
        self._measured_on: ServedModel | None = None  # None times a random model
        self._loaded: HeldStage | None = None  # set as soon as it starts to load
        self._is_leaving = False  # the worker is shutting down, and takes no new stage
        self._kept = KeptExperts(self._compute)

    async def leave(self) -> None:
        """Refuse new stages. If one is running, tell its gateway, and wait for its release."""
        self._is_leaving = True
        if (held := self._loaded) and held.steps:
            log.warning("stopping once the gateway lets go; a second signal stops at once")
            held.tell(worker_pb2.StageEvent(leaving=worker_pb2.WorkerLeaving()))
            await asyncio.wait([held.call])

    async def Join(
        self, request: worker_pb2.JoinRequest, context: Context
    ) -> worker_pb2.JoinResponse:
        """Tell a gateway this worker's protocol version, and the fingerprint of its checkpoint.

        The worker first becomes free for that gateway, unless the request keeps its stage for a
        move of the split.
        """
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
        """Drop any stage that this gateway has abandoned, and wait until the device is idle.

        Raise if the worker cannot take a new stage of the requested model.
        """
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
        """Return this worker's inventory. An idle one first times its device on a new model."""
        model = from_message(request, ServedModel) if request.model else None
        if model and model != self._measured_on and not self._loaded:
            self._check_free_for(request.model)
            # The watchdog stays out of this, since it may wait for another worker to quantise.
            await asyncio.to_thread(open_checkpoint, request.model, model.quantize)
            self._measuring = None
            self._measured_on = model
        speeds = await self._speeds()
        if not self._loaded:
            await self._compute.run(gc.collect)
        # This runs off the event loop, since it asks the driver, which may hang.
        inventory = with_speeds(await asyncio.to_thread(self._hardware.inventory), speeds)
        inventory = self._kept.with_own_ram(inventory)
        return worker_pb2.DescribeResponse(inventory=to_message(inventory, inventory_pb2.Inventory))

    async def ProbeHop(
        self, request: worker_pb2.ProbeHopRequest, context: Context
    ) -> worker_pb2.ProbeHopResponse:
        """Measure the bandwidth and round-trip time from this worker to the one in the request."""
        return await probe_hop(Address.parse(request.worker), self.parts.credentials)

    async def Echo(
        self, request: worker_pb2.EchoRequest, context: Context
    ) -> worker_pb2.EchoResponse:
        """Discard the request's bytes and answer at once, so that a caller can time the network."""
        return worker_pb2.EchoResponse()

    async def RunStage(
        self, request: worker_pb2.StageSpec, context: Context
    ) -> AsyncIterator[worker_pb2.StageEvent]:
        """Load a stage, and stream its events for as long as the gateway keeps the call open."""
        spec = from_message(request, StageSpec)
        self._check_free_for(spec.model)
        if spec.draft not in ("", AUTO):
            self._check_free_for(spec.draft)
        if spec.mmproj not in ("", mmproj.AUTO):
            self._check_free_for(spec.mmproj)
        call = asyncio.current_task()
        assert call
        self._loaded = held = HeldStage(spec, self.parts, call)
        self._kept.begin_stage()
        try:
            if not self._measuring:
                self._measured_on = ServedModel(spec.model, spec.quantize, spec.kv)
            link_gbps = (await self._speeds()).h2d_gbps

            def load(disk: DiskCache | None, progress: Progress) -> ModelRunner:
                kept = self._kept.stacks
                return load_stage(spec, self._hardware, link_gbps, disk, kept, progress)

            async with aclosing(held.run(load)) as events:
                async for event in events:
                    yield event
        except OutOfMemoryError as error:
            raise no_room(spec, error) from None
        finally:
            self._loaded = held.steps = None
            self._kept.end_stage()
            self._compute.run_later(gc.collect)  # gives back its memory, for the next plan

    def _check_allowed(self, model: str) -> None:
        if self._allowed_models and canonical(model) not in self._allowed_models:
            raise DeniedError(f"This worker may not load {model}. Add it with --allow-model.")

    def _check_free_for(self, model: str) -> None:
        """Raise unless this worker can take a stage of `model`.

        The model must be allowed, the device healthy, and the worker neither stopping nor holding a
        stage.
        """
        self._check_allowed(model)
        if fault := self.parts.watchdog.fault:
            raise DeviceError(fault)
        if self._is_leaving:
            raise UnavailableError("It is stopping.")
        if self._loaded:
            raise BusyError("This worker already holds a stage of another pipeline.")

    async def Feed(
        self, frames: AsyncIterator[step_pb2.Frame], context: Context
    ) -> worker_pb2.FeedResponse:
        """Assemble steps from the frames that the gateway or a stage streams, and queue them."""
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
        """Offer a worker on this host a Unix socket, and take steps on it while the call lasts."""
        async with aclosing(serve_local_feed(self._step_loop)) as offers:
            async for offer in offers:
                yield offer

    async def ReadHandOver(
        self, request: worker_pb2.HandOverRequest, context: Context
    ) -> AsyncIterator[worker_pb2.FilePiece]:
        """Stream some layers' stored KV caches to the worker that gets them in a new split."""
        async for piece in self.parts.hand_over.serve(request):
            yield piece

    async def LayOutImage(
        self, request: worker_pb2.ImageRequest, context: Context
    ) -> worker_pb2.ImageLayout:
        """Return the token grids and framing text that stand for an image in a prompt."""
        layout = await self._encoder(request).lay_out(request.data)
        return to_message(layout, worker_pb2.ImageLayout)

    async def EncodeImage(
        self, request: worker_pb2.ImageRequest, context: Context
    ) -> AsyncIterator[worker_pb2.EmbeddingsPiece]:
        """Stream an image's f32 embeddings, if the encoder is still the one that laid it out."""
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
        """Return the device's speeds, and time it first if no measurement has been started.

        Concurrent callers share one measurement. One that fails is forgotten, so the next call
        retries.
        """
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
