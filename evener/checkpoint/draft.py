"""Find a model's own draft layer (MTP): in its GGUF, in a side file, or in its safetensors."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from difflib import SequenceMatcher
from pathlib import Path
from typing import Any

from evener.checkpoint.formats import Quantize, choose_format
from evener.checkpoint.gguf_file import DRAFT_PREFIX, StoredTensor, TensorInfo, read_header
from evener.checkpoint.gguf_tensors import match_tensors, with_scales
from evener.checkpoint.locate import display_name, is_on_hub, locate
from evener.checkpoint.measure import layer_shape, state_sizes
from evener.checkpoint.safetensors import tensor_names
from evener.errors import InputError, NotFoundError
from evener.models.base import Family
from evener.models.config import Config
from evener.planning.model_shape import LayerShape

# What `--draft` may say besides a file.
AUTO = "auto"
NONE = "none"
# Copies of the model's own embedding and head.
_UNUSED = ".nextn.embed_tokens.", ".nextn.shared_head_head."


@dataclass(frozen=True)
class Draft:
    config: Config  # the model's, but for the layout of the tensors
    tensors: Mapping[str, StoredTensor]


@dataclass(frozen=True)
class DraftSearch:
    model: str
    family: Family[Any]
    config: Config
    quantize: Quantize

    def shape(self, choice: str) -> LayerShape | None:
        """Return the shape of the draft layer that `--draft` chooses, with no weights fetched.

        `choice` is that flag's value: "none", "auto" or a GGUF's path. None means no draft layer.
        """
        tensors: Mapping[str, TensorInfo] | None
        if choice == AUTO and self._is_in_safetensors():
            assert self.family.draft
            tensors = {
                x.name: TensorInfo(x.name, x.shape, choose_format(x.name, x.shape, self.quantize))
                for x in self.family.draft(self.config).tensors(self.config.layers)
            }
        else:
            tensors = found.tensors if (found := self._in_gguf(choice, weights=False)) else None
        if not (tensors and self.family.draft):
            return None
        caches = self.family.draft(self.config).layer.caches().values()
        return layer_shape(tensors, self.config.top_k, state_sizes(caches))

    def open(self, choice: str) -> Draft | None:
        """Return the draft layer that `--draft` chooses, fetched and converted as needed.

        `choice` is that flag's value: "none", "auto" or a GGUF's path. None means no draft layer.
        """
        if choice == AUTO and self._is_in_safetensors():
            from evener.checkpoint.convert import converted  # loads ggml

            folder = locate(self.model, weights=True)
            name = display_name(self.model)
            path = converted(folder, name, self.quantize, lambda done, total: None, draft=True)
            return self._read(path, weights=True)
        return self._in_gguf(choice, weights=True)

    def _is_in_safetensors(self) -> bool:
        """Return whether the model is a safetensors folder with a draft layer that Evener runs."""
        if not (self.family.draft and (folder := locate(self.model, weights=False)).is_dir()):
            return False
        first = next(self.family.draft(self.config).tensors(self.config.layers))
        return any(name.endswith(first.source) for name in tensor_names(folder))

    def _in_gguf(self, choice: str, weights: bool) -> Draft | None:
        """Return the draft layer in the GGUF at `choice`, or for "auto" the first one that fits.

        Without `weights`, only headers are fetched and read.
        """
        if choice == NONE or (choice == AUTO and not self.family.draft):
            return None
        if choice != AUTO:
            if not (path := Path(choice).expanduser()).is_file():
                raise NotFoundError(f"--draft is '{choice}'. Write auto, none or a GGUF file.")
            return self._read(path, weights)
        for path in self._candidates(weights):
            with contextlib.suppress(InputError):  # a folder may hold other models' side files
                return self._read(path, weights)
        return None

    def _candidates(self, weights: bool) -> Iterator[Path]:
        """Yield the GGUFs that may hold the draft layer: the model's own, then `mtp-*.gguf` files.

        Local files come most similarly named first. Without `weights`, only headers are downloaded.
        """
        own = locate(self.model, weights=weights)
        if not own.is_file():
            return
        yield own
        if is_on_hub(self.model):
            from evener.checkpoint.hub import fetch_draft  # slow to import

            yield from filter(None, [fetch_draft(self.model, weights)])
            return

        def likeness(path: Path) -> float:
            return SequenceMatcher(None, path.name.casefold(), own.name.casefold()).ratio()

        # Publishers put a large quantisation's shards in a folder of their own.
        near = (path for folder in own.absolute().parents[:2] for path in folder.glob("*.gguf"))
        sides = sorted(path for path in near if path.name.casefold().startswith(DRAFT_PREFIX))
        yield from sorted(sides, key=likeness, reverse=True)

    def _read(self, path: Path, weights: bool) -> Draft:
        """Read the draft layer in this GGUF, or refuse one that does not fit the model.

        Without `weights`, the file may be only a header, so the matrices' scales are not read.
        """
        if not self.family.draft:
            raise InputError(f"Evener runs no draft layer for a {self.family.model_type}.")
        header = read_header(path)
        index = self.config.layers
        prefix = f"blk.{index}."
        stored = {
            name: tensor
            for name, tensor in header.tensors.items()
            if name.startswith(prefix) and not any(part in name for part in _UNUSED)
        }
        if not stored or header.metadata.get("general.architecture") != self.config.architecture:
            raise InputError(
                f"{path} holds no draft layer for a {self.config.architecture} of {index} layers."
            )
        is_fused = f"{prefix}ffn_gate_up_exps.weight" in stored
        config = self.config.model_copy(update={"fused_gate_up": is_fused})
        expected = {spec.name: spec.shape for spec in self.family.draft(config).tensors(index)}
        stored = with_scales(stored) if weights else stored
        return Draft(
            config, match_tensors(stored, expected, index + 1, f"{path.name}, a draft layer,")
        )
