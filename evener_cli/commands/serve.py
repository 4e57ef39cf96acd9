"""`evener serve`: the planner, the workers and the gateway from one command."""

import asyncio
import contextlib
import dataclasses
import secrets
from asyncio.subprocess import Process
from collections.abc import Awaitable, Sequence
from typing import Annotated

import typer

from evener.errors import InputError
from evener.records import check_range
from evener.rpc.address import Address
from evener_cli import flags
from evener_cli.commands.local_workers import (
    allowing,
    check_cpu_workers,
    prepare_model,
    worker_arguments,
)
from evener_cli.flags import option
from evener_cli.flags.access import ClientFlags, ClusterFlags, Insecure
from evener_cli.flags.groups import environment, with_flag_groups
from evener_cli.flags.requests import RequestFlags
from evener_cli.flags.serving import ServingFlags, addresses
from evener_cli.processes.children import ChildFailedError, Children
from evener_cli.processes.lifetime import run_until_signalled
from evener_cli.processes.ray_workers import ray_workers
from worker_svc.watchdog import HANG_S

_ANY_PORT = "127.0.0.1:0"


@with_flag_groups
def serve(
    model: flags.Model,
    serving: ServingFlags,
    requests: RequestFlags,
    clients: ClientFlags,
    cluster: ClusterFlags,
    host: Annotated[str, option("host", "Where clients connect.", "HOST", "Service")] = "127.0.0.1",
    port: Annotated[int, option("port", "The REST port; 0 takes any.", "PORT", "Service")] = 8080,
    grpc_port: flags.GrpcPort = 0,
    cpu_workers: Annotated[
        int | None,
        option("cpu-workers", "Make N stages on the CPU, sharing its cores.", "N", "Service"),
    ] = None,
    threads: Annotated[
        int | None, option("threads", "The most CPU threads of each stage.", "N", "Service")
    ] = None,
    hang_s: flags.HangS = HANG_S,
    workers: Annotated[
        str | None, option("workers", "Use these running workers.", "HOST:PORT,...", "Service")
    ] = None,
    planner: Annotated[
        str | None, option("planner", "Use this running planner.", "HOST:PORT", "Service")
    ] = None,
    ray: Annotated[
        str | None,
        option("ray", "Have this Ray cluster run a worker for each card.", "ADDRESS", "Service"),
    ] = None,
    sample: Annotated[
        bool, option("sample", "Answer one prompt at the start, with its speeds.", None, "Service")
    ] = False,
    insecure: Insecure = False,
    log_level: flags.LogLevel = "warning",
) -> None:
    """Serve a model: start the planner, the workers and the gateway."""
    from rich.console import Console

    from evener_cli.output.progress_lines import ProgressLines
    from evener_cli.output.welcome import welcome
    from gateway.settings import servable_shape

    # Whatever can be refused is refused before anything is downloaded or started.
    rest = clients.listen_address(str(Address(host, port)), insecure)
    rest.listen().close()
    Address.parse(str(Address(host, grpc_port))).listen().close()
    if not (workers and planner):
        cluster.listen_address(_ANY_PORT, insecure)  # as each of its own services will
    serving.policy()
    requests.defaults()
    check_range("--threads", threads, 1, 512)
    check_range("--hang-s", hang_s, 0, 86_400)
    if workers and threads:
        raise InputError("--workers uses running workers. Give --threads to each of those.")
    options = serving.plan_options(use_all_devices=True)
    if workers and (ray or cpu_workers is not None):
        starter = "--ray" if ray else "--cpu-workers"
        raise InputError(f"--workers uses running workers and {starter} starts some. Pick one.")
    remote = addresses(workers) if workers else ()
    shape, _ = servable_shape(
        model, serving.quantize, options, serving.rope_scaling, serving.wanted_draft
    )
    if cpu_workers is not None:
        check_cpu_workers(cpu_workers, len(shape.layers))
    local = (
        [] if remote or ray else worker_arguments(cpu_workers, options, len(shape.layers), threads)
    )
    if local:
        prepare_model(model, serving.quantize)

    # Other users of this host can reach loopback too, so even children get a token.
    token = cluster.cluster_token or secrets.token_urlsafe()
    inside = environment(dataclasses.replace(cluster, cluster_token=token))
    to_all = [
        *allowing(model, serving.wanted_draft),
        f"--hang-s={hang_s}",
        "--exit-on-fault",
        *([f"--threads={threads}"] if threads else []),
    ]

    async def main(running: Sequence[Address], on_cards: bool) -> None:
        async with Children(log_level) as children:

            def start(service: str, *arguments: str) -> Awaitable[Process]:
                return children.start(
                    service, "--listen", _ANY_PORT, *arguments, environment=inside
                )

            own_planner = None if planner else await start("planner")
            own_workers = [await start("worker", *each, *to_all) for each in local]
            with ProgressLines(Console(), "Starting the services") as lines:
                lines.show()
                listening = [*running, *[await children.next_address(w) for w in own_workers]]
            gateway = await children.start(
                "gateway",
                *("--listen", str(rest), "--grpc-port", str(grpc_port)),
                *(
                    "--planner",
                    str(await children.next_address(own_planner) if own_planner else planner),
                ),
                *("--workers", ",".join(map(str, listening))),
                *(["--best-workers"] if on_cards else []),
                *(["--insecure"] if insecure else []),
                *("--", model),
                environment=inside | environment(serving, requests, clients),
            )
            bound = await children.next_address(gateway), await children.next_address(gateway)
            await asyncio.gather(children.watch(), welcome(*bound, clients.credentials(), sample))

    with contextlib.ExitStack() as stack:
        on_cards = any("cpu" not in each for each in local)
        if ray:
            worker_flags = *to_all, "--log-level", log_level
            devices = stack.enter_context(ray_workers(ray, cpu_workers, worker_flags, inside))
            remote, on_cards = tuple(devices), "cpu" not in devices.values()
        try:
            run_until_signalled(main(remote, on_cards))
        except ChildFailedError:
            raise typer.Exit(1) from None
