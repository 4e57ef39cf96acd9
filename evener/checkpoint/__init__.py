"""Open checkpoints. Workers run GGUF, so a safetensors model is converted on first load."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from evener.checkpoint.draft import NONE, DraftSearch
from evener.checkpoint.formats import BlockFormat, Quantize
from evener.checkpoint.gguf_file import Header, StoredTensor, TensorInfo, read_header
from evener.checkpoint.gguf_settings import read_config, read_family
from evener.checkpoint.gguf_tensors import match_tensors, read_floats, with_scales
from evener.checkpoint.hf import Folder, Published
from evener.checkpoint.locate import display_name, locate
from evener.checkpoint.measure import measure
from evener.errors import InputError
from evener.models.base import Family
from evener.models.config import Config
from evener.models.layers.rope import RopeSettings, with_yarn
from evener.models.roles import ROPE_DIVISORS
from evener.planning.model_shape import ModelShape


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint is a model on this host that holds exactly the tensors of its family."""

    family: Family[Any]
    config: Config
    shape: ModelShape
    tensors: Mapping[str, StoredTensor]


def read_shape(model: str, quantize: Quantize, draft: str = NONE) -> ModelShape:
    """Return the shape of `model` as workers would hold it. No weights are read or fetched.

    `quantize` applies to safetensors only. `draft` is the value of `--draft`, which chooses the
    draft (MTP) layer: "none", "auto" or a GGUF's path.
    """
    path = locate(model, weights=False)
    name = display_name(model)
    described: Checkpoint | Folder
    if path.is_file():
        header = read_header(path)
        shape = measure(name, header.metadata, header.tensors)
        if draft == NONE:
            return shape
        described = _checked(header, name)
    else:
        described = Folder(path, name)
        shape = measure(name, described.metadata, described.tensors(quantize))
    search = DraftSearch(model, described.family, described.config, quantize)
    return dataclasses.replace(shape, draft_layer=search.shape(draft))


def published_shape(
    name: str, settings: Mapping[str, Any], format_of: Callable[[TensorInfo], BlockFormat]
) -> ModelShape:
    """Return the shape of the model whose config.json holds `settings`. No file is read.

    `format_of` chooses each tensor's format. It is given the tensor as `--quantize q8_0` would
    store it.
    """
    model = Published(settings, name)
    tensors = {
        tensor.name: dataclasses.replace(tensor, format=format_of(tensor))
        for tensor in model.tensors("q8_0").values()
    }
    return measure(name, model.metadata, tensors)


def check_runnable(model: str, yarn_factor: float = 0.0) -> list[str]:
    """Raise if workers cannot run `model`, and return the names of its optional parts.

    A `yarn_factor` other than 0 also checks that YaRN can extend its context. No weights are
    downloaded. The parts are "vision tower", "draft layer" if `--spec` can run that, and "FAMILY
    draft layer" if it cannot.
    """
    path = locate(model, weights=False)
    name = display_name(model)
    if path.is_file():
        checkpoint = _checked(read_header(path), name)
        family = checkpoint.family
        config = checkpoint.config
        has_vision = False
        has_draft = bool(checkpoint.shape.draft_bytes)
    else:
        folder = Folder(path, name)
        family = folder.family
        config = folder.config
        has_vision = folder.has_vision
        has_draft = folder.has_draft
        _check_rope(config, name)
    if yarn_factor:
        with_yarn(config, yarn_factor, name)
    draft = "draft layer" if family.draft else f"{family.model_type} draft layer"
    return [
        part for part, is_there in (("vision tower", has_vision), (draft, has_draft)) if is_there
    ]


def open_checkpoint(
    model: str, quantize: Quantize, progress: Callable[[int, int], None] = lambda done, total: None
) -> Checkpoint:
    """Open `model`'s weights, after downloading them and converting them to GGUF as needed.

    `quantize` applies to safetensors only. `progress` gets the bytes converted and their total.
    """
    path = locate(model, weights=True)
    name = display_name(model)
    stated = {}
    if path.is_dir():
        from evener.checkpoint.convert import converted  # loads ggml

        stated = Folder(path, name).metadata  # a copy from an earlier release has fewer keys
        path = converted(path, name, quantize, progress)
    header = read_header(path)
    metadata = {**stated, **header.metadata}
    checkpoint = _checked(Header(metadata, with_scales(header.tensors)), name)
    if stored := checkpoint.tensors.get(ROPE_DIVISORS):
        divisors = {"rope_divisors": tuple(read_floats(stored).tolist())}
        return dataclasses.replace(checkpoint, config=checkpoint.config.model_copy(update=divisors))
    return checkpoint


def _checked(header: Header, name: str) -> Checkpoint:
    """Read a GGUF's family and config, and check that its tensors are just that family's."""
    family = read_family(name, header.metadata, header.tensors)
    shape = measure(name, header.metadata, header.tensors)
    config = read_config(name, family, header.metadata, header.tensors, len(shape.layers))
    _check_rope(config, name)

    expected = {spec.name: spec.shape for spec in family.tensors(config, shape.tied_head)}
    if ROPE_DIVISORS in header.tensors and isinstance(config, RopeSettings):
        expected[ROPE_DIVISORS] = (config.rotary_dim // 2,)
    tensors = match_tensors(
        header.tensors, expected, config.layers, f"{name}, a {family.model_type},"
    )
    return Checkpoint(family, config, shape, tensors)


def _check_rope(config: Config, name: str) -> None:
    if isinstance(config, RopeSettings) and config.rope_scaling not in ("none", "linear", "yarn"):
        raise InputError(
            f"{name} uses '{config.rope_scaling}' rope scaling, not linear, llama3 or yarn."
        )
