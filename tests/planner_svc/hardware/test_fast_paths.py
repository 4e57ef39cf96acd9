import pytest

from testbed.machines import best, rig

TIMED = {"prompt_gflops": 20_000, "decode_gbps": 600, "layer_ms": 0.07, "break_ms": 0.05}


def plan(name="RTX 3090", engine="evener", **card):
    return best(rig({"name": name, **card}), engine=engine, context=8192)


@pytest.mark.parametrize(
    ("card", "expected"),
    [
        ({}, ("fused_kernels", "fused_prefill", "one_graph")),
        ({"name": "RTX 2080 Ti"}, ("fused_kernels", "one_graph")),
        ({"name": "Tesla P40"}, ()),
        ({"name": "RX 7900 XTX"}, ()),
        ({"fast_paths": "one_graph"}, ("one_graph",)),
        (TIMED, ()),
        ({"engine": "llama.cpp"}, ()),
    ],
)
def test_a_card_has_the_stated_paths_or_those_of_its_architecture(card, expected):
    assert plan(**card).stages[0].fast_paths == expected


@pytest.mark.parametrize(
    ("path", "speed"),
    [("fused_kernels", "decode_tps"), ("one_graph", "decode_tps"), ("fused_prefill", "prompt_tps")],
)
def test_each_path_speeds_up_evener_alone(path, speed):
    assert getattr(plan(fast_paths=path), speed) > getattr(plan(fast_paths="none"), speed)
    assert plan(engine="llama.cpp", fast_paths=path) == plan(engine="llama.cpp", fast_paths="none")


def test_what_the_probe_timed_with_a_path_is_not_improved_again():
    with_paths = plan(fast_paths="one_graph,fused_prefill", **TIMED)
    without = plan(fast_paths="none", **TIMED)
    assert with_paths.decode_tps == without.decode_tps
    assert with_paths.prompt_tps == without.prompt_tps
