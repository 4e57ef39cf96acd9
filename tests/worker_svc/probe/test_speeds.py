import pytest

from evener.checkpoint import open_checkpoint
from evener.planning.work import kv_read_bytes, plain_layers, touched_experts
from testbed.models.random_gguf import FAMILY_CONFIGS, write_model
from worker_svc.backends.ggml.weights import load_weights
from worker_svc.hardware.devices import Cpu, Gpu
from worker_svc.probe import sample, speeds
from worker_svc.probe.sample import DecodeTiming, Sample, Timer

# The figures of a device that is timed by formula.
TRUE = {
    "prompt_gflops": 90,
    "attention_gflops": 40,
    "decode_gbps": 12,
    "kv_gbps": 5,
    "step_ms": 0.05,
    "layer_ms": 0.08,
    "prefill_layer_ms": 0.6,
    "break_ms": 0.3,
    "host_gbps": 7,
    "h2d_gbps": 0.002,
}


@pytest.fixture(scope="module")
def card():
    return Gpu.emulated(1, 0.1, 100)


def cut_down(monkeypatch, path, family):
    monkeypatch.setattr(sample, "_SAMPLE_BYTES", 1)
    path = write_model(path / "model.gguf", FAMILY_CONFIGS[family], {"": "Q8_0"})
    return Sample.of(open_checkpoint(str(path), "none"))


@pytest.mark.parametrize("family", FAMILY_CONFIGS)
def test_a_sample_has_every_kind_of_layer_and_runs_with_fewer_experts(
    monkeypatch, tmp_path, card, family
):
    def kinds(layers):
        return {(x.kv_width > 0, x.window > 0) for x in layers}

    cut, config = cut_down(monkeypatch, tmp_path, family), FAMILY_CONFIGS[family]
    assert kinds(cut.shapes[: cut.period]) == kinds(cut.checkpoint.shape.layers)
    assert cut.checkpoint.config.experts == 2 * config.top_k
    with cut.loaded(card, context=600, cached_share=0.5) as timer:
        assert (timer.decode(512).miss_rate > 0) == bool(config.experts)


def test_a_sample_of_large_layers_holds_only_one_layers_experts(monkeypatch, tmp_path):
    cut = cut_down(monkeypatch, tmp_path, "qwen3_next")
    prefixes = tuple(f"blk.{layer}.ffn_up_exps" for layer in cut.layers)
    stored = [x for name, x in cut.checkpoint.tensors.items() if name.startswith(prefixes)]
    loaded = load_weights(Cpu(1).device, stored)
    assert len(loaded) == len(cut.layers) > 1
    assert len({tensor.struct.data for tensor in loaded.values()}) == 1


def test_the_figures_are_those_that_explain_the_timings(monkeypatch, tmp_path, card):
    cut = cut_down(monkeypatch, tmp_path, "qwen3_next")
    shape, rates = cut.checkpoint.shape, {name: rate * 1e6 for name, rate in TRUE.items()}

    def read_ms(layer, tokens):
        experts = touched_experts(layer.experts, shape.top_k, tokens) * layer.expert_bytes
        return (layer.dense_bytes + experts) / rates["decode_gbps"]

    def decode(timer, position=0, other_bytes=0):
        ms = TRUE["step_ms"] + sum(
            read_ms(x, 1)
            + x.state_bytes / rates["decode_gbps"]
            + kv_read_bytes(shape, x, position, 2) / rates["kv_gbps"]
            + plain_layers(shape, x) * TRUE["layer_ms"]
            for x in cut.shapes
        )
        if (timer._runner.backend.experts.cache.slot_of >= 0).all():
            return DecodeTiming(ms, 0, 0)
        missed = shape.top_k * sum(x.expert_bytes for x in cut.shapes) / 2
        on_host = missed / rates["host_gbps"]
        ms += on_host - missed / rates["decode_gbps"] + len(cut.shapes) * TRUE["break_ms"]
        ms += len(cut.shapes) * shape.top_k / 2 * 4 * shape.hidden / rates["h2d_gbps"]
        return DecodeTiming(ms, on_host, 0.5)

    def prefill(_, tokens, position, layers):
        attention = 4 * shape.query_width * (position + tokens / 2) / rates["attention_gflops"]
        return [
            read_ms(x, tokens)
            + tokens * (x.flops_per_token / rates["prompt_gflops"] + attention * bool(x.kv_width))
            + plain_layers(shape, x) * TRUE["prefill_layer_ms"]
            for x in cut.shapes[:layers]
        ]

    monkeypatch.setattr(Timer, "decode", decode)
    monkeypatch.setattr(Timer, "prefill", prefill)
    monkeypatch.setattr(speeds, "_dense_speeds", lambda _: speeds._Dense(12, 0.05, 0.04))
    monkeypatch.setattr(speeds, "link_gbps", lambda _: TRUE["h2d_gbps"])
    found = speeds.measure(card, speeds.ServedModel(str(tmp_path / "model.gguf"), "none", "f16"))
    assert {name: getattr(found, name) for name in TRUE} == pytest.approx(TRUE, rel=0.05)
