"""Send steps to a worker over one gRPC stream."""

import asyncio
from collections import deque
from typing import NoReturn

import grpc

from evener.errors import UnavailableError
from evener.pipeline.step import Step
from evener.pipeline.step_queue import StepQueue
from evener.pipeline.wire import FRAME_BYTES, Activations, Part, parts
from evener.rpc.address import Address
from evener.rpc.auth import OPEN, Credentials
from evener.rpc.client import connect, remote_errors
from evener.v1 import step_pb2, worker_pb2_grpc


class Outbox:
    """Steps wait here for a connection. An urgent one leaves between the parts of a larger one."""

    def __init__(self, pipeline_id: str, slots: int, part_bytes: int) -> None:
        """Start an empty queue of steps to send, whose activations go in parts of `part_bytes`."""
        self._pipeline_id = pipeline_id
        self._part_bytes = part_bytes
        self._queue = StepQueue[tuple[Step, deque[Part]]](slots)

    def __len__(self) -> int:
        return len(self._queue)

    def add(self, step: Step, x: Activations | None) -> None:
        """Queue a step. Its activations are not copied, and must not change until they are sent."""
        self._queue.add(step, (step, deque(parts(self._pipeline_id, step, x, self._part_bytes))))

    def pop(self) -> Part:
        """Take the next frame to send, of the most urgent step that waits for no earlier one."""
        heads = self._queue.heads()
        step, unsent = heads[min(heads)]
        if len(unsent) == 1:
            self._queue.remove(step)
        return unsent.popleft()


class StepSender:
    """A sender streams steps to one worker."""

    def __init__(
        self, address: Address, pipeline_id: str, slots: int, credentials: Credentials = OPEN
    ) -> None:
        self._address = address
        self._credentials = credentials
        self._outbox = Outbox(pipeline_id, slots, FRAME_BYTES)
        self._has_work = asyncio.Event()

    def send(self, step: Step, x: Activations | None = None) -> None:
        """Queue a step and its activations `x`, which must not change until they are sent."""
        self._outbox.add(step, x)
        self._has_work.set()

    async def run(self) -> NoReturn:
        """Send steps until cancelled. Raises when the worker refuses one or cannot be reached."""
        await self._has_work.wait()  # the worker may still be loading until then
        peer = f"The worker at {self._address}"
        async with connect(self._address, self._credentials) as channel:
            call = worker_pb2_grpc.WorkerStub(channel).Feed()
            writing = asyncio.create_task(self._write(call))
            try:
                with remote_errors(peer):
                    await call
            finally:
                writing.cancel()
        raise UnavailableError(f"{peer} stopped taking steps.")

    async def _write(self, call: "grpc.aio.StreamUnaryCall[step_pb2.Frame, object]") -> None:
        """Write queued frames to the gRPC stream, most urgent first, until the call ends."""
        try:
            while True:
                await self._has_work.wait()
                frame = self._outbox.pop().joined()
                if not self._outbox:
                    self._has_work.clear()
                await call.write(frame)
        except (grpc.aio.AioRpcError, asyncio.InvalidStateError):
            return  # the call has ended, and `run` reports why
