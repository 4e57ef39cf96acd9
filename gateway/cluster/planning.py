"""Choose a plan for the workers that are present, and ask the planner only when it must."""

import contextlib
import dataclasses
import statistics
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

import structlog

from evener.errors import EvenerError, NoRoomError, UnavailableError
from evener.planning.inventory import KERNEL_FIGURES, Device, Host, Inventory, merge_inventories
from evener.planning.model_shape import ModelShape
from evener.planning.plan import PlanOptions, PlanRequest, Ranking
from evener.rpc.address import Address
from evener.rpc.auth import Credentials
from evener.rpc.client import call_metadata, connect, remote_errors
from evener.rpc.convert import from_message, to_message
from evener.v1 import planner_pb2, planner_pb2_grpc, worker_pb2, worker_pb2_grpc
from gateway.cluster.profiles import ProfileStore, well_measured
from gateway.settings import Settings

_CALL_TIMEOUT_S = 120

log = structlog.get_logger()

Inventories = Mapping[Address, Inventory]  # by worker; each of one host with one device


class CutOffError(UnavailableError):
    """One of two hosts cannot reach the other."""

    def __init__(self, reason: str, *hosts: str) -> None:
        """`hosts` are the names of the two hosts, one of which cannot reach the other."""
        super().__init__(reason)
        self.hosts = hosts


@dataclass(frozen=True)
class ClusterPlan:
    """This record holds a plan, what it was made from, and where its devices are."""

    request: PlanRequest
    ranking: Ranking
    addresses: Mapping[str, Address]  # of every device that was considered, by id

    @property
    def workers(self) -> list[Address]:
        """Return the addresses of the plan's workers, in the order of their stages."""
        return [self.addresses[id] for id in self.ranking.plans[0].devices]

    def with_chosen_sizes(self, asked: PlanRequest) -> PlanRequest:
        """Return `asked` with this plan's context, if it leaves the context to the planner.

        A request for another model, other devices or another engine is returned as it is.
        """
        is_same = asked.shape == self.request.shape and asked.inventory == self.request.inventory
        if is_same and asked.options.engine == self.ranking.engine:
            return dataclasses.replace(
                asked, options=keep_default_sizes(asked.options, self.ranking)
            )
        return asked

    def suits(self, inventories: Inventories) -> bool:
        """Return whether each of the plan's workers is present, with the same kind of device."""
        planned = {
            self.addresses[device.id]: _kind(device) for device in self.request.inventory.devices
        }
        there = {worker: _kind(inventory.devices[0]) for worker, inventory in inventories.items()}
        return all(there.get(worker) == planned[worker] for worker in self.workers)


def keep_default_sizes(options: PlanOptions, ranking: Ranking) -> PlanOptions:
    """Return the options with the context that `ranking` chose, if they left that to the planner.

    The prompt length and the KV pool that it chose for that context are set too.
    """
    if options.context or options.max_context:
        return options
    has_full_pool = ranking.kv_tokens >= ranking.slots * ranking.context
    return dataclasses.replace(
        options,
        context=ranking.context,
        prompt_tokens=options.prompt_tokens or ranking.prompt_tokens,
        kv_tokens=options.kv_tokens or (None if has_full_pool else ranking.kv_tokens),
    )


def fallbacks(options: PlanOptions, ids: Collection[str]) -> Iterator[PlanOptions]:
    """Yield looser options to try when only the devices `ids` are present.

    Each keeps the context and frees the split, and each has half the slots of the one before. There
    are none if no device that `options` allows is present.
    """
    devices = tuple(id for id in options.devices if id in ids)
    if not (devices if options.devices else ids):
        return
    slots = options.slots
    while slots:
        yield dataclasses.replace(options, devices=devices, split=None, slots=slots)
        slots //= 2


