"""Runs a card's self-test in a child process, since ggml aborts on failure, and notes a pass."""

import contextlib
import hashlib
import os
import pkgutil
import signal
import subprocess
import sys
from pathlib import Path

from evener.checkpoint.disk_cache import cache_dir
from evener.errors import EvenerError
from evener.logs import configure_logs
from worker_svc.hardware.found_card import FoundCard, Route
from worker_svc.hardware.modules import installed_digest

SELF_TEST = "worker_svc.probe.self_test:self_test"
TIMEOUT_S = 900  # Vulkan compiles each shader at its first use


def has_passed(card: FoundCard, route: Route) -> bool:
    return _receipt(card, route).exists()


def run_self_test(card: FoundCard, route: Route) -> None:
    """Raises EvenerError with the child's last words."""
    receipt = _receipt(card, route)
    with contextlib.suppress(OSError):
        receipt.unlink()
    try:
        done = subprocess.run(
            [sys.executable, "-P", "-m", __name__, SELF_TEST, route.name],
            env=os.environ | {"GGML_NO_BACKTRACE": "1"},  # which would bury the message
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            timeout=TIMEOUT_S,
        )
    except subprocess.TimeoutExpired:
        raise EvenerError(f"Its self-test on {route.name} hung for {TIMEOUT_S} s.") from None
    if done.returncode:
        ending = f"died ({signal.strsignal(-done.returncode)})" if done.returncode < 0 else "failed"
        last_words = "".join(f"\n    {line}" for line in done.stdout.strip().splitlines()[-5:])
        advice = "\nTry another release of its driver." if done.returncode < 0 else ""
        raise EvenerError(f"Its self-test on {route.name} {ending}:{last_words}{advice}")
    with contextlib.suppress(OSError):  # a cache may be read-only
        receipt.parent.mkdir(parents=True, exist_ok=True)
        receipt.touch()


def _receipt(card: FoundCard, route: Route) -> Path:
    """A pass holds for one card, one build of its module and one version of its drivers."""
    drivers = card.cuda_driver, route.driver_version
    subject = card.listed.name, card.address, drivers, installed_digest(route.module)
    return cache_dir() / "self-tests" / hashlib.sha256(repr(subject).encode()).hexdigest()[:32]


if __name__ == "__main__":
    configure_logs("self-test", "warning")
    try:
        pkgutil.resolve_name(sys.argv[1])(sys.argv[2])
    except EvenerError as error:
        sys.exit(str(error))
