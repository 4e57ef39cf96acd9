"""Decide which web pages may use the gateway.

Browsers let any page send requests to loopback. They name the page's origin, unless the page has
pointed its own DNS name at the gateway; then only the Host header gives it away.
"""

import contextlib
import ipaddress
import re
from collections.abc import Mapping

from evener.errors import DeniedError, InputError
from evener.rpc.auth import Credentials

ANY = "*"

_ORIGIN = re.compile(r"[a-z][a-z\d+.-]*://(\[[\da-f:.]+\]|[\w.-]+)(:\d+)?", re.ASCII)
# Nobody can register a name under these, nor one without a dot.
_LOCAL_SUFFIXES = (".localhost", ".local", ".internal", ".home.arpa")


def parse_origin(text: str) -> str:
    """Return a value of `--allow-origin` as a browser would write it in the Origin header."""
    origin = text.lower().removesuffix("/")
    if origin != ANY and not _ORIGIN.fullmatch(origin):
        raise InputError(
            f"--allow-origin is '{text}'. Write SCHEME://HOST[:PORT], as in http://localhost:3000."
        )
    return origin.removesuffix(":443" if origin.startswith("https:") else ":80")


def check_origin(headers: Mapping[str, str], credentials: Credentials) -> None:
    """Raise if a request comes from a web page that may not use the gateway."""
    if ANY in credentials.origins:
        return
    host = headers.get("host", "").lower()
    # A page that borrows the gateway's address has no key, and its name is not on the certificate.
    if not (credentials.token or credentials.cert):
        name = _host_name(host)
        if not _is_local(name) and name not in map(_host_name, credentials.origins):
            raise DeniedError(
                f"Without --api-key, this gateway does not answer to the name '{name}'. "
                f"Set a key, or pass --allow-origin http://{host}."
            )
    origin = headers.get("origin")
    if origin is None or origin in credentials.origins:
        return
    # A proxy may rewrite Host. A foreign page can set neither of the other two headers.
    own = host, headers.get("x-forwarded-host")
    if origin.split("://")[-1] not in own and headers.get("sec-fetch-site") != "same-origin":
        raise DeniedError(
            f"Pages from {origin} may not use this gateway. Name them with --allow-origin."
        )


def _host_name(authority: str) -> str:
    """Return the host in an origin, or in HOST[:PORT]."""
    return re.sub(r"^.*://|:\d*$", "", authority).strip("[]")


def _is_local(name: str) -> bool:
    """Return whether a host is an IP address, or a name that nobody can register in public DNS."""
    with contextlib.suppress(ValueError):
        return bool(ipaddress.ip_address(name))
    return "." not in name or name.endswith(_LOCAL_SUFFIXES)
