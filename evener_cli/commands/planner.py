"""`evener planner` runs the planner as a gRPC service of its own."""

from evener_cli import flags
from evener_cli.flags.access import ClusterFlags, Insecure
from evener_cli.flags.groups import with_flag_groups
from evener_cli.processes.lifetime import run_until_signalled, serve_grpc


@with_flag_groups
def planner(
    cluster: ClusterFlags,
    listen: flags.Listen = "127.0.0.1:50050",
    insecure: Insecure = False,
    log_level: flags.LogLevel = "info",
) -> None:
    """Run the planner alone."""
    address = cluster.listen_address(listen, insecure)

    from evener.logs import configure_logs
    from planner_svc.service import planner_server

    async def main() -> None:
        await serve_grpc("planner", planner_server(address, cluster.credentials()))

    configure_logs("planner", log_level)
    run_until_signalled(main())
