"""An emulated card behind the worker's real gRPC service."""

import asyncio
import shutil
import sys
import weakref
from pathlib import Path
from subprocess import run

import numpy as np
import pytest

from evener.errors import InputError, NoRoomError, UnavailableError
from evener.pipeline.stage_spec import PROTOCOL_VERSION
from evener.pipeline.step import Sampling
from evener.pipeline.step_sender import StepSender
from evener.rpc.address import Address
from evener.rpc.client import connect, remote_errors
from evener.rpc.convert import to_message
from evener.v1 import worker_pb2, worker_pb2_grpc
from testbed.driver import describe, driving
from testbed.stages import Stages, prompt, small_model, spec_for, step_of
from worker_svc import service, step_loop
from worker_svc.backends.ggml.device import GgmlDevice, out_of_memory
from worker_svc.hardware.devices import Cpu, DeviceChoice, open_hardware
from worker_svc.service import worker_server

LINK_GBPS = 0.02


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return small_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
async def worker():
    choice = DeviceChoice(memory_gib=0.5, emulate_link_gbps=LINK_GBPS)
    async with worker_server(Address("127.0.0.1", 0), 1, device=choice) as server:
        yield server.address


async def test_it_describes_itself_as_emulated_with_its_figures_timed(worker):
    (device,) = (await describe(str(worker))).devices
    assert (device.kind, device.free_gib, device.runtime_gib) == ("gpu", 0.5, 0)
    assert device.name.startswith("emulated")
    assert 0 < device.h2d_gbps <= LINK_GBPS
    assert device.prompt_gflops and device.decode_gbps


async def test_it_times_a_hop_and_names_a_worker_that_is_gone(worker):
    async def hop(address):
        async with connect(worker) as channel:
            with remote_errors("The worker"):
                request = worker_pb2.ProbeHopRequest(worker=str(address))
                return await worker_pb2_grpc.WorkerStub(channel).ProbeHop(request)

    async with worker_server(Address("127.0.0.1", 0), 1) as other:
        timed = await hop(other.address)
    assert timed.gbps > 0 and timed.round_trip_ms > 0
    with pytest.raises(UnavailableError, match=str(other.address)):
        await hop(other.address)


async def test_reports_split_a_steps_time_and_count_its_bytes(worker, model):
    async with driving([str(worker)], [spec_for(model, cached=0, pcie_frac=0.5)]) as driver:
        (chunk,) = await driver.step(0, 0, prompt(64))
        (decode,) = await driver.step(0, 64, [1])
    reference = Stages.reference(model).logits((0, 0, [*prompt(64), 1]))
    assert [each.sampled[0].token for each in (chunk, decode)] == reference[-2:].argmax(1).tolist()
    # The last layer routes only the token that is sampled.
    assert (chunk.expert_lookups, chunk.expert_hits) == (2 * (64 + 64 + 1), 0)
    assert decode.link_bytes == 3 * model.shape.layers[0].expert_bytes < chunk.link_bytes
    assert min(decode.cpu_experts_ms, decode.idle_ms) > 0
    for each in (chunk, decode):
        assert each.link_busy_ms >= 0.999 * each.link_bytes / LINK_GBPS / 1e6
        assert each.compute_ms > each.link_wait_ms + each.handoff_ms > 0


async def test_routing_counts_follow_the_last_step(worker, model, monkeypatch):
    monkeypatch.setattr(step_loop, "_ROUTING_PERIOD_S", 0.05)
    link = StepSender(worker, "test", 3)
    async with connect(worker) as channel, asyncio.timeout(60):
        request = to_message(spec_for(model, cached=0.5), worker_pb2.StageSpec)
        call = worker_pb2_grpc.WorkerStub(channel).RunStage(request)
        assert (await call.read()).HasField("loaded")
        sending = asyncio.create_task(link.run())
        link.send(step_of((0, 0, [1], Sampling())))
        events = [await call.read(), await call.read()]
        sending.cancel()
    assert [event.WhichOneof("event") for event in events] == ["reports", "routing"]
    assert np.reshape(events[1].routing.counts, (3, 8)).sum(1).tolist() == [2, 2, 2]


