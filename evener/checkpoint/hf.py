"""A transformers folder: its config, its safetensors, and the GGUF tensors that they become.

The safetensors package gives no offsets, which fingerprints need, and no BF16 without torch.
"""

import itertools
import json
import math
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evener.checkpoint.formats import Quantize, choose_format
from evener.checkpoint.gguf_file import TensorInfo, truncated
from evener.errors import InputError, NotFoundError
from evener.models import by_model_type
from evener.models.base import StoredFacts, TensorSpec, Values
from evener.models.config import Config

# Options that no published model of these families turns the other way.
_REQUIRED = {
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "use_sliding_window": False,
    "norm_topk_prob": True,
    "decoder_sparse_step": 1,
    "mlp_only_layers": [],
    "mscale": None,
}


class Folder:
    def __init__(self, path: Path, name: str, stored: StoredFacts | None = None) -> None:
        """Without `stored`, the config is good for planning only."""
        self.path = path
        whole = read_json(path / "config.json")
        self.family = by_model_type(whole.get("model_type"), name)
        try:
            values = _flattened(whole)
            values |= self.family.derive(values, stored)
        except (LookupError, TypeError, ValueError, ArithmeticError) as error:
            raise InputError(f"{path / 'config.json'} lacks or misstates {error}.") from None
        for key, supported in (_REQUIRED | dict(self.family.required)).items():
            if values.get(key, supported) != supported:
                raise InputError(f"{name} sets {key} to {values[key]}, which Evener cannot run.")
        if values.get("quantization_config"):
            raise InputError(f"{name} is already quantised. Use its original weights or a GGUF.")

        scaling = values["rope_type"]
        if scaling in ("default", "llama3"):  # the latter differs by frequency, so it is a tensor
            values_as_gguf = values | {"rope_type": None, "factor": None}
        else:
            values_as_gguf = values
        self.config = Config.from_transformers(self.family.architecture, values_as_gguf, name)
        self.rope_divisors = (
            _llama3_divisors(self.config, values, name) if scaling == "llama3" else None
        )
        self.specs = list(self.family.tensors(self.config, bool(values.get("tie_word_embeddings"))))
        self.has_vision = "vision_config" in whole
        self.has_draft = bool(values.get("mtp_num_hidden_layers"))

    def tensors(self, quantize: Quantize) -> dict[str, TensorInfo]:
        return {
            spec.name: TensorInfo(
                spec.name, spec.shape, choose_format(spec.name, spec.shape, quantize)
            )
            for spec in self.specs
        }


def _flattened(whole: Mapping[str, Any]) -> dict[str, Any]:
    """The text model's settings, with its rope's among them, under one spelling each."""
    values = {**whole, **(whole.get("text_config") or {})}
    values |= values.get("rope_parameters") or values.get("rope_scaling") or {}
    values["rope_type"] = values.get("rope_type") or values.get("type") or "default"
    values.setdefault("num_local_experts", values.get("num_experts"))
    if share := values.get("partial_rotary_factor"):
        values["rotary_dim"] = int(values["head_dim"] * share)
    return values


def _llama3_divisors(config: Config, rope: Mapping[str, Any], name: str) -> Values:
    """What divides each frequency: 1 for fast ones, the factor for slow ones, a blend between."""
    try:
        low, high, factor = rope["low_freq_factor"], rope["high_freq_factor"], rope["factor"]
        original = rope["original_max_position_embeddings"]
    except KeyError as missing:
        raise InputError(f"{name}: its llama3 rope scaling lacks {missing}.") from None
    frequencies = config.rope_base ** -(np.arange(0, config.head_dim, 2) / config.head_dim)
    kept = np.clip((original * frequencies / (2 * np.pi) - low) / (high - low), 0, 1)
    return np.asarray(1 / (kept + (1 - kept) / factor), np.float32)


_DTYPES = {"F32": "<f4", "F16": "<f2", "BF16": "<u2", "I64": "<i8"}
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit


