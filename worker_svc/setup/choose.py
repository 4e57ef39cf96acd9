"""Choose the module that serves a card, and the toolkit that builds it."""

import re
from collections.abc import Collection
from dataclasses import dataclass

from evener.errors import InputError
from worker_svc.hardware.discovery import vulkan_driver_remedy
from worker_svc.hardware.found_card import FoundCard, Route
from worker_svc.hardware.modules import BACKEND_NAMES, Backend, Module, cuda_module
from worker_svc.setup.downloads import CONDA_TOOLKIT, PYPI_TOOLKIT
from worker_svc.setup.toolchains import CudaToolkit, Rocm, Toolchains, Version

_MIN_ROCM = (6, 3)  # as ggml's build requires
_MIN_CUDA = (11, 7)  # earlier releases fail on the headers of GCC 11 and later
# Within a major release, any driver runs the machine code of any toolkit.
_MIN_DRIVER_BY_CUDA = {11: 450, 12: 525, 13: 580}
_ARCH_FORMS = {"cuda": (r"(?:sm_)?(\d{2,3})", "86"), "hip": (r"(gfx[0-9a-f]{3,4})", "gfx1100")}


@dataclass(frozen=True)
class Recipe:
    module: Module
    toolkit: CudaToolkit | Rocm | None = None
    cuda_driver: Version | None = None  # the newest CUDA that the driver runs, if it is known


@dataclass(frozen=True)
class Choice:
    card: FoundCard
    route: Route | None  # None if nothing can serve it
    recipe: Recipe | None = None  # None if the route's module is installed
    obstacles: tuple[str, ...] = ()  # why each better back end was passed over, with the remedy


def choose(
    card: FoundCard,
    tools: Toolchains,
    installed: Collection[Module],
    backend: Backend | None = None,
    failed: Collection[Recipe] = (),
) -> Choice:
    """Choose a card's best back end that is installed or can be built: its vendor's, or Vulkan.

    `backend` allows only that one, and `failed` lists the builds not to try again. The result has
    no route if nothing can serve the card, and a recipe if its back end must still be built. Its
    obstacles say why each back end was passed over.
    """
    obstacles: list[str] = []
    for route in card.routes:
        if backend not in (None, route.backend):
            continue
        if route.module in installed:
            return Choice(card, route, obstacles=tuple(obstacles))
        recipe = recipe_for(route.module, tools, card.cuda_driver, failed)
        if isinstance(recipe, Recipe):
            return Choice(card, route, recipe, tuple(obstacles))
        obstacles.append(recipe)
    if backend in (None, "vulkan") and not card.route("vulkan"):
        obstacles.append(f"For Vulkan, {vulkan_driver_remedy(card.vendor)}.")
        recipe = recipe_for(Module("vulkan"), tools, card.cuda_driver)
        if isinstance(recipe, str) and Module("vulkan") not in installed:
            obstacles.append(recipe)
    elif backend and not card.route(backend):
        obstacles.append(f"{BACKEND_NAMES[backend]} does not see it.")
    return Choice(card, None, obstacles=tuple(obstacles))


def choose_to_serve(
    card: FoundCard,
    tools: Toolchains,
    installed: Collection[Module],
    failed: Collection[Recipe] = (),
) -> Choice:
    """Choose a card's back end when a server starts, and avoid a long build where possible.

    Any installed back end is preferred to building a better one, and nothing is built for an
    integrated card. `failed` lists the builds not to try again.
    """
    choice = choose(card, tools, installed, failed=failed)
    route = next((route for route in card.routes if route.module in installed), None)
    if route and choice.recipe:
        hint = f"`evener setup` builds {choice.recipe.module}, which suits it better."
        return Choice(card, route, obstacles=(hint,))
    if card.integrated and choice.recipe:
        hint = "It is integrated, and may be slower than the CPU. `evener setup` makes it usable."
        return Choice(card, None, obstacles=(hint,))
    return choice


