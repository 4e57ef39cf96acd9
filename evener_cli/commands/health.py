"""`evener health` checks a service for process supervisors, which have no gRPC client."""

import asyncio
from typing import Annotated

import typer

from evener.errors import NotFoundError, UnavailableError
from evener.rpc.address import Address
from evener.rpc.auth import Credentials
from evener_cli.flags.access import ClusterFlags
from evener_cli.flags.groups import with_flag_groups

_TIMEOUT_S = 5


@with_flag_groups
def health(
    address: Annotated[str, typer.Argument(help="The service's gRPC address, as HOST:PORT.")],
    cluster: ClusterFlags,
) -> None:
    """Exit with 0 if the planner, worker or gateway at an address can serve."""
    print(asyncio.run(_check(Address.parse(address), cluster.credentials())))


async def _check(address: Address, credentials: Credentials) -> str:
    """Find which service listens at the address, and say that it is ready. Raise if it is not."""
    from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
    from grpc_health.v1.health_pb2_grpc import HealthStub

    from evener.rpc.client import connect, remote_errors

    async with connect(address, credentials) as channel:
        for service in ("worker", "planner", "gateway"):
            request = HealthCheckRequest(service=f"evener.v1.{service.title()}")
            try:
                with remote_errors(str(address)):
                    reply = await HealthStub(channel).Check(request, timeout=_TIMEOUT_S)
            except NotFoundError:
                continue
            if reply.status != HealthCheckResponse.SERVING:
                raise UnavailableError(f"The {service} at {address} is not ready.")
            return f"The {service} at {address} is ready."
    raise NotFoundError(f"What listens at {address} is not one of Evener's services.")