async def test_running_out_of_memory_is_explained_and_the_worker_serves_again(
    worker, model, monkeypatch
):
    def fail(*_):
        raise out_of_memory(2**31)

    async with driving([str(worker)], [spec_for(model, cached=0.5)]) as driver:
        with (
            monkeypatch.context() as patch,
            pytest.raises(NoRoomError, match=r"0-2.*2,048 MiB.*--chunk"),
        ):
            patch.setattr(GgmlDevice, "launch", fail)
            await driver.step(0, 0, prompt(64))
    async with driving([str(worker)], [spec_for(model, cached=0.5)]) as driver:
        assert (await driver.step(0, 0, prompt(64)))[0].sampled


async def test_an_abandoned_stage_is_freed_though_its_sender_is_still_connected(model, monkeypatch):
    def load(*arguments, original=service.load_stage):
        stages.add(stage := original(*arguments))
        return stage

    stages, spec = weakref.WeakSet(), spec_for(model)
    monkeypatch.setattr(service, "load_stage", load)
    async with (
        worker_server(Address("127.0.0.1", 0), 1) as server,
        connect(server.address) as channel,
    ):
        stub, link = worker_pb2_grpc.WorkerStub(channel), StepSender(server.address, "test", 3)
        call = stub.RunStage(to_message(spec, worker_pb2.StageSpec))
        await call.read()
        sending = asyncio.create_task(link.run())
        link.send(step_of((0, 0, [1])))
        assert (await call.read()).HasField("reports") and stages
        await stub.Join(
            worker_pb2.JoinRequest(
                protocol=PROTOCOL_VERSION, model=spec.model, abandoned_pipeline_id="test"
            )
        )
        await stub.Describe(worker_pb2.DescribeRequest())
        assert not stages
        assert sending.cancel()


async def test_a_model_that_is_replaced_while_it_loads_is_not_served(tmp_path, monkeypatch):
    def load(spec, *others, original=service.load_stage):
        Path(shutil.copy(spec.model, tmp_path / "new.gguf")).replace(spec.model)
        return original(spec, *others)

    monkeypatch.setattr(service, "load_stage", load)
    async with worker_server(Address("127.0.0.1", 0), 1) as server:
        with pytest.raises(UnavailableError, match="replaced while"):
            async with driving([str(server.address)], [spec_for(small_model(tmp_path))]):
                pass


@pytest.mark.parametrize("protocol", [1, 2, PROTOCOL_VERSION + 1])
async def test_a_gateway_of_another_version_is_told_only_the_workers_own(model, protocol):
    request = worker_pb2.JoinRequest(protocol=protocol, model=spec_for(model).model)
    async with (
        worker_server(Address("127.0.0.1", 0), 1) as server,
        connect(server.address) as channel,
    ):
        joined = await worker_pb2_grpc.WorkerStub(channel).Join(request)
    assert joined.protocol != protocol and not joined.HasField("checkpoint")


async def test_the_torch_back_end_serves_the_same_tokens(model):
    async with worker_server(
        Address("127.0.0.1", 0), 1, device=DeviceChoice(backend="torch")
    ) as server:
        (device,) = (await describe(str(server.address))).devices
        async with driving([str(server.address)], [spec_for(model)]) as driver:
            (report,) = await driver.step(0, 0, prompt(30))
    assert (device.name, device.kind) == ("torch on cpu", "cpu") and device.decode_gbps
    assert report.sampled[0].token == Stages(Cpu(1), model).logits((0, 0, prompt(30)))[-1].argmax()


def test_a_device_that_torch_lacks_is_refused_with_a_remedy():
    with pytest.raises(InputError, match=r"cannot use 'cuda:99'.*leave out --backend torch"):
        open_hardware(DeviceChoice("cuda:99", backend="torch"), 1)


def test_a_card_that_is_not_there_is_refused_with_what_is():
    with pytest.raises(InputError, match="'cuda:99', and this host has cpu"):
        open_hardware(DeviceChoice("cuda:99"), 1)


def test_a_worker_loads_torch_only_as_its_back_end():
    check = "import sys, worker_svc.service; sys.exit('torch' in sys.modules)"
    assert not run([sys.executable, "-c", check]).returncode
