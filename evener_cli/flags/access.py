"""These flags say who may use a service, among its clients and among the other services."""

import functools
import os
import re
import ssl
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

import typer

from evener.errors import InputError
from evener.records import read_text
from evener.rpc.address import Address
from evener.rpc.auth import Credentials
from evener_cli.flags import option, variable

SECRETS = ("api_key", "cluster_token")
# The flags whose absence lets more callers in, so that an empty one must not pass for absent.
GUARDS = (
    *SECRETS,
    *("api_key_file", "tls_cert", "tls_key", "tls_ca"),
    *("cluster_cert", "cluster_key", "cluster_ca", "allow_model"),
)
# A key may itself hold a comma. If a short part of it counted as a key, that could be guessed.
MIN_LISTED_KEY_LENGTH = 16


def _option(name: str, text: str, metavar: str | None = "FILE") -> Any:
    """Declare an access-control flag, which refuses an empty value. `text` is its help."""

    def refuse_empty(value: Any) -> Any:
        """Refuse an empty value, as from an unset shell variable, which would disable a check."""
        if value == "" or (value is None and os.environ.get(variable(name)) == ""):
            raise InputError(
                f"--{name} ({variable(name)}) is empty. Give it a value, or leave it out."
            )
        return value

    return option(name, text, metavar, "Access", callback=refuse_empty)


Insecure = Annotated[
    bool, option("insecure", "Listen beyond loopback with no credentials.", None, "Access")
]


@dataclass(frozen=True, kw_only=True)
class ClientFlags:
    api_key: Annotated[
        str | None, _option("api-key", "Clients must send this, or one of these.", "KEY,...")
    ] = field(default=None, repr=False)
    api_key_file: Annotated[Path | None, _option("api-key-file", "More keys, one a line.")] = None
    tls_cert: Annotated[Path | None, _option("tls-cert", "Serve clients over TLS.")] = None
    tls_key: Annotated[Path | None, _option("tls-key", "That certificate's key.")] = None
    tls_ca: Annotated[
        Path | None, _option("tls-ca", "Clients must show a certificate that this signed.")
    ] = None
    allow_origin: Annotated[
        list[str] | None,
        _option("allow-origin", "Let this site's pages call. May be repeated.", "URL"),
    ] = None

    def credentials(self) -> Credentials:
        from gateway.api.origins import parse_origin

        if self.tls_ca and not self.tls_cert:
            raise InputError("--tls-ca needs --tls-cert and --tls-key.")
        origins = tuple(map(parse_origin, self.allow_origin or ()))
        keys = list(dict.fromkeys([*_listed_keys(self.api_key), *_file_keys(self.api_key_file)]))
        given = Credentials(
            token=keys[0] if keys else None,
            cert=self.tls_cert,
            key=self.tls_key,
            ca=self.tls_ca,
            origins=origins,
            other_tokens=tuple(keys[1:]),
        )
        return _checked(given, "--api-key", "--tls")

    def listen_address(self, text: str, insecure: bool) -> Address:
        """Parse HOST:PORT. Beyond loopback, require client authentication unless `insecure`."""
        return _guarded(text, self.credentials().identifies_callers or insecure, "--api-key")


@dataclass(frozen=True, kw_only=True)
class ClusterFlags:
    cluster_token: Annotated[
        str | None, _option("cluster-token", "The secret that services share.", "TOKEN")
    ] = field(default=None, repr=False)
    cluster_cert: Annotated[
        Path | None, _option("cluster-cert", "Speak TLS with other services.")
    ] = None
    cluster_key: Annotated[Path | None, _option("cluster-key", "That certificate's key.")] = None
    cluster_ca: Annotated[
        Path | None, _option("cluster-ca", "Services must show a certificate that this signed.")
    ] = None

    def credentials(self) -> Credentials:
        files = self.cluster_cert, self.cluster_key, self.cluster_ca
        return _checked(Credentials(self.cluster_token, *files), "--cluster-token", "--cluster")

    def listen_address(self, text: str, insecure: bool) -> Address:
        """Parse HOST:PORT. Beyond loopback, require cluster authentication unless `insecure`."""
        if self.cluster_ca and not self.cluster_cert:
            raise InputError(
                "With --cluster-ca, a planner or a worker needs --cluster-cert and --cluster-key."
            )
        return _guarded(text, self.credentials().identifies_callers or insecure, "--cluster-token")


def _listed_keys(text: str | None) -> list[str]:
    """Return the keys that --api-key gives. The whole text is always one, commas and all.

    Its comma-separated parts are keys too, but only if all are too long to be guessed.
    """
    if not text:
        return []
    parts = [part for part in text.split(",") if part]
    if min(map(len, parts), default=0) >= MIN_LISTED_KEY_LENGTH:
        return [text, *parts]
    if "," in text:
        _say_that_it_is_one_key()
    return [text]


@functools.cache
def _say_that_it_is_one_key() -> None:
    typer.echo(
        f"--api-key is taken as one key, commas and all, since a part of it has under "
        f"{MIN_LISTED_KEY_LENGTH} characters. Put several short keys in an --api-key-file.",
        err=True,
    )


def _file_keys(path: Path | None) -> list[str]:
    """Return a file's keys. As in llama-server, a line that starts with # is a comment."""
    if path is None:
        return []
    keys = []
    for number, line in enumerate(read_text(path).splitlines(), 1):
        if (key := line.strip()) and not key.startswith("#"):
            _check_secret(key, f"{path}, line {number}: a key")
            keys.append(key)
    if not keys:
        raise InputError(
            f"{path} holds no key. Write one a line; a line that starts with # is a comment."
        )
    return keys


def _check_secret(secret: str, owner: str) -> None:
    if not re.fullmatch(r"[!-~]+", secret):
        raise InputError(f"{owner} must be printable ASCII, without spaces or line ends.")


def _guarded(text: str, allowed: bool, secret_flag: str) -> Address:
    """Parse an address to listen on, and refuse one beyond loopback unless that is `allowed`."""
    address = Address.parse(text)
    if not (address.is_loopback or allowed):
        raise InputError(
            f"Anyone who can reach {address} could use this service. "
            f"Set {secret_flag} ({variable(secret_flag)}), or pass --insecure."
        )
    return address


def _checked(given: Credentials, secret_flag: str, prefix: str) -> Credentials:
    """Return the credentials, or refuse a token or TLS files that cannot work.

    gRPC would accept bad files and then fail each handshake, and would log a bad token. Errors name
    the token's flag, `secret_flag`, and the files' flags, which start with `prefix`.
    """
    if given.token:
        _check_secret(given.token, secret_flag)
    if bool(given.cert) != bool(given.key):
        raise InputError(f"{prefix}-cert and {prefix}-key go together. Give both.")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        if given.cert:
            files = f"{prefix}-cert {given.cert} and {prefix}-key {given.key}"
            wanted = "a PEM certificate and its own key, with no password"
            context.load_cert_chain(given.cert, given.key, password="")
        if given.ca:
            files = f"{prefix}-ca {given.ca}"
            wanted = "PEM certificates"
            context.load_verify_locations(given.ca)
    except ssl.SSLError:
        raise InputError(f"{files} must hold {wanted}.") from None
    except OSError as error:
        raise InputError(f"Cannot read {files}: {error.strerror}.") from None
    return given
