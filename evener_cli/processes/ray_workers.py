"""With `evener serve --ray`, Ray places and restarts the workers, but carries no traffic."""

import contextlib
import logging
import os
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NoReturn

from evener.errors import InputError, UnavailableError
from evener.rpc.address import Address
from evener_cli.processes.lifetime import EXIT_WITH

_PLACEMENT_TIMEOUT_S = 180  # Ray would wait for ever for a card that is taken
_RESTART_PAUSE_S = 1


def places(cards: Mapping[str, int], cpu_workers: int | None) -> list[tuple[str, str]]:
    """Return each worker's host and its kind, "gpu" or "cpu", given each host's count of cards.

    Each card gets a worker. With `cpu_workers`, that many CPU workers are dealt over the hosts
    instead, and with no card at all each host gets one.
    """
    hosts = sorted(cards)
    if cpu_workers is None and any(cards.values()):
        return [(host, "gpu") for host in hosts for _ in range(cards[host])]
    return sorted((hosts[n % len(hosts)], "cpu") for n in range(cpu_workers or len(hosts)))


@contextlib.contextmanager
def ray_workers(
    address: str, cpu_workers: int | None, flags: Sequence[str], environment: Mapping[str, str]
) -> Iterator[dict[Address, str]]:
    """Run workers on the Ray cluster at `address`, and yield each one's address and device kind.

    There is one for each card, or `cpu_workers` on CPUs. Each gets `flags` and `environment`, and
    none outlives the block or this process.
    """
    ray = _join(address)
    try:
        cards: dict[str, int] = {}
        for node in filter(lambda node: node["Alive"], ray.nodes()):
            host = node["NodeManagerAddress"]
            cards[host] = cards.get(host, 0) + int(node["Resources"].get("GPU", 0))
        placed = places(cards, cpu_workers)
        actors = {}
        hosts = [host for host, _ in placed]
        for host, kind in placed:
            # Bound to an address and not to a node's id, which changes when the node rejoins.
            there = {"num_cpus": 0, "resources": {f"node:{host}": 0.001}}
            # A restarted actor gets the same arguments, so the gateway finds it where it was.
            free_port = ray.remote(**there)(_free_port).remote(host)
            listen = Address(host, ray.get(free_port, timeout=_PLACEMENT_TIMEOUT_S))
            keeper = ray.remote(**there, num_gpus=int(kind == "gpu"), max_restarts=-1)(_Keeper)
            arguments = "--listen", str(listen), *flags
            actors[listen] = keeper.remote(kind, arguments, environment, hosts.count(host))
        placements = [actor.is_placed.remote() for actor in actors.values()]
        ray.get(placements, timeout=_PLACEMENT_TIMEOUT_S)
        # A worker's start has no limit, as on this host: it may first try each of its card's fast
        # paths, and those trials have limits of their own.
        for listen, actor in actors.items():
            if not ray.get(actor.has_started.remote()):
                raise UnavailableError(
                    f"Ray's worker at {listen} did not start. It says why above."
                )
        yield {listen: kind for listen, (_, kind) in zip(actors, placed, strict=True)}
    except ray.exceptions.RayError as error:
        raise UnavailableError(
            f"Ray did not start the workers ({type(error).__name__}). Check that `ray status` "
            "shows their cards as free, and that Evener is installed on every node."
        ) from None
    finally:
        ray.shutdown()


def _join(address: str) -> Any:
    """Connect to the Ray cluster, and return the `ray` module, which is an optional extra."""
    try:
        import ray
    except ImportError:
        raise InputError("--ray needs Ray. Install Evener with its extra: '.[ray]'.") from None
    try:
        if address != "auto":  # Ray would keep trying for minutes
            head = Address.parse(address)
            socket.create_connection((head.host, head.port), timeout=10).close()
        ray.init(address, logging_level=logging.ERROR)
    except (OSError, RuntimeError, ray.exceptions.RayError) as error:
        raise UnavailableError(f"Cannot join the Ray cluster at {address}: {error}") from None
    return ray


def _free_port(host: str) -> int:
    with Address(host, 0).listen() as listener:
        return int(listener.getsockname()[1])


def assigned_card() -> str:
    """Return the `--device` for the card that Ray gave this actor, on any back end.

    Ray counts one vendor's cards on a node, and names an actor's in that vendor's variable.
    """
    from worker_svc.hardware.discovery import find_cards
    from worker_svc.hardware.host import available_ram_bytes

    cards = find_cards(available_ram_bytes()).cards
    # Discovery has already applied NVIDIA's and AMD's variables.
    assigned = [card for card in cards if card.vendor in ("nvidia", "amd")]
    if not assigned:
        number = os.environ.get("ONEAPI_DEVICE_SELECTOR", "").rpartition(":")[2]
        assigned = list(cards[int(number) if number.isdecimal() else 0 :])
    # With no card, the worker says what it does find, and why it cannot use the rest.
    return str(assigned[0].listed.uuid) if assigned else "cuda:0"


class _Keeper:
    """This actor runs `evener worker` and dies with it, which makes Ray start both again."""

    def __init__(
        self, kind: str, arguments: Sequence[str], environment: Mapping[str, str], neighbours: int
    ) -> None:
        """Start the worker, on the CPU or on the card that Ray assigned, as `kind` says.

        `neighbours` counts the workers that share this host's cores, this one included.
        """
        from worker_svc.hardware.host import usable_cores

        threads = str(max(1, usable_cores() // neighbours))
        device = "cpu" if kind == "cpu" else assigned_card()
        self._worker = subprocess.Popen(
            [sys.executable, "-P", "-m", "evener_cli", "worker", "--device", device, *arguments],
            env={
                "EVENER_THREADS": threads,
                **os.environ,
                **environment,
                EXIT_WITH: str(os.getpid()),
            },
            stdout=subprocess.PIPE,
            text=True,
        )
        threading.Thread(target=self._follow, daemon=True).start()

    def is_placed(self) -> bool:
        """Answer at once, which shows that Ray has found this actor its node and card."""
        return True

    def has_started(self) -> bool:
        """Wait until the worker says where it listens, or ends, and return whether it listens."""
        assert self._worker.stdout
        return bool(self._worker.stdout.readline())

    def _follow(self) -> NoReturn:
        """End this process shortly after its worker has ended, so that Ray restarts both."""
        self._worker.wait()
        time.sleep(_RESTART_PAUSE_S)
        os._exit(1)
