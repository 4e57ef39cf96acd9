"""A worker reaches its encoder's process through this handle.

Image decoders and libmtmd read clients' bytes, and end their process on some failures. So they
have one to themselves, which is started again if it ends. It also leaves the stage's thread, and
its stream on a card, free to decode meanwhile.
"""

import asyncio
import multiprocessing
import subprocess
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from evener.errors import EvenerError, InputError, NoRoomError, UnavailableError
from evener.pipeline.images import Embeddings, ImageLayout

_MAX_CALL_S = 1800  # the largest image takes minutes on a few cores


@dataclass(frozen=True)
class EncoderSpec:
    mmproj: Path
    max_tokens: int
    threads: int
    card: str = ""  # as a worker's --device names it; empty for the CPU


class EncoderProcess:
    """Calls run in turn. One whose caller leaves still runs to its end, unless this is closed."""

    def __init__(self, find_spec: Callable[[], EncoderSpec]) -> None:
        """`find_spec` may take long, as it may fetch or make the mmproj."""
        self._find_spec = find_spec
        self._process: subprocess.Popen[bytes] | None = None
        self._connection: Connection | None = None
        self._turn = asyncio.Lock()  # so that waiting calls take no threads
        self._in_use = threading.Lock()
        self._is_closed = False

    async def start(self) -> None:
        await self._in_turn(self._connected)

    async def lay_out(self, data: bytes) -> ImageLayout:
        """Return the token grids and framing text that stand for this image file in a prompt."""
        failure = InputError("An image is damaged: decoding it ended the decoder's process.")
        layout: ImageLayout = await self._in_turn(lambda: self._call("lay_out", data, failure))
        return layout

    async def encode(self, data: bytes) -> Embeddings:
        """Return the embeddings of the image file `data`, from the encoder's process."""
        failure = NoRoomError(
            "The vision encoder ended on an image, most likely for want of memory. The worker's "
            "log has its last words. Lower --image-max-tokens."
        )
        embeddings: Embeddings = await self._in_turn(lambda: self._call("encode", data, failure))
        return embeddings

    def close(self) -> None:
        self._is_closed = True
        self._kill()

    async def _in_turn(self, work: Callable[[], Any]) -> Any:
        """Run `work` in a thread once earlier calls have ended, and return its result.

        A cancelled caller releases `_turn` while its thread runs on, so the thread also holds
        `_in_use`.
        """

        def alone() -> Any:
            with self._in_use:
                return work()

        async with self._turn:
            return await asyncio.to_thread(alone)

    def _call(self, method: str, data: bytes, if_ended: EvenerError) -> Any:
        """Call a method of the encoder on an image file. Raise `if_ended` if its process dies."""
        return self._exchange(self._connected(), (method, data), if_ended)

    def _connected(self) -> Connection:
        """Return the connection to the encoder's process, which is started if it is not running."""
        if self._connection and self._process and self._process.poll() is None:
            return self._connection
        try:
            self._connection = self._start_process(self._find_spec())
        except EvenerError as error:
            self._kill()
            if self._is_closed:
                raise
            raise NoRoomError(f"The vision encoder cannot start. {error}") from None
        return self._connection

    def _start_process(self, spec: EncoderSpec) -> Connection:
        """Start the encoder's process, and return a connection once it has loaded the mmproj."""
        ours, theirs = multiprocessing.Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "worker_svc.vision.child", str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=sys.__stderr__,
                pass_fds=[theirs.fileno()],
                process_group=0,  # Ctrl-C is for the worker, which may yet finish its requests
            )
        self._exchange(ours, spec, NoRoomError("The worker's log says why."))
        return ours

    def _exchange(self, connection: Connection, message: object, if_ended: EvenerError) -> Any:
        """Send a message and return its answer. Raise `if_ended` if the process dies or hangs."""
        try:
            if self._is_closed:
                raise EOFError
            connection.send(message)
            if not connection.poll(_MAX_CALL_S):
                raise EOFError
            answer = connection.recv()
        except (EOFError, OSError):
            self._kill()
            if self._is_closed:
                raise UnavailableError("The worker has given up its stage.") from None
            raise if_ended from None
        if isinstance(answer, EvenerError):
            raise answer
        return answer

    def _kill(self) -> None:
        if self._process:
            self._process.kill()
            self._process.wait()  # so that its memory is free for the next plan
