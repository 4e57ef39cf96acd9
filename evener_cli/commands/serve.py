"""`evener serve` starts the planner, the workers and the gateway from one command."""

import asyncio
import contextlib
import dataclasses
import secrets
from asyncio.subprocess import Process
from collections.abc import Awaitable, Sequence
from pathlib import Path
from typing import Annotated

import typer

from evener.errors import InputError
from evener.records import check_range
from evener.rpc.address import Address
from evener_cli import flags
from evener_cli.commands.local_workers import (
    ANY_PORT,
    any_on_a_card,
    checked_shape,
    common_arguments,
    prepare_model,
    worker_arguments,
)
from evener_cli.flags import option
from evener_cli.flags.access import ClientFlags, ClusterFlags, Insecure
from evener_cli.flags.config_file import MODELS
from evener_cli.flags.groups import environment, with_flag_groups
from evener_cli.flags.models import ModelFlags, listed_models
from evener_cli.flags.requests import RequestFlags
from evener_cli.flags.serving import ServingFlags, addresses
from evener_cli.processes.children import ChildFailedError, Children
from evener_cli.processes.lifetime import run_until_signalled
from evener_cli.processes.ray_workers import ray_workers
from worker_svc.watchdog import HANG_S

_NEVER = -1  # as llama-server writes it


@with_flag_groups
def serve(
    ctx: typer.Context,
    model: flags.Model = "",
    *,
    serving: ServingFlags,
    requests: RequestFlags,
    clients: ClientFlags,
    cluster: ClusterFlags,
    host: Annotated[str, option("host", "Where clients connect.", "HOST", "Service")] = "127.0.0.1",
    port: Annotated[int, option("port", "The REST port; 0 takes any.", "PORT", "Service")] = 8080,
    grpc_port: flags.GrpcPort = 0,
    models_dir: Annotated[
        Path | None,
        option("models-dir", "Serve each model in this folder, in turn.", "DIR", "Service"),
    ] = None,
    sleep_idle_seconds: Annotated[
        int,
        option("sleep-idle-seconds", "Unload after so long without a request.", "S", "Service"),
    ] = _NEVER,
    cpu_workers: Annotated[
        int | None,
        option("cpu-workers", "Make N stages on the CPU, sharing its cores.", "N", "Service"),
    ] = None,
    threads: Annotated[
        int | None, option("threads", "The most CPU threads of each stage.", "N", "Service")
    ] = None,
    ram: flags.Ram = None,
    hang_s: flags.HangS = HANG_S,
    fast_paths: flags.FastPaths = "auto",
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
    """Serve a model, or several in turn: start the planner, the workers and the gateway."""
    from rich.console import Console

    from evener_cli.output.progress_lines import ProgressLines
    from evener_cli.output.welcome import welcome

    # Whatever can be refused is refused before anything is downloaded or started.
    rest = clients.listen_address(str(Address(host, port)), insecure)
    rest.listen().close()
    Address.parse(str(Address(host, grpc_port))).listen().close()
    if not (workers and planner):
        cluster.listen_address(ANY_PORT, insecure)  # as each of its own services will
    if workers and ray:
        raise InputError("--workers uses running workers and --ray starts some. Pick one.")
    remote = addresses(workers) if workers else ()
    # Other users of this host can reach loopback too, so even children get a token.
    token = cluster.cluster_token or secrets.token_urlsafe()
    cluster = dataclasses.replace(cluster, cluster_token=token)
    given = ModelFlags(model, serving, requests, cpu_workers, threads, hang_s, fast_paths, ram)
    has_list = bool(models_dir or ctx.meta.get(MODELS))
    if not (model or has_list):
        raise InputError("Give a MODEL, or --models-dir, or a --config file with `models:`.")

    if has_list or sleep_idle_seconds != _NEVER:
        from evener_cli.commands.router import ServerFlags, serve_in_turn

        if ray:
            raise InputError("--ray serves one model, which never sleeps. Use --workers instead.")
        sleep_after_s = None if sleep_idle_seconds == _NEVER else sleep_idle_seconds
        check_range("--sleep-idle-seconds", sleep_after_s, 1, 2**31)
        server = ServerFlags(
            rest=rest,
            grpc=Address(rest.host, grpc_port),
            clients=clients,
            cluster=cluster,
            planner=Address.parse(planner) if planner else None,
            workers=remote,
            sleep_after_s=sleep_after_s,
            sample=sample,
            log_level=log_level,
        )
        serve_in_turn(listed_models(ctx, given, models_dir), bool(model), server)
        return

    shape = checked_shape(given, has_workers=bool(remote))
    layers = len(shape.layers)
    options = serving.plan_options(use_all_devices=True)
    local = [] if remote or ray else worker_arguments(cpu_workers, options, layers, threads)
    if any_on_a_card(local):
        from evener_cli.flags.missing_kernels import missing_kernel_notes  # slow to import

        for note in missing_kernel_notes(model, shape):
            typer.echo(note, err=True)
    if local:
        prepare_model(model, serving.quantize)
    cluster_env = environment(cluster)
    common_worker_args = common_arguments(given)

    async def main(running: Sequence[Address], on_cards: bool) -> None:
        """Start the services as child processes, and watch them until the gateway ends.

        `running` lists workers that are up already. With `on_cards` the workers are on GPUs, and
        the planner may leave slow ones out.
        """
        async with Children(log_level) as children:

            def start(service: str, *arguments: str) -> Awaitable[Process]:
                return children.start(
                    service, "--listen", ANY_PORT, *arguments, environment=cluster_env
                )

            own_planner = None if planner else await start("planner")
            own_workers = [await start("worker", *each, *common_worker_args) for each in local]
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
                environment=cluster_env | environment(serving, requests, clients),
            )
            bound = await children.next_address(gateway), await children.next_address(gateway)
            await asyncio.gather(children.watch(), welcome(*bound, clients.credentials(), sample))

    with contextlib.ExitStack() as stack:
        on_cards = any_on_a_card(local)
        if ray:
            worker_flags = *common_worker_args, "--log-level", log_level
            with ProgressLines(Console(), "Starting Ray's workers"):
                devices = stack.enter_context(
                    ray_workers(ray, cpu_workers, worker_flags, cluster_env)
                )
            remote = tuple(devices)
            on_cards = "cpu" not in devices.values()
        try:
            run_until_signalled(main(remote, on_cards))
        except ChildFailedError:
            raise typer.Exit(1) from None
