"""`evener gateway` runs a gateway over workers that were started separately."""

import gc
import sys
from typing import TYPE_CHECKING, Annotated

import typer

from evener.rpc.address import Address
from evener_cli import flags
from evener_cli.flags import option
from evener_cli.flags.access import ClientFlags, ClusterFlags, Insecure
from evener_cli.flags.groups import with_flag_groups
from evener_cli.flags.requests import RequestFlags
from evener_cli.flags.serving import ServingFlags, addresses
from evener_cli.processes.lifetime import announce, drain_on_sigterm, run_until_signalled

if TYPE_CHECKING:
    from gateway.settings import Settings

AllWorkers = Annotated[
    bool,
    typer.Option(
        "--all-workers/--best-workers",
        envvar="EVENER_ALL_WORKERS",
        help="Give every worker a stage, or let the planner leave slow ones out.",
        rich_help_panel="Planning",
    ),
]


@with_flag_groups
def gateway(
    model: flags.Model,
    serving: ServingFlags,
    requests: RequestFlags,
    clients: ClientFlags,
    cluster: ClusterFlags,
    workers: Annotated[str, option("workers", "The workers to use.", "HOST:PORT,...", "Service")],
    planner: Annotated[
        str, option("planner", "The planner to ask.", "HOST:PORT", "Service")
    ] = "127.0.0.1:50050",
    listen: flags.Listen = "127.0.0.1:8080",
    grpc_port: flags.GrpcPort = 0,
    all_workers: AllWorkers = True,
    insecure: Insecure = False,
    log_level: flags.LogLevel = "info",
) -> None:
    """Run the gateway alone. --listen is its REST address."""
    from evener.logs import configure_logs
    from gateway.server import open_gateway

    rest = clients.listen_address(listen, insecure)
    grpc = Address.parse(str(Address(rest.host, grpc_port)))
    services = Address.parse(planner), addresses(workers)
    settings = gateway_settings(model, *services, serving, requests, clients, cluster, all_workers)

    async def main() -> None:
        async with open_gateway(settings, rest, grpc) as opened:
            gc.freeze()  # a collection stalls every stream, and need not walk the libraries
            announce("gateway (REST)", opened.rest)
            announce("gateway (gRPC)", opened.grpc)
            await drain_on_sigterm(opened.running, opened.drain)

    sys.set_int_max_str_digits(640)  # a number's time grows with the square of its digits
    configure_logs("gateway", log_level, sees_text=True)
    run_until_signalled(main())


def gateway_settings(
    model: str,
    planner: Address,
    workers: tuple[Address, ...],
    serving: ServingFlags,
    requests: RequestFlags,
    clients: ClientFlags,
    cluster: ClusterFlags,
    all_workers: bool,
) -> "Settings":
    """Gather the flags into the gateway's settings.

    With `all_workers` every worker gets a stage. Without it the planner may leave slow ones out.
    """
    from gateway.settings import Settings

    return Settings(
        model,
        planner,
        workers,
        serving.quantize,
        serving.plan_options(all_workers),
        serving.policy(),
        clients=clients.credentials(),
        cluster=cluster.credentials(),
        disk_cache_gib=serving.disk_cache_gib,
        rebalances=serving.rebalance == "auto",
        rope_scaling=serving.rope_scaling,
        draft=serving.wanted_draft,
        vision=serving.vision,
        drain_s=serving.drain_s,
        rejoin_s=serving.rejoin_s,
        aliases=requests.aliases(),
        log_prompts=requests.log_prompts and requests.log_prompts.expanduser(),
        defaults=requests.defaults(),
    )
