from pathlib import Path

import pytest

from evener.errors import InputError
from worker_svc.hardware.modules import Module
from worker_svc.setup.choose import choose, choose_to_serve, modules_for_archs
from worker_svc.setup.downloads import CONDA_TOOLKIT, PYPI_TOOLKIT
from worker_svc.setup.toolchains import CudaToolkit, Rocm, Toolchains

TO_HOPPER = frozenset({"50", "60", "61", "70", "75", "80", "86", "89", "90"})
CUDA_11_5 = CudaToolkit((11, 5), TO_HOPPER - {"89", "90"}, Path("/usr/bin/nvcc"))
CUDA_12_4 = CudaToolkit((12, 4), TO_HOPPER, Path("/cuda-12.4/bin/nvcc"))
CUDA_12_9 = CudaToolkit((12, 9), TO_HOPPER | {"120"}, Path("/cuda-12.9/bin/nvcc"))
CUDA_13 = CudaToolkit((13, 0), PYPI_TOOLKIT.archs, Path("/cuda-13.0/bin/nvcc"))
ROCM = Rocm((6, 4), frozenset({"gfx1030", "gfx1100"}), Path("/rocm"), Path("/rocm/clang"))
BARE = Toolchains(vulkan_lacks=("glslc",))
VULKAN = Module("vulkan")

# Compute capability, and the newest CUDA of the driver: 580 has 13.0, 570 12.8 and 535 12.2.
NVIDIA = {
    "P40": ((6, 1), 13000),
    "V100": ((7, 0), 12080),
    "2080 Ti": ((7, 5), 13000),
    "3090 on 535": ((8, 6), 12020),
    "3090 on 470": ((8, 6), 11040),
    "5090": ((12, 0), 13000),
    "5090 on 570": ((12, 0), 12080),
}


def add(rig, name, **changed):
    if name in NVIDIA:
        capability, rig.cuda_driver = NVIDIA[name]
        rig.nvidia(name, capability, **changed)
    else:
        {"7900 XTX": rig.radeon, "Arc": rig.arc}[name](**changed)
    return rig.cards()[-1]


@pytest.mark.parametrize(
    ("name", "tools", "module", "toolkit"),
    [
        ("P40", Toolchains(cuda=(CUDA_13, CUDA_12_4)), "cuda-61", CUDA_12_4),
        ("V100", Toolchains(cuda=(CUDA_12_9,)), "cuda-70", CUDA_12_9),
        ("2080 Ti", BARE, "cuda-75", PYPI_TOOLKIT),
        ("2080 Ti", Toolchains(cuda=(CUDA_12_4,)), "cuda-75", CUDA_12_4),
        ("3090 on 535", Toolchains(cuda=(CUDA_13, CUDA_12_9)), "cuda-86", CUDA_12_9),
        ("5090", Toolchains(cuda=(CUDA_12_4,)), "cuda-120", PYPI_TOOLKIT),
        ("5090 on 570", Toolchains(cuda=(CUDA_12_4, CUDA_12_9)), "cuda-120", CUDA_12_9),
        ("P40", Toolchains(cuda=(CUDA_13,)), "cuda-61", CONDA_TOOLKIT),
        ("V100", BARE, "cuda-70", CONDA_TOOLKIT),
        ("3090 on 535", BARE, "cuda-86", CONDA_TOOLKIT),
        ("5090 on 570", Toolchains(cuda=(CUDA_12_4,)), "cuda-120", CONDA_TOOLKIT),
        ("2080 Ti", Toolchains(cuda=(CUDA_11_5,)), "cuda-75", PYPI_TOOLKIT),
        ("7900 XTX", Toolchains(rocm=ROCM), "hip-gfx1100", ROCM),
        ("Arc", Toolchains(), "vulkan", None),
    ],
)
def test_a_card_gets_its_best_back_end_from_a_toolkit_that_suits(rig, name, tools, module, toolkit):
    choice = choose(add(rig, name), tools, ())
    assert (str(choice.recipe.module), choice.recipe.toolkit) == (module, toolkit)
    assert choice.obstacles == ()


