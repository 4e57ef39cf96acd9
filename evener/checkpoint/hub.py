"""Fetches no more than is needed from the Hugging Face hub, and nothing that is already here."""

import contextlib
import errno
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import httpx
import huggingface_hub as hub
import structlog
from huggingface_hub.errors import GatedRepoError, HTTPError  # type: ignore[attr-defined]
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]
from huggingface_hub.utils.tqdm import disable_progress_bars

from evener.checkpoint.disk_cache import cache_dir, is_intact, replacing, seal
from evener.checkpoint.gguf_file import (
    COMPANION_NAME,
    DRAFT_PREFIX,
    HEAD_SUFFIX,
    SHARD_NAME,
    CutShortError,
    read_file,
    read_header,
)
from evener.checkpoint.hf import weight_files
from evener.errors import InputError, NotFoundError

log = structlog.get_logger()

_SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
    "model.safetensors.index.json",
]
_HEAD_BYTES = (2**20, 2**24, 2**26)  # a large vocabulary takes about 11 MB


def fetch(model: str, weights: bool) -> Path:
    """`org/repo` as a safetensors folder, or `org/repo:QUANT` as a GGUF, perhaps its head alone."""
    repo, _, quant = model.partition(":")
    try:
        return _gguf(repo, quant, weights) if quant else _folder(repo, weights)
    except GatedRepoError:
        raise InputError(f"{repo} is gated. Accept its terms and run `hf auth login`.") from None
    except (OSError, ValueError, httpx.HTTPError, HTTPError) as error:
        if getattr(error, "errno", None) in (errno.ENOSPC, errno.EACCES, errno.EROFS):
            raise InputError(f"Cannot store {model}: {error}. Set HF_HOME elsewhere.") from None
        raise NotFoundError(
            f"Cannot get '{model}': it is no file or folder here, and the Hugging Face hub did "
            "not supply it. Check the spelling, the connection and `hf auth login`."
        ) from error


def fetch_draft(model: str, weights: bool) -> Path | None:
    """The side file with the draft layer of `org/repo:QUANT`, if its repo has one."""
    return fetch_side_file(model, DRAFT_PREFIX, (model.partition(":")[2], "q8_0"), weights)


def fetch_into(repo: str, folder: Path, names: Iterable[str]) -> None:
    """Add those of these files that the repo has to `folder`, which is one of its snapshots."""
    try:
        with disable_progress_bars():
            hub.snapshot_download(repo, revision=folder.name, allow_patterns=list(names))
    except (OSError, ValueError, httpx.HTTPError, HTTPError) as error:
        raise NotFoundError(f"The Hugging Face hub did not supply all of {repo}.") from error


def fetch_side_file(model: str, word: str, formats: Sequence[str], weights: bool) -> Path | None:
    """Return the repo's GGUF that has `word` in its name, in the earliest of `formats` there is."""
    repo = model.partition(":")[0]
    heads = cache_dir() / "headers" / repo / word

    def has(name: str, part: str) -> bool:
        return bool(re.search(f"(?<![a-z]){re.escape(part)}", Path(name).name, re.IGNORECASE))

    def best(names: Iterable[str]) -> str | None:
        sides = (x for x in sorted(names) if has(x, word) and COMPANION_NAME.search(Path(x).name))
        return max(sides, key=lambda x: [has(x, kind) for kind in formats], default=None)

    stored_heads = [] if weights else filter(is_intact, heads.glob(f"*{HEAD_SUFFIX}"))
    for paths in *_cached_ggufs(repo), stored_heads:
        if here := best(map(str, paths)):
            return Path(here)
    try:
        if not (name := best(x for x in hub.list_repo_files(repo) if x.endswith(".gguf"))):
            return None
        if weights:
            return Path(hub.snapshot_download(repo, allow_patterns=[name])) / name
        heads.mkdir(parents=True, exist_ok=True)
        return _fetch_head(repo, name, heads)
    except (OSError, ValueError, httpx.HTTPError, HTTPError) as error:
        log.warning(f"cannot look for {word}*.gguf on the hub", repo=repo, error=str(error))
        return None


