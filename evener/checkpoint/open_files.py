"""Notices that a model's file is overwritten while its weights are mapped."""

import os
import weakref
from collections.abc import Iterable
from pathlib import Path

from evener.errors import InputError


class OpenFiles:
    """Holds them open, so that moving another file into the place of one is no change."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self._descriptors = {path: os.open(path, os.O_RDONLY) for path in set(paths)}
        for descriptor in self._descriptors.values():
            weakref.finalize(self, os.close, descriptor)
        self._stamps = {path: _stamp(each) for path, each in self._descriptors.items()}

    def check(self) -> None:
        for path, descriptor in self._descriptors.items():
            if _stamp(descriptor) != self._stamps[path]:
                raise InputError(
                    f"{path} was overwritten while it was being served. Put it back, or restart "
                    "the gateway to serve the new one."
                )


def _stamp(descriptor: int) -> tuple[int, int]:
    status = os.fstat(descriptor)
    return status.st_size, status.st_mtime_ns
