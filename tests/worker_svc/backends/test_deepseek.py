"""What is particular to DeepSeek V4 and V4.1: long reaches, shared caches and their files."""

import random
from itertools import chain, pairwise

import numpy as np
import pytest

from evener.checkpoint import open_checkpoint
from evener.checkpoint.formats import MXFP4
from evener.checkpoint.hf import Published
from evener.errors import InputError
from evener.ggml import Type
from evener.models.cache_spec import MAX_UNDONE_TOKENS
from evener.pipeline.step import Copy, Free
from evener.planning.memory import stage_memory
from evener.planning.plan import MAX_DRAFTS
from testbed.libllama import errors_beside_libllama, llama_logits
from testbed.models.deepseek import as_published
from testbed.models.settings import settings_of
from testbed.stages import Stages, assert_matches, family_model, rewritten
from worker_svc.backends.ggml.weights import load_weights
from worker_svc.hardware.devices import Cpu, TorchDevice

FAMILIES = "deepseek_v4", "deepseek_v41"
BACKENDS = {"torch": lambda: TorchDevice(1, "cpu"), "ggml": lambda: Cpu(1)}


def prompt(length, seed=0):
    return random.Random(seed).choices(range(258), k=length)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_prompt_past_the_heaviest_compression_gives_libllamas_logits(tmp_path, family):
    model = family_model(tmp_path, family)
    tokens = prompt(290)
    stages = Stages(Cpu(1), model, context=512, chunk=512)
    cuts = 0, 126, *range(127, 131), 280, *range(281, 291)
    ours = [stages.logits((0, start, tokens[start:end])) for start, end in pairwise(cuts)]
    theirs = llama_logits(model.tensors["token_embd.weight"].path, tokens)
    assert_matches(np.concatenate(ours), theirs)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("family", FAMILIES)
def test_rejected_drafts_that_ended_a_group_leave_no_trace(tiny, family, backend):
    model = tiny(family)
    tokens = prompt(290)
    expected = model.logits(tokens)
    checkpoint = open_checkpoint(str(model.path), "none")
    stages = Stages(BACKENDS[backend](), checkpoint, (2,), context=512, chunk=256, spec=MAX_DRAFTS)
    assert_matches(stages.logits((0, 0, tokens[:250])), expected[:250])
    for at in range(250, 262, 2):
        got = stages.logits((0, at, tokens[at : at + 2] + prompt(MAX_DRAFTS - 1, at)), drafts=True)
        assert_matches(got[:2], expected[at : at + 2])
    stages.logits((0, 0, prompt(9, 1)), commands=(Copy(0, 7, 261),))
    got = stages.logits((1, 261, tokens[261:]), commands=(Copy(7, 1, 261), Free(7)))
    assert_matches(got, expected[261:])


def test_a_pools_ring_has_room_for_a_draft_layers_longest_pass():
    assert MAX_UNDONE_TOKENS >= 2 * MAX_DRAFTS


@pytest.mark.parametrize("kv", ["f16", "int8", "f32"])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_caches_take_what_the_plan_charges(tmp_path, family, kv):
    model = family_model(tmp_path, family)
    sizes = {"slots": 3, "context": 1024, "kv_tokens": 1536, "chunk": 64, "kv": kv, "spec": 3}
    (runner,) = Stages(Cpu(1), model, **sizes).stages
    caches = runner.backend.caches.values()
    held = sum(
        x.layout.nbytes for each in caches for x in chain(each.tensors, *each.pending_updates)
    )
    assert held == stage_memory(model.shape, runner.model.layers, **sizes).kv_bytes


def test_a_worker_refuses_a_stage_that_starts_within_a_shared_cache(tmp_path):
    with pytest.raises(InputError, match=r"cannot start at layer 6.* Split at 1, 2, 3, 5, or"):
        Stages(Cpu(1), family_model(tmp_path, "deepseek_v41"), (6,))


def test_the_makers_fp4_and_fp8_files_give_transformers_logits(tiny, tmp_path):
    model = as_published(tiny("deepseek_v4"), settings_of("deepseek_v4"), tmp_path / "model")
    exact = open_checkpoint(str(model.path), "none")
    tokens = prompt(60)
    assert_matches(Stages(Cpu(1), exact).logits((0, 0, tokens)), model.logits(tokens))
    quantised = open_checkpoint(str(model.path), "q8_0")
    assert quantised.tensors["blk.0.ffn_up_exps.weight"].format == MXFP4
    weights = [Stages.reference(x).stages[0].backend.weights for x in (exact, quantised)]
    assert weights[0]["blk.0.ffn_up_exps.weight"].equal(weights[1]["blk.0.ffn_up_exps.weight"])


def test_a_quantised_position_bias_is_loaded_as_floats(tmp_path):
    """llama.cpp's quantiser takes it for a matrix, and cards cannot convert its k-quants."""
    model = family_model(tmp_path, "deepseek_v4", {"": "F32", "attn_compressor_ape": "Q4_K"})
    stored = model.tensors["blk.1.attn_compressor_ape.weight"]
    assert stored.format.name == "Q4_K"
    assert load_weights(Cpu(1).device, [stored])[stored.name].struct.type == Type.F32
    assert errors_beside_libllama(model).max() < 1e-4


def test_a_routers_bias_for_images_is_passed_over(tmp_path):
    model = family_model(tmp_path, "deepseek_v4")
    bias = {"blk.2.exp_probs_b_vl.bias": np.ones(model.config.experts, np.float32)}
    assert rewritten(model, added=bias).tensors.keys() == model.tensors.keys()


@pytest.mark.parametrize(
    ("family", "settings", "complaint"),
    [
        ("deepseek_v4", {"attention.compress_ratios": [0, 4, 8, 4]}, "compresses by 8"),
        ("deepseek_v4", {"attention.compress_ratios": [0, 4]}, "for 2 of its 4 layers"),
        ("deepseek_v4", {"hyper_connection.count": 2}, "2 residual streams"),
        ("deepseek_v4", {"swiglu_clamp_shexp": (1.0, 1.0, 7.0, 1.0)}, "from 1.0 to 7.0"),
        ("deepseek_v4", {"expert_gating_func": 2}, "sqrtsoftplus"),
        ("deepseek_v41", {"attention.compress_ratios": [0, 2]}, "for 2 of its 8 layers"),
        ("deepseek_v41", {"attention.kv_source_layers": [3, 5]}, "layer 2 has no KV source"),
        ("deepseek_v41", {"attention.kv_source_layers": [2, 3, 90]}, "must be index sources"),
        ("deepseek_v41", {"attention.indexer.candidate_source_layer": 90}, "candidate source"),
        ("deepseek_v41", {"attention.indexer.candidate_block_size": 3}, "do not divide 256"),
        ("deepseek_v41", {"attention.indexer.candidate_top_k_blocks": 1}, "too few rows"),
        ("deepseek_v41", {"ple.head_offsets": (0, 1)}, "constants of all its Engram"),
        ("deepseek_v41", {"engram.token_map": [0, 1]}, "token map does not fit"),
    ],
)
def test_settings_that_cannot_be_right_are_refused_by_name(tmp_path, family, settings, complaint):
    model = family_model(tmp_path, family)
    wide = {"ple.layer_multipliers": getattr(model.config, "engram_multipliers", None)}
    with pytest.raises(InputError, match=complaint):
        rewritten(model, wide | settings)


def test_v41_is_refused_from_safetensors():
    with pytest.raises(InputError, match="from a GGUF"):
        Published(settings_of("deepseek_v41"), "model", stored=object())
