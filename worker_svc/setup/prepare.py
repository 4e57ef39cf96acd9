"""Make cards ready to serve: choose their back ends, build those, and test each card."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Literal, Protocol

from evener.errors import EvenerError, InputError
from evener.planning.fast_paths import MIN_TRITON_ARCH
from worker_svc.hardware.discovery import find_cards
from worker_svc.hardware.fast_paths import proven_paths
from worker_svc.hardware.found_card import FoundCard, Route
from worker_svc.hardware.host import available_ram_bytes
from worker_svc.hardware.modules import (
    BACKEND_NAMES,
    Backend,
    Module,
    check_release,
    is_current,
    is_installed,
)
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
from worker_svc.setup.downloads import fetch_triton, has_triton
from worker_svc.setup.toolchains import Toolchains, Version, find_toolchains

# A build takes this long on one core. CUDA's was timed on a Xeon, and HIP compiles the same files.
# Vulkan's took 7 minutes when it had fewer shaders.
_CORE_MINUTES: dict[Backend, int] = {"cuda": 47, "hip": 47, "vulkan": 12}
_MIN_BUILD_MINUTES = 3  # its longest step, which more cores cannot shorten


class Display(Protocol):
    def say(self, text: str) -> None: ...

    def progress(self) -> AbstractContextManager[Report]:
        """Show progress, through a function that takes (activity, steps done, total steps)."""


class _Builder:
    """A builder remembers the recipes that have failed, so that the next ones are tried."""

    def __init__(self, tools: Toolchains, display: Display) -> None:
        self.tools = tools
        self.failed: set[Recipe] = set()
        self._display = display

    def build_module(self, module: Module, cuda_driver: Version | None) -> bool:
        """Try each way of building a back-end module in turn, and return whether one worked.

        `cuda_driver` is the newest CUDA version that the driver runs, if that is known.
        """
        recipe = recipe_for(module, self.tools, cuda_driver, self.failed)
        while isinstance(recipe, Recipe):
            if self._attempt(recipe):
                return True
            recipe = recipe_for(module, self.tools, cuda_driver, self.failed)
        self._display.say(f"{module} cannot be built. {recipe}")
        return False

    def settle(self, choose_anew: Callable[[], Choice]) -> Choice:
        """Build the back end that `choose_anew` picks for a card, and ask again after each failure.

        Return the last choice. Its module is installed by then, or it has no route if nothing is
        left.
        """
        choice = choose_anew()
        while choice.recipe and not self._attempt(choice.recipe):
            choice = choose_anew()
        return choice

    def add_triton(self, module: Module) -> None:
        """Fetch Triton if it serves this module's cards. They also work without it."""
        if module.backend != "cuda" or int(module.arch) < MIN_TRITON_ARCH or has_triton():
            return
        self._display.say("Fetching Triton, which compiles Evener's own kernels.")
        try:
            fetch_triton()
        except (EvenerError, OSError) as error:
            self._display.say(f"{error}\nDecode is slower without it. `evener setup` tries again.")

    def _attempt(self, recipe: Recipe) -> bool:
        """Build one module while showing its progress, and return whether that succeeded."""
        module = recipe.module
        jobs = build_jobs()
        minutes = max(_MIN_BUILD_MINUTES, math.ceil(_CORE_MINUTES[module.backend] / jobs))
        cores = "1 core" if jobs == 1 else f"{jobs} cores"
        toolkit = f" with {recipe.toolkit}" if recipe.toolkit else ""
        self._display.say(
            f"Building {module}{toolkit}, once: about {minutes} minutes on {cores}. "
            "If it is stopped, it resumes."
        )
        try:
            with self._display.progress() as report:
                build(recipe, report)
        except EvenerError as error:
            self._display.say(str(error))
            self.failed.add(recipe)
            return False
        self._display.say(f"{module} is in {module.folder}.")
        return True


def set_up(backend: Backend | Literal["cpu"] | None, archs: str | None, display: Display) -> None:
    """Run `evener setup`: build the cards' back ends and test each card.

    `backend` and `archs` are the values of --backend and --arch, which may name architectures that
    this host lacks. Raise if a card that the flags cover is not ready at the end.
    """
    check_release()
    modules = []
    if archs is not None:
        modules = modules_for_archs(None if backend == "cpu" else backend, archs)
    if backend == "cpu":
        display.say("The CPU's back end comes with llama-cpp-python. There is nothing to build.")
        return
    found = find_cards(available_ram_bytes())
    for note in found.notes:
        display.say(note)
    cards = [card for card in found.cards if _is_concerned(card, backend, modules)]
    if backend == "vulkan" and not cards:
        modules = [Module("vulkan")]
    builder = _Builder(find_toolchains(), display)
    own_modules = {route.module for card in cards for route in card.routes}
    _build_for_other_hosts([x for x in modules if x not in own_modules], builder, display)

    if cards:
        unready = [card for card in cards if not _set_up_card(card, backend, builder, display)]
        if unready:
            names = ", ".join(card.listed.id for card in unready)
            raise EvenerError(f"Not ready, for the reasons above: {names}.")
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
    """Return each card that can serve, with the back end's route by which to open it.

    A card that lacks a back end has it built first, and one that has not passed its self-test is
    tested.
    """
    check_release()
    builder = _Builder(find_toolchains(), display)
    routes = {card: _prepare_card_to_serve(card, builder, display) for card in cards}
    return {card: route for card, route in routes.items() if route}


