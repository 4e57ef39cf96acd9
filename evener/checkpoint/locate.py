"""Find what MODEL names: a GGUF file, a folder, or a model on the Hugging Face hub."""

import re
from pathlib import Path

from evener.checkpoint.gguf_file import COMPANION_NAME, SHARD_NAME
from evener.checkpoint.hf import weight_files
from evener.errors import InputError, NotFoundError

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*(:[\w.-]+)?")


def locate(model: str, *, weights: bool) -> Path:
    """Return a GGUF file or a safetensors folder. A hub model's weights come only if asked for."""
    path = Path(model).expanduser()
    if model and path.is_file():
        return path
    if model and path.is_dir():
        return _in_folder(path)
    if not _HUB_ID.fullmatch(model) or model.endswith(".gguf"):
        raise NotFoundError(
            f"'{model}' is not a file, a folder or a hub id such as org/name or org/name:Q4_K_M."
        )
    from evener.checkpoint.hub import fetch  # slow to import

    return fetch(model, weights)


def is_on_hub(model: str) -> bool:
    """Return whether a model that `locate` has found is a hub id, and not a local path."""
    return not Path(model).expanduser().exists()


def canonical(model: str) -> str:
    """Return a spelling of `model` that means the same in any working directory."""
    path = Path(model).expanduser()
    return str(path.absolute()) if model and path.exists() else model


def display_name(model: str) -> str:
    """Return a hub id as it is, or a local model's file or folder name without GGUF's suffixes."""
    path = Path(model).expanduser()
    if not path.exists():
        return model
    shard = SHARD_NAME.fullmatch(path.name)
    return shard["stem"] if shard else path.absolute().name.removesuffix(".gguf")


def _in_folder(folder: Path) -> Path:
    """Return the folder if it has safetensors, or else its one language model in GGUF."""
    has_config = (folder / "config.json").exists()
    if has_config and any(path.exists() for path in weight_files(folder)):
        return folder
    # Publishers put a large quantisation's shards in a folder of their own.
    for pattern in "*.gguf", "*/*.gguf":
        paths = (path for path in folder.glob(pattern) if not COMPANION_NAME.search(path.name))
        sets = {(path.parent, display_name(str(path))): path for path in sorted(paths)}
        if len(sets) == 1:
            return sets.popitem()[1]
        if sets:
            names = ", ".join(name for _, name in sets)
            raise InputError(f"{folder} holds several models ({names}). Name one file.")
    if not has_config:
        raise NotFoundError(f"{folder} holds neither a config.json nor a language model in GGUF.")
    return folder
