"""Builds the null device from ggml-cuda's own source, with g++ and no nvcc."""

import hashlib
import itertools
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from filelock import FileLock

from bench.null_cuda.kernels import without_kernels
from bench.peer import run_tool
from evener.ggml import LIBRARY_FOLDER
from worker_svc.hardware.modules import RELEASE
from worker_svc.setup import hook
from worker_svc.setup.hook import HOOKED_FILE, with_hook
from worker_svc.setup.source import llama_cpp_source, run_pip

_HERE = Path(__file__).parent
_HOME = _HERE.parents[1] / ".build" / "null_cuda"
_TOOLKIT = "cuda-toolkit[cublas,cudart,cccl,crt,nvml]==13.0.*"

# All of ggml's template instances would take minutes, so these are the ones for the counted models:
# each header, with a pattern for the lines of `template-instances` that instantiate it.
KERNEL_VARIANTS = {
    "fattn-mma-f16.cuh": r"MMA_F16_CASE\((64|128|256|512), \1,",
    "fattn-tile.cuh": r"TILE_CASE\((64|128|256|512), \1\)",
    "fattn-vec.cuh": r"VEC_CASE\( ?(64|128|256), GGML_TYPE_(F16|Q8_0), GGML_TYPE_\2\)",
    "mmf.cuh": r"DECL_MMF_CASE",
    "mmq.cuh": r"MMQ_CASE\(GGML_TYPE_(IQ3_S|IQ2_S|Q2_0|Q8_0|Q4_K|MXFP4)\)",
}
_KV_FORMATS = "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "BF16", "F16", "F8_E4M3"
_MACROS = [
    "NDEBUG",
    "GGML_CUDA_USE_GRAPHS",
    "GGML_CUDA_NO_VMM",
    "GGML_CUDA_PEER_MAX_BATCH_SIZE=128",
    "GGML_SCHED_MAX_COPIES=4",
    "__CUDA_ARCH_LIST__=900",
    *(
        f"GGML_CUDA_FA_{keys}_{values}={int(keys == values and keys in ('F16', 'Q8_0'))}"
        for keys, values in itertools.product(_KV_FORMATS, repeat=2)
    ),
]


@dataclass(frozen=True)
class Libraries:
    device: Path  # ggml loads it as its CUDA back end
    host: Path  # for LD_PRELOAD


def built_libraries() -> Libraries:
    """Return the null CUDA device's two shared libraries, and build any part not yet cached."""
    headers = _cached("cuda", [], _fetch_headers)
    inputs = [
        Path(__file__),
        Path(hook.__file__),
        _HERE / "kernels.py",
        *_HERE.glob("include/**/*.*h"),
    ]
    objects = _cached("ggml", inputs, partial(_compile_ggml, headers))
    inputs += [_HERE / "host.cpp", *_HERE.glob("runtime/*")]
    folder = _cached("runtime", inputs, partial(_link, headers, objects))
    return Libraries(folder / "libggml-cuda.so", folder / "libhost.so")


def _cached(name: str, inputs: Iterable[Path], build: Callable[[Path], None]) -> Path:
    """Return a folder that `build` filled, and that is kept for as long as the inputs are equal."""
    key = hashlib.sha256(f"{RELEASE} {_TOOLKIT} {LIBRARY_FOLDER.resolve()}".encode())
    for path in sorted(inputs):
        key.update(path.read_bytes())
    folder = _HOME / f"{name}-{key.hexdigest()[:12]}"
    _HOME.mkdir(parents=True, exist_ok=True)
    with FileLock(_HOME / f"{name}.lock"), tempfile.TemporaryDirectory(dir=_HOME) as scratch:
        if not folder.is_dir():
            print(f"Making the null device's {folder.name}, once", flush=True)
            unfinished = Path(scratch, name)
            unfinished.mkdir()
            build(unfinished)
            unfinished.rename(folder)
    return folder


