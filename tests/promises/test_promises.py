"""A program written against a release keeps working, and what a release stored still opens.

Each folder beside this file was recorded from the release that it is named for.
"""

import hashlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import typer
import yaml
from google.protobuf import descriptor_pool
from google.protobuf.descriptor_pb2 import FileDescriptorSet
from google.protobuf.json_format import ParseDict

from evener.checkpoint import read_shape
from evener.planning.inventory import inventory_from_json, inventory_json
from evener.planning.inventory_file import read_inventory
from evener.planning.profile import Profile
from evener.v1.planner_pb2 import PlanResponse
from evener_cli.app import app
from evener_cli.benchmark.case import FORMAT_VERSION as BENCH_CASE_VERSION
from evener_cli.benchmark.stored import benched_rig
from gateway.cluster.profiles import ProfileStore
from testbed.servers import EVENER, serve
from tests.promises import samples, surface
from worker_svc.hardware.modules import Module, installed_digest

RELEASES = ["c64ec46", "3f03dff"]  # the latest first
# The first release promised only that four formats would open.
since_c64ec46 = pytest.mark.parametrize("release", RELEASES[:-1], indirect=True)
every_release = pytest.mark.parametrize("release", RELEASES, indirect=True)
CLIENT = """
import sys, grpc
from evener.v1 import gateway_pb2, gateway_pb2_grpc
assert "stubs" in gateway_pb2.__file__
channel = grpc.insecure_channel(sys.argv[1], [("grpc.enable_http_proxy", 0)])
stub = gateway_pb2_grpc.GatewayStub(channel)
parts = list(stub.Generate(gateway_pb2.GenerateRequest(text="Once", max_tokens=8, temperature=0)))
status = next(stub.WatchStatus(gateway_pb2.WatchStatusRequest()))
print("".join(part.text for part in parts), parts[-1].finish.reason, len(status.stages), end="")
"""


@pytest.fixture(scope="module")
def release(request):
    return Path(__file__).parent / request.param


