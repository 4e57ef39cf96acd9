"""Who may use a service: the flags for clients, and those for the services among themselves."""

import re
import ssl
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

from evener.errors import InputError
from evener.rpc.address import Address
from evener.rpc.auth import Credentials
from evener_cli.flags import option, variable


def _option(name: str, text: str, metavar: str | None = "FILE") -> Any:
    return option(name, text, metavar, "Access")


Insecure = Annotated[bool, _option("insecure", "Listen beyond loopback with no credentials.", None)]


@dataclass(frozen=True, kw_only=True)
class ClientFlags:
    api_key: Annotated[str | None, _option("api-key", "Clients must send this.", "KEY")] = field(
        default=None, repr=False
    )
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
        given = Credentials(self.api_key, self.tls_cert, self.tls_key, self.tls_ca, origins)
        return _checked(given, "--api-key", "--tls")

    def listen_address(self, text: str, insecure: bool) -> Address:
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
        if self.cluster_ca and not self.cluster_cert:
            raise InputError(
                "With --cluster-ca, a planner or a worker needs --cluster-cert and --cluster-key."
            )
        return _guarded(text, self.credentials().identifies_callers or insecure, "--cluster-token")


def _guarded(text: str, allowed: bool, secret_flag: str) -> Address:
    address = Address.parse(text)
    if not (address.is_loopback or allowed):
        raise InputError(
            f"Anyone who can reach {address} could use this service. "
            f"Set {secret_flag} ({variable(secret_flag)}), or pass --insecure."
        )
    return address


def _checked(given: Credentials, secret_flag: str, prefix: str) -> Credentials:
    """Check early: gRPC accepts bad files and then fails each handshake, and logs a bad token."""
    if given.token and not re.fullmatch(r"[!-~]+", given.token):
        raise InputError(f"{secret_flag} must be printable ASCII, without spaces or line ends.")
    if bool(given.cert) != bool(given.key):
        raise InputError(f"{prefix}-cert and {prefix}-key go together. Give both.")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        if given.cert:
            files = f"{prefix}-cert {given.cert} and {prefix}-key {given.key}"
            wanted = "a PEM certificate and its own key, with no password"
            context.load_cert_chain(given.cert, given.key, password="")
        if given.ca:
            files, wanted = f"{prefix}-ca {given.ca}", "PEM certificates"
            context.load_verify_locations(given.ca)
    except ssl.SSLError:
        raise InputError(f"{files} must hold {wanted}.") from None
    except OSError as error:
        raise InputError(f"Cannot read {files}: {error.strerror}.") from None
    return given
