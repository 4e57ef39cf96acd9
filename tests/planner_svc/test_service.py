import pytest

from evener.errors import InputError, NoRoomError
from evener.planning.plan import PlanOptions, PlanRequest, Ranking
from evener.rpc.address import Address
from evener.rpc.client import connect, remote_errors
from evener.rpc.convert import from_message, to_message
from evener.v1 import planner_pb2, planner_pb2_grpc
from planner_svc.planner import rank
from planner_svc.service import planner_server
from testbed.machines import BIG, GRANITE, X16_AND_X1, cpus, rig


@pytest.fixture
async def ask():
    async with (
        planner_server(Address("127.0.0.1", 0)) as server,
        connect(server.address) as channel,
    ):

        async def call(message: planner_pb2.PlanRequest) -> Ranking:
            with remote_errors("planner"):
                return from_message(
                    await planner_pb2_grpc.PlannerStub(channel).Plan(message), Ranking
                )

        yield call


@pytest.mark.parametrize(
    "asked",
    [
        PlanRequest(X16_AND_X1, BIG, PlanOptions(engine="llama.cpp")),
        PlanRequest(X16_AND_X1, BIG, PlanOptions(split=(30,), pcie_frac=0.0, output_tokens=0)),
        PlanRequest(cpus(1, 1), GRANITE, PlanOptions(use_all_devices=True)),
    ],
)
async def test_the_ranking_over_grpc_is_the_one_computed_here(ask, asked):
    assert await ask(to_message(asked, planner_pb2.PlanRequest)) == rank(asked)


async def test_a_client_may_leave_the_options_out(ask):
    message = to_message(PlanRequest(X16_AND_X1, BIG), planner_pb2.PlanRequest)
    message.ClearField("options")
    assert await ask(message) == rank(PlanRequest(X16_AND_X1, BIG))


async def test_a_client_may_name_a_preset_in_place_of_the_shape(ask):
    message = to_message(PlanRequest(X16_AND_X1, BIG), planner_pb2.PlanRequest)
    message.preset = BIG.name
    with pytest.raises(InputError, match="not both"):
        await ask(message)
    message.ClearField("shape")
    assert await ask(message) == rank(PlanRequest(X16_AND_X1, BIG))
    message.preset = "some/file.gguf"
    with pytest.raises(InputError, match="not one of the presets"):
        await ask(message)


async def test_refusals_keep_their_kind_and_message(ask):
    with pytest.raises(InputError, match="1 to 32 devices"):
        await ask(planner_pb2.PlanRequest())
    message = to_message(PlanRequest(rig({"free_gib": 2}), BIG), planner_pb2.PlanRequest)
    with pytest.raises(NoRoomError, match="short"):
        await ask(message)
    message.inventory.hosts[0].devices[0].kind = "tpu"
    with pytest.raises(InputError, match="kind"):
        await ask(message)
