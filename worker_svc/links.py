"""Carries steps from one worker's compute thread to another worker.

Between hosts that is the Feed call. On one host it is a Unix socket that lives as long as a
LocalFeed call, which still does the authenticating, the keepalive and the reporting of errors.
A step then costs one write, with no event loop on either side and no framing of its activations.
"""

import asyncio
import contextlib
import hmac
import secrets
import socket
import struct
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Coroutine, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple, NoReturn

import numpy as np

from evener.errors import EvenerError, InputError, UnavailableError
from evener.pipeline import wire
from evener.pipeline.stage_spec import StageSpec
from evener.pipeline.step import Step
from evener.pipeline.step_sender import StepSender
from evener.rpc.address import Address
from evener.rpc.auth import Credentials
from evener.rpc.client import connect, remote_errors
from evener.rpc.transport import MAX_MESSAGE_BYTES
from evener.v1 import step_pb2, worker_pb2, worker_pb2_grpc
from worker_svc.step_loop import Send, StepLoop

_LENGTH = struct.Struct("<I")
_SECRET_BYTES = 32
_SECRET_TIMEOUT_S = 5


class Link(NamedTuple):
    send: Send  # for any thread
    watch: Callable[[], Coroutine[None, None, NoReturn]]  # raises once steps no longer arrive
    has_answered: bool  # if not, it tries again at the first step


@contextlib.asynccontextmanager
async def open_link(to: Address, spec: StageSpec, credentials: Credentials) -> AsyncIterator[Link]:
    peer, offer = f"The worker at {to}", None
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
                yield Link(partial(_write, local, spec.pipeline_id), watch, has_answered=True)
                return
    sender = StepSender(to, spec.pipeline_id, spec.slots, credentials)
    loop = asyncio.get_running_loop()
    yield Link(
        lambda step, x: loop.call_soon_threadsafe(sender.send, step, x), sender.run, bool(offer)
    )


async def serve_local_feed(
    step_loop: Callable[[step_pb2.Frame], StepLoop],
) -> AsyncGenerator[worker_pb2.LocalFeedOffer, None]:
    """Offers a socket, and then takes steps from whoever connects with the secret."""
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


class _Connection:
    def __init__(self, listener: socket.socket, secret: bytes) -> None:
        self._listener, self._secret = listener, secret
        self._socket = listener

    def interrupt(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def read_steps(self, step_loop: Callable[[step_pb2.Frame], StepLoop]) -> None:
        with contextlib.suppress(EOFError, OSError), self._accept():
            while True:
                # In a call of its own, so that an idle connection keeps no stage in memory.
                self._read_step(step_loop)

    def _accept(self) -> socket.socket:
        """Every user of the host can see the socket's address."""
        while True:
            caller, _ = self._listener.accept()
            caller.settimeout(_SECRET_TIMEOUT_S)
            with contextlib.suppress(OSError):
                if hmac.compare_digest(caller.recv(_SECRET_BYTES), self._secret):
                    caller.settimeout(None)
                    self._socket = caller
                    return caller
            caller.close()

    def _read_step(self, step_loop: Callable[[step_pb2.Frame], StepLoop]) -> None:
        (length,) = _LENGTH.unpack(self._read(_LENGTH.size))
        if length > MAX_MESSAGE_BYTES:
            raise InputError(f"A frame has {length:,} bytes, and may have {MAX_MESSAGE_BYTES:,}.")
        frame = step_pb2.Frame.FromString(self._read(length).tobytes())
        with wire.refusing(frame):
            step, nbytes = wire.parse_head(frame, step_loop(frame).runner.limits)
            x = wire.activations(step, self._read(nbytes))
        step_loop(frame).submit(step, x)

    def _read(self, nbytes: int) -> memoryview:
        rest = data = np.empty(nbytes, np.uint8).data
        while rest:
            if not (count := self._socket.recv_into(rest, 0, socket.MSG_WAITALL)):
                raise EOFError
            rest = rest[count:]
        return data


def _write(local: socket.socket, pipeline_id: str, step: Step, x: wire.Activations | None) -> None:
    head = wire.head(pipeline_id, step, x).SerializeToString()
    with contextlib.suppress(OSError):  # the call has ended, and `watch` reports why
        local.sendall(_LENGTH.pack(len(head)) + head)
        if x is not None:
            local.sendall(x.data.cast("B"))


@contextlib.contextmanager
def _unix_socket() -> Iterator[socket.socket]:
    """Closing alone would not wake a thread that is blocked on it."""
    with socket.socket(socket.AF_UNIX) as opened:
        try:
            yield opened
        finally:
            with contextlib.suppress(OSError):
                opened.shutdown(socket.SHUT_RDWR)
