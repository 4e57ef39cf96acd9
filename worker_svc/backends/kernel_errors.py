"""Carries an exception out of a kernel that ggml calls back, since it cannot cross C frames."""

import threading

import structlog

log = structlog.get_logger()

_errors: dict[int, Exception] = {}  # by the thread whose graph ran the kernel


def record(thread: int, error: Exception) -> None:
    if _errors.setdefault(thread, error) is error:
        log.error("a kernel failed", exc_info=error)


def take() -> Exception | None:
    """Return the first error in this thread's graphs since the last call."""
    return _errors.pop(threading.get_ident(), None)
