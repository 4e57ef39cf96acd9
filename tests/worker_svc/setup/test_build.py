"""The builder and its store, with the real CMake and Ninja on a tree of two small files."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from evener.errors import EvenerError
from worker_svc.hardware.modules import Module, is_installed
from worker_svc.setup import build as building
from worker_svc.setup import downloads
from worker_svc.setup.build import build
from worker_svc.setup.choose import Recipe
from worker_svc.setup.toolchains import CudaToolkit, Rocm

VULKAN, CUDA = Module("vulkan"), Module("cuda", "86")
PROJECT = """
cmake_minimum_required(VERSION 3.24)
project(small C)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/bin)
add_subdirectory(ggml)
"""
TARGETS = """
foreach(backend vulkan cuda hip)
    add_library(ggml-${backend} MODULE first.c second.c)
endforeach()
"""


@pytest.fixture
def source(rig, tmp_path, monkeypatch):
    folder = tmp_path / "source/ggml"
    folder.mkdir(parents=True)
    (folder.parent / "CMakeLists.txt").write_text(PROJECT)
    (folder / "CMakeLists.txt").write_text(TARGETS)
    for name in ("first", "second"):
        (folder / f"{name}.c").write_text(f"int {name};")
    monkeypatch.setattr(building, "llama_cpp_source", lambda: folder.parent)
    monkeypatch.setattr(building, "patched_source", lambda source, *_: source)
    monkeypatch.setenv("CMAKE_BUILD_PARALLEL_LEVEL", "1")
    return folder


def steps_of(recipe):
    reports = []
    build(recipe, lambda *report: reports.append(report))
    return max((total for _, _, total in reports), default=0)


def settings_of(recipe):
    steps_of(recipe)
    options = json.loads(recipe.module.manifest.read_text())["cmake_options"]
    return dict(option.removeprefix("-D").split("=", 1) for option in options)


def test_a_failed_build_shows_its_error_and_resumes_when_mended(source):
    (source / "second.c").write_text('#error "unsupported GNU version"')
    with pytest.raises(EvenerError, match=r"(?s)second.c:1:2: error.*CUDAHOSTCXX.*build.log"):
        steps_of(Recipe(VULKAN))
    assert not is_installed(VULKAN)
    (source / "second.c").write_text("int second;")
    assert steps_of(Recipe(VULKAN)) == 2  # second.c and the link
    assert is_installed(VULKAN)


def test_two_builders_of_one_module_build_it_once(source):
    with ThreadPoolExecutor(2) as pool:
        assert sorted(pool.map(steps_of, [Recipe(VULKAN)] * 2)) == [0, 3]


def test_a_folder_that_cannot_be_written_is_named(source, monkeypatch):
    monkeypatch.setenv("EVENER_BACKEND_DIR", str(source / "first.c"))
    with pytest.raises(EvenerError, match=r"first\.c.*EVENER_BACKEND_DIR"):
        steps_of(Recipe(VULKAN))


@pytest.mark.parametrize(("driver", "mode"), [((12, 2), "none"), (None, "none"), ((12, 4), None)])
def test_cuda_code_is_not_compressed_for_a_driver_that_may_not_unpack_it(source, driver, mode):
    toolkit = CudaToolkit((12, 9), frozenset({"86"}), source / "bin/nvcc", source)
    settings = settings_of(Recipe(CUDA, toolkit, driver))
    assert settings.get("GGML_CUDA_COMPRESSION_MODE") == mode
    assert settings["CMAKE_CUDA_ARCHITECTURES"] == "86-real"


@pytest.mark.parametrize("driver", [None, (13, 0)])
def test_pypis_toolkit_links_to_the_driver_only_where_there_is_one(source, monkeypatch, driver):
    monkeypatch.setattr(downloads, "toolkit_dir", lambda _: Path("/toolkit"))
    monkeypatch.setattr(building, "_driver_library", lambda: "/lib/libcuda.so.1")
    settings = settings_of(Recipe(CUDA, downloads.PYPI_TOOLKIT, driver))
    assert ("GGML_CUDA_NO_VMM" in settings) == (driver is None)
    assert ("CUDA_cuda_driver_LIBRARY" in settings) == (driver is not None)


def test_hip_is_built_for_one_architecture_and_the_users_options_come_last(source, monkeypatch):
    monkeypatch.setenv("EVENER_CMAKE_ARGS", "-DCMAKE_BUILD_TYPE=Debug")
    rocm = Rocm((6, 4), frozenset(), Path("/rocm"), Path("/rocm/clang"))
    settings = settings_of(Recipe(Module("hip", "gfx1100"), rocm))
    assert (settings["GGML_HIP"], settings["GPU_TARGETS"]) == ("ON", "gfx1100")
    assert settings["CMAKE_BUILD_TYPE"] == "Debug"


def test_options_with_an_open_quote_are_refused_by_name(source, monkeypatch):
    monkeypatch.setenv("EVENER_CMAKE_ARGS", "'-DA=b")
    with pytest.raises(EvenerError, match=r"EVENER_CMAKE_ARGS .* closing quotation"):
        steps_of(Recipe(Module("vulkan")))


@pytest.mark.parametrize(
    "change", [{"version": 3}, {"source_sha256": "0" * 64}, {"bytes": 1}, "{", "[]", None]
)
def test_a_module_counts_only_if_it_is_whole_and_from_the_pinned_source(rig, change):
    rig.install(VULKAN)
    assert is_installed(VULKAN)
    if change is None:
        VULKAN.library.unlink()
    elif isinstance(change, str):
        VULKAN.manifest.write_text(change)
    else:
        VULKAN.manifest.write_text(json.dumps(json.loads(VULKAN.manifest.read_text()) | change))
    assert not is_installed(VULKAN)
