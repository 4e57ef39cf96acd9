"""Fetch no more than is needed from the Hugging Face hub, and nothing that is already here."""

import contextlib
import errno
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import httpx
import huggingface_hub as hub
import structlog
from filelock import FileLock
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
    "chat_template.json",
    "preprocessor_config.json",
    "processor_config.json",
    "model.safetensors.index.json",
]
_HEAD_BYTES = (2**20, 2**24, 2**26)  # a large vocabulary takes about 11 MB
_QUANT = r"(?:UD-)?(?:[IT]?Q\d|B?F\d\d|(?:MX|NV)?FP\d)\w*"
_DEFAULT_QUANTS = "Q4_K_M", "Q8_0"  # as llama.cpp takes them, for a repo with no tag
# Xet, the hub's storage, reports most of its failures as RuntimeError.
_HUB_ERRORS = OSError, ValueError, RuntimeError, httpx.HTTPError, HTTPError


def fetch(model: str, weights: bool) -> Path:
    """Return the local safetensors folder or GGUF file of `org/repo[:QUANT]`, downloaded as needed.

    Without `weights`, the folder may lack its safetensors, and the file may be only a GGUF's
    header.
    """
    repo, _, quant = model.partition(":")
    try:
        if not quant and (folder := _cached_folder(repo, weights)):
            return folder
        quant = quant or _default_quant(repo)
        return _gguf(repo, quant, weights) if quant else _folder(repo, weights)
    except _HUB_ERRORS as error:
        raise _explained(model, error) from error


def _explained(model: str, error: Exception) -> InputError:
    """Turn one of the hub's errors into a message that says what to do."""
    repo = model.partition(":")[0]
    headers = error.response.headers if isinstance(error, httpx.HTTPStatusError) else {}
    if isinstance(error, GatedRepoError) or headers.get("X-Error-Code") == "GatedRepo":
        return InputError(f"{repo} is gated. Accept its terms and run `hf auth login`.")
    if getattr(error, "errno", None) in (errno.ENOSPC, errno.EACCES, errno.EROFS):
        return InputError(f"Cannot store {model}: {error}. Set HF_HOME elsewhere.")
    if isinstance(error, RuntimeError):
        return InputError(
            f"The download of {model} failed: {error}. Check the disk's space and try again, or "
            "set HF_HUB_DISABLE_XET=1 to fetch it over plain HTTPS."
        )
    return NotFoundError(
        f"Cannot get '{model}': it is no file or folder here, and the Hugging Face hub did "
        "not supply it. Check the spelling, the connection and `hf auth login`."
    )


def fetch_draft(model: str, weights: bool) -> Path | None:
    """Return the side file with the draft layer of `org/repo:QUANT`, if its repo has one.

    Without `weights`, the file may be only a GGUF's header.
    """
    return fetch_side_file(model, DRAFT_PREFIX, (model.partition(":")[2], "q8_0"), weights)


def fetch_into(repo: str, folder: Path, names: Iterable[str]) -> None:
    """Download any of these files that the repo has into `folder`, one of its cached snapshots."""
    try:
        with disable_progress_bars():
            hub.snapshot_download(repo, revision=folder.name, allow_patterns=list(names))
    except _HUB_ERRORS as error:
        raise NotFoundError(f"The Hugging Face hub did not supply all of {repo}.") from error


def fetch_side_file(model: str, word: str, formats: Sequence[str], weights: bool) -> Path | None:
    """Return a companion GGUF of `model`'s repo with `word`, such as "mmproj", in its name, if any.

    `formats` are quantisation names, in order of preference. A file that is already here comes
    before any download. Without `weights`, the file may be only a GGUF's header. If the hub fails,
    that is logged and the result is None.
    """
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
            return _download(repo, [name]) / name
        heads.mkdir(parents=True, exist_ok=True)
        return _fetch_head(repo, name, heads)
    except _HUB_ERRORS as error:
        log.warning(f"cannot look for {word}*.gguf on the hub", repo=repo, error=str(error))
        return None


def _repo_dir(repo: str) -> Path:
    return Path(hub.constants.HF_HUB_CACHE, f"models--{repo.replace('/', '--')}")


def _download(repo: str, patterns: list[str]) -> Path:
    """Download the repo's files that match `patterns`, and return the snapshot's folder.

    The partial files of killed downloads are deleted first, since the hub never resumes them.
    """
    folder = _repo_dir(repo)
    for partial in folder.glob("blobs/*.incomplete"):
        blob = partial.name.partition(".")[0]
        lock = FileLock(folder.parent / ".locks" / folder.name / f"{blob}.lock", blocking=False)
        with contextlib.suppress(OSError), lock:  # a download that still runs holds the lock
            partial.unlink()
    return Path(hub.snapshot_download(repo, allow_patterns=patterns))


