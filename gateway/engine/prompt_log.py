"""Write each prompt and reply as the model saw and wrote it, for `--log-prompts`."""

import json
import os
import stat
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from pathlib import Path

import structlog

from evener.errors import InputError

VERSION = 1
_OWNER_ONLY = 0o600

log = structlog.get_logger()


class PromptLog:
    """The log appends a line of JSON for each request, from a thread of its own."""

    def __init__(self, path: Path, text_of: Callable[[Sequence[int]], str]) -> None:
        """Open `path` for appending, for its owner only. `text_of` turns token ids into text."""
        try:
            descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, _OWNER_ONLY)
            if stat.S_ISREG(os.fstat(descriptor).st_mode):
                os.fchmod(descriptor, _OWNER_ONLY)  # it may have been there already
        except OSError as error:
            raise InputError(f"Cannot write --log-prompts {path}: {error.strerror}.") from None
        self._descriptor = descriptor  # open for as long as the gateway runs
        self._text_of = text_of
        self._thread = ThreadPoolExecutor(1)

    def add(
        self, request_id: str, outcome: str, prompt: Sequence[int], reply: Sequence[int]
    ) -> None:
        """Queue a line for an ended request. `outcome` is finished, cancelled or failed."""
        self._thread.submit(self._write, request_id, outcome, prompt, list(reply))

    def _write(
        self, request_id: str, outcome: str, prompt: Sequence[int], reply: Sequence[int]
    ) -> None:
        entry = {
            "version": VERSION,
            "time": datetime.now(UTC).isoformat(timespec="seconds"),
            "request_id": request_id,
            "outcome": outcome,
            "prompt": self._text_of(prompt),
            "reply": self._text_of(reply),
        }
        try:
            with open(self._descriptor, "w", encoding="utf-8", closefd=False) as file:
                file.write(json.dumps(entry, ensure_ascii=False) + "\n")
        except OSError as error:
            log.error(f"cannot write to --log-prompts: {error.strerror}", request_id=request_id)
