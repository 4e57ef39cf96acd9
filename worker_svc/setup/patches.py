"""Patch a build's own copies of llama.cpp's source and of CUDA's headers."""

import os
import re
import shutil
from pathlib import Path

from worker_svc.backends.ggml.head_sizes import ALL_HEAD_SIZES_VARIABLE, OMITTED_HEAD_SIZES
from worker_svc.hardware.modules import Backend
from worker_svc.setup.hook import HOOKED_FILE, with_hook
from worker_svc.setup.toolchains import Version

_OMITTED = "(?:{})".format("|".join(map(str, OMITTED_HEAD_SIZES)))
_ATTENTION_INSTANCE = re.compile(rf"^DECL_FATTN_\w+\({_OMITTED},.*\n", re.M)
# This takes a `case` label with the lines up to the next, in the dispatch and in `supports_op`.
_ATTENTION_CASE = re.compile(
    rf"^ {{8}}case +{_OMITTED}:.*\n(?:(?! {{8}}(?:case|default)).*\n)*", re.M
)
# From these releases on, glibc declares these functions too, and says that they do not throw.
_GLIBC_FUNCTIONS: dict[str, Version] = {"cospi": (2, 41), "sinpi": (2, 41), "rsqrt": (2, 42)}


def patched_source(source: Path, backend: Backend, copy: Path) -> Path:
    """Make a patched copy of llama.cpp's tree at `copy`, and return the tree to build from.

    CUDA gets the hook for Evener's own kernels. CUDA and HIP lose the attention kernels of
    `OMITTED_HEAD_SIZES`, unless a variable asks for all. Only `ggml` is copied, and the rest is
    linked. Vulkan needs no patch, and builds from `source`.
    """
    if backend == "vulkan":
        return source
    omits_heads = os.environ.get(ALL_HEAD_SIZES_VARIABLE) != "1"

    def copy_file(original: str, target: str) -> None:
        path = Path(original)
        content = path.read_bytes()
        if backend == "cuda" and path == source / HOOKED_FILE:
            content = with_hook(content.decode()).encode()
        elif omits_heads and path.match("fattn*.cu"):
            without_instances = _ATTENTION_INSTANCE.sub("", content.decode())
            content = _ATTENTION_CASE.sub("", without_instances).encode()
        _write_if_changed(Path(target), content)

    shutil.copytree(source / "ggml", copy / "ggml", copy_function=copy_file, dirs_exist_ok=True)
    for entry in source.iterdir():
        if not os.path.lexists(copy / entry.name):
            (copy / entry.name).symlink_to(entry)
    return copy


def patched_headers(include: Path, glibc: Version, copy: Path) -> Path | None:
    """Copy CUDA's headers from `include` to `copy`, with their conflicts with this glibc mended.

    Return `copy`, to be searched before the toolkit's own headers, or None if nothing conflicts.
    """
    names = [name for name, since in _GLIBC_FUNCTIONS.items() if glibc >= since]
    if not names:
        return None
    # nvcc starts from this header, which finds `crt` beside itself.
    shutil.copytree(include / "crt", copy / "crt", dirs_exist_ok=True)
    shutil.copy2(include / "cuda_runtime.h", copy)
    declaration = rf"^(extern .* (?:{'|'.join(names)})f?\((?:double|float) x\));"
    name = "crt/math_functions.h"
    text = re.sub(declaration, r"\1 noexcept(true);", (include / name).read_text(), flags=re.M)
    (copy / name).write_text(text)
    shutil.copystat(include / name, copy / name)
    return copy


def _write_if_changed(path: Path, content: bytes) -> None:
    """Write a file only if it differs, so that its time stays and a stopped build resumes."""
    if not path.exists() or path.read_bytes() != content:
        path.write_bytes(content)
