"""Report progress in plain lines when output goes to a file or a journal, which shows no bar."""

import threading
import time

from rich.console import Console

INTERVAL_S = 10.0

_STARTED_S = time.monotonic()


class ProgressLines:
    """This repeats `activity`, with the time since the command began, unless on a terminal."""

    def __init__(self, console: Console, activity: str) -> None:
        self.activity = activity
        self._console = console
        self._has_ended = threading.Event()

    def __enter__(self) -> "ProgressLines":
        threading.Thread(target=self._repeat, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._has_ended.set()

    def show(self) -> None:
        """Print the elapsed time and the activity, unless the output is a terminal."""
        if not self._console.is_terminal:
            minutes, seconds = divmod(int(time.monotonic() - _STARTED_S), 60)
            self._console.out(f"{minutes}:{seconds:02} {self.activity}", highlight=False)

    def _repeat(self) -> None:
        while not self._has_ended.wait(INTERVAL_S):
            self.show()
