"""`evener serve`: the planner, the workers and the gateway from one command."""

import asyncio
import contextlib
import dataclasses
import secrets
from asyncio.subprocess import Process
from collections.abc import Awaitable, Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from evener.errors import InputError
from evener.planning.plan import PlanOptions, check_split
from evener.rpc.address import Address
from evener_cli import flags
from evener_cli.flags import option
from evener_cli.flags.access import ClientFlags, ClusterFlags, Insecure
from evener_cli.flags.groups import environment, with_flag_groups
from evener_cli.flags.serving import ServingFlags, addresses
from evener_cli.processes.children import ChildFailedError, Children
from evener_cli.processes.lifetime import run_until_signalled
from evener_cli.processes.ray_workers import ray_workers

if TYPE_CHECKING:
    from evener.checkpoint.formats import Quantize

_ANY_PORT = "127.0.0.1:0"
_MAX_CPU_WORKERS = 32


@with_flag_groups
def serve(
    model: flags.Model,
    serving: ServingFlags,
    clients: ClientFlags,
    cluster: ClusterFlags,
    host: Annotated[str, option("host", "Where clients connect.", "HOST", "Service")] = "127.0.0.1",
    port: Annotated[int, option("port", "The REST port; 0 takes any.", "PORT", "Service")] = 8080,
    grpc_port: flags.GrpcPort = 0,
    cpu_workers: Annotated[
        int | None,
        option("cpu-workers", "Make N stages on the CPU, sharing its cores.", "N", "Service"),
    ] = None,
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
    from evener.checkpoint.locate import canonical
    from evener_cli.output.welcome import welcome
    from gateway.settings import servable_shape

    # Whatever can be refused is refused before anything is downloaded or started.
    rest = clients.listen_address(str(Address(host, port)), insecure)
    rest.listen().close()
    Address.parse(str(Address(host, grpc_port))).listen().close()
    if not (workers and planner):
        cluster.listen_address(_ANY_PORT, insecure)  # as each of its own services will
    serving.policy()
    options = serving.plan_options(use_all_devices=True)
    if workers and (ray or cpu_workers is not None):
        starter = "--ray" if ray else "--cpu-workers"
        raise InputError(f"--workers uses running workers and {starter} starts some. Pick one.")
    remote = addresses(workers) if workers else ()
    shape, _ = servable_shape(model, serving.quantize, options, serving.rope_scaling)
    if cpu_workers is not None:
        _check_cpu_workers(cpu_workers, len(shape.layers))
    local = [] if remote or ray else _local_workers(cpu_workers, options, len(shape.layers))
    if local:
        _prepare(model, serving.quantize)

    # Other users of this host can reach loopback too, so even children get a token.
    token = cluster.cluster_token or secrets.token_urlsafe()
    inside = environment(dataclasses.replace(cluster, cluster_token=token))
    own_model = f"--allow-model={canonical(model)}"

    async def main(running: Sequence[Address], on_cards: bool) -> None:
        async with Children(log_level) as children:

            def start(service: str, *arguments: str) -> Awaitable[Process]:
                return children.start(
                    service, "--listen", _ANY_PORT, *arguments, environment=inside
                )

            own_planner = None if planner else await start("planner")
            own_workers = [await start("worker", own_model, *each) for each in local]
            listening = [*running, *[await children.next_address(each) for each in own_workers]]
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
                environment=inside | environment(serving, clients),
            )
            bound = await children.next_address(gateway), await children.next_address(gateway)
            await asyncio.gather(children.watch(), welcome(*bound, clients.credentials(), sample))

    with contextlib.ExitStack() as stack:
        on_cards = any("cpu" not in each for each in local)
        if ray:
            worker_flags = own_model, "--log-level", log_level
            devices = stack.enter_context(ray_workers(ray, cpu_workers, worker_flags, inside))
            remote, on_cards = tuple(devices), "cpu" not in devices.values()
        try:
            run_until_signalled(main(remote, on_cards))
        except ChildFailedError:
            raise typer.Exit(1) from None


def _local_workers(count: int | None, options: PlanOptions, layers: int) -> list[Sequence[str]]:
    """The arguments of each worker to start."""
    from worker_svc.probe.host import usable_cores

    wants_cpu = count is not None or any(id.startswith("cpu") for id in options.devices)
    if not wants_cpu and (cards := _ready_cards(options.devices)):
        threads = "--threads", str(max(1, usable_cores() // len(cards)))
        return [("--device", card, *threads) for card in cards]

    stages = None if options.split is None else len(options.split) + 1
    if count is None:
        count = len(options.devices) or stages or min(2, layers)
        _check_cpu_workers(count, layers)
    if options.split is not None and not options.devices:
        check_split(options.split, layers, count)
    return [("--device", "cpu", "--threads", str(max(1, usable_cores() // count)))] * count


def _ready_cards(ids: Sequence[str]) -> list[str]:
    """The `--device` of each card to use, after any setup that it needs. `ids` may name some."""
    from evener_cli.output.setup_console import SetupConsole
    from worker_svc.probe.discovery import find_cards
    from worker_svc.probe.host import available_ram_bytes
    from worker_svc.setup.prepare import prepare_to_serve

    console, found = SetupConsole(), find_cards(available_ram_bytes())
    for note in found.notes:
        console.say(note)
    named = [card for card in found.cards if card.listed.id in ids]
    cards = named or found.cards
    ready = prepare_to_serve(cards, console) if cards else {}
    if unready := [card.listed.id for card in named if card not in ready]:
        raise InputError(f"--devices names {', '.join(unready)}, which cannot be used: see above.")
    if not ready and not all(card.integrated for card in cards):
        raise InputError(
            "No card can be used, for the reasons above. To serve on the CPU, add --cpu-workers 1."
        )
    if not ready and (cards or found.notes):
        console.say("Serving on the CPU.")
    return [route.name for route in ready.values()]


def _check_cpu_workers(count: int, layers: int) -> None:
    if not 1 <= count <= (most := min(layers, _MAX_CPU_WORKERS)):
        raise InputError(f"--cpu-workers is {count}, and must be from 1 to {most} for this model.")


def _prepare(model: str, quantize: "Quantize") -> None:
    """Download and quantise here, once and with progress bars, so that workers find it done."""
    from rich.console import Console
    from rich.progress import DownloadColumn, Progress

    from evener.checkpoint import open_checkpoint
    from evener.checkpoint.locate import locate
    from gateway.text.codec import load_codec

    if locate(model, weights=False).suffix == ".gguf":
        return  # nothing slow lies ahead, so the gateway's own checks come soon enough
    load_codec(model)

    bars = Progress(*Progress.get_default_columns(), DownloadColumn(), console=Console(stderr=True))
    task = bars.add_task(f"Quantising to {quantize}, once", start=False)

    def advance(done: int, total: int) -> None:
        bars.start()
        bars.start_task(task)
        bars.update(task, completed=done, total=total)

    try:
        open_checkpoint(model, quantize, advance)
    finally:
        if bars.live.is_started:
            bars.stop()
