"""Match a GGUF's tensors to those that its family expects, in any of the converter's layouts."""

import dataclasses
import math
from collections.abc import Iterator, Mapping

import numpy as np
from numpy.typing import NDArray

from evener.checkpoint.formats import F32, I32
from evener.checkpoint.gguf_file import StoredTensor
from evener.errors import InputError
from evener.models.roles import (
    EMBEDDING,
    is_always_f32,
    is_expert_matrix,
    is_id_table,
    is_unused,
    layer_of,
)

Shapes = Mapping[str, tuple[int, ...]]

# Matrices with one input, which llama.cpp's converter may write as the rows of one.
_MERGED = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    "hc_attn_down_inject": ("hc_attn_down", "hc_attn_inject"),
    "hc_ffn_down_inject": ("hc_ffn_down", "hc_ffn_inject"),
}
# ggml aborts the process on a product with any of these.
_NOT_WEIGHTS = {"Q8_1", "Q8_K", "I8", "I16", "I32", "I64", "F64"}


def match_tensors(
    stored: Mapping[str, StoredTensor], expected: Shapes, layers: int, model: str
) -> dict[str, StoredTensor]:
    """Check a file's tensors against the `expected` shapes, and return them by the expected names.

    Merged matrices are split, and no tensor may be missing or left over. Layers from index `layers`
    on are draft layers, and are skipped. `model` describes the model in errors.
    """
    matched = {}
    expert_scales = {
        _sibling(name, "scale"): shape[:1]
        for name, shape in expected.items()
        if is_expert_matrix(name)
    }
    for whole in stored.values():
        is_draft = (layer_of(whole.name) or 0) >= layers
        # An input's scale is for kernels that quantise activations statically, as ggml's do not.
        is_skipped = is_draft or is_unused(whole.name) or whole.name.endswith(".input_scale")
        if is_skipped or _scaled_matrix(whole, stored):
            continue
        for tensor in _unmerged(whole, expected):
            if not (shape := expected.get(tensor.name) or expert_scales.get(tensor.name)):
                raise InputError(
                    f"{tensor.path}: {model} has {tensor.name}, which Evener cannot use."
                )
            _check(tensor, shape)
            matched[tensor.name] = dataclasses.replace(tensor, shape=shape)
    if missing := expected.keys() - matched.keys():
        raise InputError(f"{model} lacks {min(missing)}.")
    return matched


def with_scales(stored: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
    """Return the tensors, with each matrix's `scale` read from any `.scale` tensor beside it."""
    scaled = {
        matrix.name: dataclasses.replace(matrix, scale=float(read_floats(tensor)[0]))
        for tensor in stored.values()
        if (matrix := _scaled_matrix(tensor, stored))
    }
    return {**stored, **scaled}


def read_floats(tensor: StoredTensor) -> NDArray[np.float32]:
    """Read a one-dimensional F32 tensor from its file."""
    return tensor.file.read(tensor.offset, F32.nbytes(tensor.shape[:1])).view(np.float32)


def _scaled_matrix(tensor: StoredTensor, stored: Mapping[str, StoredTensor]) -> StoredTensor | None:
    """Return the matrix `X.weight` if `tensor` is its one-value `X.scale`, or else None."""
    if not tensor.name.endswith(".scale") or (tensor.shape, tensor.format) != ((1,), F32):
        return None
    matrix = stored.get(_sibling(tensor.name, "weight"))
    return matrix if matrix and len(matrix.shape) == 2 and matrix.name != EMBEDDING else None


def _sibling(name: str, kind: str) -> str:
    """Return the tensor's name with `kind` in place of its last part, such as `weight`."""
    return f"{name.rpartition('.')[0]}.{kind}"


def _check(tensor: StoredTensor, shape: tuple[int, ...]) -> None:
    """Refuse a tensor of another shape, or in a format that ggml cannot use in its role."""
    as_one_matrix = math.prod(shape[:-1]), shape[-1]
    if tensor.shape not in (shape, as_one_matrix, (1, *shape)) and (1, *tensor.shape) != shape:
        raise _misshapen(tensor, shape)
    if is_id_table(tensor.name):
        if tensor.format != I32:
            raise InputError(f"{tensor.path}: {tensor.name} is {tensor.format.name}, not I32.")
        return
    if is_always_f32(tensor.name, shape) and tensor.format != F32:
        raise InputError(f"{tensor.path}: {tensor.name} is {tensor.format.name}, not F32.")
    if tensor.format.name in _NOT_WEIGHTS:
        raise InputError(
            f"{tensor.path}: {tensor.name} is {tensor.format.name}, which ggml cannot multiply. "
            "Use another quantisation."
        )


def _unmerged(whole: StoredTensor, expected: Shapes) -> Iterator[StoredTensor]:
    """Yield the matrices that the converter merged into this tensor, or else the tensor itself."""
    stem, _, kind = whole.name.rpartition(".")
    prefix, _, role = stem.rpartition(".")
    names = [f"{prefix}.{part}.{kind}" for part in _MERGED.get(role, ())]
    if whole.name in expected or not names or not all(name in expected for name in names):
        yield whole
        return
    together = sum(expected[name][0] for name in names), *expected[names[0]][1:]
    if whole.shape != together:
        raise _misshapen(whole, together)
    offset = whole.offset
    for name in names:
        yield (part := dataclasses.replace(whole, name=name, shape=expected[name], offset=offset))
        offset += part.nbytes


def _misshapen(tensor: StoredTensor, shape: tuple[int, ...]) -> InputError:
    return InputError(
        f"{tensor.path}: {tensor.name} has the shape {list(tensor.shape)}, and the metadata "
        f"implies {list(shape)}."
    )
