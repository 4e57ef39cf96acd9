"""Carry steps from one worker's compute thread to another worker.

Between hosts that is the Feed call. On one host it is a Unix socket that lives as long as a
LocalFeed call, which still does the authenticating, the keepalive and the reporting of errors.
There is then no event loop on either side, and activations are not copied into messages.
"""

import asyncio
import contextlib
import hmac
import secrets
import socket
import struct
import threading
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Coroutine, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, NoReturn

from evener.errors import EvenerError, InputError, UnavailableError
from evener.pipeline import wire
from evener.pipeline.stage_spec import StageSpec
from evener.pipeline.step import Step
from evener.pipeline.step_sender import Outbox, StepSender
from evener.rpc.address import Address
from evener.rpc.auth import Credentials
from evener.rpc.client import connect, remote_errors
from evener.rpc.transport import MAX_MESSAGE_BYTES
from evener.v1 import step_pb2, worker_pb2, worker_pb2_grpc
from worker_svc.step_loop import Send, StepLoop

_LENGTHS = struct.Struct("<II")  # of a frame, and of the activations that follow it
_PART_BYTES = 4 * 2**20  # a decode step waits a few milliseconds for one
_SECRET_BYTES = 32
_SECRET_TIMEOUT_S = 5


class Link(NamedTuple):
    send: Send  # for any thread
    watch: Callable[[], Coroutine[None, None, NoReturn]]  # raises once steps no longer arrive
    has_answered: bool  # if not, it tries again at the first step


@contextlib.asynccontextmanager
async def open_link(to: Address, spec: StageSpec, credentials: Credentials) -> AsyncIterator[Link]:
    """Connect to a worker over the Unix socket that it offers, or else by its Feed call."""
    peer = f"The worker at {to}"
    offer = None
    async with connect(to, credentials) as channel:
        call = worker_pb2_grpc.WorkerStub(channel).LocalFeed(worker_pb2.LocalFeedRequest())

        async def watch() -> NoReturn:
            with remote_errors(peer):
                await call.read()
            raise UnavailableError(f"{peer} stopped taking steps.")

        with contextlib.suppress(EvenerError), remote_errors(peer):
            offer = await call.read()
        with _unix_socket() as local:
            if offer and not local.connect_ex(offer.address):
                local.sendall(offer.secret)
                with contextlib.closing(_LocalSender(local, spec)) as local_sender:
                    yield Link(local_sender.send, watch, has_answered=True)
                return
    sender = StepSender(to, spec.pipeline_id, spec.slots, credentials)
    loop = asyncio.get_running_loop()

    def send(step: Step, x: wire.Activations | None) -> None:
        loop.call_soon_threadsafe(sender.send, step, x)

    yield Link(send, sender.run, has_answered=bool(offer))


async def serve_local_feed(
    step_loop: Callable[[step_pb2.Frame], StepLoop],
) -> AsyncGenerator[worker_pb2.LocalFeedOffer, None]:
    """Yield a Unix socket's address and secret, and then take steps from whoever connects with it.

    `step_loop` returns the loop that should run a frame's step. The generator ends when the sender
    disconnects.
    """
    offer = worker_pb2.LocalFeedOffer(
        address=b"\0evener-" + secrets.token_hex().encode(),
        secret=secrets.token_bytes(_SECRET_BYTES),
    )
    with _unix_socket() as listener:
        listener.bind(offer.address)
        listener.listen()
        yield offer
        thread = ThreadPoolExecutor(1, "feed")
        connection = _Connection(listener, offer.secret)
        try:
            await asyncio.wrap_future(thread.submit(connection.read_steps, step_loop))
        finally:
            connection.interrupt()
            thread.shutdown(wait=False)


