"""Checkpoints. Workers run GGUF; a safetensors model is converted to it on first load."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from evener.checkpoint.config import Config
from evener.checkpoint.families import by_architecture
from evener.checkpoint.folder import Folder
from evener.checkpoint.formats import Quantize
from evener.checkpoint.header import Header, StoredTensor, read_header
from evener.checkpoint.locate import display_name, locate
from evener.checkpoint.matching import match_tensors
from evener.checkpoint.measure import measure
from evener.errors import InputError
from evener.planning.model_shape import ModelShape

ROPE_DIVISORS = "rope_freqs.weight"


@dataclass(frozen=True)
class Checkpoint:
    """A model on this host that holds exactly the tensors of its family."""

    family: str  # its model_type
    config: Config
    shape: ModelShape
    tensors: Mapping[str, StoredTensor]


def read_shape(model: str, quantize: Quantize) -> ModelShape:
    """The shape of `model` as workers would hold it. No weights are read or fetched."""
    path, name = locate(model, weights=False), display_name(model)
    if path.is_file():
        header = read_header(path)
        return measure(name, header.metadata, header.tensors)
    folder = Folder(path, name)
    metadata = {"general.architecture": folder.config.architecture, **folder.config.to_gguf()}
    return measure(name, metadata, folder.tensors(quantize))


def check_runnable(model: str) -> list[str]:
    """Refuse a model that workers cannot run, before any weights are fetched.

    Returns the parts of it that they skip.
    """
    path, name = locate(model, weights=False), display_name(model)
    if path.is_file():
        skipped = {"draft layer": bool(_checked(read_header(path), name).shape.draft_bytes)}
    else:
        folder = Folder(path, name)
        _check_rope(folder.config, name)
        skipped = {"vision tower": folder.has_vision, "draft layer": folder.has_draft}
    return [part for part, is_there in skipped.items() if is_there]


def open_checkpoint(
    model: str, quantize: Quantize, progress: Callable[[int, int], None] = lambda done, total: None
) -> Checkpoint:
    """Fetch and convert `model` as needed. `quantize` leaves a GGUF as it is."""
    path, name = locate(model, weights=True), display_name(model)
    if path.is_dir():
        from evener.checkpoint.convert import converted  # loads ggml

        path = converted(path, name, quantize, progress)
    return _checked(read_header(path), name)


def _checked(header: Header, name: str) -> Checkpoint:
    architecture = header.metadata.get("general.architecture")
    routed = any("_exps." in tensor for tensor in header.tensors)
    family = by_architecture(architecture, routed, name)
    shape = measure(name, header.metadata, header.tensors)
    table = header.tensors.get("per_layer_token_embd.weight")
    sizes = {
        "block_count": len(shape.layers),
        "vocab_size": shape.vocabulary,
        "ple.rows": table.shape[0] if table else 0,
    }
    stated = {**header.metadata, **{f"{architecture}.{key}": size for key, size in sizes.items()}}
    config = Config.from_gguf(stated, name)
    _check_rope(config, name)

    expected = {spec.name: spec.shape for spec in family.tensors(config, shape.tied_head)}
    if ROPE_DIVISORS in header.tensors:
        expected[ROPE_DIVISORS] = (config.rotated // 2,)
    tensors = match_tensors(
        header.tensors, expected, config.layers, f"{name}, a {family.model_type},"
    )
    return Checkpoint(family.model_type, config, shape, tensors)


def _check_rope(config: Config, name: str) -> None:
    if config.rope_scaling not in ("none", "linear", "yarn"):
        raise InputError(
            f"{name} uses '{config.rope_scaling}' rope scaling, not linear, llama3 or yarn."
        )