def _cached_ggufs(repo: str) -> list[list[Path]]:
    """Return each snapshot's GGUF files: those of the one that `refs/main` names, then the newest.

    A snapshot holds only what was fetched at its commit, so an older one may have the only copy.
    """
    folder = Path(hub.constants.HF_HUB_CACHE, f"models--{repo.replace('/', '--')}")
    ref = folder / "refs" / "main"
    main = ref.read_text().strip() if ref.is_file() else ""
    snapshots = sorted(
        folder.glob("snapshots/*/"),
        key=lambda snapshot: (snapshot.name == main, snapshot.stat().st_mtime_ns),
        reverse=True,
    )
    return [sorted(snapshot.glob("**/*.gguf")) for snapshot in snapshots]


def _folder(repo: str, weights: bool) -> Path:
    if isinstance(cached := hub.try_to_load_from_cache(repo, "config.json"), str):
        folder = Path(cached).parent
        needed = [folder / "tokenizer.json", folder / "tokenizer_config.json"]
        if all(path.exists() for path in needed + (weight_files(folder) if weights else [])):
            return folder
    patterns = _SMALL_FILES + (["model*.safetensors"] if weights else [])
    with contextlib.nullcontext() if weights else disable_progress_bars():
        folder = Path(hub.snapshot_download(repo, allow_patterns=patterns))
    if not (folder / "config.json").exists():
        raise InputError(
            f"{repo} has no config.json. For GGUF files, name one kind: {repo}:Q4_K_M."
        )
    return folder


def _gguf(repo: str, quant: str, weights: bool) -> Path:
    heads = cache_dir() / "headers" / repo / quant
    # Only Unsloth's dynamic files are XL, so the hub can have no better match for one of those.
    spellings = [quant, f"UD-{quant}"] if quant.upper().endswith("_XL") else [quant]
    here = [
        path
        for snapshot in _cached_ggufs(repo)
        for spelling in spellings
        for path in snapshot
        if _is_named(path.name, spelling)
    ]
    stored_heads = [] if weights else sorted(heads.glob(f"*{HEAD_SUFFIX}"))
    for path in here + (stored_heads if all(map(is_intact, stored_heads)) else []):
        with contextlib.suppress(InputError):  # a set that is partly here is fetched again
            read_header(path)
            return path

    names = _choose(hub.list_repo_files(repo), repo, quant)
    if weights:
        return Path(hub.snapshot_download(repo, allow_patterns=names)) / names[0]
    heads.mkdir(parents=True, exist_ok=True)
    return next(iter([_fetch_head(repo, name, heads) for name in names]))


def _named(file: str) -> str:
    """The quantisation in a file's name: UD-Q4_K_XL in Model-UD-Q4_K_XL-00001-of-00003.gguf."""
    name = Path(file).name
    stem = shard["stem"] if (shard := SHARD_NAME.fullmatch(name)) else name.removesuffix(".gguf")
    found = re.findall(r"(?:^|[-.])((?:UD-)?(?:[IT]?Q\d|B?F\d\d|MXFP)\w*)", stem, re.IGNORECASE)
    return found[-1] if found and not COMPANION_NAME.search(name) else ""


def _is_named(file: str, quant: str) -> bool:
    return _named(file).casefold() == quant.casefold()


def _choose(files: Iterable[str], repo: str, quant: str) -> list[str]:
    kinds = {
        file: kind for file in sorted(files) if file.endswith(".gguf") and (kind := _named(file))
    }
    names = [file for file in kinds if _is_named(file, quant)]
    names = names or [file for file in kinds if _is_named(file, f"UD-{quant}")]
    if not names:
        offered = ", ".join(sorted(set(kinds.values()))) or "no GGUF files"
        raise NotFoundError(f"{repo} has no {quant}. It has {offered}.")
    if len({re.sub(r"-\d{5}-of-\d{5}", "", name) for name in names}) > 1:
        raise InputError(f"{repo} has several {quant} models ({', '.join(names)}). Download one.")
    return names


def _fetch_head(repo: str, name: str, folder: Path) -> Path:
    path, url = folder / (Path(name).name + HEAD_SUFFIX), hub.hf_hub_url(repo, name)
    for size in _HEAD_BYTES:
        headers = build_hf_headers() | {"Range": f"bytes=0-{size - 1}"}
        with (
            httpx.stream("GET", url, headers=headers, follow_redirects=True, timeout=60) as reply,
            replacing(path, os.getpid()) as partial,
        ):
            partial.write_bytes(next(reply.raise_for_status().iter_bytes(size), b""))
            seal(partial)
        with contextlib.suppress(CutShortError):
            read_file(path)
            break
    return path
