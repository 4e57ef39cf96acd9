"""Start the `evener` command, and set up its process before anything slow is imported."""

import io
import resource
import signal
import sys

from evener.errors import EvenerError


class _Terminated(BaseException):
    """SIGTERM raises this, so that unfinished files are removed on its way up."""


def main() -> None:
    """Run the command line, with the open-file limit raised and Evener's errors as one line."""
    signal.signal(signal.SIGTERM, _terminate)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a terminal may lack characters
    _, max_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max_files, max_files))
    try:
        from evener_cli.app import app
        from evener_cli.processes.lifetime import exit_with_parent

        exit_with_parent()
        app()
    except EvenerError as error:
        sys.exit(f"evener: {error}")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except _Terminated:
        signal.raise_signal(signal.SIGTERM)


def _terminate(*_: object) -> None:
    """Raise on SIGTERM so that clean-up runs, and let a second one end the process at once."""
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    raise _Terminated