@pytest.fixture
def cache(release, tmp_path, monkeypatch):
    """A cache folder as the release left it."""
    for name in "backends", "conversations", "profiles", "rigs":
        shutil.copytree(release / name, tmp_path / name)
    monkeypatch.setenv("EVENER_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("EVENER_BACKEND_DIR")
    return tmp_path


@pytest.fixture(scope="module")
def model(release, tmp_path_factory):
    """Other weights than the release quantised, with its cache in place: only that can match."""
    folder = samples.write_model(tmp_path_factory.mktemp("model") / "small", seed=1)
    weights = folder / "model.safetensors"
    stamp = f"{weights.resolve()} {weights.stat().st_size} {weights.stat().st_mtime_ns}"
    digest = hashlib.sha256((folder / "config.json").read_bytes() + stamp.encode()).hexdigest()
    cached = Path(os.environ["EVENER_CACHE_DIR"], f"small-q8_0-{digest[:12]}.gguf")
    shutil.copy(release / "small-q8_0.gguf", cached)
    return folder


@pytest.fixture(scope="module")
def served(model):
    with serve(model, *samples.SERVE_FLAGS, "--threads", 1) as served:
        yield served


def as_json(inventory):
    return json.loads(json.dumps(inventory_json(inventory)))


def proto_lines(files):
    """What a program or the wire depends on: names, numbers and types."""
    pool, lines = descriptor_pool.DescriptorPool(), set()
    for file in files.file:
        described = pool.AddSerializedFile(file.SerializeToString())
        messages = list(described.message_types_by_name.values())
        enums = list(described.enum_types_by_name.values())
        for message in messages:  # which grows
            messages += message.nested_types
            enums += message.enum_types
            lines.add((file.name, message.full_name))
            for field in message.fields:
                kind, choice = field.message_type or field.enum_type, field.containing_oneof
                shape = (
                    field.type,
                    kind and kind.full_name,
                    field.is_repeated,
                    choice and choice.name,
                )
                lines.add((field.full_name, field.number, *shape))
        lines |= {(x.full_name, value.name, value.number) for x in enums for value in x.values}
        for service in file.service:
            lines |= {(file.name, service.name, str(method)) for method in service.method}
    return lines


@since_c64ec46
def test_the_protos_have_only_been_added_to(release):
    released = proto_lines(FileDescriptorSet.FromString((release / "protos.binpb").read_bytes()))
    assert len(released) > 100 and not released - proto_lines(surface.descriptors())


@since_c64ec46
def test_every_flag_variable_route_field_and_metric_is_still_there(release, served):
    released = set((release / "surface.txt").read_text().splitlines())
    assert len(released) > 100 and not released - surface.flags(app) - surface.served(served.url)


@every_release
def test_its_quantised_cache_is_served_and_gives_the_same_reply(release, served):
    released = json.loads((release / "completion.json").read_text())
    reply = surface.fetch(f"{served.url}/v1/completions", surface.REQUESTS["/v1/completions"])
    (choice,) = json.loads(reply)["choices"]
    assert choice["text"] == released["text"]
    logprobs = (each["logprobs"]["token_logprobs"] for each in (choice, released))
    assert next(logprobs) == pytest.approx(next(logprobs), abs=0.05)


@since_c64ec46
def test_a_client_on_its_stubs_is_served(release, served):
    """Without the site's start-up files, which would put this checkout's stubs first."""
    path = os.pathsep.join([str(release / "stubs"), *(x for x in sys.path if "site-packages" in x)])
    command = sys.executable, "-S", "-P", "-B", "-c", CLIENT, served.grpc
    printed = subprocess.check_output(command, env=os.environ | {"PYTHONPATH": path}, text=True)
    assert printed == f"{json.loads((release / 'completion.json').read_text())['text']} length 2"


@every_release
def test_its_inventory_opens_whole(release):
    path = release / "inventory.yaml"
    assert as_json(read_inventory(str(path))) == yaml.safe_load(path.read_text())


@every_release
def test_its_plan_opens_whole_and_new_plans_have_each_of_its_fields(release, model):
    released = json.loads((release / "plan.json").read_text())
    flags = "--inventory", release / "inventory.yaml", *samples.PLAN_FLAGS
    now = json.loads(subprocess.check_output([*EVENER, "plan", model, *flags]))
    assert not surface.fields(released, "") - surface.fields(now, "")
    assert released.pop("version") == now["version"]
    assert ParseDict(released, PlanResponse()).plans  # which refuses a field that it does not know


@since_c64ec46
def test_its_example_config_file_sets_the_same_flags(release):
    group = typer.main.get_command(app)
    arguments = ["--config", str(release / "evener.yaml")]
    root = group.make_context("evener", ["serve"])
    flags = group.commands["serve"].make_context("serve", arguments, parent=root).params
    assert (flags["alias"], flags["context"], flags["kv"]) == ("local", "131072", "int8")
    assert (flags["temperature"], flags["reasoning_budget"]) == (0.6, 4096)


@since_c64ec46
@pytest.mark.parametrize("name", samples.CONVERSATION_MODELS)
def test_its_stored_conversations_go_on_with_the_same_tokens(release, cache, name):
    """The first turn continues from the conversation's end, and the second from a snapshot."""
    with serve(release / name, *samples.DISK_FLAGS, "--threads", 1) as served:
        for released in json.loads((release / "turns.json").read_text())[name]:
            turn = samples.complete(served.url, released["prompt"])
            assert turn["cached"] == released["cached"] > 256
            assert turn["tokens"] == released["tokens"]
            assert turn["logprobs"] == pytest.approx(released["logprobs"], abs=0.01)


@since_c64ec46
def test_its_rig_and_profile_open_and_only_the_old_engines_timings_go_unused(release, model, cache):
    shape = read_shape(str(model), "q8_0")
    rig = benched_rig(shape)
    assert as_json(rig) == json.loads(next((release / "rigs").iterdir()).read_text())
    store = ProfileStore(shape)
    assert json.loads(store.path.read_text())["timings"]
    assert store.profile(rig) == Profile(timings=(), routing_counts=samples.ROUTING_COUNTS)


@since_c64ec46
def test_its_bench_case_opens(release):
    (case,) = json.loads((release / "case.json").read_text())
    assert case["version"] == BENCH_CASE_VERSION
    assert as_json(inventory_from_json(case["inventory"])) == case["inventory"]


@since_c64ec46
def test_a_module_that_it_built_is_not_built_again(release, cache):
    manifest = json.loads(next(release.glob("backends/*/*/manifest.json")).read_text())
    assert installed_digest(Module("cuda", "86")) == manifest["sha256"]
