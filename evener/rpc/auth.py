"""A listener demands credentials of its callers, and a caller presents them."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from evener.errors import InputError


@dataclass(frozen=True)
class Credentials:
    """Credentials serve both a listener and a caller.

    With a `cert` a listener speaks TLS, and with a `ca` too it asks each caller for one. A caller
    speaks TLS with either. It trusts the `ca`, or else what its own `cert` holds.
    """

    token: str | None = field(default=None, repr=False)
    cert: Path | None = None  # all three are PEM files
    key: Path | None = None
    ca: Path | None = None
    origins: tuple[str, ...] = ()  # of the web pages that may call, besides the listener's own
    other_tokens: tuple[str, ...] = field(default=(), repr=False)  # a listener accepts these too

    @property
    def identifies_callers(self) -> bool:
        """Return whether a listener demands a bearer token or a client certificate."""
        return bool(self.token or (self.cert and self.ca))

    def accepts(self, *offered: str | None) -> bool:
        """Return whether any offered value is a valid API token, or no token is required."""
        return not self.token or bool(self._matching(offered))

    def tenant(self, *offered: str | None) -> str:
        """Return the offered API key that is valid, which names the caller's tenant.

        Return "" if none is valid, or if the server has only one key, which all callers share.
        """
        return self._matching(offered) if self.other_tokens else ""

    def _matching(self, offered: Sequence[str | None]) -> str:
        """Return the first offered value that is one of the tokens, or "" if none is."""
        for each in filter(None, offered):
            for token in filter(None, (self.token, *self.other_tokens)):
                if secrets.compare_digest(each.encode(), token.encode()):
                    return token
        return ""


OPEN = Credentials()


def authorization_value(header: str | None, scheme: str) -> str | None:
    """Return what follows `scheme` in an Authorization header, or None for another scheme.

    `scheme` must be in lower case: the header "Bearer KEY" and the scheme "bearer" give "KEY".
    """
    given, _, value = (header or "").partition(" ")
    return value.strip() if given.lower() == scheme else None


def read_pem(path: Path | None) -> bytes | None:
    try:
        return path.read_bytes() if path else None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
