"""Decide which fast paths a card uses: those that its self-test found right and faster."""

import contextlib
import hashlib
import importlib.metadata
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

from evener.checkpoint.disk_cache import replacing
from evener.errors import EvenerError
from evener.planning.fast_paths import FAST_PATHS, MIN_TRITON_ARCH, format_fast_paths
from worker_svc.backends import ggml as ggml_backend
from worker_svc.hardware import discovery
from worker_svc.hardware.child_tests import NotTestedError, receipt_path, run_in_child
from worker_svc.hardware.found_card import FoundCard, Route
from worker_svc.hardware.modules import TRITON_RELEASE, is_current, triton_dir

TRIAL = "worker_svc.probe.path_trial:try_on_card"
TIMEOUT_S = 300  # for one path, whose kernels are compiled first
_FORMAT_VERSION = 1


class Verdict(NamedTuple):
    is_used: bool
    reason: str


def proven_paths(
    card: FoundCard, route: Route, say: Callable[[str], object], again: bool = False
) -> frozenset[str]:
    """Return the names of the fast paths that a self-test found right and faster on this card.

    A fast path uses Evener's own Triton kernels, so only CUDA cards have any. Verdicts are cached
    on disk, and a path without one is tested now. `again` forgets the verdicts first. `say` is told
    of each test and of its result.
    """
    triton = _triton_release()
    has_hook = route.backend == "cuda" and is_current(route.module)
    if not (triton == TRITON_RELEASE and has_hook and int(route.module.arch) >= MIN_TRITON_ARCH):
        return frozenset()
    receipt = receipt_path(card, route, _FORMAT_VERSION, triton, _driver_release(), _code_digest())
    proven: frozenset[str] = frozenset()
    with contextlib.ExitStack() as held:
        with contextlib.suppress(OSError):  # a cache may be read-only
            held.enter_context(FileLock(receipt.with_suffix(".lock")))  # workers may share a card
        verdicts = {} if again else _load(receipt)
        for path in FAST_PATHS:
            if path not in verdicts:
                say(f"Testing the fast path {path} on {card}, once.")
                try:
                    verdicts[path] = _test(route, path, proven)
                except NotTestedError as error:
                    say(f"{card} goes without {path} until it can be tested. {error}")
                    break  # a later verdict would lack this path, beside which it is to run
                _save(receipt, verdicts)
                uses = "uses" if verdicts[path].is_used else "goes without"
                say(f"{card} {uses} {path}. {verdicts[path].reason}")
            if verdicts[path].is_used:
                proven |= {path}
    return proven


def _test(route: Route, path: str, proven: frozenset[str]) -> Verdict:
    """Try one of Evener's Triton fast paths in a child process, beside those already `proven`.

    `route` names the card within its ggml back end, such as `cuda:0`. A crash fails the path.
    """
    try:
        line = run_in_child(TRIAL, route, path, format_fast_paths(proven), timeout_s=TIMEOUT_S)
        return Verdict(*json.loads(line))
    except NotTestedError:
        raise
    except (EvenerError, json.JSONDecodeError) as error:
        return Verdict(False, str(error))


def _load(receipt: Path) -> dict[str, Verdict]:
    """Return the verdicts cached in this file by fast path, or none if it is missing or damaged."""
    try:
        return {path: Verdict(*each) for path, each in json.loads(receipt.read_text()).items()}
    except (OSError, ValueError, TypeError, AttributeError):
        return {}


def _save(receipt: Path, verdicts: dict[str, Verdict]) -> None:
    """Write the self-test's verdict on each fast path to the file `receipt`, if it is writable."""
    with contextlib.suppress(OSError), replacing(receipt) as partial:
        partial.write_text(json.dumps(verdicts, indent=2) + "\n")


def _triton_release() -> str | None:
    """Return the version of Triton that a worker would import, or None if there is none."""
    found = importlib.metadata.distributions(name="triton", path=[str(triton_dir()), *sys.path])
    return next((each.version for each in found), None)


def _driver_release() -> str | None:
    """Return the release of NVIDIA's kernel module, which is finer than its CUDA version."""
    with contextlib.suppress(OSError):
        return (discovery.ROOT / "sys/module/nvidia/version").read_text()
    return None


def _code_digest() -> str:
    """Return a digest of our ggml back end, since another release of it has other kernels."""
    sources = sorted(Path(ggml_backend.__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()
