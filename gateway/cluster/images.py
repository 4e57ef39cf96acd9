"""The gateway calls the vision encoder, which runs beside one of the stages, from here."""

import asyncio
import contextlib
import hashlib
import secrets
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

import numpy as np
from cachetools import LRUCache

from evener.errors import EvenerError, InputError, NoRoomError, UnavailableError
from evener.pipeline.images import Embeddings, ImageLayout, PromptImage, image_tokens
from evener.planning.model_shape import ModelShape
from evener.rpc.address import Address
from evener.rpc.auth import Credentials
from evener.rpc.client import connect, remote_errors
from evener.rpc.convert import from_message
from evener.v1 import worker_pb2, worker_pb2_grpc

Result = TypeVar("Result")
Call = Callable[[worker_pb2_grpc.WorkerStub, worker_pb2.ImageRequest], Awaitable[Result]]

MAX_CACHED_EMBEDDING_BYTES = 256 * 2**20
_MAX_CACHED_LAYOUTS = 4096
_MAX_KEPT_FAILURES = 4096
_RETRY_S = 0.25  # between calls to a worker that may have been lost, until the supervisor knows


class EncoderStartError(UnavailableError):
    """The encoder's process cannot start, though its worker is there."""


class EncodingError(UnavailableError):
    """The encoder gave no embeddings for the image that has this digest."""

    def __init__(self, message: str, digest: bytes) -> None:
        """`digest` identifies the image that the vision encoder failed on."""
        super().__init__(message)
        self.digest = digest


class ImageEncoder:
    """This client has a worker lay out and encode images, and caches the results.

    It outlives pipelines, and a call waits through a recovery or a move.
    How soon an answer comes shows whether the image was seen before, so salts share nothing.
    """

    def __init__(self, shape: ModelShape, credentials: Credentials, is_turned_off: bool) -> None:
        """`is_turned_off` is whether --no-mmproj was given, which only changes an error's words."""
        self._shape = shape
        self._credentials = credentials
        self._is_turned_off = is_turned_off
        self._worker: tuple[Address, str] | None = None  # with its pipeline's id
        self._why_no_worker = ""  # empty while one is to be expected
        self._changed = asyncio.Event()
        self.epoch = 0  # an image that was prepared in an earlier one must be prepared again
        self._layouts = LRUCache[bytes, ImageLayout](_MAX_CACHED_LAYOUTS)
        self._embeddings = LRUCache[bytes, Embeddings](
            MAX_CACHED_EMBEDDING_BYTES, getsizeof=lambda values: values.nbytes
        )
        self._failures = LRUCache[bytes, str](_MAX_KEPT_FAILURES)  # messages, by the image's key

    @property
    def is_available(self) -> bool:
        return self._shape.encoder is not None

    def check_available(self) -> None:
        if self.is_available:
            return
        if self._is_turned_off:
            raise InputError("The server reads no images, as it was started with --no-mmproj.")
        raise InputError(
            f"{self._shape.name} is served without a vision encoder, so it reads no images. If the "
            "model has one, put its mmproj GGUF beside it, or serve with --mmproj FILE."
        )

    def check_encodable(self, image: PromptImage) -> None:
        """Raise if the last try to encode this image on this pipeline failed."""
        if message := self._failures.get(image.key):
            raise EncodingError(message, image.digest)

    def attach(self, worker: Address, pipeline_id: str) -> None:
        """Use the encoder beside this worker's stage from now on."""
        self._worker = worker, pipeline_id
        self._why_no_worker = ""
        self._failures.clear()  # a new plan may give the encoder more memory
        self._changed.set()

    def detach(self, failure: str = "") -> None:
        """Stop using the worker. Calls then wait for `attach`, or raise `failure` if given."""
        self._worker = None
        self._why_no_worker = failure
        self._changed.set()

    async def prepare(
        self, data: bytes, salt: str | None, tokenize: Callable[[str], Sequence[int]]
    ) -> PromptImage:
        """Have a worker decode the image file `data`, and return the image with its prompt tokens.

        Cached work is shared only under the same `salt`, and never under None. `tokenize` is for
        the text that the model puts around an image.
        """
        self.check_available()
        salt_digest = secrets.token_bytes() if salt is None else _sha256(salt.encode())
        file_key = salt_digest + await asyncio.to_thread(_sha256, data)
        if not (layout := self._layouts.get(file_key)):
            try:
                layout = self._layouts[file_key] = await self._call(_lay_out, data)
            except NoRoomError as error:
                raise EncoderStartError(str(error)) from None
        tokens = image_tokens(layout.parts, layout.digest, tokenize)
        return PromptImage(layout.digest, data, tokens, salt_digest)

    async def embeddings(self, image: PromptImage) -> Embeddings:
        """Return an image's embeddings, or raise `EncodingError`."""
        if (values := self._embeddings.get(image.key)) is not None:
            return values
        try:
            data = await self._call(_encode, image.data, image.digest)
        except UnavailableError:
            raise  # no worker is to be expected
        except EvenerError as error:
            await self._record_failure(image, str(error))
            raise EncodingError(str(error), image.digest) from None
        self._failures.pop(image.key, None)
        values = np.frombuffer(data, np.float32).reshape(image.embedding_count, self._shape.hidden)
        if values.nbytes <= MAX_CACHED_EMBEDDING_BYTES:
            self._embeddings[image.key] = values
        return values

    async def _record_failure(self, image: PromptImage, message: str) -> None:
        """Remember `message` as the reason that this image cannot be encoded.

        If the encoder no longer starts or now has another mmproj, the image is not to blame. A new
        `epoch` then has every image prepared again, which shows what can still be read.
        """
        with contextlib.suppress(NoRoomError, InputError):
            if (await self._call(_lay_out, image.data)).digest == image.digest:
                self._failures[image.key] = message
                return
        self._layouts.clear()
        self.epoch += 1

    async def _call(self, call: Call[Result], data: bytes, digest: bytes = b"") -> Result:
        """Run `call` on the encoder's worker, and repeat it while that worker cannot be reached.

        `data` is the image's file. To encode it, `digest` is the one that laying it out gave.
        """
        while True:
            address, pipeline_id = await self._attached()
            request = worker_pb2.ImageRequest(pipeline_id=pipeline_id, data=data, digest=digest)
            try:
                async with connect(address, self._credentials) as channel:
                    with remote_errors(f"The worker at {address}"):
                        return await call(worker_pb2_grpc.WorkerStub(channel), request)
            except UnavailableError:
                await asyncio.sleep(_RETRY_S)

    async def _attached(self) -> tuple[Address, str]:
        """Wait until a worker has the encoder, and return its address and its pipeline's id."""
        while not self._worker:
            if self._why_no_worker:
                raise UnavailableError(self._why_no_worker)
            self._changed.clear()
            await self._changed.wait()
        return self._worker


async def _lay_out(
    worker: worker_pb2_grpc.WorkerStub, request: worker_pb2.ImageRequest
) -> ImageLayout:
    """Ask a worker for an image's digest, and the grids of tokens and the text that it takes."""
    return from_message(await worker.LayOutImage(request), ImageLayout)


async def _encode(worker: worker_pb2_grpc.WorkerStub, request: worker_pb2.ImageRequest) -> bytes:
    """Ask a worker for an image's embeddings, and return them as the bytes of float32 values."""
    return b"".join([piece.data async for piece in worker.EncodeImage(request)])


def _sha256(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()
