"""Tiny random models, made and run by transformers, which is the oracle."""

import copy
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from evener.checkpoint import open_checkpoint
from worker_svc.backends.storage import read_bytes

SPECIAL = ["<|end|>", "<|role|>"]
TEMPLATE = (
    "{% for m in messages %}<|role|>{{ m.role }}\n{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|role|>assistant\n{% endif %}"
)
_COMMON = {
    "vocab_size": 258,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 8192,
    "bos_token_id": 0,
    "eos_token_id": 0,
}
_EXPERTS = {
    "num_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
    "norm_topk_prob": True,
}
_HYBRID = _EXPERTS | {
    "head_dim": 32,
    # A narrow head's output can be near zero, where a norm with less would magnify rounding.
    "rms_norm_eps": 1e-3,
    "shared_expert_intermediate_size": 64,
    "layer_types": ["linear_attention", "linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 16,
    "rope_parameters": {"rope_type": "default", "rope_theta": 300.0, "partial_rotary_factor": 0.5},
}
_YARN = {
    "rope_type": "yarn",
    "rope_theta": 300.0,
    "factor": 4.0,
    "original_max_position_embeddings": 2048,
}
_QWEN4 = _HYBRID | {
    "model_type": "qwen4_exp_text",
    "output_gate_type": "sigmoid",
    "eos_token_id": 1,
    "hc_count": 4,
    "hc_lowrank": 32,
    # A query reads 16 of its earlier tokens, so prompts of 30 and more drop keys.
    "indexer_budget": 16,
    "indexer_compress_ratio": 4,
    "indexer_n_heads": 16,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 24,
    "ple_layer_ids": [2],
    "ple_embed_dim": 128,
    "heads_per_ngram": 2,
    "ngram_vocab_size_base": 500,
    "split_ngram_parts": 4,
}
_LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
# Every setting is away from its default, so that ignoring one shows.
VARIANTS = {
    "granitemoe": {
        "model_type": "granitemoe",
        "num_local_experts": 8,
        "num_experts_per_tok": 3,
        "attention_multiplier": 0.4,
        "embedding_multiplier": 3.0,
        "residual_multiplier": 0.7,
        "logits_scaling": 2.0,
        "tie_word_embeddings": True,
        "rope_parameters": {"rope_type": "default", "rope_theta": 300.0},
    },
    "llama": {"model_type": "llama", "head_dim": 32, "rms_norm_eps": 1e-2},
    "llama-llama3-rope": {"model_type": "llama", "rope_parameters": _LLAMA3_ROPE},
    "llama-linear-rope": {
        "model_type": "llama",
        "rope_parameters": {"rope_type": "linear", "rope_theta": 500.0, "factor": 4.0},
    },
    "llama-yarn": {"model_type": "llama", "rope_parameters": _YARN},
    "mixtral": {"model_type": "mixtral", "num_local_experts": 6, "num_experts_per_tok": 2},
    "qwen3": {"model_type": "qwen3", "head_dim": 32, "tie_word_embeddings": True},
    "qwen3_moe": _EXPERTS | {"model_type": "qwen3_moe", "head_dim": 32, "rope_parameters": _YARN},
    "qwen3_next": _HYBRID | {"model_type": "qwen3_next"},
    "qwen3_5_moe": _HYBRID | {"model_type": "qwen3_5_moe_text"},
    "qwen4_exp": _QWEN4,
    "qwen4_exp-yarn": _QWEN4 | {"rope_parameters": _YARN | {"partial_rotary_factor": 0.5}},
}


@dataclass
class Tiny:
    path: Path
    model: transformers.PreTrainedModel

    def logits(self, tokens):
        with torch.inference_mode():
            return self.model(torch.tensor([list(tokens)])).logits[0]

    def greedy(self, prompt, count):
        tokens = list(prompt)
        for _ in range(count):
            tokens.append(int(self.logits(tokens)[-1].argmax()))
        return tokens[len(prompt) :]


def byte_tokenizer():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(SPECIAL + alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL)
    return tokenizer


def make_tiny(variant, path, **overrides):
    torch.set_num_threads(1)  # idle threads spin, and starve the servers under test
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        **copy.deepcopy(_COMMON | VARIANTS[variant] | overrides)
    )
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if name.endswith("A_log"):
                weight.uniform_(-5, 0)  # some heads must remember across whole chunks
            elif weight.dim() == 1:
                weight += torch.rand_like(weight) - 0.5  # around the zero or one that it began at
            else:
                weight.normal_(0, weight.shape[-1] ** -0.5)
    model.save_pretrained(path)
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=byte_tokenizer(), eos_token=SPECIAL[0], chat_template=TEMPLATE
    ).save_pretrained(path)
    return Tiny(path, model)


def write_gguf(tiny, path, quantize="none", shards=0, edit=lambda metadata, tensors: None):
    """`tiny` as a GGUF with its tokenizer inside. `edit` may change it before it is written."""
    checkpoint = open_checkpoint(str(tiny.path), quantize)
    vocabulary = byte_tokenizer().get_vocab()
    metadata = checkpoint.config.to_gguf() | {
        "general.architecture": checkpoint.config.architecture,
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": sorted(vocabulary, key=vocabulary.get),
        "tokenizer.ggml.token_type": [3] * len(SPECIAL) + [1] * 256,
        "tokenizer.ggml.eos_token_id": 0,
        "tokenizer.chat_template": TEMPLATE,
    }
    tensors = {
        name: (read_bytes(t).reshape(*t.shape[:-1], -1), gguf.GGMLQuantizationType(t.format.id))
        for name, t in checkpoint.tensors.items()
    }
    edit(metadata, tensors)
    writer = gguf.GGUFWriter(
        path,
        metadata.pop("general.architecture"),
        split_max_tensors=-(-len(tensors) // shards) if shards else 0,
        small_first_shard=bool(shards),
    )
    for key, value in metadata.items():
        value = list(value) if isinstance(value, tuple) else value
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, (data, kind) in tensors.items():
        writer.add_tensor(name, np.ascontiguousarray(data), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return sorted(path.parent.glob(f"{path.stem}*.gguf"))
