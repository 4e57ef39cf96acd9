"""Make tiny DeepSeek V4 and V4.1 models and their files, in the words of their makers' configs."""

import copy
import json
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import safetensors.torch
import torch

from evener.checkpoint.hf import Published

_TINY = {
    "num_key_value_heads": 1,
    "head_dim": 32,
    "qk_rope_head_dim": 8,
    "q_lora_rank": 32,
    "o_groups": 2,
    "o_lora_rank": 32,
    "sliding_window": 11,
    "index_n_heads": 32,  # with few, many rows would tie at a score of 0
    "index_head_dim": 64,
    "index_topk": 5,
    "rope_theta": 300.0,
    "compress_rope_theta": 900.0,
    "rope_scaling": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 2048},
    "hc_sinkhorn_iters": 3,
    "hc_eps": 1e-2,
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "n_shared_experts": 1,
    "moe_intermediate_size": 32,
    "intermediate_size": 32,
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.7,
    "scoring_func": "sqrtsoftplus",
    "swiglu_limit": 1.0,
    "hc_mult": 4,
    "rms_norm_eps": 1e-5,
}
TINY_V4 = _TINY | {
    "model_type": "deepseek_v4",
    "compress_ratios": [0, 4, 128, 4],
    "num_hash_layers": 2,
}
# It has every kind of layer, and stages may start at layers 1, 2, 3 and 5.
TINY_V41 = _TINY | {
    "model_type": "deepseek_v41",
    "num_hidden_layers": 8,
    "compress_ratios": [0, 0, 2, 2, 2, 1, 1, 1],
    "kv_source_layer_ids": [2, 3, 5],
    "index_source_layer_ids": [2, 3, 5, 6],
    "candidate_source_layer_id": 5,
    "candidate_topk_blocks": 3,
    "candidate_block_size": 4,
    "engram_layer_ids": [1, 3],
    "engram_max_ngram_size": 4,
    "engram_n_heads": 2,
    "engram_head_dim": 32,
    "engram_vocab_size": 101,
}
# Cards' kernels take these.
CARD_SIZES = {
    "vocab_size": 288,
    "hidden_size": 128,
    "head_dim": 512,
    "qk_rope_head_dim": 64,
    "index_head_dim": 128,
}


def random_config(settings):
    """Return Evener's config for these settings of a DeepSeek config.json.

    A model with Engram (n-gram embedding) layers gets made-up hashing constants, which otherwise
    only a converted GGUF has.
    """
    config = Published(settings, settings["model_type"]).config
    if "engram_layer_ids" not in settings:
        return config
    rng = np.random.default_rng(0)
    largest = 2**62 // config.vocabulary
    constants = {
        "engram_multipliers": rng.integers(largest, size=len(config.engram_multipliers)) | 1,
        "engram_moduli": np.subtract(config.engram_moduli, range(len(config.engram_moduli))),
        "engram_token_map": rng.integers(config.vocabulary // 2, size=config.vocabulary),
    }
    constants = {name: tuple(values.tolist()) for name, values in constants.items()}
    return config.model_copy(update=constants | {"engram_pad_token": 2})


@dataclass
class TinyGguf:
    """transformers lacks this model, so libllama is its oracle."""

    path: Path

    def logits(self, tokens):
        from testbed.libllama import llama_logits  # that module imports this one

        return torch.from_numpy(llama_logits(self.path, list(tokens)))


def as_published(tiny, settings, folder, has_fp8=True):
    """Write a tiny DeepSeek V4 into `folder`, with the names and formats of DeepSeek's own files.

    Experts are random FP4, and with `has_fp8` attention's matrices are FP8, each with scales that
    are powers of two. `settings` go into config.json. Return a copy of `tiny` whose path is
    `folder`, and whose transformers model has those weights dequantised.
    """
    torch.manual_seed(0)
    exact = safetensors.torch.load_file(tiny.path / "model.safetensors")
    stored = {}
    for name, weights in exact.items():
        own = _makers_name(name)
        if ".ffn.experts." in name:
            stored[own], scales, exact[name] = _random_fp4(*weights.shape)
        elif has_fp8 and re.search(r"\.attn\.w[qo]_[ab]\.", name):
            scales = torch.full([-(-size // 128) for size in weights.shape], 2.0**-7)
            stored[own] = (weights * 2**7).to(torch.float8_e4m3fn)
            exact[name] = stored[own].float() * 2**-7
        else:
            stored[own] = weights
            continue
        stored[own.replace(".weight", ".scale")] = scales.to(torch.float8_e8m0fnu)
    packing = {"quant_method": "fp8", "scale_fmt": "ue8m0", "weight_block_size": [128, 128]}
    config = settings | {"architectures": ["DeepseekV4ForCausalLM"], "expert_dtype": "fp4"}
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": packing}))
    safetensors.torch.save_file(stored, folder / "model.safetensors")

    plain = folder.with_name("dequantised")
    tiny.model.config.save_pretrained(plain)
    safetensors.torch.save_file(exact, plain / "model.safetensors", {"format": "pt"})
    published = copy.copy(tiny)
    published.path = folder
    published.model = type(tiny.model).from_pretrained(plain).eval()
    return published


def _makers_name(name):
    """Return DeepSeek's own name for a tensor that transformers saved under `name`."""
    name = name.removeprefix("model.").replace("embed_tokens", "embed")
    return name.replace("hc_head.hc_", "hc_head_").replace(".attn.norm.", ".attn.kv_norm.")


def _random_fp4(rows, columns):
    """Return a random FP4 matrix as packed bytes, their scales, and the values that they mean.

    A byte holds two codes, the first in its low half. Each 32 columns share a scale.
    """
    codes = torch.randint(16, (rows, columns))
    scales = 2.0 ** torch.randint(-5, -3, (rows, columns // 32))
    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])[codes % 8]
    values = torch.where(codes < 8, magnitudes, -magnitudes) * scales.repeat_interleave(32, 1)
    packed = (codes[:, ::2] + 16 * codes[:, 1::2]).to(torch.uint8).view(torch.int8)
    return packed, scales, values
