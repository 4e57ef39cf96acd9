"""Keep a model's profile on disk: its routing counts, and each device's timings of it."""

import contextlib
import dataclasses
import hashlib
import json
import os
import threading
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
import structlog
from pydantic import TypeAdapter

from evener.checkpoint.disk_cache import beside_newer, cache_dir, replacing
from evener.checkpoint.hf import read_json
from evener.errors import InputError
from evener.planning.inventory import Device, Inventory
from evener.planning.model_shape import ModelShape
from evener.planning.profile import MeanStep, Profile, StageTiming

FORMAT_VERSION = 2
_READABLE_VERSIONS = (1, 2)  # they have the same fields
# Raise this when the workers' speeds change. Timings from another engine would mislead the planner.
ENGINE_VERSION = 1
# A layer's counts are scaled back to this, so that the profile follows recent use.
_MAX_ROUTINGS = 10_000_000
_MIN_CHUNKS = 8  # a mean of fewer may be noise
# A reply's first steps mislead too, since the expert cache is refilling after the prefill.
_MIN_DECODES = 128

log = structlog.get_logger()


@dataclass
class _Content:
    timings: dict[str, StageTiming]  # by `_identity`
    routing_counts: tuple[float, ...]
    engine_version: int = 0  # of the workers that were timed


def _identity(host: str, device: Device) -> str:
    """Return a name for a device that outlasts restarts. Alike CPU workers share one."""
    if device.kind == "cpu":
        return f"{host}/{device.name}/{device.threads} threads"
    return device.uuid or f"{host}/{device.id}/{device.name}"


class ProfileStore:
    """A store loads a model's profile from the cache folder, adds measurements, and saves it."""

    def __init__(self, shape: ModelShape) -> None:
        sizes = [(x.dense_bytes, x.experts, x.expert_bytes) for x in shape.layers]
        digest = hashlib.sha256(repr(sizes).encode()).hexdigest()[:12]
        self.path = cache_dir() / "profiles" / f"{shape.name.replace('/', '--')}-{digest}.json"
        # Each layer's experts have their counts from here on, in `_counts`.
        self._starts = [0, *accumulate(layer.experts for layer in shape.layers)]
        self._counts = np.zeros(self._starts[-1])  # how often each expert was chosen
        self._timings: dict[str, StageTiming] = {}  # by a name of the device that outlasts restarts
        self._load()

    def profile(self, inventory: Inventory) -> Profile:
        """Return the routing counts, and the timings of those devices that are in the inventory."""
        timings = (
            dataclasses.replace(self._timings[key], device=id)
            for id, key in _identities(inventory).items()
            if key in self._timings
        )
        return Profile(tuple(timings), self.routing_counts(range(len(self._starts) - 1)))

    def routing_counts(self, layers: range) -> tuple[float, ...]:
        """Return how often each expert of these layers was used, or nothing if that is unknown."""
        counts = self._counts[self._starts[layers.start] : self._starts[layers.stop]]
        return tuple(counts.tolist()) if counts.any() else ()

    def add_routing(self, layers: range, counts: Sequence[float]) -> None:
        """Add how often each expert of these layers was chosen, and let older counts fade."""
        self._counts[self._starts[layers.start] : self._starts[layers.stop]] += counts
        for layer in layers:
            of_layer = self._counts[self._starts[layer] : self._starts[layer + 1]]
            of_layer *= _MAX_ROUTINGS / max(of_layer.sum(), _MAX_ROUTINGS)

    def add_timings(self, inventory: Inventory, timings: Iterable[StageTiming]) -> None:
        """Replace each device's timing, unless the old one covers more kinds of step.

        The kinds are prefill and decode. Those with enough steps to be trusted are counted first.
        """
        identities = _identities(inventory)
        # Of alike workers the last counts: the slowest stage, which sets the prefill speed.
        for new in sorted(timings, key=lambda timing: timing.prompt.total_ms):
            old = self._timings.get(identities[new.device])
            if _measured_kinds(new) and (not old or _coverage(new) >= _coverage(old)):
                self._timings[identities[new.device]] = new

    def save(self) -> None:
        """Write the profile, or log why that failed. Any thread may call this."""
        if not (self._timings or self._counts.any()):
            return
        counts = self.routing_counts(range(len(self._starts) - 1))
        content = _Content(dict(self._timings), counts, ENGINE_VERSION)
        body = TypeAdapter(_Content).dump_python(content, mode="json")
        text = json.dumps({"version": FORMAT_VERSION, "crc32": _checksum(body), **body})
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(self.path, threading.get_native_id()) as partial:
                partial.write_text(text)
        except OSError as error:
            log.warning("cannot save the profile", path=str(self.path), reason=error.strerror)

    def _load(self) -> None:
        """Read the profile. A later release's file is left alone, and one beside it is used."""
        body = _read(self.path)
        if isinstance(version := body.get("version"), int) and version > FORMAT_VERSION:
            self.path = beside_newer(self.path, FORMAT_VERSION)
            body = _read(self.path)
        version = body.pop("version", None)
        checksum = body.pop("crc32", None)
        with contextlib.suppress(ValueError, InputError):
            if version in _READABLE_VERSIONS and checksum == _checksum(body):
                content = TypeAdapter(_Content).validate_python(body)
                self._counts[:] = content.routing_counts or 0
                if content.engine_version == ENGINE_VERSION:
                    self._timings = content.timings
                return
        if os.path.lexists(self.path):
            log.warning("the profile is damaged and will be rebuilt", path=str(self.path))


def well_measured(profile: Profile, min_chunks: int = _MIN_CHUNKS) -> Profile:
    """Return the profile without the means of so few steps that they may mislead."""
    timings = (_without_short_means(timing, min_chunks) for timing in profile.timings)
    return dataclasses.replace(profile, timings=tuple(filter(_measured_kinds, timings)))


def _without_short_means(timing: StageTiming, min_chunks: int) -> StageTiming:
    """Return the timing without its prefill or decode mean, if that is of too few steps."""
    return dataclasses.replace(
        timing,
        prompt=timing.prompt if timing.prompt.steps >= min_chunks else MeanStep(),
        decode=timing.decode if timing.decode.steps >= _MIN_DECODES else MeanStep(),
    )


def _coverage(timing: StageTiming) -> tuple[int, int]:
    """Return a sort key by which the timing that has measured more is the greater.

    Both members count 0 to 2 kinds of step, out of prefill and decode. The first counts those with
    enough steps to plan from, and the second those with any.
    """
    return _measured_kinds(_without_short_means(timing, min_chunks=1)), _measured_kinds(timing)


def _read(path: Path) -> dict[str, Any]:
    """Return the file's JSON object, or an empty one if it holds none."""
    try:
        return read_json(path)
    except InputError:
        return {}


def _checksum(body: object) -> int:
    return zlib.crc32(json.dumps(body, sort_keys=True).encode())


def _identities(inventory: Inventory) -> dict[str, str]:
    """Return the lasting name of each of the inventory's devices, by its id."""
    return {d.id: _identity(host.name, d) for host in inventory.hosts for d in host.devices}


def _measured_kinds(timing: StageTiming) -> int:
    """Return how many of the two kinds of step, prefill and decode, a timing has measured."""
    return sum(1 for mean in (timing.prompt, timing.decode) if mean.steps)