class _LocalSender:
    """A small step is written at once, and a large one by a thread while the stage computes on."""

    def __init__(self, local: socket.socket, spec: StageSpec) -> None:
        """Prepare to send steps to the next stage on this host, over the socket `local`."""
        self._socket = local
        self._outbox = Outbox(spec.pipeline_id, spec.slots, _PART_BYTES)
        self._thread = ThreadPoolExecutor(1, "hand-off")
        self._lock = threading.Lock()
        self._is_writing = False
        self._is_closed = False

    def send(self, step: Step, x: wire.Activations | None) -> None:
        """Queue a step and its activations `x`, and write them unless a write is under way.

        A large step is written by the sender's own thread, so that the caller can compute on.
        """
        with self._lock:
            if self._is_closed:  # a stage may finish one more step as it stops
                return
            self._outbox.add(step, x)
            if self._is_writing:
                return
            self._is_writing = True
            if x is not None and x.nbytes > _PART_BYTES:
                self._thread.submit(self._write_all)
                return
        self._write_all()

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
        self._thread.shutdown(wait=False)

    def _write_all(self) -> None:
        """Write the queued steps to the socket, a frame and its activations at a time."""
        with contextlib.suppress(OSError):  # the call has ended, and `watch` reports why
            while part := self._next_part():
                frame = part.frame.SerializeToString()
                self._socket.sendall(_LENGTHS.pack(len(frame), len(part.data)) + frame)
                if part.data:
                    self._socket.sendall(part.data)

    def _next_part(self) -> wire.Part | None:
        """Take the next frame to write. If none is left, end the write and return None."""
        with self._lock:
            self._is_writing = bool(self._outbox)
            return self._outbox.pop() if self._is_writing else None


class _Connection:
    def __init__(self, listener: socket.socket, secret: bytes) -> None:
        """Prepare to accept the previous stage on `listener`. It must present `secret`."""
        self._listener = listener
        self._secret = secret
        self._socket = listener
        self._assembler: wire.Assembler | None = None

    def interrupt(self) -> None:
        """Shut the socket down, to wake the thread that is blocked in `read_steps`."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def read_steps(self, step_loop: Callable[[step_pb2.Frame], StepLoop]) -> None:
        """Accept one sender, and submit its steps until it disconnects.

        `step_loop` returns the loop that should run a frame's step.
        """
        with contextlib.suppress(EOFError, OSError), self._accept():
            while True:
                # This is a call of its own, so that an idle connection keeps no stage in memory.
                self._read_part(step_loop)

    def _accept(self) -> socket.socket:
        """Wait for a caller that has the secret, since every user of the host sees the address."""
        while True:
            caller, _ = self._listener.accept()
            caller.settimeout(_SECRET_TIMEOUT_S)
            with contextlib.suppress(OSError):
                if hmac.compare_digest(caller.recv(_SECRET_BYTES), self._secret):
                    caller.settimeout(None)
                    self._socket = caller
                    return caller
            caller.close()

    def _read_part(self, step_loop: Callable[[step_pb2.Frame], StepLoop]) -> None:
        """Read one frame and its activations, and submit the step if that frame completes it.

        `step_loop` returns the loop that should run a frame's step.
        """
        frame_bytes, data_bytes = _LENGTHS.unpack(self._read(_LENGTHS.size))
        if frame_bytes > MAX_MESSAGE_BYTES:
            raise InputError(
                f"A frame has {frame_bytes:,} bytes, and may have {MAX_MESSAGE_BYTES:,}."
            )
        frame = step_pb2.Frame.FromString(self._read(frame_bytes))
        if not self._assembler:
            self._assembler = wire.Assembler(step_loop(frame).runner.limits, _PART_BYTES)
        if complete := self._assembler.add_part(frame, data_bytes, self._read_into):
            step_loop(frame).submit(*complete)

    def _read(self, nbytes: int) -> bytes:
        data = bytearray(nbytes)
        self._read_into(memoryview(data))
        return bytes(data)

    def _read_into(self, target: memoryview) -> None:
        while target:
            if not (count := self._socket.recv_into(target, 0, socket.MSG_WAITALL)):
                raise EOFError
            target = target[count:]


@contextlib.contextmanager
def _unix_socket() -> Iterator[socket.socket]:
    """Open a socket and shut it down at the end, since closing would not wake a blocked thread."""
    with socket.socket(socket.AF_UNIX) as opened:
        try:
            yield opened
        finally:
            with contextlib.suppress(OSError):
                opened.shutdown(socket.SHUT_RDWR)
