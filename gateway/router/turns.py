"""Decide which model holds the devices, and which requests may use it, with no I/O or clock.

A turn lasts from a model's load to its unload. Once a request waits for another model, new ones
wait behind it, so the turn ends when the open requests have. The next turn is the oldest waiting
request's, and admits all that wait for its model. No request therefore waits through more than one
turn of each other model. Sleep is a turn that ends with nobody waiting.
"""

from dataclasses import dataclass

# Requests that stay open this long while the engine has no work have clients that stopped reading.
STALL_S = 30.0


@dataclass(frozen=True, eq=False)
class Ticket:
    """A ticket is one request's place in the line."""

    model: str


class Turns:
    def __init__(self, sleep_after_s: float | None) -> None:
        """Start with no model loaded. A turn lasts from a model's load to its unload.

        A model that is idle for `sleep_after_s` is unloaded. With None, it stays until it must make
        way.
        """
        self.model: str | None = None  # whose turn it is
        self.waiting: list[Ticket] = []  # oldest first
        self.admitted: set[Ticket] = set()  # the open requests that may use the loaded model
        self._sleep_after_s = sleep_after_s
        self._active_s = 0.0  # when the loaded model last had work

    @property
    def next_model(self) -> str | None:
        return self.waiting[0].model if self.waiting else None

    def arrive(self, ticket: Ticket, now_s: float) -> None:
        """Put a request in line. It is admitted at once if its model is loaded and none waits."""
        self.waiting.append(ticket)
        self._admit_from_front(now_s)

    def leave(self, ticket: Ticket, now_s: float) -> None:
        """Forget a request that has ended, or whose client has given up."""
        if ticket in self.admitted:
            self.admitted.remove(ticket)
            self.note_work(now_s)
        elif ticket in self.waiting:
            self.waiting.remove(ticket)
            self._admit_from_front(now_s)

    def begin(self, model: str, now_s: float) -> None:
        """Record that a model has loaded, and admit every request that waits for it."""
        self.model = model
        self.admitted = set(self.take_waiting(model))
        self.note_work(now_s)

    def take_waiting(self, model: str) -> list[Ticket]:
        """Take the requests for this model out of the line, and return them."""
        taken = [ticket for ticket in self.waiting if ticket.model == model]
        self.waiting = [ticket for ticket in self.waiting if ticket.model != model]
        return taken

    def note_work(self, now_s: float) -> None:
        """Record that the loaded model is busy now, which restarts its idle time."""
        self._active_s = now_s

    def is_over(self, now_s: float) -> bool:
        """Return whether the loaded model should be unloaded.

        It should once it is idle, if a request waits for another or it is time to sleep. Open
        requests keep it loaded, unless it has had no work for `STALL_S`.
        """
        idle_s = now_s - self._active_s
        if self.admitted and idle_s < STALL_S:
            return False
        is_sleepy = self._sleep_after_s is not None and idle_s >= self._sleep_after_s
        return bool(self.waiting) or is_sleepy

    def end(self) -> None:
        """Record that no model is loaded any more. Waiting requests keep their places."""
        self.model = None
        self.admitted = set()

    def _admit_from_front(self, now_s: float) -> None:
        """Admit the oldest waiting requests, up to the first that wants another model."""
        while self.waiting and self.next_model == self.model:
            self.admitted.add(self.waiting.pop(0))
            self.note_work(now_s)
