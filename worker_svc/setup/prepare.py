"""Makes cards ready to serve: chooses their back ends, builds those, and tests each card."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Literal, Protocol

from evener.errors import EvenerError, InputError
from worker_svc.hardware.discovery import find_cards
from worker_svc.hardware.found_card import FoundCard, Route
from worker_svc.hardware.host import available_ram_bytes
from worker_svc.hardware.modules import BACKEND_NAMES, Backend, Module, check_release, is_installed
from worker_svc.setup.build import Report, build, build_jobs
from worker_svc.setup.check import has_passed, run_self_test
from worker_svc.setup.choose import (
    Choice,
    Recipe,
    choose,
    choose_to_serve,
    modules_for_archs,
    recipe_for,
)
from worker_svc.setup.toolchains import CudaToolkit, Rocm, find_toolchains

# CUDA's was timed on a Xeon, and HIP compiles the same files. Vulkan's was 7 with fewer shaders.
_CORE_MINUTES: dict[Backend, int] = {"cuda": 55, "hip": 55, "vulkan": 12}
_LONGEST_STEP_MINUTES = 3


class Display(Protocol):
    def say(self, text: str) -> None: ...

    def progress(self) -> AbstractContextManager[Report]: ...


def set_up(backend: Backend | Literal["cpu"] | None, archs: str | None, display: Display) -> None:
    """`evener setup`. Raises if a card that it was meant for is not ready at the end."""
    check_release()
    modules = []
    if archs is not None:
        modules = modules_for_archs(None if backend == "cpu" else backend, archs)
    if backend == "cpu":
        display.say("The CPU's back end comes with llama-cpp-python. There is nothing to build.")
        return
    found, tools = find_cards(available_ram_bytes()), find_toolchains()
    for note in found.notes:
        display.say(note)
    cards = [card for card in found.cards if _is_concerned(card, backend, modules)]
    if backend == "vulkan" and not cards:
        modules = [Module("vulkan")]
    recipes = []
    for module in modules:
        if is_installed(module):
            display.say(f"{module} is already in {module.folder}.")
        elif not any(module == route.module for card in cards for route in card.routes):
            recipe = recipe_for(module, tools, cuda_driver=None)
            if isinstance(recipe, str):
                raise InputError(f"{module} cannot be built. {recipe}")
            recipes.append(recipe)
    for recipe in recipes:
        _build(recipe, display)

    if cards:
        installed = _installed(cards)
        choices = [choose(card, tools, installed, backend) for card in cards]
        ready = _prepare(choices, display, retest=True)
        if unready := [card.listed.id for card in cards if card not in ready]:
            raise EvenerError(f"Not ready, for the reasons above: {', '.join(unready)}.")
    elif modules:
        display.say("This host has no such card, so no self-test was run.")
    elif backend:
        raise InputError(
            f"{BACKEND_NAMES[backend]} sees no card on this host. To build for another host's, "
            "name its architecture with --arch."
        )
    else:
        display.say("No usable card was found. The CPU needs no setup.")


def prepare_to_serve(cards: Sequence[FoundCard], display: Display) -> dict[FoundCard, Route]:
    """The cards that can serve. Only one that lacks a back end, or a pass, takes any time."""
    check_release()
    tools, installed = find_toolchains(), _installed(cards)
    choices = [choose_to_serve(card, tools, installed) for card in cards]
    return _prepare(choices, display, retest=False)


def missing_backends(cards: Sequence[FoundCard]) -> dict[str, str]:
    """By the id of each card that no installed module serves: what it needs. Nothing is built."""
    lacking = [card for card in cards if not _installed([card])]
    if not lacking:
        return {}
    tools, needs = find_toolchains(), {}
    for card in lacking:
        choice = choose(card, tools, installed=())
        needs[card.listed.id] = (
            f"{card} has no back end yet. `evener setup` builds {choice.route.module}."
            if choice.route
            else _describe(choice)
        )
    return needs


def _installed(cards: Sequence[FoundCard]) -> set[Module]:
    return {route.module for card in cards for route in card.routes if is_installed(route.module)}


def _is_concerned(card: FoundCard, backend: Backend | None, modules: Sequence[Module]) -> bool:
    if modules:
        return any(route.module in modules for route in card.routes)
    return backend in (None, "vulkan") or any(route.backend == backend for route in card.routes)


def _prepare(choices: Sequence[Choice], display: Display, retest: bool) -> dict[FoundCard, Route]:
    """A card that fails costs only itself."""
    for choice in choices:
        if retest or choice.recipe or choice.obstacles:
            display.say(_describe(choice))
    for recipe in dict.fromkeys(choice.recipe for choice in choices if choice.recipe):
        try:
            _build(recipe, display)
        except EvenerError as error:
            display.say(str(error))
    ready = {}
    for choice in choices:
        card, route = choice.card, choice.route
        if route is None:
            continue
        if not is_installed(route.module):
            display.say(f"{card} cannot be used: {route.module} was not built.{_way_round(choice)}")
            continue
        if retest or not has_passed(card, route):
            display.say(f"Testing {card} against the CPU.")
            try:
                run_self_test(card, route)
            except EvenerError as error:
                display.say(f"{card} cannot be used. {error}")
                if way_round := _way_round(choice):
                    display.say(f"To change its back end, delete {route.module.folder}.{way_round}")
                continue
            display.say(f"{card} is ready, as {route.name}.")
        ready[card] = route
    return ready


def _describe(choice: Choice) -> str:
    verdict = f"uses {BACKEND_NAMES[choice.route.backend]}" if choice.route else "cannot be used"
    return " ".join([f"{choice.card} {verdict}.", *dict.fromkeys(choice.obstacles)])


def _way_round(choice: Choice) -> str:
    other = choice.card.route("vulkan") not in (None, choice.route)
    return " `evener setup --backend vulkan` may serve it." if other else ""


def _build(recipe: Recipe, display: Display) -> None:
    jobs, module = build_jobs(), recipe.module
    minutes = max(_LONGEST_STEP_MINUTES, math.ceil(_CORE_MINUTES[module.backend] / jobs))
    cores = "1 core" if jobs == 1 else f"{jobs} cores"
    display.say(
        f"Building {module}{_with_toolkit(recipe.toolkit)}, once: about {minutes} minutes on "
        f"{cores}. If it is stopped, it resumes."
    )
    with display.progress() as report:
        build(recipe, report)
    display.say(f"{module} is in {module.folder}.")


def _with_toolkit(toolkit: CudaToolkit | Rocm | None) -> str:
    if toolkit is None:
        return ""
    version = "{}.{}".format(*toolkit.version)
    if isinstance(toolkit, Rocm):
        return f" with ROCm {version}"
    return f" with CUDA {version} from {toolkit.nvcc or 'PyPI'}"
