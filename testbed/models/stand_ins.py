"""Stand-ins for published GGUFs have their keys, tensor names and sizes, but a hole for weights.

They are spelt out here, so that they owe nothing to the families that must read them. The keys and
the counts of tensors are those in users' logs of llama.cpp loading the published files, but for
DeepSeek's two keys for expert groups, which newer converters add.
"""

import math
from dataclasses import dataclass

import gguf
import numpy as np

from evener.checkpoint.formats import FORMATS

_BY_NAME = {kind.name: kind for kind in FORMATS.values()}


@dataclass
class StandIn:
    architecture: str
    keys: dict
    vocabulary: int
    layers: list[dict]  # of shapes, by role
    expert_format: str
    tensors: int
    billions: int  # of parameters, as published

    def shapes(self):
        """Yield the GGUF name and the shape of each of the model's tensors."""
        hidden = self.keys["embedding_length"]
        yield "token_embd.weight", (self.vocabulary, hidden)
        yield "output.weight", (self.vocabulary, hidden)
        yield "output_norm.weight", (hidden,)
        for index, layer in enumerate(self.layers):
            for role, shape in layer.items():
                yield f"blk.{index}.{role}" + ("" if role.endswith(".bias") else ".weight"), shape

    def parameters(self):
        return sum(math.prod(shape) for _, shape in self.shapes())

    def write(self, path):
        """Write the GGUF as a sparse file, with a real header and no weights, and return `path`."""
        writer, nbytes = gguf.GGUFWriter(path, self.architecture), 0
        writer.add_tokenizer_model("none")
        kinds = gguf.GGUFValueType
        sizes = {"block_count": len(self.layers), "vocab_size": self.vocabulary}
        for key, value in (self.keys | sizes).items():
            kind = kinds.UINT32 if type(value) is int else kinds.get_type(value)
            writer.add_key_value(f"{self.architecture}.{key}", value, kind)
        for name, shape in self.shapes():
            kind = _BY_NAME[self._format(name, shape)]
            writer.add_tensor_info(name, shape, np.dtype(np.float32), kind.nbytes(shape), kind.id)
            nbytes += kind.nbytes(shape) + 32  # with room for GGUF's alignment
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        writer.close()
        with path.open("ab") as file:
            file.truncate(file.tell() + nbytes)
        return path

    def _format(self, name, shape):
        """Return the name of the ggml type in which this tensor is stored."""
        if len(shape) == 1 or name.endswith((".bias", "ffn_gate_inp.weight")):
            return "F32"
        fits = shape[-1] % _BY_NAME[self.expert_format].block_values == 0
        return self.expert_format if "_exps" in name and fits else "Q8_0"


def _attention(hidden, queries, keys):
    """Return an attention block's shapes by role. `queries` and `keys` are all heads' widths."""
    return {
        "attn_norm": (hidden,),
        "attn_q": (queries, hidden),
        "attn_k": (keys, hidden),
        "attn_v": (keys, hidden),
        "attn_output": (hidden, queries),
    }


def _mlp(hidden, width, suffix="", *experts):
    """Return a gated MLP's shapes by role, each role ending in `suffix`.

    If a number of `experts` is given, it becomes each shape's first axis.
    """
    return {
        f"ffn_gate{suffix}": (*experts, width, hidden),
        f"ffn_up{suffix}": (*experts, width, hidden),
        f"ffn_down{suffix}": (*experts, hidden, width),
    }


def _experts(hidden, width, count):
    """Return the shapes, by role, of a router and `count` experts of this inner width."""
    return {"ffn_gate_inp": (count, hidden)} | _mlp(hidden, width, "_exps", count)


def _biases(matrices):
    """Return the role and shape of a bias for each matrix among these shapes."""
    return {f"{role}.bias": shape[:-1] for role, shape in matrices.items() if len(shape) > 1}


_GPT_OSS = _attention(2880, 4096, 512) | _experts(2880, 2880, 128)
_GPT_OSS |= _biases(_GPT_OSS) | {"attn_sinks": (64,), "post_attention_norm": (2880,)}

_GLM = _attention(4096, 12288, 1024) | {"post_attention_norm": (4096,)}
_GLM |= {"attn_q.bias": (12288,), "attn_k.bias": (1024,), "attn_v.bias": (1024,)}
_GLM_MOE = _GLM | _experts(4096, 1408, 128) | _mlp(4096, 1408, "_shexp")
_GLM_MOE["exp_probs_b.bias"] = (128,)
_GLM_DRAFT = _GLM_MOE | {
    "nextn.eh_proj": (4096, 8192),
    **dict.fromkeys(["nextn.embed_tokens", "nextn.shared_head_head"], (151_552, 4096)),
    **dict.fromkeys(["nextn.enorm", "nextn.hnorm", "nextn.shared_head_norm"], (4096,)),
}

