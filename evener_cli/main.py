"""The `evener` command. Each subcommand imports its service only when it runs."""

import sys

import typer

from evener.errors import EvenerError
from evener_cli.commands.gateway import gateway
from evener_cli.commands.health import health
from evener_cli.commands.plan import plan
from evener_cli.commands.planner import planner
from evener_cli.commands.probe import probe
from evener_cli.commands.serve import serve
from evener_cli.commands.setup import setup
from evener_cli.commands.worker import worker
from evener_cli.processes.lifetime import exit_with_parent

app = typer.Typer(
    help="Run a mixture-of-experts model across unequal devices.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (serve, setup, plan, probe, planner, worker, gateway, health):
    app.command()(command)


def main() -> None:
    exit_with_parent()
    try:
        app()
    except EvenerError as error:
        sys.exit(f"evener: {error}")