class Replanner:
    """A replanner makes the first plan and each later one, and remembers which to come back to."""

    def __init__(self, settings: Settings, shape: ModelShape, profiles: ProfileStore) -> None:
        self._settings = settings
        self._shape = shape
        self._profiles = profiles
        self._options = settings.options
        self.ids: Mapping[Address, str] = {}  # of each worker's device, from the first plan on
        self._preferred: ClusterPlan | None = None  # for all the workers, with no fallback
        self._last: ClusterPlan | None = None

    async def first_plan(self, inventories: Inventories) -> ClusterPlan:
        """Make the first plan, over all the workers.

        It fixes the devices' ids, the context and the most slots that a recovery's plan may have.
        """
        self.ids = device_ids({worker: inventories[worker] for worker in self._settings.workers})
        plan = await self._plan(inventories, [self._settings.options])
        self._preferred = self._last = plan
        sizes = plan.ranking
        options = keep_default_sizes(self._options, sizes)
        self._options = dataclasses.replace(options, context=sizes.context, slots=sizes.slots)
        return plan

    async def replan(self, inventories: Inventories) -> ClusterPlan:
        """Return a plan for the workers that are present, whose `inventories` these are.

        The preferred plan, made for all the workers, is reused if its own are present. Otherwise
        the planner is asked, with fewer slots if need be. If it is away, the last plan may be
        reused.
        """
        if self._preferred and self._preferred.suits(inventories):
            return self._preferred
        has_all_workers = len(inventories) == len(self.ids)
        choices = [self._options] if has_all_workers else []
        choices += fallbacks(self._options, [self.ids[worker] for worker in inventories])
        if not choices:
            raise UnavailableError("No worker is left to plan over.")
        try:
            self._last = plan = await self._plan(inventories, choices)
        except CutOffError as cut:  # try without each of the two hosts in turn
            for host in cut.hosts:
                others = {
                    worker: inventory
                    for worker, inventory in inventories.items()
                    if inventory.hosts[0].name != host
                }
                with contextlib.suppress(EvenerError):
                    return await self.replan(others)
            raise
        except UnavailableError:  # the planner is away
            if self._last and self._last.suits(inventories):
                return self._last
            raise
        if has_all_workers and plan.request.options == self._options:
            self._preferred = plan
        return plan

    def adopt(self, plan: ClusterPlan) -> None:
        """Note a plan that the gateway has moved to.

        If it was made with every worker present, later recoveries come back to it.
        """
        self._last = plan
        if len(plan.addresses) == len(self.ids):
            self._preferred = plan

    def forget(self, plan: ClusterPlan) -> None:
        """Stop reusing a plan that no longer loads."""
        if self._preferred is plan:
            self._preferred = None
        if self._last is plan:
            self._last = None

    def caveat(self, plan: ClusterPlan, is_chosen: bool = False) -> str:
        """Return a note on the workers or settings that `plan` does without, or "" if none.

        `is_chosen` is whether the gateway moved to the plan on purpose, so that it is no fallback.
        """
        missing = (
            f"{id} at {worker}" for worker, id in self.ids.items() if id not in plan.addresses
        )
        if names := ", ".join(missing):
            return f"Serving without {names}. A worker that returns is taken back."
        if is_chosen or plan is self._preferred:
            return ""
        return (
            f"The first plan no longer fits, so this one has {plan.ranking.slots} slots and a "
            "split of the planner's choice. Free the devices' memory, and restart to get it back."
        )

    async def _plan(self, inventories: Inventories, choices: list[PlanOptions]) -> ClusterPlan:
        """Return the plan for the first of `choices` that fits the workers."""
        settings = self._settings
        addresses = {id: worker for worker, id in self.ids.items() if worker in inventories}
        inventory = await joint_inventory(addresses, inventories, settings.cluster)
        # One chunk's timing beats none, and large chunks are few even in a long prompt.
        profile = well_measured(self._profiles.profile(inventory), min_chunks=1)
        request = PlanRequest(inventory, self._shape, choices[0], profile)
        for options in choices:
            request = dataclasses.replace(request, options=options)
            try:
                ranking = await rank(settings.planner, request, settings.cluster)
            except NoRoomError as error:
                no_room = error
            else:
                return ClusterPlan(request, ranking, addresses)
        raise no_room


def _kind(device: Device) -> tuple[object, ...]:
    """Return what must be the same of two devices for one's plan to suit the other."""
    return device.name, device.memory_gib, device.threads


