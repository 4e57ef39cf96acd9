"""Gives a random model a draft layer whose guesses are right at a chosen rate.

Each token's embedding becomes the head's row for a token that is to follow it, large enough to
outweigh what the layers add. Beside that it holds, rotated, the row of the token that the draft
layer is to guess, and that layer's projection rotates it back. So every engine gets the same
guesses, whatever its rounding, and the layer's confidence tells nothing. A reply goes through the
whole vocabulary before it repeats a token, so lookups find nothing.
"""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evener.checkpoint import open_checkpoint
from evener.checkpoint.convert import quantise_rows, write_gguf
from evener.checkpoint.formats import F32
from evener.checkpoint.gguf_file import StoredTensor, TensorInfo, read_header
from evener.models.families.qwen4_exp import Qwen4ExpConfig
from evener.models.roles import EMBEDDING, HEAD
from worker_svc.backends.storage import dequantise, read_bytes

ACCEPTANCE = 0.7  # Strata's users log 66 to 70% of Qwen3.8-Flash-Next's drafts as accepted
_EMBEDDING_SCALE = 300  # a layer adds about 1 to each value
# The weight of a part that all embeddings share. It makes some experts popular, as in real text.
_SHARED_WEIGHT = 0.7
_WIDE_ARRAYS = "ple.layer_multipliers", "ple.head_offsets", "ple.head_vocab_sizes"  # of 64 bits

Tensor = tuple[TensorInfo, list[NDArray[np.uint8]]]


@contextlib.contextmanager
def with_draft_layer(model: Path) -> Iterator[tuple[Path, Path]]:
    """Give a random Qwen3.8-Flash-Next a draft (MTP) layer that is right at a known rate.

    Yield the paths of the model, whose embeddings are edited, and of a GGUF with the draft layer. A
    disk may not hold the model twice, so it is edited in place and then restored. Meanwhile it has
    another name, so that no other benchmark takes it for the original.
    """
    edited, original, side = _paths(model)
    tensors = read_header(model).tensors
    original.write_bytes(read_bytes(tensors[EMBEDDING]).tobytes())
    embedding = _embedding(model)
    model.rename(edited)
    try:
        _write_embedding(edited, embedding.tobytes())
        _write_side_file(edited, side)
        yield edited, side
    finally:
        restore(model)


def restore(model: Path) -> None:
    """Undo `with_draft_layer`'s edit of the model if there is one, and delete its extra files."""
    edited, original, side = _paths(model)
    if edited.exists():
        _write_embedding(edited, original.read_bytes())
        edited.rename(model)
    original.unlink(missing_ok=True)
    side.unlink(missing_ok=True)


def _paths(model: Path) -> tuple[Path, Path, Path]:
    """Return the paths of the edited model, its original embedding and the draft layer's file."""
    return (
        model.with_suffix(".edited.gguf"),
        model.with_suffix(".embedding"),
        model.with_suffix(".draft.gguf"),
    )


def _embedding(model: Path) -> NDArray[np.uint8]:
    """Return a new embedding table, in the old one's format, that fixes each token's successor.

    A token's row is the head's row of its successor, plus the rotated row of the token that the
    draft layer is to predict. The two tokens agree for the share `ACCEPTANCE` of the vocabulary.
    """
    header = read_header(model)
    head = _values(header.tensors[HEAD])
    head /= head.std(axis=1, keepdims=True)
    vocabulary, hidden = head.shape
    random = np.random.default_rng(0)

    end_token = header.metadata["tokenizer.ggml.eos_token_id"]
    cycle = random.permutation(np.delete(np.arange(vocabulary), end_token))
    following = np.full(vocabulary, cycle[0])
    following[cycle] = np.roll(cycle, -1)
    is_right = random.random(vocabulary) < ACCEPTANCE
    drafted = np.where(is_right, following, random.choice(cycle, vocabulary))

    shared = _SHARED_WEIGHT * random.standard_normal(hidden, np.float32)
    rows = head[following] + np.roll(head[drafted], hidden // 2, axis=1) + shared
    return quantise_rows(_EMBEDDING_SCALE * rows, header.tensors[EMBEDDING].format)


def _write_embedding(model: Path, data: bytes) -> None:
    offset = read_header(model).tensors[EMBEDDING].offset
    with model.open("r+b") as file:
        file.seek(offset)
        file.write(data)


def _write_side_file(model: Path, side: Path) -> None:
    """Write a GGUF at `side` whose draft (MTP) layer copies the model's last attention layer.

    Its projection rotates back the part of an embedding that names the draft token. The file also
    has the tensors outside the layers, since llama.cpp wants them.
    """
    config = open_checkpoint(str(model), "none").config
    assert isinstance(config, Qwen4ExpConfig)
    header = read_header(model)
    draft = f"blk.{config.layers}."
    last = f"blk.{max(x for x in range(config.layers) if not config.is_recurrent(x))}."

    def copied(name: str, new_name: str) -> Tensor:
        stored = header.tensors[name]
        return TensorInfo(new_name, stored.shape, stored.format), [read_bytes(stored)]

    def ones(name: str, size: int) -> Tensor:
        return TensorInfo(name, (size,), F32), [np.ones(size, np.float32).view(np.uint8)]

    tensors = [copied(name, name) for name in header.tensors if not name.startswith("blk.")]
    for name in header.tensors:
        if name.startswith(last):
            tensors.append(copied(name, name.replace(last, draft)))
        elif name.startswith("output_hc"):
            tensors.append(copied(name, name.replace("output_hc", f"{draft}nextn.hc_head")))
    hidden = config.hidden
    tensors.append(ones(f"{draft}nextn.enorm.weight", hidden))
    tensors.append(ones(f"{draft}nextn.hnorm.weight", config.streams * hidden))
    projection = np.roll(np.eye(hidden, 2 * hidden, dtype=np.float32), hidden // 2, axis=0)
    kind = header.tensors[HEAD].format
    info = TensorInfo(f"{draft}nextn.eh_proj.weight", projection.shape, kind)
    tensors.append((info, [quantise_rows(_EMBEDDING_SCALE * projection, kind)]))
    write_gguf(side, config, tensors, _side_metadata(header.metadata, config))


def _side_metadata(metadata: Mapping[str, Any], config: Qwen4ExpConfig) -> dict[str, Any]:
    """Return the metadata of the draft layer's GGUF: the model's own, with one more layer."""
    copied = {
        key: value if key.endswith(_WIDE_ARRAYS) else _as_written(value)
        for key, value in metadata.items()
        if key != "general.architecture"
    }
    return copied | draft_layer_metadata(config)


def draft_layer_metadata(config: Qwen4ExpConfig) -> dict[str, Any]:
    """Return the GGUF keys that add a draft layer to the model."""
    prefix = f"{config.architecture}."
    return {
        f"{prefix}block_count": config.layers + 1,
        f"{prefix}nextn_predict_layers": 1,
        f"{prefix}attention.compress_ratios": [*config.index_groups, config.index_group],
    }


def _as_written(value: Any) -> Any:
    """Return a metadata value in the type that makes `write_gguf` store it as it was.

    `write_gguf` takes an array of 32-bit integers as a list, and any other array as a tuple.
    """
    if not isinstance(value, list | tuple):
        return value
    return list(value) if isinstance(value[0], int) else tuple(value)


def _values(stored: StoredTensor) -> NDArray[np.float32]:
    return dequantise(read_bytes(stored), stored.format).reshape(stored.shape)
