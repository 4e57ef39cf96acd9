"""These tiny random models are made and run by transformers, which is the oracle."""

import copy
import json
import re
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np
import safetensors.numpy
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from evener.checkpoint import open_checkpoint
from testbed.models.deepseek import TinyGguf, random_config
from testbed.models.random_gguf import write_model
from testbed.models.settings import settings_of
from worker_svc.backends.storage import read_bytes

SPECIAL = ["<|end|>", "<|role|>"]
TEMPLATE = (
    "{% for m in messages %}<|role|>{{ m.role }}\n{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|role|>assistant\n{% endif %}"
)


@dataclass
class Tiny:
    path: Path
    model: transformers.PreTrainedModel

    def logits(self, tokens):
        with torch.inference_mode():
            return self.model(torch.tensor([list(tokens)])).logits[0]

    def greedy(self, prompt, count):
        """Return the `count` tokens that transformers generates greedily after `prompt`."""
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


def _with_head(config):
    """Return a new transformers model with a language-model head, for this config.

    transformers gives GLM-5.3 a head only together with a vision tower, so that gets a tiny one.
    """
    if config.model_type != "glm5_next_text":
        return transformers.AutoModelForCausalLM.from_config(config)
    vision = {"depth": 1, "hidden_size": 16, "num_heads": 2, "intermediate_size": 16}
    vision |= {"out_hidden_size": config.hidden_size, "projection_intermediate_size": 16}
    whole = transformers.Glm5NextConfig(text_config=config, vision_config=vision)
    return transformers.Glm5NextForConditionalGeneration(whole)


def make_tiny(variant, path, **overrides):
    """Save a tiny random model with a tokenizer at `path`, and return it with its oracle.

    `variant` names a config in `settings.py`, and `overrides` change its settings. The oracle is
    transformers, except for DeepSeek V4.1, which is written as a GGUF for libllama to run.
    """
    if variant == "deepseek_v41":
        config = random_config(settings_of(variant) | overrides)
        return TinyGguf(write_model(path.with_suffix(".gguf"), config, {"": "F32"}))
    torch.set_num_threads(1)  # idle threads spin, and starve the servers under test
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**copy.deepcopy(settings_of(variant) | overrides))
    model = _with_head(config).eval()
    with torch.no_grad():
        learnt = ("e_score_correction_bias", "layer_scalar")
        buffers = [each for each in model.named_buffers() if each[0].endswith(learnt)]
        for name, weight in [*model.named_parameters(), *buffers]:
            if name.endswith("A_log"):
                weight.uniform_(-5, 0)  # some heads must remember across whole chunks
            elif name.endswith("gate_up_proj_bias"):
                weight.normal_(0, 4)  # some values must reach gpt-oss's limit of 7
            elif weight.dim() == 1:
                weight += torch.rand_like(weight) - 0.5  # around the zero or one that it began at
            else:
                weight.normal_(0, weight.shape[-1] ** -0.5)
        for module in model.modules():
            if hasattr(module, "tid2eid"):
                module.tid2eid.random_(config.n_routed_experts)
            if getattr(module, "scaling", None) == 1:  # Gemma's norms learn to scale its scores
                module.q_norm.weight *= module.head_dim**-0.5
    model.save_pretrained(path)
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=byte_tokenizer(), eos_token=SPECIAL[0], chat_template=TEMPLATE
    ).save_pretrained(path)
    return Tiny(path, model)


def write_gguf(tiny, path, quantize="none", shards=0, edit=lambda metadata, tensors: None):
    """Write the model `tiny` as a GGUF with its tokenizer, and return the files' paths.

    With `shards`, the tensors are split over about that many files, after a first that has only
    metadata. `edit(metadata, tensors)` may change both dicts before they are written.
    """
    checkpoint = open_checkpoint(str(tiny.path), quantize)
    vocabulary = byte_tokenizer().get_vocab()
    metadata = checkpoint.config.to_gguf() | {
        "general.architecture": checkpoint.config.architecture,
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": sorted(vocabulary, key=vocabulary.get),
        "tokenizer.ggml.token_type": [3] * len(SPECIAL) + [1] * 256,  # control, then normal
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


def with_draft_layer(folder):
    """Add a random draft (MTP) layer to the model saved in `folder`, and return all its tensors.

    transformers has no such layer, so its tensors get the names that published checkpoints use.
    """
    config, rng = json.loads((folder / "config.json").read_text()), np.random.default_rng(0)
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    text = config.get("text_config", config)
    layers, hidden = text["num_hidden_layers"], text["hidden_size"]
    queries = [name for name in tensors if re.search(r"\.self_attn\.q_(a_)?proj\.", name)]
    attending = queries[-1].split("self_attn")[0]

    def like(prefix, new_prefix):
        """Return the shapes of the tensors under `prefix`, by their names under `new_prefix`."""
        names = (name for name in tensors if name.startswith(prefix))
        names = (name for name in names if not re.search(r"\.ple\.|\.hc_(attn|ffn)_", name))
        return {new_prefix + name.removeprefix(prefix): tensors[name].shape for name in names}

    if config["model_type"] in ("glm4_moe", "glm5_next"):
        own = f"{attending.partition('layers.')[0]}layers.{layers}."
        shapes = like(attending, own) | {f"{own}eh_proj.weight": (hidden, 2 * hidden)}
        shapes |= {
            f"{own}{name}.weight": (hidden,) for name in ("enorm", "hnorm", "shared_head.norm")
        }
        text["num_nextn_predict_layers"] = 1
    else:
        shapes = like(attending, "mtp.layers.0.")
        shapes["mtp.pre_fc_norm_embedding.weight"] = (hidden,)
        shapes["mtp.pre_fc_norm_hidden.weight"] = (config.get("hc_count", 1) * hidden,)
        if "hc_count" in config:
            shapes |= like("model.hyper_connection_mixer.", "mtp.hyper_connection_mixer.")
            shapes |= {
                f"mtp.fc_{part}.weight": (hidden, hidden) for part in ("embedding", "hidden")
            }
        else:
            shapes |= {"mtp.fc.weight": (hidden, 2 * hidden), "mtp.norm.weight": (hidden,)}
        config["mtp_num_hidden_layers"] = 1
    tensors |= {name: rng.standard_normal(shape, np.float32) / 8 for name, shape in shapes.items()}
    safetensors.numpy.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))
    return tensors
