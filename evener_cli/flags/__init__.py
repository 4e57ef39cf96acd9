"""Each command-line flag is declared once, and has an EVENER_* variable.

Flags that go together are the fields of a dataclass, which a command takes as one parameter (see
`groups`): `PlanningFlags`, `ServingFlags`, `RequestFlags`, `ClientFlags` and `ClusterFlags`.
The single flags that several commands take are here.
"""

import re
from collections.abc import Callable
from typing import Annotated, Any, Literal

import typer

from evener.sizes import expand_size

_GIB_PER_UNIT = {"m": 1 / 1024, "g": 1, "t": 1024}


def variable(flag: str) -> str:
    """Return the environment variable that stands for a flag, or a field of the same name."""
    return "EVENER_" + flag.removeprefix("--").upper().replace("-", "_")


def option(
    name: str,
    text: str,
    metavar: str | None = None,
    panel: str = "Planning",
    parser: Callable[[str], Any] | None = None,
    callback: Callable[..., Any] | None = None,
) -> Any:
    """Declare the flag `--name` with its EVENER_* variable, and `text` as its help in `panel`."""
    return typer.Option(
        f"--{name}",
        envvar=variable(name),
        help=text,
        metavar=metavar,
        rich_help_panel=panel,
        parser=parser,
        callback=callback,
        case_sensitive=False,
    )


def size(given: str | int) -> int:
    """Parse a number of tokens, such as 4096 or 128k."""
    try:
        return int(expand_size(str(given)))
    except ValueError:
        raise typer.BadParameter(f"'{given}' is not a size such as 4096 or 128k.") from None


def gib(given: str | float) -> float:
    """Parse an amount of memory, such as 64, 64GB or 512MiB, into GiB. GB is read as GiB."""
    number, *unit = re.split(r"([mgt])(?:i?b)?$", str(given).strip().lower())
    try:
        return float(number) * _GIB_PER_UNIT[unit[0] if unit else "g"]
    except ValueError:
        raise typer.BadParameter(f"'{given}' is not an amount of memory, as 64GB is.") from None


Model = Annotated[
    str, typer.Argument(envvar="EVENER_MODEL", help="A hub id, a folder or a GGUF file.")
]
Listen = Annotated[
    str, option("listen", "Where to listen. Port 0 takes any.", "HOST:PORT", "Service")
]
LogLevel = Annotated[
    Literal["debug", "info", "warning", "error"],
    option("log-level", "debug, info, warning or error.", "LEVEL", "Service"),
]
GrpcPort = Annotated[
    int, option("grpc-port", "The port for gRPC clients; 0 takes any.", "PORT", "Service")
]
Ram = Annotated[
    float | None,
    option(
        "ram", "The RAM that this host's stages may use together.", "GIB", "Service", parser=gib
    ),
]
FastPaths = Annotated[
    str,
    option(
        "fast-paths",
        "Our own kernels on a card. auto uses those that pass its self-test.",
        "auto|none|all|NAME,...",
        "Service",
    ),
]
HangS = Annotated[
    float,
    option("hang-s", "A device with no progress for this long is hung. 0 waits.", "S", "Service"),
]