def missing_backends(cards: Sequence[FoundCard]) -> dict[str, str]:
    """Return a message for each card that has no back end installed, by id. Nothing is built."""
    lacking = [card for card in cards if not _installed(card)]
    if not lacking:
        return {}
    tools = find_toolchains()
    needs = {}
    for card in lacking:
        choice = choose(card, tools, installed=())
        needs[card.listed.id] = (
            f"{card} has no back end yet. `evener setup` builds {choice.route.module}."
            if choice.route
            else _describe(choice)
        )
    return needs


def _build_for_other_hosts(modules: Sequence[Module], builder: _Builder, display: Display) -> None:
    """Build the back-end modules that were asked for but serve no card here. Raise if one fails."""
    for module in modules:  # a refusal comes before any long build
        recipe = recipe_for(module, builder.tools, cuda_driver=None)
        if isinstance(recipe, str) and not is_installed(module):
            raise InputError(f"{module} cannot be built. {recipe}")
    for module in modules:
        if is_current(module):
            display.say(f"{module} is already in {module.folder}.")
        elif not builder.build_module(module, cuda_driver=None):
            raise EvenerError(f"{module} was not built, for the reasons above.")
        builder.add_triton(module)


def _set_up_card(
    card: FoundCard, backend: Backend | None, builder: _Builder, display: Display
) -> bool:
    """Build or update a card's module and test it anew. Return whether the card can be used."""
    choice = builder.settle(
        lambda: choose(card, builder.tools, _installed(card), backend, builder.failed)
    )
    display.say(_describe(choice))
    if not choice.route:
        return False
    module = choice.route.module
    if not is_current(module):
        display.say(f"{module} is from an earlier release. It serves until it has been rebuilt.")
        builder.build_module(module, card.cuda_driver)
    builder.add_triton(module)
    if not _passes_self_test(card, choice.route, display):
        return False
    proven_paths(card, choice.route, display.say, again=True)
    return True


def _prepare_card_to_serve(card: FoundCard, builder: _Builder, display: Display) -> Route | None:
    """Build and test only what a card still lacks. Return how to reach it, or None if unusable."""
    choice = builder.settle(
        lambda: choose_to_serve(card, builder.tools, _installed(card), builder.failed)
    )
    if choice.recipe or choice.obstacles:
        display.say(_describe(choice))
    route = choice.route
    if not route:
        return None
    if choice.recipe:
        builder.add_triton(route.module)
    elif not is_current(route.module):
        display.say(f"{card} would decode faster after `evener setup`, which rebuilds its module.")
    if not (has_passed(card, route) or _passes_self_test(card, route, display)):
        return None
    proven_paths(card, route, display.say)  # else its worker would, with nothing on the screen
    return route


def _passes_self_test(card: FoundCard, route: Route, display: Display) -> bool:
    """Test the card through `route`, one of ggml's back ends, and tell the user the outcome."""
    display.say(f"Testing {card} against the CPU.")
    try:
        run_self_test(card, route)
    except EvenerError as error:
        display.say(f"{card} cannot be used. {error}")
        if card.route("vulkan") not in (None, route):
            display.say(
                f"To change its back end, delete {route.module.folder}. "
                "`evener setup --backend vulkan` may serve it."
            )
        return False
    display.say(f"{card} is ready, as {route.name}.")
    return True


def _installed(card: FoundCard) -> set[Module]:
    """Return those of the card's possible ggml back ends that have been built and installed."""
    return {route.module for route in card.routes if is_installed(route.module)}


def _is_concerned(card: FoundCard, backend: Backend | None, modules: Sequence[Module]) -> bool:
    """Return whether `--backend` and `--arch` ask for this card to be set up."""
    if modules:
        return any(route.module in modules for route in card.routes)
    return backend in (None, "vulkan") or any(route.backend == backend for route in card.routes)


def _describe(choice: Choice) -> str:
    """Return a line that says which back end a card uses, and what ruled out the others."""
    verdict = f"uses {BACKEND_NAMES[choice.route.backend]}" if choice.route else "cannot be used"
    return " ".join([f"{choice.card} {verdict}.", *dict.fromkeys(choice.obstacles)])
