"""Finds what MODEL names: a GGUF file, a folder, or a model on the Hugging Face hub."""

import re
from pathlib import Path

from evener.checkpoint.gguf_file import SHARD_NAME
from evener.errors import InputError, NotFoundError

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*(:[\w.-]+)?")


def locate(model: str, *, weights: bool) -> Path:
    """A GGUF file or a safetensors folder. A hub model's weights are fetched only if asked for."""
    path = Path(model).expanduser()
    if model and path.is_file():
        return path
    if model and path.is_dir():
        return path if (path / "config.json").exists() else _only_gguf(path)
    if not _HUB_ID.fullmatch(model) or model.endswith(".gguf"):
        raise NotFoundError(
            f"'{model}' is not a file, a folder or a hub id such as org/name or org/name:Q4_K_M."
        )
    from evener.checkpoint.hub import fetch  # slow to import

    return fetch(model, weights)


def canonical(model: str) -> str:
    """A spelling of `model` that means the same in any working directory."""
    path = Path(model).expanduser()
    return str(path.absolute()) if model and path.exists() else model


def display_name(model: str) -> str:
    path = Path(model).expanduser()
    if not path.exists():
        return model
    shard = SHARD_NAME.fullmatch(path.name)
    return shard["stem"] if shard else path.absolute().name.removesuffix(".gguf")


def _only_gguf(folder: Path) -> Path:
    sets = {display_name(str(path)): path for path in sorted(folder.glob("*.gguf"))}
    if len(sets) == 1:
        return sets.popitem()[1]
    if sets:
        raise InputError(f"{folder} holds several models ({', '.join(sets)}). Name one file.")
    raise NotFoundError(f"{folder} holds neither a config.json nor a GGUF file.")
