"""Checkpoints. Workers run GGUF; a safetensors model is converted to it on first load."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from evener.checkpoint.formats import Quantize
from evener.checkpoint.gguf_file import Header, StoredTensor, match_tensors, read_header
from evener.checkpoint.hf import Folder
from evener.checkpoint.locate import display_name, locate
from evener.checkpoint.measure import measure, read_config, read_family
from evener.errors import InputError
from evener.models.base import Family
from evener.models.config import Config
from evener.planning.model_shape import ModelShape

ROPE_DIVISORS = "rope_freqs.weight"


@dataclass(frozen=True)
class Checkpoint:
    """A model on this host that holds exactly the tensors of its family."""

    family: Family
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
    checkpoint = _checked(read_header(path), name)
    if stored := checkpoint.tensors.get(ROPE_DIVISORS):
        divisors = np.fromfile(stored.path, np.float32, stored.shape[0], offset=stored.offset)
        config = checkpoint.config.model_copy(update={"rope_divisors": tuple(divisors.tolist())})
        return dataclasses.replace(checkpoint, config=config)
    return checkpoint


def _checked(header: Header, name: str) -> Checkpoint:
    family = read_family(name, header.metadata, header.tensors)
    shape = measure(name, header.metadata, header.tensors)
    config = read_config(name, header.metadata, header.tensors, len(shape.layers))
    _check_rope(config, name)

    expected = {spec.name: spec.shape for spec in family.tensors(config, shape.tied_head)}
    if ROPE_DIVISORS in header.tensors:
        expected[ROPE_DIVISORS] = (config.rotary_dim // 2,)
    tensors = match_tensors(
        header.tensors, expected, config.layers, f"{name}, a {family.model_type},"
    )
    return Checkpoint(family, config, shape, tensors)


def _check_rope(config: Config, name: str) -> None:
    if config.rope_scaling not in ("none", "linear", "yarn"):
        raise InputError(
            f"{name} uses '{config.rope_scaling}' rope scaling, not linear, llama3 or yarn."
        )