def _cached_ggufs(repo: str) -> list[list[Path]]:
    """Return the GGUF files in the hub's cache, as one list for each of the repo's snapshots.

    The snapshot that `refs/main` names comes first, and then the others from newest to oldest. A
    snapshot holds only what was fetched at its commit, so an older one may have the only copy.
    """
    folder = _repo_dir(repo)
    ref = folder / "refs" / "main"
    main = ref.read_text().strip() if ref.is_file() else ""
    snapshots = sorted(
        folder.glob("snapshots/*/"),
        key=lambda snapshot: (snapshot.name == main, snapshot.stat().st_mtime_ns),
        reverse=True,
    )
    return [sorted(snapshot.glob("**/*.gguf")) for snapshot in snapshots]


def _cached_folder(repo: str, weights: bool) -> Path | None:
    """Return the repo's snapshot in the hub's cache, if it has every file that is needed.

    Those are the config and the tokenizer, and with `weights` the safetensors too.
    """
    if isinstance(cached := hub.try_to_load_from_cache(repo, "config.json"), str):
        folder = Path(cached).parent
        needed = [folder / "tokenizer.json", folder / "tokenizer_config.json"]
        if all(path.exists() for path in needed + (weight_files(folder) if weights else [])):
            return folder
    return None


def _default_quant(repo: str) -> str:
    """Return the quantisation to take when none is named, or "" for a repo of safetensors."""
    try:
        files = hub.list_repo_files(repo)
    except _HUB_ERRORS:
        files = [path.name for snapshot in _cached_ggufs(repo) for path in snapshot]
    if any(file.endswith(".safetensors") for file in files):
        return ""
    tags = [_tag(file) for file in sorted(files) if _is_model(file)]
    usual = [tag for quant in _DEFAULT_QUANTS for tag in tags if tag.upper() == quant]
    return next(iter(usual + tags), "")


def _folder(repo: str, weights: bool) -> Path:
    """Download a safetensors repo's small files, and its weights if they are asked for."""
    patterns = _SMALL_FILES + (["model*.safetensors"] if weights else [])
    with contextlib.nullcontext() if weights else disable_progress_bars():
        folder = _download(repo, patterns)
    if not (folder / "config.json").exists():
        raise InputError(f"{repo} has neither a config.json nor a language model in GGUF.")
    return folder


def _gguf(repo: str, quant: str, weights: bool) -> Path:
    """Return a GGUF file or shard of the repo's quantisation `quant`, downloaded as needed.

    Without `weights`, the file may be only a GGUF's header.
    """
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
        return _download(repo, names) / names[0]
    heads.mkdir(parents=True, exist_ok=True)
    fetched = [_fetch_head(repo, name, heads) for name in names]
    return fetched[0]


def _is_model(file: str) -> bool:
    """Return whether a repo's file is a model's GGUF, and not a companion such as an mmproj."""
    return file.endswith(".gguf") and not COMPANION_NAME.search(Path(file).name)


def _tag(file: str) -> str:
    """Return UD-Q4_K_XL for Model-UD-Q4_K_XL-00001-of-00003.gguf, or else the name's stem."""
    name = Path(file).name
    stem = shard["stem"] if (shard := SHARD_NAME.fullmatch(name)) else name.removesuffix(".gguf")
    quants: list[str] = re.findall(rf"(?:^|[-._])({_QUANT})", stem, re.IGNORECASE)
    return quants[-1] if quants else stem


def _is_named(file: str, tag: str) -> bool:
    """Return whether `file` is a language model's GGUF that matches the `tag` of `org/repo:TAG`.

    A tag that names a quantisation must equal the file's own, so Q4_K does not match Q4_K_M. Any
    other tag may be any whole part of the file's name.
    """
    if not _is_model(file):
        return False
    if re.fullmatch(_QUANT, tag, re.IGNORECASE):
        return _tag(file).casefold() == tag.casefold()
    return bool(re.search(rf"(^|[-._]){re.escape(tag)}[-.]", Path(file).name, re.IGNORECASE))


def _choose(files: Iterable[str], repo: str, quant: str) -> list[str]:
    """Return the names of all the shards of the repo's one model with this tag."""
    kinds = {file: _tag(file) for file in sorted(files) if _is_model(file)}
    names = [file for file in kinds if _is_named(file, quant)]
    names = names or [file for file in kinds if _is_named(file, f"UD-{quant}")]
    if not names:
        offered = ", ".join(sorted(set(kinds.values()))) or "no GGUF files"
        raise NotFoundError(f"{repo} has no {quant}. It has {offered}.")
    if len({re.sub(r"-\d{5}-of-\d{5}", "", name) for name in names}) > 1:
        raise InputError(f"{repo} has several {quant} models ({', '.join(names)}). Download one.")
    return names


def _fetch_head(repo: str, name: str, folder: Path) -> Path:
    """Download enough of a GGUF's start to hold its header, and return where that is."""
    path = folder / (Path(name).name + HEAD_SUFFIX)
    url = hub.hf_hub_url(repo, name)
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
