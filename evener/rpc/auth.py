"""What a listener asks of its callers, and what a caller presents."""

import secrets
from dataclasses import dataclass, field
from pathlib import Path

from evener.errors import InputError


@dataclass(frozen=True)
class Credentials:
    """With a `cert` a listener speaks TLS, and with a `ca` too it asks each caller for one.

    A caller speaks TLS with either. It trusts the `ca`, or else what its own `cert` holds.
    """

    token: str | None = field(default=None, repr=False)
    cert: Path | None = None  # all three are PEM files
    key: Path | None = None
    ca: Path | None = None
    origins: tuple[str, ...] = ()  # of the web pages that may call, besides the listener's own

    @property
    def identifies_callers(self) -> bool:
        return bool(self.token or (self.cert and self.ca))

    def accepts(self, *offered: str | None) -> bool:
        """Whether any of these is the token. Without a token, every caller is accepted."""
        if not self.token:
            return True
        token = self.token.encode()
        return any(secrets.compare_digest(each.encode(), token) for each in offered if each)


OPEN = Credentials()


def authorization_value(header: str | None, scheme: str) -> str | None:
    """What follows `scheme` in an Authorization header."""
    given, _, value = (header or "").partition(" ")
    return value.strip() if given.lower() == scheme else None


def read_pem(path: Path | None) -> bytes | None:
    try:
        return path.read_bytes() if path else None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