def recipe_for(
    module: Module, tools: Toolchains, cuda_driver: Version | None, failed: Collection[Recipe] = ()
) -> Recipe | str:
    """Return the best way to build a back-end module that is not among those that have `failed`.

    If there is none, return a message that gives the obstacle and its remedy. `cuda_driver` is the
    newest CUDA version that the driver runs, if that is known.
    """
    if not tools.has_cxx:
        return "Building needs a C++ compiler: install g++."
    if module.backend == "cuda":
        recipes = _cuda_recipes(module, tools, cuda_driver)
    elif module.backend == "hip":
        recipes = _hip_recipes(module, tools.rocm)
    else:
        recipes = _vulkan_recipes(module, tools)
    if isinstance(recipes, str):
        return recipes
    return next((x for x in recipes if x not in failed), f"Every way to build {module} has failed.")


def modules_for_archs(backend: Backend | None, archs: str) -> list[Module]:
    """Return the modules that `--arch` names, in which 86, 8.6 and sm_86 are alike."""
    if backend not in ("cuda", "hip"):
        raise InputError("--arch needs --backend cuda or --backend hip.")
    pattern, example = _ARCH_FORMS[backend]
    modules = []
    for arch in archs.split(","):
        if not (match := re.fullmatch(pattern, arch.strip().replace(".", ""))):
            raise InputError(f"--arch has '{arch:.40}', and {backend} takes the like of {example}.")
        modules.append(cuda_module(match[1]) if backend == "cuda" else Module(backend, match[1]))
    return list(dict.fromkeys(modules))


def _cuda_recipes(module: Module, tools: Toolchains, driver: Version | None) -> list[Recipe] | str:
    """Return a build recipe for each toolkit that suits the card, or a message of why none does.

    `driver` is the newest CUDA version that the card's driver runs, if that is known.
    """
    able = [
        toolkit
        for toolkit in (*tools.cuda, PYPI_TOOLKIT, CONDA_TOOLKIT)
        if module.arch in toolkit.archs and toolkit.version >= _MIN_CUDA
    ]
    if not able:
        return f"For CUDA, install a toolkit whose nvcc knows sm_{module.arch}."
    needed = min(toolkit.version[0] for toolkit in able)
    if driver and driver[0] < needed:
        release = _MIN_DRIVER_BY_CUDA.get(needed)
        update = f"{release} or later" if release else f"one for CUDA {needed}"
        return (
            f"For CUDA, update the driver to {update}: it runs CUDA {driver[0]}.{driver[1]}, and "
            f"the oldest toolkit at hand is CUDA {needed}."
        )
    return [Recipe(module, x, driver) for x in able if driver is None or x.version[0] <= driver[0]]


def _hip_recipes(module: Module, rocm: Rocm | None) -> list[Recipe] | str:
    """Return the one recipe that builds with this ROCm, or else a message of what to install."""
    if rocm is None or rocm.version < _MIN_ROCM:
        found = "" if rocm is None else f" This host's is {rocm.version[0]}.{rocm.version[1]}."
        return f"For HIP, install ROCm 6.3 or later, with hipBLAS and rocBLAS.{found}"
    if rocm.archs and module.arch not in rocm.archs:
        return (
            f"For HIP, install a ROCm whose rocBLAS has kernels for {module.arch}, or name a "
            "related architecture in HSA_OVERRIDE_GFX_VERSION."
        )
    return [Recipe(module, rocm)]


def _vulkan_recipes(module: Module, tools: Toolchains) -> list[Recipe] | str:
    """Return the one recipe that builds for Vulkan, or else a message of what to install."""
    if tools.vulkan_lacks:
        return (
            f"To build for Vulkan, this host lacks {', '.join(tools.vulkan_lacks)}. On Debian 13 "
            "or Ubuntu 24.04 and later, install glslc, libvulkan-dev and spirv-headers. Elsewhere, "
            "install the Vulkan SDK and set VULKAN_SDK."
        )
    return [Recipe(module)]