@pytest.mark.parametrize(
    ("name", "tools", "remedy"),
    [
        ("3090 on 470", {}, "update the driver to 525 or later"),
        ("7900 XTX", {}, "install ROCm 6.3 or later"),
        ("7900 XTX", {"rocm": Rocm((6, 2), ROCM.archs, ROCM.root, ROCM.clang)}, "host's is 6.2"),
        (
            "7900 XTX",
            {"rocm": Rocm((7, 0), frozenset({"gfx942"}), ROCM.root, ROCM.clang)},
            "rocBLAS has kernels for gfx1100",
        ),
    ],
)
def test_without_such_a_toolkit_it_takes_vulkan_or_gets_both_remedies(rig, name, tools, remedy):
    card = add(rig, name)
    fallback = choose(card, Toolchains(**tools), ())
    assert fallback.recipe.module == VULKAN
    (obstacle,) = fallback.obstacles
    assert remedy in obstacle

    refusal = choose(card, Toolchains(**tools, vulkan_lacks=("glslc",)), ())
    assert (refusal.route, refusal.obstacles[0]) == (None, obstacle)
    assert "lacks glslc" in refusal.obstacles[1] and "VULKAN_SDK" in refusal.obstacles[1]


def test_a_headless_driver_is_told_what_vulkan_needs(rig):
    choice = choose(add(rig, "3090 on 470", vulkan=False), BARE, ())
    assert choice.route is None
    assert "graphics part of NVIDIA's driver" in choice.obstacles[1]
    assert "lacks glslc" in choice.obstacles[2]


def test_a_mixed_rig_builds_each_module_once(rig):
    for name in ("V100", "7900 XTX", "Arc", "P40", "2080 Ti", "2080 Ti", "5090"):
        add(rig, name)
    choices = [choose(card, Toolchains(), ()) for card in rig.cards()]
    assert [choice.route.name for choice in choices] == [
        *("cuda:0", "cuda:1", "cuda:2", "cuda:3", "cuda:4", "vulkan:1", "vulkan:2")
    ]
    recipes = {choice.recipe for choice in choices}
    assert sorted(recipe.module.arch for recipe in recipes) == ["", "120", "61", "70", "75"]


def test_a_named_back_end_is_never_swapped_for_another(rig):
    assert choose(add(rig, "5090"), Toolchains(), (), "vulkan").recipe.module == VULKAN
    assert choose(add(rig, "3090 on 470"), Toolchains(), [VULKAN], "cuda").route is None


def test_a_prebuilt_module_needs_no_compiler(rig):
    card, tools = add(rig, "P40"), Toolchains(has_cxx=False)
    assert "install g++" in choose(card, tools, ()).obstacles[0]
    choice = choose(card, tools, [Module("cuda", "61")])
    assert (choice.route.name, choice.recipe) == ("cuda:0", None)


def test_serving_keeps_a_working_back_end_where_setup_would_build_a_better(rig):
    card = add(rig, "5090")
    serving = choose_to_serve(card, Toolchains(), [VULKAN])
    assert (serving.route.name, serving.recipe) == ("vulkan:0", None)
    assert "`evener setup` builds cuda-120" in serving.obstacles[0]
    assert choose(card, Toolchains(), [VULKAN]).recipe.module == Module("cuda", "120")


def test_architectures_are_read_in_any_usual_spelling(rig):
    assert [m.arch for m in modules_for_archs("cuda", "8.6, sm_86,89,120")] == ["86", "120"]
    assert modules_for_archs("hip", "gfx90a") == [Module("hip", "gfx90a")]


@pytest.mark.parametrize(
    ("backend", "archs"),
    [(None, "86"), ("vulkan", "86"), ("cuda", "gfx1100"), ("cuda", ""), ("hip", "../gfx1100")],
)
def test_an_architecture_that_does_not_fit_the_back_end_is_refused(backend, archs):
    with pytest.raises(InputError, match="--arch"):
        modules_for_archs(backend, archs)