@dataclass(frozen=True)
class _Entry:
    name: str
    path: Path
    dtype: str
    shape: tuple[int, ...]
    offset: int
    nbytes: int

    def stand_in(self) -> NDArray[Any]:
        """Zeros of this shape that take no memory. Raises if the tensor could not be read."""
        if self.dtype not in _DTYPES:
            raise InputError(f"{self.path} holds {self.dtype} weights. Use a 16- or 32-bit model.")
        count = math.prod(self.shape)
        if count * np.dtype(_DTYPES[self.dtype]).itemsize != self.nbytes:
            raise InputError(f"{self.path} is damaged: {self.name} claims {count:,} values.")
        return np.broadcast_to(np.float32(0), self.shape)

    def read(self) -> NDArray[Any]:
        raw = np.fromfile(self.path, _DTYPES[self.dtype], self.stand_in().size, offset=self.offset)
        if self.dtype == "BF16":  # the upper half of an f32
            raw = np.left_shift(raw, 16, dtype=np.uint32).view(np.float32)
        return raw.reshape(self.shape)


class Safetensors:
    """Names are taken without `.weight`, and without the level that a vision model adds."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.entries = {
            entry.name.removesuffix(".weight").replace("language_model.", ""): entry
            for path in weight_files(folder)
            for entry in _read_table(path)
        }

    def integers(self, source: str) -> tuple[int, ...]:
        return tuple(self._find(source)[0].read().tolist())

    def rows(self, source: str) -> int:
        return sum(entry.shape[0] for entry in self._find(source + ".shard_{}", source))

    def check(self, spec: TensorSpec) -> None:
        """Raise if the tensor is missing or misshapen. This reads none of it."""
        spec, entries = self._resolve(spec)
        total = 0
        for entry in entries:
            try:
                shape = spec.rearrange(entry.stand_in()).shape
            except (ValueError, IndexError):
                raise _misshapen(entry) from None
            if shape[-1:] != spec.shape[-1:] or ("{}" not in spec.source and shape != spec.shape):
                raise _misshapen(entry)
            total += math.prod(shape)
        if total != math.prod(spec.shape):
            raise _misshapen(entries[-1])

    def values(self, spec: TensorSpec) -> Iterator[Values]:
        """The rows of a tensor that has been checked, one stored part at a time."""
        spec, entries = self._resolve(spec)
        for entry in entries:
            yield np.ascontiguousarray(spec.rearrange(entry.read().astype(np.float32, copy=False)))

    def _resolve(self, spec: TensorSpec) -> tuple[TensorSpec, list[_Entry]]:
        if spec.otherwise and spec.otherwise.source in self.entries:
            spec = spec.otherwise
        return spec, self._find(spec.source)

    def _find(self, *sources: str) -> list[_Entry]:
        """The parts of the first of `sources` that is there."""
        for source in sources:
            names = map(source.format, itertools.count()) if "{}" in source else [source]
            if found := list(itertools.takewhile(self.entries.__contains__, names)):
                return [self.entries[name] for name in found]
        raise InputError(f"{self._folder} lacks the tensor {sources[0].format(0)}.")


def _misshapen(entry: _Entry) -> InputError:
    return InputError(
        f"{entry.path}: {entry.name} has the shape {list(entry.shape)}, which does not fit "
        "config.json."
    )


def _read_table(path: Path) -> list[_Entry]:
    if not path.is_file():
        raise NotFoundError(f"{path} is missing. Evener reads safetensors and GGUF weights only.")
    if not os.access(path, os.R_OK):
        raise InputError(f"Cannot read {path}: permission denied.")
    size = path.stat().st_size
    with path.open("rb") as file:
        start = 8 + int.from_bytes(file.read(8), "little")
        if start > size:
            raise truncated(path, size, start)
        text = file.read(min(start - 8, _MAX_HEADER_BYTES))
    try:
        entries = []
        for name, entry in json.loads(text).items():
            if name != "__metadata__":
                (first, end), shape = entry["data_offsets"], tuple(map(int, entry["shape"]))
                entries.append(
                    _Entry(name, path, str(entry["dtype"]), shape, start + first, end - first)
                )
        needed = max(entry.offset + entry.nbytes for entry in entries)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise InputError(f"{path} has a damaged safetensors header. Download it again.") from None
    if needed > size:
        raise truncated(path, size, needed)
    return entries


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(value, dict):
        raise InputError(f"{path} does not hold a JSON object.")
    return value


def weight_files(folder: Path) -> list[Path]:
    """The safetensors files that make up the model, whether or not they are there."""
    index = folder / "model.safetensors.index.json"
    if (folder / "model.safetensors").exists() or not index.exists():
        return [folder / "model.safetensors"]
    shards = read_json(index).get("weight_map")
    if not isinstance(shards, dict):
        raise InputError(f"{index} has no weight_map.")
    return sorted({folder / Path(str(name)).name for name in shards.values()})
