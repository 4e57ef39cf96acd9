"""Open the card that `--device` names, in the ggml back end that serves it."""

import atexit
import contextlib
import ctypes
import dataclasses
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from evener.errors import InputError
from evener.ggml import device_props, lib
from evener.planning.inventory import Device
from worker_svc.hardware.discovery import Discovery, find_cards
from worker_svc.hardware.found_card import FoundCard, Route
from worker_svc.hardware.host import available_ram_bytes
from worker_svc.hardware.modules import (
    BACKEND_NAMES,
    Backend,
    Module,
    check_release,
    is_installed,
    modules_dir,
    triton_dir,
)

VISIBILITY_VARIABLES: dict[Backend, str] = {
    "cuda": "CUDA_VISIBLE_DEVICES",
    "hip": "HIP_VISIBLE_DEVICES",
    "vulkan": "GGML_VK_VISIBLE_DEVICES",
}
_CUDA_ATTRIBUTE_MULTIPROCESSOR_COUNT = 16
_registries: dict[Module, int] = {}  # ggml would register a module again at each load


@dataclass(frozen=True)
class OpenedCard:
    handle: int  # a ggml_backend_dev_t
    backend: Backend
    listed: Device
    notes: tuple[str, ...]


def open_card(name: str) -> OpenedCard:
    """Open a card in ggml. `name` is cuda:N, hip:N, vulkan:N, or the card's UUID or a prefix of it.

    A UUID takes the card's best back end that is installed. A process can open one card of a back
    end, and only before anything else has used its driver. The result has ggml's handle of the
    device, the card's inventory entry (`listed`), and discovery's notes for the user.
    """
    check_release()
    found = find_cards(available_ram_bytes())
    card, route = installed_route(name, found)
    if card.software:
        # On lavapipe, ggml's cooperative-matrix shaders give wrong results. ggml reads this later.
        os.environ.setdefault("GGML_VK_DISABLE_COOPMAT", "1")
    # The card becomes device 0, to which ggml ties its pinned host buffers.
    selection = {VISIBILITY_VARIABLES[route.backend]: route.selector}
    # From Hopper on, ggml lets a kernel start before the last has ended. On an H100 that gave
    # models with sliding windows wrong logits.
    os.environ.setdefault("GGML_CUDA_PDL", "0")
    with _environment(selection | {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}):
        library = _link(card, route)
        if not _registries.get(route.module):
            _registries[route.module] = lib.backend_load(bytes(route.module.library))
            atexit.register(_skip_static_destructors)
    handle = _device_at(_registries[route.module], card.address)
    if handle is None:
        raise InputError(_why_absent(card, route, library))
    listed = card.listed
    if route.backend == "cuda":
        listed = dataclasses.replace(listed, sm_count=_multiprocessors(library))
        sys.path.insert(0, str(triton_dir()))  # first, since torch may bring another release
    return OpenedCard(handle, route.backend, listed, found.notes + card.notes)


def installed_route(name: str, found: Discovery) -> tuple[FoundCard, Route]:
    """Return the card that a `--device` name means, and its best route through a built back end.

    A route is one ggml back end's way to the card. Raise InputError if none has been built.
    """
    card, routes = _named(name, found)
    route = next((route for route in routes if is_installed(route.module)), None)
    if route is None:
        flag = "" if name.startswith("GPU-") else f" --backend {routes[0].backend}"
        raise InputError(
            f"{card} needs ggml's {routes[0].module} module, which is not in {modules_dir()}. "
            f"Run `evener setup{flag}` on this host."
        )
    return card, route


def _named(name: str, found: Discovery) -> tuple[FoundCard, Sequence[Route]]:
    """Return the card that a `--device` name means, and the back ends' routes that may open it.

    A UUID prefix allows all of the card's routes, and a name such as cuda:0 only that one.
    """
    cards = found.cards + found.spare
    if name.startswith("GPU-"):
        matches = [(c, c.routes) for c in cards if (c.listed.uuid or "").startswith(name)]
    else:
        matches = [(c, (route,)) for c in cards for route in c.routes if route.name == name]
    if len(matches) == 1:
        return matches[0]
    known = "".join(
        f", {' or '.join(route.name for route in card.routes)} ({card.listed.name})"
        for card in cards
    )
    raise InputError(
        " ".join([f"--device is '{name}', and this host has cpu{known}.", *found.notes])
    )


@contextlib.contextmanager
def _environment(settings: Mapping[str, str]) -> Iterator[None]:
    """Set variables only while drivers start, since later discovery must see the user's own."""
    before = {name: os.environ[name] for name in settings if name in os.environ}
    os.environ.update(settings)
    try:
        yield
    finally:
        for name in settings:
            del os.environ[name]
        os.environ.update(before)


def _link(card: FoundCard, route: Route) -> ctypes.CDLL:
    """Load the library of the ggml back end that `route` names, and raise if that fails.

    ggml would load it too, but would only log a failure.
    """
    try:
        return ctypes.CDLL(str(route.module.library))
    except OSError as error:
        raise InputError(
            f"{card} cannot be used, because ggml's {route.module} module does not load: {error}. "
            f"Delete {route.module.folder}, and run `evener setup` to build it for this host."
        ) from None


def _skip_static_destructors() -> None:
    """Make the process exit without running C++'s static destructors.

    ggml's would free its pinned memory after NVIDIA's Vulkan driver has unloaded, and so crash. C
    runs its exit handlers latest first, so `_exit` runs before them, and is passed the exit status.
    """
    libc = ctypes.CDLL(None)
    libc.on_exit(libc._exit, None)


def _device_at(registry: int | None, address: str | None) -> int | None:
    """Return ggml's handle of the device at this PCI address in a back end's registry, if any.

    If `address` is None, or a device reports no address, that device is taken to match.
    """
    for index in range(lib.backend_reg_dev_count(registry) if registry else 0):
        handle: int = lib.backend_reg_dev_get(registry, index)
        reported = device_props(handle).device_id
        if not (address and reported) or reported.decode() == address:
            return handle
    return None


def _why_absent(card: FoundCard, route: Route, library: ctypes.CDLL) -> str:
    """Explain why a back end, whose module is `library`, does not list a card that is there."""
    problem = f"ggml's {BACKEND_NAMES[route.backend]} back end does not find {card}"
    if route.backend == "vulkan":
        return f"{problem}. A process can open only one card. Check that `vulkaninfo` lists it."
    # CUDA's and HIP's runtimes name these alike, and are reached through the module.
    status = library[f"{route.backend}GetDeviceCount"](ctypes.byref(ctypes.c_int()))
    if not status:
        return f"{problem}, because this process has already used another card."
    describe = library[f"{route.backend}GetErrorString"]
    describe.restype = ctypes.c_char_p
    checker = "nvidia-smi" if route.backend == "cuda" else "rocminfo"
    return (
        f"{problem}: {describe(status).decode()}. Check `{checker}`, and reboot if the driver was "
        f"updated. If it was replaced by an older one, delete {route.module.folder} and run "
        "`evener setup`."
    )


def _multiprocessors(library: ctypes.CDLL) -> int | None:
    """Return the open card's number of SMs, or None if the CUDA runtime in `library` gives none."""
    count = ctypes.c_int()
    library.cudaDeviceGetAttribute(ctypes.byref(count), _CUDA_ATTRIBUTE_MULTIPROCESSOR_COUNT, 0)
    return count.value or None
