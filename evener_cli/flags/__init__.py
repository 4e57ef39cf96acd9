"""Command-line flags. Each has an EVENER_* variable, and is declared once.

Flags that go together are the fields of a dataclass, which a command takes as one parameter (see
`groups`): `PlanningFlags`, `ServingFlags`, and `ClientFlags` and `ClusterFlags` in `access`.
The single flags that several commands take are here.
"""

from typing import Annotated, Any, Literal

import typer


def variable(flag: str) -> str:
    """The environment variable that stands for a flag, or for a field of the same name."""
    return "EVENER_" + flag.removeprefix("--").upper().replace("-", "_")


def option(name: str, text: str, metavar: str | None = None, panel: str = "Planning") -> Any:
    """A flag with its EVENER_* variable."""
    return typer.Option(
        f"--{name}", envvar=variable(name), help=text, metavar=metavar, rich_help_panel=panel
    )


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
