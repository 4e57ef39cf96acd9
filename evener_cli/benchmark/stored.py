"""`evener plan --calibrated` reads the model's profile, and the rig last benchmarked with it."""

import contextlib
import dataclasses
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from evener.errors import EvenerError, InputError
from evener.planning.inventory import Inventory, inventory_json
from evener.planning.model_shape import ModelShape
from evener.planning.plan import PlanRequest

if TYPE_CHECKING:
    from gateway.cluster.profiles import ProfileStore


def save_rig(shape: ModelShape, inventory: Inventory) -> None:
    """Store the hardware that this model was benchmarked on, for `evener plan --calibrated`.

    The stored timings can be matched to devices only as the workers described them.
    """
    _write(_rig_path(shape), json.dumps(inventory_json(inventory)).encode())


def benched_rig(shape: ModelShape) -> Inventory | None:
    """Return the hardware that `evener bench` last ran this model on, or None if it never has."""
    from evener.planning.inventory_file import read_inventory

    if not (path := _rig_path(shape)).exists():
        return None
    try:
        return read_inventory(str(path))
    except InputError as error:
        raise InputError(f"Cannot use {path}, so run `evener bench` again. {error}") from None


def with_timings(request: PlanRequest, rig: Inventory) -> PlanRequest:
    """Return the request with all that has been measured of its model on the devices of `rig`."""
    if (request.options.engine, request.options.cost_model) != ("evener", "physical"):
        raise InputError("--calibrated applies to Evener's own engine and cost model alone.")
    profile = _store(request.shape).profile(rig)
    if not profile.timings:
        raise InputError(
            f"--calibrated: {request.shape.name} has not been timed on these devices. "
            "Run `evener bench` with the same MODEL first."
        )
    return dataclasses.replace(request, profile=profile)


@contextlib.contextmanager
def profile_unchanged(shape: ModelShape) -> Iterator[None]:
    """Restore the file of the model's timings and routing counts when the block ends."""
    path = _store(shape).path
    before = path.read_bytes() if path.exists() else None
    try:
        yield
    finally:
        if before is None:
            path.unlink(missing_ok=True)
        else:
            _write(path, before)


def _write(path: Path, data: bytes) -> None:
    from evener.checkpoint.disk_cache import replacing

    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path, os.getpid()) as partial:
            partial.write_bytes(data)
    except OSError as error:
        raise EvenerError(f"Cannot write {path}: {error.strerror}.") from None


def _rig_path(shape: ModelShape) -> Path:
    """Return the file that lists the devices on which `evener bench` last timed this model."""
    profile = _store(shape).path
    return profile.parent.with_name("rigs") / profile.name


def _store(shape: ModelShape) -> "ProfileStore":
    """Return the store of this model's measured timings and routing counts."""
    from gateway.cluster.profiles import ProfileStore  # slow to import, and most plans need none

    return ProfileStore(shape)
