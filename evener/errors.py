"""These errors report failures that a user can act on.

Each message says what was wrong, with the numbers, and what to do. The command line prints it
without a traceback, and the gRPC and REST edges map its class to a status. Anything else is a bug.
"""


class EvenerError(Exception):
    """Every failure that is reported by its message alone derives from this."""


class InputError(EvenerError):
    """A flag, file or request is wrong."""


class NotFoundError(InputError):
    """A named model or file does not exist."""


class ContextError(InputError):
    """A prompt does not fit its slot."""


class TooLargeError(InputError):
    """A request is over a limit on its size."""


class CredentialError(EvenerError):
    """The caller's key is missing or wrong."""


class DeniedError(EvenerError):
    """The caller may not do this."""


class NoRoomError(EvenerError):
    """The model does not fit the devices."""


class BusyError(EvenerError):
    """The queue is full; the same request may succeed later."""


class UnavailableError(EvenerError):
    """A service is unreachable or not ready."""


class DeviceError(UnavailableError):
    """A worker's device has hung or failed."""


def brief(error: EvenerError) -> str:
    """Return the error's message, less the middle of one that quotes megabytes of a request."""
    text = str(error)
    return text if len(text) <= 2000 else f"{text[:1000]} ... {text[-1000:]}"
