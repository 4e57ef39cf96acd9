"""Run a test of a card in a child process, since ggml aborts on failure and a card can hang."""

import hashlib
import os
import pkgutil
import signal
import subprocess
import sys
from pathlib import Path

from evener.checkpoint.disk_cache import cache_dir
from evener.errors import EvenerError, NoRoomError
from evener.logs import configure_logs
from worker_svc.backends.interface import OutOfMemoryError
from worker_svc.hardware.found_card import FoundCard, Route
from worker_svc.hardware.modules import installed_digest


class NotTestedError(EvenerError):
    """The test lacked memory or disk space, so it says nothing of the card."""


def run_in_child(test: str, route: Route, *arguments: str, timeout_s: float) -> str:
    """Run `test`, given as `module:function`, in a child process, and return its last output line.

    The function gets the name of the card in `route`, such as `cuda:0`, and then `arguments`.
    A failure raises EvenerError with the end of the output, or NotTestedError if the child lacked
    memory or met an OS error.
    """
    try:
        done = subprocess.run(
            [sys.executable, "-P", "-m", __name__, test, route.name, *arguments],
            env=os.environ | {"GGML_NO_BACKTRACE": "1"},  # which would bury the message
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            timeout=timeout_s,
        )
    except subprocess.TimeoutExpired:
        raise EvenerError(f"Its self-test on {route.name} hung for {timeout_s} s.") from None
    lines = done.stdout.strip().splitlines()
    if not done.returncode:
        return lines[-1] if lines else ""
    ending = f"died ({signal.strsignal(-done.returncode)})" if done.returncode < 0 else "failed"
    last_words = "".join(f"\n    {line}" for line in lines[-5:])
    advice = "\nTry another release of its driver." if done.returncode < 0 else ""
    kind = NotTestedError if done.returncode == os.EX_TEMPFAIL else EvenerError
    raise kind(f"Its self-test on {route.name} {ending}:{last_words}{advice}")


def receipt_path(card: FoundCard, route: Route, *also: object) -> Path:
    """Return the cache file that records the result of a test of this card.

    The path changes with the card, its back end's build, its driver and the values in `also`, so a
    change to any of these leaves the card untested.
    """
    drivers = card.cuda_driver, route.driver_version
    subject = card.listed.name, card.address, drivers, installed_digest(route.module), *also
    return cache_dir() / "self-tests" / hashlib.sha256(repr(subject).encode()).hexdigest()[:32]


def _main(test: str, *arguments: str) -> None:
    """Run the test `module:function` in this process, and print its result.

    A lack of memory or an OS error exits with EX_TEMPFAIL, since it says nothing of the card.
    """
    configure_logs("self-test", "warning")
    try:
        result = pkgutil.resolve_name(test)(*arguments)
    except (NoRoomError, OutOfMemoryError, OSError) as error:
        print(error, flush=True)
        sys.exit(os.EX_TEMPFAIL)
    except EvenerError as error:
        sys.exit(str(error))
    print(result or "", flush=True)


if __name__ == "__main__":
    _main(*sys.argv[1:])
