"""Carry an exception out of a kernel that ggml calls back, since it cannot cross C frames.

An error is kept for its *owner*, which takes it after the graph. The owner of a torch kernel is
the id of the thread that runs the step, and the error fails that step's rows. The owner of a
Triton kernel is its device, which raises the error and so fails the stage.
"""

from collections.abc import Hashable

import structlog

log = structlog.get_logger()

_errors: dict[Hashable, BaseException] = {}


def record(owner: Hashable, error: BaseException) -> None:
    """Keep a kernel's error for `take`, unless its `owner`, a thread id or a device, has one.

    The error is logged at once, since the next kernel may crash the process.
    """
    if _errors.setdefault(owner, error) is error:
        log.error("a kernel failed", exc_info=error)


def take(owner: Hashable) -> BaseException | None:
    """Return and forget the first kernel error recorded for `owner`, a thread id or a device."""
    return _errors.pop(owner, None)
