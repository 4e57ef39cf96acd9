"""Both Evener and llama.cpp load these random models, whose shapes suit every card's kernels."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import pre_tokenizers

from evener.checkpoint.convert import write_gguf
from evener.checkpoint.gguf_file import read_header
from evener.checkpoint.hf import Published
from evener.models import FAMILIES, config_for
from evener.models.config import Config
from evener.models.layers.latent_attention import LatentSettings
from testbed.models import deepseek
from testbed.models.settings import settings_of
from worker_svc.probe.random_model import FLASH_NEXT_SIZES, tensor_table, write_random_model

# Four of Qwen3.8-Flash-Next's layers, with a smaller vocabulary and n-gram table.
WIDE = config_for(
    **FLASH_NEXT_SIZES,
    vocabulary=8192,
    trained_context=262_144,
    heads=24,
    head_dim=256,
    rotary_dim=64,
    rope_base=1e7,
    experts=512,
    top_k=10,
    expert_width=640,
    shared_width=640,
    ngram_layers=(1,),
    ngram_size=3,
    ngram_taps=4,
    ngram_width=160,
    ngram_rows=16 * 4099,
    ngram_multipliers=(3**27, 5**18, 7**15),
    ngram_offsets=tuple(range(0, 16 * 4099, 4099)),
    ngram_moduli=(4099,) * 16,
)
# As deep as Qwen3.8-Flash-Next, so that a step's fixed costs weigh what they do in that model.
FULL = WIDE.model_copy(update={"layers": 48, "index_groups": WIDE.index_groups * 12})
_DENSE_FORMATS = dict.fromkeys(("", "ssm_alpha", "ssm_beta"), "Q8_0")
# As in the published files.
WIDE_FORMATS = _DENSE_FORMATS | {
    "ffn_gate_exps": "IQ3_S",
    "ffn_up_exps": "IQ2_S",
    "ffn_down_exps": "Q2_0",
}
# All of its layers and experts, at a width whose arithmetic is nearly free, as a fast card's is.
THIN = WIDE.model_copy(
    update={
        "layers": 48,
        "hidden": 64,
        "heads": 2,
        "kv_heads": 1,
        "head_dim": 64,
        "rotary_dim": 16,
        "expert_width": 32,
        "shared_width": 32,
        "delta_key_heads": 1,
        "delta_key_dim": 32,
        "delta_heads": 2,
        "delta_inner": 64,
        "stream_rank": 32,
        "index_dim": 64,
        "index_groups": (0, 0, 0, 4) * 12,
        "ngram_width": 4,
    }
)
THIN_FORMATS = _DENSE_FORMATS

_DENSE: dict[str, Any] = {
    "layers": 3,
    "hidden": 128,
    "feed_forward": 64,
    "vocabulary": 288,
    "trained_context": 4096,
    "heads": 4,
    "kv_heads": 2,
    "head_dim": 64,
}
_MOE: dict[str, Any] = _DENSE | {"experts": 8, "top_k": 2}
_HYBRID: dict[str, Any] = _MOE | {
    "attention_every": 2,
    "rotary_dim": 16,
    "shared_width": 64,
    "delta_taps": 4,
    "delta_key_heads": 2,
    "delta_key_dim": 32,
    "delta_heads": 4,
    "delta_inner": 128,
}
_SCALES = {"embedding_scale": 3.0, "residual_scale": 0.7, "logit_divisor": 2.0}
FAMILY_CONFIGS = {
    "granitemoe": config_for(architecture="granitemoe", attention_scale=0.1, **_MOE | _SCALES),
    "llama": config_for(architecture="llama", **_DENSE),
    "mixtral": config_for(architecture="llama", **_MOE),
    "qwen3": config_for(architecture="qwen3", **_DENSE),
    "qwen3_moe": config_for(architecture="qwen3moe", **_MOE),
    "qwen3_next": config_for(architecture="qwen3next", **_HYBRID),
    "qwen3_5_moe": config_for(architecture="qwen35moe", **_HYBRID),
    "qwen4_exp": config_for(
        architecture="qwen4exp",
        streams=4,
        stream_rank=32,
        index_heads=32,  # with few, many groups would tie at a score of 0
        index_dim=128,
        index_budget=16,
        index_groups=(0, 4, 0),
        ngram_layers=(0,),
        ngram_size=3,
        ngram_taps=4,
        ngram_width=32,
        ngram_rows=4 * 101,
        ngram_multipliers=WIDE.ngram_multipliers,
        ngram_offsets=(0, 101, 202, 303),
        ngram_moduli=(101,) * 4,
        **_HYBRID,
    ),
}
# In place of a tiny config's own sizes.
_CARD_SIZES = {
    "vocab_size": 288,
    "hidden_size": 128,
    "head_dim": 64,
    "global_head_dim": 512,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_num_value_heads": 4,
    "indexer_head_dim": 128,
    "indexer_n_heads": 32,
    "index_head_dim": 128,
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "qk_nope_head_dim": 32,
    "v_head_dim": 32,
    "rms_norm_eps": 1e-6,  # llama.cpp norms a delta net's keys with this too
}


def _at_card_sizes(family: str) -> Config:
    """Return a family's tiny config, with the widths that cards' kernels accept."""
    settings = settings_of(family)
    settings |= {key: size for key, size in _CARD_SIZES.items() if settings.get(key)}
    # llama.cpp always rounds the ends of YaRN's ramp.
    return Published(settings, family).config.model_copy(update={"yarn_truncate": True})


FAMILY_CONFIGS |= {
    name: deepseek.random_config(settings_of(name) | deepseek.CARD_SIZES)
    for name in ("deepseek_v4", "deepseek_v41")
}
FAMILY_CONFIGS |= {name: _at_card_sizes(name) for name in FAMILIES if name not in FAMILY_CONFIGS}


# Settings that GGUF lists by layer, and how a draft layer's follows from the others'.
_OF_DRAFT_LAYER = {
    "attention.compress_ratios": max,
    "attention.head_count_kv": max,
    "attention.recurrent_layers": lambda others: False,
}


def write_model(
    path: Path,
    config: Config,
    formats: Mapping[str, str],
    has_draft: bool = False,
    alike: bool = False,
) -> Path:
    """Write a GGUF of random weights that both Evener and llama.cpp load, and return `path`.

    `formats` has ggml's types by tensor role, with "" for the default. `has_draft` adds a draft
    (MTP) layer. With `alike`, tensors of one shape are equal, which is quicker to write.
    """
    metadata = _llama_cpp_metadata(config)
    if has_draft:
        stated = config.to_gguf() | metadata
        for key, of_draft in _OF_DRAFT_LAYER.items():
            by_layer = stated.get(key := f"{config.architecture}.{key}")
            if isinstance(by_layer, tuple | list):
                metadata[key] = type(by_layer)([*by_layer, of_draft(by_layer)])
    write_random_model(path, config, formats, metadata, alike, has_draft)
    # Gemma does not scale its scores, and a latent's are sums over its whole rank. Trained norms
    # make up for that. Without them attention would be so sharp as to magnify any rounding.
    is_latent = isinstance(config, LatentSettings)
    role = "attn_q_a_norm" if is_latent else "attn_q_norm"
    if is_latent or getattr(config, "attention_scale", None) == 1:
        for name, tensor in read_header(path).tensors.items():
            if name.endswith(f"{role}.weight"):
                weights = np.memmap(path, np.float32, "r+", tensor.offset, tensor.shape)
                weights *= 0.25 if is_latent else len(weights) ** -0.5
    return path


def write_sparse_model(path: Path, config: Config, formats: Mapping[str, str]) -> None:
    """Write a model whose weights are a hole in the file."""
    infos = tensor_table(config, formats)
    write_gguf(path, config, [(info, []) for info in infos], _llama_cpp_metadata(config))
    with path.open("ab") as file:
        # Each tensor may need up to 32 bytes of padding, for GGUF's alignment.
        file.truncate(file.tell() + sum(info.nbytes + 32 for info in infos))


def _llama_cpp_metadata(config: Config) -> dict[str, Any]:
    """Return GGUF keys for a byte-level tokenizer, and the settings that only llama.cpp needs."""
    end = "<|endoftext|>"
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), end, "ĠĠ"]
    tokens += [f"Ġw{number}" for number in range(config.vocabulary - len(tokens))]
    tokenizer = {
        "model": "gpt2",
        "pre": "qwen2",
        "tokens": tuple(tokens),
        "token_type": [3 if token == end else 1 for token in tokens],  # control, or normal
        "merges": ("Ġ Ġ",),
        "eos_token_id": tokens.index(end),
        "add_bos_token": False,
    }
    stated = config.model_dump()
    settings: dict[str, Any] = {
        "attention.value_length": stated.get("latent_rank", config.head_dim),
        "attention.value_length_swa": stated.get("window_head_dim"),
        "embedding_length_per_layer_input": stated.get(
            "ngram_width", stated.get("engram_width", 0)
        ),
        "leading_dense_block_count": len(stated.get("dense_layers", ())),
    }
    if "delta_heads" in stated:
        settings["rope.dimension_sections"] = [11, 11, 10, 0]
    if "index_groups" in stated:
        settings["attention.compress_ratios"] = list(config.index_groups)
    if stated.get("ngram_layers"):
        settings |= {
            "ple.layers": list(config.ngram_layers),
            "ple.heads_per_ngram": len(config.ngram_moduli) // (config.ngram_size - 1),
        }
    return {f"tokenizer.ggml.{key}": value for key, value in tokenizer.items()} | {
        f"{config.architecture}.{key}": value for key, value in settings.items()
    }
