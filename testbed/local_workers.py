"""Run real workers in the test's own process, and give them the faults that tests ask for.

This is all that those tests know of `worker_svc`.
"""

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Iterator
from typing import Any

import pytest

from evener.errors import NoRoomError
from evener.pipeline.step import Step
from evener.planning.inventory import Inventory
from evener.rpc.address import Address
from evener.rpc.server import Server
from evener.v1 import worker_pb2
from worker_svc import held_stage, links, service
from worker_svc.hardware.devices import Cpu, DeviceChoice, Gpu, with_device
from worker_svc.model_runner import ModelRunner
from worker_svc.probe.speeds import Speeds
from worker_svc.watchdog import HANG_S


class LocalWorkers:
    """Each fault applies to every worker, until the test ends."""

    def __init__(self, monkeypatch: pytest.MonkeyPatch) -> None:
        """Give every worker fixed speeds, in place of timing its device."""
        self.hang_s = HANG_S
        self._patch = monkeypatch.setattr
        self._patch(service, "measure", lambda *_: Speeds(50, 10, 1, 10))

    def server(self, address: Address, memory_gib: float | None = None) -> Server:
        """Return a one-thread worker's server, on an emulated card if `memory_gib` is given."""
        device = DeviceChoice(memory_gib=memory_gib) if memory_gib else None
        return service.worker_server(address, 1, device=device, hang_s=self.hang_s)

    def before_each_step(self, act: Callable[[Step], object]) -> None:
        """Call `act` on the compute thread before each step. What it raises crashes the stage."""

        def compute(
            runner: ModelRunner, step: Step, *rest: Any, original: Any = ModelRunner.compute
        ) -> Any:
            act(step)
            return (yield from original(runner, step, *rest))

        self._patch(ModelRunner, "compute", compute)

    @contextlib.contextmanager
    def hanging(self, first_layer: int) -> Iterator[threading.Event]:
        """Hang the next step of the stage that starts at `first_layer`, until the block ends.

        Yield an event that is set once the step hangs.
        """
        has_hung, has_ended = threading.Event(), threading.Event()

        def compute(
            runner: ModelRunner, step: Step, *rest: Any, original: Any = ModelRunner.compute
        ) -> Any:
            if runner.model.layers.start == first_layer and not has_hung.is_set():
                has_hung.set()
                has_ended.wait()
            return (yield from original(runner, step, *rest))

        self._patch(ModelRunner, "compute", compute)
        try:
            yield has_hung
        finally:
            has_ended.set()

    def speak_protocol(self, version: int) -> None:
        """Make workers claim this version of the protocol when a gateway joins them."""

        async def join(*_: object) -> worker_pb2.JoinResponse:
            return worker_pb2.JoinResponse(protocol=version)

        self._patch(service._Servicer, "Join", join)

    def send_steps_to(self, address: Address) -> None:
        """Make stages that load from now on send their steps to `address`, not the next stage."""
        self._patch(held_stage, "open_link", lambda _, *rest: links.open_link(address, *rest))

    def pose_as_separate_hosts(self) -> None:
        """Make each CPU worker report a host name of its own."""

        def inventory(hardware: Cpu, original: Any = Cpu.inventory) -> Inventory:
            whole: Inventory = original(hardware)
            host = dataclasses.replace(whole.hosts[0], name=str(id(hardware)))
            return dataclasses.replace(whole, hosts=(host,))

        self._patch(Cpu, "inventory", inventory)

    def misdirect_hop_probes(self, meant_for: Address, to: Address) -> None:
        """Redirect the probes that time the network hop to the worker `meant_for`, to `to`."""

        def probe_hop(target: Address, *rest: Any, original: Any = service.probe_hop) -> Any:
            return original(to if target == meant_for else target, *rest)

        self._patch(service, "probe_hop", probe_hop)

    def refuse_stages_from(self, first_layer: int) -> None:
        """Make any stage that starts at `first_layer` fail to load, as if memory had run out."""

        def load_stage(stage_spec: Any, *rest: Any, original: Any = service.load_stage) -> Any:
            if stage_spec.first_layer == first_layer:
                raise NoRoomError("Something else has taken the memory.")
            return original(stage_spec, *rest)

        self._patch(service, "load_stage", load_stage)

    def lose_memory(self, free_gib: float, most_slots: int) -> None:
        """Emulated cards report `free_gib`, and refuse a stage with more than `most_slots`."""

        def load_stage(stage_spec: Any, *rest: Any, original: Any = service.load_stage) -> Any:
            if stage_spec.slots > most_slots:
                raise NoRoomError("Something else has taken the memory.")
            return original(stage_spec, *rest)

        def inventory(hardware: Gpu, original: Any = Gpu.inventory) -> Inventory:
            whole = original(hardware)
            return with_device(whole, dataclasses.replace(whole.devices[0], free_gib=free_gib))

        self._patch(service, "load_stage", load_stage)
        self._patch(Gpu, "inventory", inventory)
