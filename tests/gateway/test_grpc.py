import json

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from evener.v1 import gateway_pb2 as pb
from evener.v1 import gateway_pb2_grpc, planner_pb2, planner_pb2_grpc
from testbed.fakes.dialects import CALLS, QWEN_XML, WEATHER
from testbed.fakes.scripted import scripted_gateway


@pytest.fixture
def channel(served):
    with grpc.insecure_channel(served.grpc) as channel:
        yield channel


@pytest.fixture
def stub(channel):
    return gateway_pb2_grpc.GatewayStub(channel)


def test_generate_streams_the_text_that_rest_returns(stub, client):
    messages = [{"role": "user", "content": "Hi"}]
    replies = list(
        stub.Generate(pb.GenerateRequest(chat={"messages": messages}, seed=4, max_tokens=30))
    )
    rest = client.chat.completions.create(model="any", messages=messages, seed=4, max_tokens=30)
    assert "".join(reply.text for reply in replies) == rest.choices[0].message.content
    assert replies[-1].finish.completion_tokens == rest.usage.completion_tokens


def test_a_bad_request_is_an_invalid_argument(stub):
    with pytest.raises(grpc.RpcError) as refusal:
        list(stub.Generate(pb.GenerateRequest(token_ids={"ids": [999]})))
    assert refusal.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert "999" in refusal.value.details()


@pytest.mark.parametrize("schema", ["{", "[]", "[" * 9999])
def test_a_schema_that_is_no_json_object_is_refused_by_name(stub, schema):
    with pytest.raises(grpc.RpcError, match="schema_json") as refusal:
        list(stub.Generate(pb.GenerateRequest(text="a", schema_json=schema)))
    assert refusal.value.code() == grpc.StatusCode.INVALID_ARGUMENT


async def test_generate_carries_tools_reasoning_schemas_and_logprobs(tmp_path):
    async with (
        scripted_gateway(QWEN_XML.write(tmp_path), QWEN_XML.tokenizer()) as worker,
        grpc.aio.insecure_channel(worker.grpc) as channel,
    ):

        async def generate(messages, choice="", **options):
            tool = {"name": "weather", "parameters_json": json.dumps(WEATHER)}
            chat = {"messages": messages, "tools": [tool], "tool_choice": choice, "effort": "low"}
            request = pb.GenerateRequest(chat=chat, **options)
            return [each async for each in gateway_pb2_grpc.GatewayStub(channel).Generate(request)]

        worker.say(said := QWEN_XML.reply("Wait.", CALLS[:1], "Hm."))
        question = {"role": "user", "content": "Weather?"}
        *parts, last = await generate([question], top_logprobs=1, min_p=0.5, logit_bias={9: 1})
        assert (worker.sampling.min_p, worker.sampling.logit_bias) == (0.5, ((9, 1),))
        assert (last.finish.reason, "".join(p.reasoning for p in parts)) == ("tool_calls", "Hm.")
        assert b"".join(each.top[0].token for p in parts for each in p.logprobs) == b"Wait."
        pieces = [part.tool_call for part in parts if part.HasField("tool_call")]
        ((id, name),) = {(piece.id, piece.name) for piece in pieces}
        call = {"id": id, "name": name, "arguments_json": "".join(p.arguments_json for p in pieces)}
        assert (name, json.loads(call["arguments_json"])) == CALLS[0]

        worker.say(QWEN_XML.reply("Not JSON."))
        turn = {"role": "assistant", "content": "Wait.", "reasoning": "Hm.", "tool_calls": [call]}
        result = {"role": "tool", "content": "warm", "tool_call_id": id}
        parts = await generate([question, turn, result], "none", schema_json='{"const": 5}')
        assert said in worker.prompt and "effort low" in worker.prompt
        assert "".join(part.text for part in parts) == "5"


def test_the_status_stream_shows_a_cancelled_call_leave_its_slot(stub):
    watch = stub.WatchStatus(pb.WatchStatusRequest(interval_ms=50), timeout=30)
    request = pb.GenerateRequest(text="a", ignore_eos=True)
    call = stub.Generate(request, metadata=[("x-request-id", "mine")])
    next(s for s in watch if "mine" in [slot.request_id for slot in s.slots])
    call.cancel()
    status = next(s for s in watch if all(slot.state == "free" for slot in s.slots))
    watch.cancel()
    assert all(slot.tokens < 8000 for slot in status.slots if slot.prompt_tokens == 1)


def test_a_plan_request_is_filled_in_with_the_gateways_own_model_and_devices(channel):
    plan = planner_pb2_grpc.PlannerStub(channel).Plan
    own, other = (plan(planner_pb2.PlanRequest(options=o)) for o in ({}, {"objective": "decode"}))
    assert (own.objective, other.objective) == ("interactive", "decode")
    assert (own.model, own.context) == (other.model, other.context)
    with pytest.raises(grpc.RpcError, match="no shape"):
        plan(planner_pb2.PlanRequest(shape={"name": "mine"}))


def test_the_split_moves_over_grpc_and_back(channel, http):
    apply, (first, *_) = (
        gateway_pb2_grpc.GatewayStub(channel).ApplyPlan,
        http.get("/v1/plan").json()["plans"],
    )
    for split in [1 if first["split"] != [1] else 2], first["split"]:
        options = {"devices": first["devices"], "split": split}
        assert apply(planner_pb2.PlanRequest(options=options)).plans[0].split == split
        assert http.get("/v1/plan").json()["plans"][0]["split"] == split


def test_standard_health_and_reflection_know_the_service(channel):
    request = health_pb2.HealthCheckRequest(service="evener.v1.Gateway")
    assert health_pb2_grpc.HealthStub(channel).Check(request).status == 1
    services = ProtoReflectionDescriptorDatabase(channel).get_services()
    assert {"evener.v1.Gateway", "evener.v1.Planner"} <= set(services)
