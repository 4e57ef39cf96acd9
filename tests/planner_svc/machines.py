"""Small machines and models for the planner's tests."""

from hypothesis import strategies as st

from evener.planning.inventory import Device, Host, Inventory
from evener.planning.model_shape import LayerShape, ModelShape
from evener.planning.plan import PlanOptions, PlanRequest, Ranking
from evener.planning.presets import preset_shape
from planner_svc.ranking import rank

BIG = preset_shape("qwen3.8-flash-next:UD-Q4_K_XL")
GRANITE = ModelShape(
    name="granite",
    layers=(LayerShape(2_200_000, 0.76e9 / 24, 32, 950_000, 1024),) * 24,
    hidden=1024,
    vocabulary=49_155,
    trained_context=131_072,
    embedding_bytes=41_000_000,
    head_bytes=41_000_000,
    query_width=1024,
    feed_forward_width=512,
    top_k=8,
    tied_head=True,
)


def rig(*cards: dict, **host) -> Inventory:
    devices = tuple(
        Device(f"gpu{index}", **{"name": "RTX 4090 D", **card}) for index, card in enumerate(cards)
    )
    return Inventory((Host("rig", devices=devices, **host),))


def cpus(*threads: int, **host) -> Inventory:
    devices = tuple(Device(f"cpu{i}", "CPU", "cpu", count) for i, count in enumerate(threads))
    return Inventory((Host("box", devices=devices, **host),))


X16_AND_X1 = rig({"h2d_gbps": 23.9}, {"h2d_gbps": 1.6}, ram_gib=128)


def ranked(inventory: Inventory, shape: ModelShape = BIG, **options) -> Ranking:
    return rank(PlanRequest(inventory, shape, PlanOptions(**options)))


def best(inventory: Inventory, shape: ModelShape = BIG, **options):
    return ranked(inventory, shape, top=1, **options).plans[0]


@st.composite
def inventories(draw) -> Inventory:
    """Two to four devices on one or two hosts: some equal, some too small, some CPUs."""
    card = st.fixed_dictionaries(
        {
            "name": st.sampled_from(["RTX 4090", "RTX 3060", "Tesla P40", "RTX 2080 Ti"]),
            "free_gib": st.sampled_from([8, 5, 3, 12, 2, 24]),
            "h2d_gbps": st.sampled_from([24, 1.6, 6, 12, 0.5]),
        }
    )
    cpu = st.fixed_dictionaries({"kind": st.just("cpu"), "threads": st.sampled_from([4, 16])})
    kinds = draw(st.lists(st.one_of(card, card, card, cpu), min_size=2, max_size=4))
    if draw(st.booleans()):
        kinds[-1] = kinds[0]
    devices = tuple(Device(f"d{index}", **kind) for index, kind in enumerate(kinds))
    cut = draw(st.integers(1, len(devices)))
    ram_gib, network = st.sampled_from([64, 4]), st.sampled_from([0.117, 3.0])
    return Inventory(
        tuple(
            Host(name, draw(ram_gib), part, cores=16, network_gbps=draw(network))
            for name, part in (("a", devices[:cut]), ("b", devices[cut:]))
            if part
        )
    )


@st.composite
def shapes(draw) -> ModelShape:
    """Four to seven heavy, unequal layers."""
    layer = st.builds(
        LayerShape,
        dense_bytes=st.sampled_from([200_000_000, 500_000_000]),
        flops_per_token=st.sampled_from([1e9, 2e9]),
        experts=st.sampled_from([128, 128, 0]),
        expert_bytes=st.sampled_from([20_000_000, 9_000_000, 31_000_000]),
        kv_width=st.sampled_from([2048, 0]),
    )
    layers = tuple(draw(st.lists(layer, min_size=4, max_size=7)))
    sizes = {"embedding_bytes": 300_000_000, "head_bytes": 500_000_000, "draft_bytes": 200_000_000}
    widths = {"query_width": 4096, "feed_forward_width": 1024}
    return ModelShape("small", layers, 4096, 100_000, 32_768, top_k=4, **sizes, **widths)


def requests(**fixed):
    options = {
        "objective": st.sampled_from(["interactive", "decode", "prompt", "workload"]),
        "decode_tolerance": st.sampled_from([0, 0.05, 0.5]),
        "cost_model": st.sampled_from(["physical", "physical", "reference"]),
        "engine": st.sampled_from(["evener", "strata", "llama.cpp"]),
        "prompt_tokens": st.sampled_from([20_000, 3000, 400]),
        "use_all_devices": st.sampled_from([False, False, True]),
    }
    return st.builds(
        PlanRequest, inventories(), shapes(), st.builds(PlanOptions, **options | fixed)
    )
