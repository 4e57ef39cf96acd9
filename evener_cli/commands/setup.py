"""`evener setup` builds ggml's back end for each card, and tests it there."""

from typing import Annotated, Literal

import typer


def setup(
    backend: Annotated[
        Literal["cuda", "hip", "vulkan", "cpu"] | None,
        typer.Option(help="Build only this back end, and not each card's best."),
    ] = None,
    arch: Annotated[
        str | None,
        typer.Option(
            metavar="ARCH,...", help="Build for these, such as 86 or gfx1100. No card is needed."
        ),
    ] = None,
) -> None:
    """Build the back ends for this host's cards, and run a self-test on each card."""
    from evener_cli.output.setup_console import SetupConsole
    from worker_svc.setup.prepare import set_up

    set_up(backend, arch, SetupConsole())
