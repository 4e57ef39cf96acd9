"""A model's files are opened once, so moving another file into the place of one changes nothing."""

import os
import weakref
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from evener.errors import InputError


class OpenFile:
    """The file stays open for as long as anything refers to it. Any thread may read it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.descriptor)
        self._opened = os.fstat(self.descriptor)

    @property
    def nbytes(self) -> int:
        return self._opened.st_size

    def read(self, offset: int, nbytes: int) -> NDArray[np.uint8]:
        data = np.empty(nbytes, np.uint8)
        done = 0
        while done < nbytes:  # Linux reads at most 2 GiB at a time
            if not (count := os.preadv(self.descriptor, [data[done:].data], offset + done)):
                raise InputError(f"{self.path} ends {nbytes - done:,} bytes too soon.")
            done += count
        return data

    def check_unchanged(self) -> None:
        """Raise if something has written to this very file since it was opened."""
        now = os.fstat(self.descriptor)
        if (now.st_size, now.st_mtime_ns) != (self._opened.st_size, self._opened.st_mtime_ns):
            raise InputError(
                f"{self.path} was overwritten while it was in use. Put it back, or restart "
                "to use the new one."
            )

    def check_in_place(self) -> None:
        """Raise unless opening the path again would give the same file."""
        if not (self.path.exists() and os.path.samestat(self.path.stat(), self._opened)):
            raise InputError(f"{self.path} has been replaced or deleted since it was loaded.")
