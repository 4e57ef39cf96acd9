"""Time the hop from this worker to another."""

import asyncio
import statistics
import time

from evener.pipeline.wire import FRAME_BYTES
from evener.rpc.address import Address
from evener.rpc.auth import Credentials
from evener.rpc.client import connect, remote_errors
from evener.v1 import worker_pb2, worker_pb2_grpc

_ROUND_TRIPS = 9
_FRAMES_IN_FLIGHT = 4
_MIN_BURSTS = 3
_SENDING_S = 0.15
_TIMEOUT_S = 10


async def probe_hop(address: Address, credentials: Credentials) -> worker_pb2.ProbeHopResponse:
    """Measure the bandwidth and the round-trip time to another worker, by calling its `Echo`."""
    async with connect(address, credentials) as channel:
        stub = worker_pb2_grpc.WorkerStub(channel)

        async def seconds_for(count: int, data: bytes) -> float:
            request = worker_pb2.EchoRequest(data=data)
            start_s = time.perf_counter()
            await asyncio.gather(*(stub.Echo(request, timeout=_TIMEOUT_S) for _ in range(count)))
            return time.perf_counter() - start_s

        with remote_errors(f"The worker at {address}"):
            trips = [await seconds_for(1, b"") for _ in range(_ROUND_TRIPS)]
            bursts: list[float] = []
            while len(bursts) < _MIN_BURSTS or sum(bursts) < _SENDING_S:
                bursts.append(await seconds_for(_FRAMES_IN_FLIGHT, bytes(FRAME_BYTES)))
    # Medians leave out connecting and the transport's slow start.
    gbps = _FRAMES_IN_FLIGHT * FRAME_BYTES / statistics.median(bursts) / 1e9
    return worker_pb2.ProbeHopResponse(
        gbps=float(f"{gbps:.2g}"), round_trip_ms=float(f"{1e3 * statistics.median(trips):.2g}")
    )
