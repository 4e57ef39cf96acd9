"""Register the subcommands of `evener`. Each imports its service only when it runs."""

import difflib
import os
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from evener import __version__
from evener.errors import InputError
from evener_cli.commands.bench import bench
from evener_cli.commands.gateway import gateway
from evener_cli.commands.health import health
from evener_cli.commands.plan import plan
from evener_cli.commands.planner import planner
from evener_cli.commands.presets import presets
from evener_cli.commands.probe import probe
from evener_cli.commands.serve import serve
from evener_cli.commands.setup import setup
from evener_cli.commands.worker import worker
from evener_cli.flags.config_file import with_config_flag
from evener_cli.flags.llama_server import refuse_llama_server_flags

_PREFIX = "EVENER_"


class _Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Parse as usual, but first refuse llama-server's flags with advice on what to write."""
        if self.name in ("serve", "gateway"):
            takes_value = {
                name: not getattr(each, "is_flag", False)
                for each in self.get_params(ctx)
                for name in (*each.opts, *each.secondary_opts)
            }
            refuse_llama_server_flags(args, takes_value)
        return super().parse_args(ctx, args)


app = typer.Typer(
    help="Run a mixture-of-experts model across unequal devices.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["--help", "-h"]},
)
for command in (serve, setup, plan, presets, bench, probe, planner, worker, gateway, health):
    app.command(cls=_Command)(with_config_flag(command))


def _print_version(is_asked: bool) -> None:
    if is_asked:
        from importlib.metadata import version

        print(f"evener {__version__}, with llama-cpp-python {version('llama-cpp-python')}")
        raise typer.Exit


_VERSION = typer.Option("--version", callback=_print_version, help="Print the version and exit.")


@app.callback()
def _common(context: typer.Context, version: Annotated[bool, _VERSION] = False) -> None:
    """Refuse a misspelt variable, such as an API key's, which would be dropped in silence."""
    group: Any = context.command
    known = {each.envvar for command in group.commands.values() for each in command.params}
    settings = [name.removeprefix(_PREFIX) for name in known if name]
    for name in os.environ.keys() - known:
        if not name.startswith(_PREFIX):
            continue
        # Others are let be, since Kubernetes sets some for a service that is named evener.
        if meant := difflib.get_close_matches(name.removeprefix(_PREFIX), settings, 1, cutoff=0.9):
            raise InputError(f"{name} is not a setting. Did you mean {_PREFIX}{meant[0]}?")
