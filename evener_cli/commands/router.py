"""`evener serve` runs a router when it has several models, or one that sleeps.

The gateway then runs in the command's own process. Each load starts a planner and workers of its
own, and each unload ends them, which gives back all that they held, the driver's context included.
"""

import asyncio
import contextlib
import dataclasses
import functools
import gc
import sys
import tempfile
from asyncio.subprocess import Process
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

import typer

from evener.errors import EvenerError, InputError, UnavailableError
from evener.logs import configure_logs
from evener.planning.model_shape import ModelShape
from evener.rpc.address import Address
from evener.rpc.tasks import first_of
from evener_cli.commands.gateway import gateway_settings
from evener_cli.commands.local_workers import (
    ANY_PORT,
    FindCards,
    any_on_a_card,
    checked_shape,
    common_arguments,
    prepare_model,
    ready_cards,
    worker_arguments,
)
from evener_cli.flags.access import ClientFlags, ClusterFlags
from evener_cli.flags.groups import environment
from evener_cli.flags.models import ListedModel
from evener_cli.output.welcome import print_addresses, welcome
from evener_cli.processes.children import ChildFailedError, Children
from evener_cli.processes.lifetime import drain_on_sigterm, run_until_signalled
from gateway.router.instance import Model
from gateway.router.router import Router
from gateway.server import Gateway, open_router
from worker_svc.probe import SPEEDS_FILE


@dataclass(frozen=True)
class ServerFlags:
    """These flags hold for every model of a server."""

    rest: Address
    grpc: Address
    clients: ClientFlags
    cluster: ClusterFlags
    planner: Address | None
    workers: tuple[Address, ...]
    sleep_after_s: int | None
    sample: bool
    log_level: str


@dataclass(frozen=True)
class _Services:
    planner: Address
    workers: tuple[Address, ...]
    children: Children

    async def raise_first_exit(self) -> NoReturn:
        raise UnavailableError(await self.children.first_exit())

    async def keep_up(self) -> NoReturn:
        """Restart each planner or worker process that ends, until cancelled."""
        await self.children.keep_up()


def serve_in_turn(listed: Sequence[ListedModel], has_default: bool, server: ServerFlags) -> None:
    """Serve the models, one at a time.

    With `has_default`, or if there is only one, the first loads at once, and answers the requests
    that name no model.
    """
    with tempfile.TemporaryDirectory(prefix="evener-speeds-") as speeds:
        models = _prepare_all(listed, server, Path(speeds))
        default = models[0] if has_default or len(models) == 1 else None
        sys.set_int_max_str_digits(640)  # a number's time grows with the square of its digits
        configure_logs("gateway", server.log_level, sees_text=True)

        async def main() -> None:
            router = Router(models, default, server.sleep_after_s)
            async with open_router(router, server.rest, server.grpc) as gateway:
                gc.freeze()  # a collection stalls every stream, and need not walk the libraries
                running = asyncio.shield(gateway.running)  # `open_router` stops it
                work = asyncio.gather(running, _greet(router, default, gateway, server))
                await drain_on_sigterm(work, gateway.drain)

        run_until_signalled(main())


def _prepare_all(listed: Sequence[ListedModel], server: ServerFlags, speeds: Path) -> list[Model]:
    """Check each listed model before anything starts, and return them ready for the router.

    A model that the user named must be servable. One merely found in --models-dir is skipped if it
    is not. `speeds` is a folder where workers keep their measured speeds between loads.
    """
    shapes = []
    for each in listed:
        try:
            shapes.append((each, checked_shape(each.flags, has_workers=bool(server.workers))))
        except EvenerError as error:
            if len(listed) == 1:
                raise
            if each.is_named:
                raise InputError(f"{each.names[0]}: {error}") from None
            typer.echo(f"Skipping {each.names[0]}: {error}", err=True)
    if not shapes:
        raise InputError("--models-dir holds no model that can be served.")
    find_cards = functools.cache(ready_cards)
    return [
        _prepare(each, shape, server, find_cards, speeds / str(index))
        for index, (each, shape) in enumerate(shapes)
    ]


def _prepare(
    listed: ListedModel, shape: ModelShape, server: ServerFlags, find_cards: FindCards, speeds: Path
) -> Model:
    """Choose a model's workers, and return the model with the function that starts its services.

    `speeds` is the path prefix of the files where its workers keep their measured speeds. For
    local workers, a safetensors model that the user named is downloaded and quantised now.
    """
    flags = listed.flags
    local: list[Sequence[str]] = []
    if not server.workers:
        options = flags.serving.plan_options()
        layers = len(shape.layers)
        local = worker_arguments(flags.cpu_workers, options, layers, flags.threads, find_cards)
    if local and listed.is_named:
        prepare_model(flags.model, flags.serving.quantize)
    settings = gateway_settings(
        flags.model,
        server.planner or Address.parse(ANY_PORT),
        server.workers,
        flags.serving,
        flags.requests,
        server.clients,
        server.cluster,
        all_workers=not any_on_a_card(local),
    )
    commands = [(*each, *common_arguments(flags)) for each in local]
    start = functools.partial(_start_services, server, commands, speeds)
    return Model(dataclasses.replace(settings, aliases=listed.names), shape, start)


@contextlib.asynccontextmanager
async def _start_services(
    server: ServerFlags, commands: Sequence[Sequence[str]], speeds: Path
) -> AsyncIterator[_Services]:
    """Run one model's planner and workers for as long as the block lasts.

    `commands` has each local worker's arguments. `speeds` is the path prefix of the files where the
    workers keep their measured speeds, so that a later load need not measure again.
    """
    cluster_env = environment(server.cluster)
    async with Children(server.log_level, owns_logs=False) as children:

        async def start(
            service: str, arguments: Sequence[str], variables: dict[str, str]
        ) -> Process:
            return await children.start(
                service, "--listen", ANY_PORT, *arguments, environment=cluster_env | variables
            )

        planner = server.planner or await start("planner", (), {})
        workers = [
            await start("worker", command, {SPEEDS_FILE: f"{speeds}-{index}.json"})
            for index, command in enumerate(commands)
        ]
        try:
            if not isinstance(planner, Address):
                planner = await children.next_address(planner)
            listening = [await children.next_address(worker) for worker in workers]
        except ChildFailedError:
            raise UnavailableError("A service did not start. The server's log says why.") from None
        yield _Services(planner, (*server.workers, *listening), children)


async def _greet(
    router: Router, default: Model | None, gateway: Gateway, server: ServerFlags
) -> None:
    """Print the server's addresses, after loading any default model and showing its plan.

    If that model cannot load, this raises, which ends the server.
    """
    addresses = gateway.rest, gateway.grpc, server.clients.credentials()
    if len(router.models) > 1:
        names = ", ".join(model.name for model in router.models)
        print(f"A request loads the model that it names: {names}.", flush=True)
    if default is None:
        print_addresses(*addresses, router.models[0].name)
        return

    async def keep_loaded() -> None:
        async with router.use(default):
            await asyncio.Event().wait()

    try:
        await first_of(keep_loaded(), welcome(*addresses, server.sample))
    except UnavailableError:
        if router.model_status(default).error:  # else the server is stopping
            raise