def _fetch_headers(folder: Path) -> None:
    wheels = folder.parent / "wheels"
    arguments = "install", "--only-binary", ":all:", "--target", str(wheels), _TOOLKIT
    run_pip(*arguments, failure="CUDA's headers could not be fetched.")
    shutil.copytree(wheels / "nvidia" / "cu13" / "include", folder, dirs_exist_ok=True)


def _flags(headers: Path) -> list[str]:
    """Return g++'s flags for all of the null device. `headers` is CUDA's include folder."""
    ggml = llama_cpp_source() / "ggml"
    theirs = ggml / "include", ggml / "src", headers, headers / "cccl"
    includes = [f"-I{_HERE / 'include'}", *(f"-isystem{folder}" for folder in theirs)]
    return ["-std=c++17", "-fPIC", *includes]


def _compile_ggml(headers: Path, folder: Path) -> None:
    """Compile ggml-cuda's host code with g++, its kernels emptied, into objects in `folder`.

    `headers` is CUDA's include folder.
    """
    original = llama_cpp_source() / "ggml" / "src" / "ggml-cuda"
    sources = folder.parent / "ggml-cuda"
    (sources / "vendors").mkdir(parents=True)
    for path in (*original.glob("*.cu*"), *original.glob("vendors/*.h")):
        text = with_hook(path.read_text()) if path.match(HOOKED_FILE) else path.read_text()
        (sources / path.relative_to(original)).write_text(without_kernels(text))
    instances = "".join(path.read_text() for path in original.glob("template-instances/*.cu"))
    for header, pattern in KERNEL_VARIANTS.items():
        lines = sorted({line for line in instances.splitlines() if re.search(pattern, line)})
        (sources / f"all-{header[:-1]}").write_text("\n".join([f'#include "{header}"', *lines]))

    flags = [*_flags(headers), f"-I{sources.parent}", "-w", "-fpermissive"]
    flags += [f"-D{macro}" for macro in _MACROS]
    common = sources / "precompiled.h"
    common.write_text('#include "prelude.h"\n#include "common.cuh"\n')
    run_tool("g++", *flags, "-x", "c++-header", common)
    _compile(sorted(sources.glob("*.cu")), [*flags, "-include", str(common)], folder)


def _compile(sources: Sequence[Path], flags: Sequence[str], folder: Path) -> None:
    def compile_one(source: Path) -> None:
        run_tool("g++", *flags, "-x", "c++", "-c", source, "-o", folder / f"{source.stem}.o")

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        list(pool.map(compile_one, sources))


def _link(headers: Path, objects: Path, folder: Path) -> None:
    """Build `libhost.so` and `libggml-cuda.so` in `folder`.

    The latter joins our fake CUDA runtime to ggml-cuda's compiled `objects`. `headers` is CUDA's
    include folder.
    """
    flags = [*_flags(headers), "-O2", "-Wall", "-Wextra"]
    run_tool("g++", *flags, "-shared", _HERE / "host.cpp", "-ldl", "-o", folder / "libhost.so")
    _compile(sorted(_HERE.glob("runtime/*.cpp")), flags, folder.parent)

    library = folder / "libggml-cuda.so"
    link = ["g++", "-shared", "-o", library, *objects.glob("*.o"), *folder.parent.glob("*.o")]
    link += [f"-L{LIBRARY_FOLDER}", f"-Wl,-rpath,{LIBRARY_FOLDER.resolve()}", "-Wl,-Bsymbolic"]
    link += ["-lggml-base", "-lggml-cpu", "-ldl"]
    # The first link only finds what is missing. The second makes a call of any of that abort.
    run_tool(*link)
    missing = re.findall(r"undefined symbol: (\w+)", run_tool("ldd", "-r", library))
    (folder / "unsupported.txt").write_text("\n".join(missing))
    run_tool(*link, *(f"-Wl,--defsym={name}=null_cuda_unsupported" for name in missing))
