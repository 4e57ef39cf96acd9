"""Show what setup and bench do: a bar on a terminal, and occasional lines elsewhere."""

import contextlib
import time
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeElapsedColumn


class SetupConsole:
    def __init__(self) -> None:
        self._console = Console(stderr=True, highlight=False)

    def say(self, text: str) -> None:
        self._console.out(text)

    @contextlib.contextmanager
    def progress(self, unit: str = "steps") -> Iterator[Callable[[str, int, int], None]]:
        """Yield `report(activity, done, total)`, which draws a bar, or prints lines off a terminal.

        The lines count in `unit`. A total of 0 means that it is unknown.
        """
        if not self._console.is_terminal:
            yield _Lines(self.say, unit)
            return
        columns = "  {task.description}", BarColumn(), TaskProgressColumn(), TimeElapsedColumn()
        with Progress(*columns, console=self._console, transient=True, refresh_per_second=1) as bar:
            task = bar.add_task("starting", total=None)
            yield lambda activity, done, total: bar.update(
                task, description=activity, completed=done, total=total or None
            )


class _Lines:
    """This prints a line for each activity, and for each tenth of its steps."""

    def __init__(self, say: Callable[[str], None], unit: str) -> None:
        """Report progress in plain lines through `say`, counted in `unit`."""
        self._say = say
        self._unit = unit
        self._start = time.monotonic()
        self._shown = ("", 0)  # the last line's activity, and the tenths of it that were done

    def __call__(self, activity: str, done: int, total: int) -> None:
        """Print a progress line if the activity is new, or has advanced by another tenth."""
        tenths = 10 * done // total if total else 0
        if (activity, tenths) != self._shown:
            self._shown = activity, tenths
            minutes, seconds = divmod(int(time.monotonic() - self._start), 60)
            steps = f", {done} of {total} {self._unit}" if tenths else ""
            self._say(f"  {minutes}:{seconds:02} {activity}{steps}")
