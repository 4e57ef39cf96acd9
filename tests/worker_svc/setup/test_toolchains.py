import pytest

from worker_svc.setup.toolchains import find_toolchains


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes files under a root that holds nothing else."""
    for name in ("CUDACXX", "CUDA_HOME", "CUDA_PATH", "ROCM_PATH", "VULKAN_SDK", "CONDA_PREFIX"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PATH", str(tmp_path / "usr/bin"))

    def write_file(name, text=""):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        path.chmod(0o755)
        return path

    return write_file


def program(version, otherwise):
    return f'#!/bin/sh\nif [ "$1" = --version ]; then echo "{version}"; else echo "{otherwise}"; fi'


def test_every_whole_toolkit_is_found_once_with_that_on_the_path_first(
    write, tmp_path, monkeypatch
):
    for version, archs in (("12.4", "sm_61 sm_86"), ("13.0", "sm_86"), ("13.1", "sm_86")):
        home = tmp_path / f"usr/local/cuda-{version}"
        write(home / "bin/nvcc", program(f"release {version}, V", f"#\\$ TOP={home}\n{archs}"))
        write(home / "include/cuda_runtime.h")
        write(home / "include/cublas_v2.h")
        if version != "13.1":
            write(home / "include/nvml.h")
    write("opt/cuda/bin/nvcc", "#!/bin/sh\nexit 1")
    write("usr/bin/nvcc", f'#!/bin/sh\nexec {tmp_path}/usr/local/cuda-12.4/bin/nvcc "$@"')
    found = [(toolkit.version, toolkit.archs) for toolkit in find_toolchains(tmp_path).cuda]
    assert found == [((12, 4), {"61", "86"}), ((13, 0), {"86"})]
    monkeypatch.setenv("CUDACXX", "")
    assert find_toolchains(tmp_path).cuda == ()


def test_rocm_serves_the_architectures_that_its_rocblas_has(write, tmp_path):
    assert find_toolchains(tmp_path).rocm is None
    write("opt/rocm/bin/hipconfig", program("6.4.43482-0f2d60242", "/opt/rocm/llvm/bin"))
    for arch in ("gfx1100", "gfx90a"):
        write(f"opt/rocm/lib/rocblas/library/TensileLibrary_lazy_{arch}.dat")
    rocm = find_toolchains(tmp_path).rocm
    assert (rocm.version, rocm.archs) == ((6, 4), {"gfx1100", "gfx90a"})
    assert str(rocm.clang) == "/opt/rocm/llvm/bin/clang"


def test_each_missing_or_outdated_part_of_the_vulkan_sdk_is_named(write, tmp_path, monkeypatch):
    write("usr/include/vulkan/vulkan_core.h", "#define VK_HEADER_VERSION 239")
    lacks = find_toolchains(tmp_path).vulkan_lacks
    assert lacks == ("glslc", "Vulkan headers 1.3.272 or later", "SPIR-V headers")
    write("sdk/include/vulkan/vulkan_core.h", "#define VK_HEADER_VERSION 341")
    write("sdk/include/spirv/unified1/spirv.hpp")
    write("usr/bin/glslc")
    monkeypatch.setenv("VULKAN_SDK", str(tmp_path / "sdk"))
    assert find_toolchains(tmp_path).vulkan_lacks == ()
