"""The flags that the services share. Others are in `plan_options` and `access`."""

from typing import Annotated, Any, Literal

import typer


def option(name: str, text: str, metavar: str | None = None, panel: str = "Planning") -> Any:
    """A flag with its EVENER_* variable."""
    variable = "EVENER_" + name.upper().replace("-", "_")
    return typer.Option(
        f"--{name}", envvar=variable, help=text, metavar=metavar, rich_help_panel=panel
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
RopeScaling = Annotated[
    str, option("rope-scaling", "yarn stretches the model to --context.", "model|yarn[:F]")
]
SplitPiece = Annotated[
    str,
    option("split-piece", "Tokens read between boundaries; 0 is all.", "auto|N|0", "Scheduling"),
]
BatchGroups = Annotated[
    str,
    option("batch-groups", "Decode steps in flight; auto is one a stage.", "auto|G", "Scheduling"),
]
OvertakeShare = Annotated[
    float,
    option(
        "overtake-share",
        "The share of a stage that other steps may take from a read.",
        "F",
        "Scheduling",
    ),
]
MaxQueue = Annotated[
    int, option("max-queue", "Requests that may wait for a slot.", "N", "Scheduling")
]
ParkGib = Annotated[
    float | None,
    option(
        "park-gib", "Host memory for displaced conversations: an eighth of RAM.", "G", "Scheduling"
    ),
]
DrainS = Annotated[
    float, option("drain-s", "Seconds that open requests get to finish on SIGTERM.", "S", "Service")
]
RejoinS = Annotated[
    float,
    option(
        "rejoin-s", "Seconds to wait for a lost worker before planning without it.", "S", "Service"
    ),
]
GrpcPort = Annotated[
    int, option("grpc-port", "The port for gRPC clients; 0 takes any.", "PORT", "Service")
]
AllWorkers = Annotated[
    bool,
    typer.Option(
        "--all-workers/--best-workers",
        envvar="EVENER_ALL_WORKERS",
        help="Give every worker a stage, or let the planner leave slow ones out.",
        rich_help_panel="Planning",
    ),
]
