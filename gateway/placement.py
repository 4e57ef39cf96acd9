"""Joins what the workers have, and asks the planner how to split the model over it."""

import dataclasses
import statistics
from collections import Counter
from collections.abc import Mapping

from evener.errors import UnavailableError
from evener.planning.inventory import Device, Host, Inventory, merge_inventories
from evener.planning.plan import PlanRequest, Ranking
from evener.rpc.address import Address
from evener.rpc.auth import Credentials
from evener.rpc.client import call_metadata, connect, remote_errors
from evener.rpc.convert import from_message, to_message
from evener.v1 import planner_pb2, planner_pb2_grpc, worker_pb2, worker_pb2_grpc

_CALL_TIMEOUT_S = 120
_TIMED_FIGURES = ("prompt_gflops", "decode_gbps")

Reports = Mapping[Address, Inventory]  # each of one host with one device


class CutOffError(UnavailableError):
    """One of two hosts cannot reach the other."""

    def __init__(self, reason: str, *hosts: str) -> None:
        super().__init__(reason)
        self.hosts = hosts


def device_ids(reports: Reports) -> dict[Address, str]:
    """Distinct cards keep the ids that `evener probe` shows. Else all are numbered, by kind."""
    devices = {worker: report.devices[0] for worker, report in reports.items()}
    ids = {worker: device.id for worker, device in devices.items()}
    if len(set(ids.values())) == len(ids) and all(device.uuid for device in devices.values()):
        return ids
    seen = Counter[str]()
    for worker, device in devices.items():
        ids[worker] = f"{device.kind}{seen[device.kind]}"
        seen[device.kind] += 1
    return ids


async def survey(
    addresses: Mapping[str, Address], reports: Reports, credentials: Credentials
) -> Inventory:
    """The joint inventory of the workers at `addresses`, under the device ids given there."""
    inventory = merge_inventories(_renamed(reports[at], id) for id, at in addresses.items())
    hosts = [_pool_alike_devices(host) for host in inventory.hosts]
    if len(hosts) > 1:
        hosts = [
            await _with_hop(a, b, addresses, credentials)
            for a, b in zip(hosts, hosts[1:] + hosts[:1], strict=True)
        ]
    return _with_hosts(inventory, *hosts)


async def rank(planner: Address, request: PlanRequest, credentials: Credentials) -> Ranking:
    async with connect(planner, credentials) as channel:
        with remote_errors(f"The planner at {planner}"):
            response = await planner_pb2_grpc.PlannerStub(channel).Plan(
                to_message(request, planner_pb2.PlanRequest),
                metadata=call_metadata(),
                timeout=_CALL_TIMEOUT_S,
            )
    return from_message(response, Ranking)


def _renamed(report: Inventory, id: str) -> Inventory:
    device = dataclasses.replace(report.devices[0], id=id)
    return _with_hosts(report, _with_devices(report.hosts[0], device))


def _pool_alike_devices(host: Host) -> Host:
    """Alike devices share their mean speed, so that noise cannot split layers unevenly."""

    def pooled(device: Device) -> Device:
        alike = [d for d in host.devices if (d.name, d.threads) == (device.name, device.threads)]
        readings = {name: [getattr(d, name) for d in alike] for name in _TIMED_FIGURES}
        return dataclasses.replace(
            device, **{k: statistics.mean(v) for k, v in readings.items() if all(v)}
        )

    return _with_devices(host, *map(pooled, host.devices))


async def _with_hop(
    host: Host, to: Host, addresses: Mapping[str, Address], credentials: Credentials
) -> Host:
    source, target = addresses[host.devices[0].id], addresses[to.devices[0].id]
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