def device_ids(inventories: Inventories) -> dict[Address, str]:
    """Return an id for each worker's device.

    The ids that `evener probe` shows are kept if all differ and every device is a card with a UUID.
    Otherwise each device is named by its kind and a number, in the order of the workers.
    """
    devices = {worker: inventory.devices[0] for worker, inventory in inventories.items()}
    ids = {worker: device.id for worker, device in devices.items()}
    if len(set(ids.values())) == len(ids) and all(device.uuid for device in devices.values()):
        return ids
    seen = Counter[str]()
    for worker, device in devices.items():
        ids[worker] = f"{device.kind}{seen[device.kind]}"
        seen[device.kind] += 1
    return ids


async def joint_inventory(
    addresses: Mapping[str, Address], inventories: Inventories, credentials: Credentials
) -> Inventory:
    """Merge the workers' inventories into one, and measure the network between their hosts.

    `addresses` maps the id that each device is to have to its worker.
    """
    inventory = merge_inventories(
        _renamed(inventories[worker], id) for id, worker in addresses.items()
    )
    hosts = [_with_alike_devices_averaged(host) for host in inventory.hosts]
    if len(hosts) > 1:
        hosts = [
            await _with_hop(host, next_host, addresses, credentials)
            for host, next_host in zip(hosts, hosts[1:] + hosts[:1], strict=True)
        ]
    return _with_hosts(inventory, *hosts)


async def rank(planner: Address, request: PlanRequest, credentials: Credentials) -> Ranking:
    """Ask the planner to rank the splits for a request."""
    peer = f"The planner at {planner}"
    try:
        async with connect(planner, credentials) as channel:
            with remote_errors(peer):
                response = await planner_pb2_grpc.PlannerStub(channel).Plan(
                    to_message(request, planner_pb2.PlanRequest),
                    metadata=call_metadata(),
                    timeout=_CALL_TIMEOUT_S,
                )
    except UnavailableError as error:
        log.warning("cannot reach the planner", reason=str(error))
        raise UnavailableError(f"{peer} cannot be reached. The gateway's log says why.") from None
    return from_message(response, Ranking)


def _renamed(inventory: Inventory, id: str) -> Inventory:
    """Return a worker's inventory, with its one device under another id."""
    device = dataclasses.replace(inventory.devices[0], id=id)
    return _with_hosts(inventory, _with_devices(inventory.hosts[0], device))


def _with_alike_devices_averaged(host: Host) -> Host:
    """Give alike devices their mean speeds, so that noise cannot split layers unevenly."""

    def averaged(device: Device) -> Device:
        alike = [d for d in host.devices if (d.name, d.threads) == (device.name, device.threads)]
        readings = {name: [getattr(d, name) for d in alike] for name in KERNEL_FIGURES}
        means = {name: statistics.mean(each) for name, each in readings.items() if None not in each}
        return dataclasses.replace(device, **means)

    return _with_devices(host, *map(averaged, host.devices))


async def _with_hop(
    host: Host, to: Host, addresses: Mapping[str, Address], credentials: Credentials
) -> Host:
    """Return the host with the measured speed and delay of its network path to the host `to`.

    `addresses` maps each device's id to its worker.
    """
    source = addresses[host.devices[0].id]
    target = addresses[to.devices[0].id]
    try:
        async with connect(source, credentials) as channel:
            with remote_errors(f"The hop from {source} to {target}"):
                hop = await worker_pb2_grpc.WorkerStub(channel).ProbeHop(
                    worker_pb2.ProbeHopRequest(worker=str(target)), timeout=_CALL_TIMEOUT_S
                )
    except UnavailableError as error:
        raise CutOffError(str(error), host.name, to.name) from None
    return dataclasses.replace(host, network_gbps=hop.gbps, network_delay_ms=hop.round_trip_ms / 2)


def _with_devices(host: Host, *devices: Device) -> Host:
    return dataclasses.replace(host, devices=devices)


def _with_hosts(inventory: Inventory, *hosts: Host) -> Inventory:
    return dataclasses.replace(inventory, hosts=hosts)