_DEEPSEEK = {
    "attn_norm": (7168,),
    "attn_q_a": (1536, 7168),
    "attn_q_a_norm": (1536,),
    "attn_q_b": (24576, 1536),
    "attn_kv_a_mqa": (576, 7168),
    "attn_kv_a_norm": (512,),
    "attn_k_b": (128, 512, 128),
    "attn_v_b": (128, 128, 512),
    "attn_output": (7168, 16384),
    "ffn_norm": (7168,),
}
_DEEPSEEK_MOE = _DEEPSEEK | _experts(7168, 2048, 256) | _mlp(7168, 2048, "_shexp")
_DEEPSEEK_MOE["exp_probs_b.bias"] = (256,)

_MINIMAX = _attention(3072, 6144, 1024) | _experts(3072, 1536, 256)
_MINIMAX |= {"attn_q_norm": (6144,), "attn_k_norm": (1024,), "ffn_norm": (3072,)}
_MINIMAX["exp_probs_b.bias"] = (256,)

STAND_INS = {
    "gpt-oss-120b": StandIn(
        architecture="gpt-oss",
        keys={
            "context_length": 131_072,
            "embedding_length": 2880,
            "feed_forward_length": 2880,
            "attention.head_count": 64,
            "attention.head_count_kv": 8,
            "attention.key_length": 64,
            "attention.value_length": 64,
            "attention.layer_norm_rms_epsilon": 1e-5,
            "attention.sliding_window": 128,
            "rope.freq_base": 150_000.0,
            "rope.scaling.type": "yarn",
            "rope.scaling.factor": 32.0,
            "rope.scaling.original_context_length": 4096,
            "expert_count": 128,
            "expert_used_count": 4,
            "expert_feed_forward_length": 2880,
        },
        vocabulary=201_088,
        layers=[_GPT_OSS] * 36,
        expert_format="MXFP4",
        tensors=687,
        billions=117,
    ),
    "GLM-4.5-Air": StandIn(
        architecture="glm4moe",
        keys={
            "context_length": 131_072,
            "embedding_length": 4096,
            "feed_forward_length": 10944,
            "attention.head_count": 96,
            "attention.head_count_kv": 8,
            "attention.key_length": 128,
            "attention.value_length": 128,
            "attention.layer_norm_rms_epsilon": 1e-5,
            "rope.freq_base": 1e6,
            "rope.dimension_count": 64,
            "leading_dense_block_count": 1,
            "nextn_predict_layers": 1,
            "expert_count": 128,
            "expert_used_count": 8,
            "expert_shared_count": 1,
            "expert_feed_forward_length": 1408,
            "expert_gating_func": 2,
            "expert_weights_scale": 1.0,
            "expert_weights_norm": True,
        },
        vocabulary=151_552,
        layers=[_GLM | _mlp(4096, 10944), *[_GLM_MOE] * 45, _GLM_DRAFT],
        expert_format="Q4_K",
        tensors=803,
        billions=110,  # with its draft layer
    ),
    "DeepSeek-V3": StandIn(
        architecture="deepseek2",
        keys={
            "context_length": 163_840,
            "embedding_length": 7168,
            "feed_forward_length": 18432,
            "attention.head_count": 128,
            "attention.head_count_kv": 1,
            "attention.key_length": 576,
            "attention.value_length": 512,
            "attention.key_length_mla": 192,
            "attention.value_length_mla": 128,
            "attention.q_lora_rank": 1536,
            "attention.kv_lora_rank": 512,
            "attention.layer_norm_rms_epsilon": 1e-6,
            "rope.freq_base": 10_000.0,
            "rope.dimension_count": 64,
            "rope.scaling.type": "yarn",
            "rope.scaling.factor": 40.0,
            "rope.scaling.original_context_length": 4096,
            "rope.scaling.yarn_log_multiplier": 0.1,
            "leading_dense_block_count": 3,
            "expert_count": 256,
            "expert_used_count": 8,
            "expert_shared_count": 1,
            "expert_group_count": 8,
            "expert_group_used_count": 4,
            "expert_feed_forward_length": 2048,
            "expert_gating_func": 2,
            "expert_weights_scale": 2.5,
            "expert_weights_norm": True,
        },
        vocabulary=129_280,
        layers=[*[_DEEPSEEK | _mlp(7168, 18432)] * 3, *[_DEEPSEEK_MOE] * 58],
        expert_format="Q4_K",
        tensors=1086,
        billions=671,
    ),
    "MiniMax-M2": StandIn(
        architecture="minimax-m2",
        keys={
            "context_length": 196_608,
            "embedding_length": 3072,
            "feed_forward_length": 1536,
            "attention.head_count": 48,
            "attention.head_count_kv": 8,
            "attention.key_length": 128,
            "attention.value_length": 128,
            "attention.layer_norm_rms_epsilon": 1e-6,
            "rope.freq_base": 5e6,
            "rope.dimension_count": 64,
            "expert_count": 256,
            "expert_used_count": 8,
            "expert_feed_forward_length": 1536,
            "expert_gating_func": 2,
        },
        vocabulary=200_064,
        layers=[_MINIMAX] * 62,
        expert_format="Q4_K",
        tensors=809,
        billions=229,
    ),
}
