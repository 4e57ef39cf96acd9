"""Carry conversations across a move of the split, when there is no lasting disk cache.

Each worker stores its layers in a file that has no name. Before it loads its next stage, it fetches
that stage's layers from the other workers of its host.
"""

import asyncio
import shutil
from collections.abc import AsyncIterator

import structlog

from evener.checkpoint.disk_cache import cache_dir
from evener.checkpoint.fingerprint import file_stamps
from evener.errors import EvenerError
from evener.pipeline.stage_spec import StageSpec
from evener.pipeline.wire import FRAME_BYTES
from evener.rpc.address import Address
from evener.rpc.auth import Credentials
from evener.rpc.client import connect, remote_errors
from evener.v1 import worker_pb2, worker_pb2_grpc
from worker_svc.kv.disk_cache import DiskCache, Owner, layer_of
from worker_svc.kv.files import UnnamedFiles

log = structlog.get_logger()


class HandOver:
    """A hand-over outlives a worker's stages, and holds the conversations of one gateway's run."""

    def __init__(self, backend: str, credentials: Credentials) -> None:
        """Set up the unnamed files in which conversations' KV outlasts a change of the split."""
        self._backend = backend
        self._credentials = credentials
        self._run_id = ""
        self._files = UnnamedFiles(cache_dir())

    async def open(self, spec: StageSpec) -> DiskCache:
        """Return a temporary disk cache for a stage, with what the host's other workers stored.

        The files of the stage's layers are fetched from them, so conversations survive a move of
        the split. Files from another run of the gateway are discarded first.
        """
        if spec.run_id != self._run_id:
            self.close()
            self._run_id = spec.run_id
        await asyncio.gather(*(self._fetch(spec, worker) for worker in spec.neighbours))
        identity = repr((await asyncio.to_thread(file_stamps, spec.model), self._backend))
        owner = Owner(identity, spec.model, spec.run_id)
        return DiskCache(self._files, owner, spec.disk_cache_bytes)

    def close(self) -> None:
        self._files.close()

    async def serve(
        self, request: worker_pb2.HandOverRequest
    ) -> AsyncIterator[worker_pb2.FilePiece]:
        """Stream another worker the stored files of the layers that it asks for, in pieces.

        Manifests and token ids belong to no layer, and are always sent. A request from another run
        of the gateway gets nothing.
        """
        for name in self._files.names() if request.run_id == self._run_id else ():
            layer = layer_of(name)
            is_wanted = layer is None or request.first_layer <= layer < request.end_layer
            if is_wanted and (data := await asyncio.to_thread(self._files.read, name)) is not None:
                for start in range(0, len(data), FRAME_BYTES):
                    piece = data[start : start + FRAME_BYTES].tobytes()
                    is_last = start + len(piece) == len(data)
                    yield worker_pb2.FilePiece(name=name, data=piece, is_last=is_last)

    async def _fetch(self, spec: StageSpec, worker: str) -> None:
        """Copy this stage's stored KV caches from the worker at the address `worker`.

        A failure is only logged, since what cannot be fetched is prefilled again.
        """
        # A draft layer follows the model's last one.
        end_layer = spec.end_layer if spec.next_worker else spec.end_layer + 1
        request = worker_pb2.HandOverRequest(
            run_id=spec.run_id, first_layer=spec.first_layer, end_layer=end_layer
        )
        pieces: list[bytes] = []
        try:
            async with connect(Address.parse(worker), self._credentials) as channel:
                with remote_errors(f"The worker at {worker}"):
                    async for piece in worker_pb2_grpc.WorkerStub(channel).ReadHandOver(request):
                        pieces.append(piece.data)
                        if piece.is_last:
                            if not self._files.has(piece.name):
                                await asyncio.to_thread(self._files.write, piece.name, pieces)
                            pieces = []
        except (EvenerError, OSError) as error:
            log.info("a neighbour's conversations cannot be fetched", reason=str(error))


def delete_named_hand_overs() -> None:
    """Delete the conversations that an earlier release left in folders if it was killed."""
    for folder in cache_dir().glob("conversations/temporary-*"):
        shutil.rmtree(folder, ignore_errors=True)
