"""A tensor's GGUF name tells what it is for. Those names are the same in every family."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

EMBEDDING = "token_embd.weight"
HEAD = "output.weight"
NGRAM_TABLE = "per_layer_token_embd.weight"
ROPE_DIVISORS = "rope_freqs.weight"

_LAYER = re.compile(r"blk\.(\d{1,9})\.")
# The stems of routers, gates and filters start with one of these.
_EXACT = ("ffn_gate_inp", "ssm_conv", "ssm_alpha", "ssm_b", "ple_conv", "hc_attn_in", "hc_ffn_in")


def layer_of(name: str) -> int | None:
    """Return the index of the tensor's layer, or None if it is outside all layers."""
    found = _LAYER.match(name)
    return int(found[1]) if found else None


def name_in_layer(name: str) -> str:
    """Return `ffn_up.weight` for `blk.3.ffn_up.weight`."""
    return _LAYER.sub("", name, count=1)


def stem_of(name: str) -> str:
    """Return `ffn_up` for `blk.3.ffn_up.weight`."""
    return name.split(".")[-2]


def is_expert(name: str) -> bool:
    """Return whether the tensor has a matrix, a bias or a scale for each routed expert."""
    return "_exps." in name


def is_expert_matrix(name: str) -> bool:
    return is_expert(name) and name.endswith(".weight")


def is_host_table(name: str) -> bool:
    """Return whether the tensor is an n-gram embedding table, which stays on the host."""
    return name == NGRAM_TABLE


def is_id_table(name: str) -> bool:
    """Return whether the tensor lists each token's experts. It is int32, and stays on the host."""
    return name.endswith(".ffn_gate_tid2eid.weight")


def is_unused(name: str) -> bool:
    """Return whether the tensor serves only images, in a family that Evener runs on text."""
    return name.endswith(".exp_probs_b_vl.bias")


def is_head_mixer(name: str) -> bool:
    """Return whether the tensor helps to mix the residual streams into one for the head."""
    return name.startswith("output_hc_")


def is_always_f32(name: str, shape: tuple[int, ...]) -> bool:
    """Return whether the tensor is a norm, a bias or a scale, and so no operand of a product."""
    return len(shape) == 1 or name.endswith(".bias")


def is_elementwise(name: str) -> bool:
    """Return whether the tensor has a matrix's shape, but is applied value by value."""
    return stem_of(name).endswith(("_ape", "engram_gate"))


def is_kept_exact(name: str) -> bool:
    """Return whether the tensor is a router, gate or filter, which are never quantised.

    They are tiny, and their errors compound.
    """
    stem = stem_of(name)
    return stem.startswith(_EXACT) or stem.endswith("_fn") or is_elementwise(name)


def is_sensitive(name: str) -> bool:
    """Return whether the tensor is one of the few whose error shows most in the output."""
    return stem_of(name) in ("token_embd", "output", "attn_v")


class Shaped(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...


@dataclass(frozen=True)
class TensorTable:
    """A table lists a GGUF's tensors, from which a part reads the settings that have no key."""

    tensors: Mapping[str, Shaped]
    layers: int  # without any draft layers

    def layers_with(self, *names: str) -> list[int]:
        """Return the layers that have any of these tensors, such as `attn_q.bias`."""
        return [
            layer
            for layer in range(self.layers)
            if any(f"blk.{layer}.{name}" in self.tensors for name in names)
        ]
