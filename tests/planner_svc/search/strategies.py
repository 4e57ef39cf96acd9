"""Random plan requests that are small enough to solve by brute force."""

from hypothesis import strategies as st

from evener.planning.inventory import Device, Host, Inventory
from evener.planning.model_shape import LayerShape, ModelShape
from evener.planning.plan import PlanOptions, PlanRequest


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
        "context": st.just(20_512),
        "prompt_tokens": st.sampled_from([20_000, 3000, 400]),
        "moe_cache_mib": st.just(0),
        "use_all_devices": st.sampled_from([False, False, True]),
    }
    return st.builds(
        PlanRequest, inventories(), shapes(), st.builds(PlanOptions, **options | fixed)
    )
