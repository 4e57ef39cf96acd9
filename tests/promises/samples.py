"""The models and requests with which a release's stored files are made, and later opened."""

import json

import numpy as np
import safetensors.numpy
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests.promises.surface import fetch

SERVE_FLAGS = "--quantize", "q8_0", "--cpu-workers", 2, "--context", 256, "--kv", "f32"
PLAN_FLAGS = "--context", "256", "--json"
DISK_FLAGS = "--quantize", "none", "--cpu-workers", 1, "--context", 512, "--disk-cache-gib", 1
# One is safetensors and one a GGUF, since the disk cache identifies the two in different ways.
CONVERSATION_MODELS = "hybrid", "windows.gguf"
ROUTING_COUNTS = 10, 20, 30, 40


def complete(url, prompt):
    """Return the greedy reply to these token ids, and how many of them were cached."""
    body = {"prompt": prompt, "n_predict": 8, "temperature": 0, "n_probs": 1}
    body |= {"return_tokens": True, "ignore_eos": True}
    reply = json.loads(fetch(f"{url}/completion", body))
    return {
        "prompt": prompt,
        "cached": reply["timings"]["cache_n"],
        "tokens": reply["tokens"],
        "logprobs": [token["logprob"] for token in reply["completion_probabilities"]],
    }


def write_model(folder, seed):
    """A Mixtral of two small layers, whose tokens are bytes."""
    config = {
        "model_type": "mixtral",
        "vocab_size": 257,
        "hidden_size": 64,
        "intermediate_size": 32,
    }
    config |= {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1}
    config |= {"num_local_experts": 2, "num_experts_per_tok": 2, "max_position_embeddings": 256}
    config |= {"rms_norm_eps": 1e-5, "rope_theta": 1e4, "eos_token_id": 256}
    layer = {f"self_attn.{name}_proj": (64 if name in "qo" else 32, 64) for name in "qkvo"}
    layer |= {"input_layernorm": (64,), "post_attention_layernorm": (64,)}
    layer |= {"block_sparse_moe.gate": (2, 64)}
    for name, shape in {"w1": (32, 64), "w2": (64, 32), "w3": (32, 64)}.items():
        layer |= {f"block_sparse_moe.experts.{n}.{name}": shape for n in range(2)}
    shapes = {"model.embed_tokens": (257, 64), "lm_head": (257, 64), "model.norm": (64,)}
    shapes |= {f"model.layers.{n}.{name}": shape for n in range(2) for name, shape in layer.items()}
    rng = np.random.default_rng(seed)
    tensors = {
        f"{name}.weight": rng.standard_normal(shape, np.float32) / (8 if shape[1:] else 1)
        for name, shape in shapes.items()
    }
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "<|end|>"]
    tokenizer = Tokenizer(models.BPE({token: id for id, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(tokens[-1:])
    folder.mkdir(parents=True)
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "chat_template.jinja").write_text(
        "{% for m in messages %}{{ m.content }}{% endfor %}"
    )
    return folder
