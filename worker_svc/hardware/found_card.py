"""Describe a card as discovery finds it, with the ways in which a back end can reach it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, TypeVar

from evener.planning.inventory import Device
from worker_svc.hardware.modules import Backend, Module

Vendor = Literal["nvidia", "amd", "intel", "other"]
T = TypeVar("T")


@dataclass(frozen=True)
class Route:
    """A route is the way by which one back end reaches a card."""

    module: Module
    number: int  # among the cards that the back end sees
    selector: str  # the value of the back end's visibility variable that shows this card alone
    driver_version: int = 0  # of a Vulkan driver, which compiles the module's shaders

    @property
    def backend(self) -> Backend:
        return self.module.backend

    @property
    def name(self) -> str:
        """Return the card's name on this route, as `--device` takes it."""
        return f"{self.backend}:{self.number}"


@dataclass(frozen=True)
class FoundCard:
    listed: Device
    vendor: Vendor
    address: str | None  # on the PCI bus, as 0000:c1:00.0
    routes: tuple[Route, ...] = ()  # the vendor's own back end first, then Vulkan
    integrated: bool = False
    software: bool = False  # a Vulkan driver that runs on the CPU
    cuda_driver: tuple[int, int] | None = None  # the newest CUDA that its driver runs
    notes: tuple[str, ...] = ()

    def __str__(self) -> str:
        return f"{self.listed.id} ({self.listed.name})"

    def route(self, backend: Backend) -> Route | None:
        """Return the way to open this card through a ggml back end such as CUDA, if it has one."""
        return next((route for route in self.routes if route.backend == backend), None)


def select_visible(
    variable: str, setting: str | None, cards: Sequence[T], uuid: Callable[[T], str]
) -> tuple[list[T], list[str]]:
    """Filter and order `cards` by `setting`, the value of a variable like CUDA_VISIBLE_DEVICES.

    Return the cards that it names by position or UUID prefix, and a note for the user on any bad
    entry. As in CUDA, a bad entry ends the list: "1,x,0" gives only `cards[1]`. None gives all.
    """
    if setting is None or not cards:
        return list(cards), []
    positions: list[int] = []
    notes = []
    for entry in map(str.strip, setting.split(",")):
        named = [
            position
            for position, card in enumerate(cards)
            if entry == str(position) or (entry.startswith("GPU-") and uuid(card).startswith(entry))
        ]
        if len(named) != 1 or named[0] in positions:
            if entry not in ("", "-1"):
                notes.append(f"{variable}: '{entry}' and what follows are left out.")
            break
        positions += named
    return [cards[position] for position in positions], notes
