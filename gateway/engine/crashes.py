"""Tell a request that brings pipelines down from those that only happen to be running."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from gateway.scheduler.request import Request

# A request that causes a crash causes it again at the same tokens and layers. It is given up after
# this many crashes there, the last of them with the other requests held back.
MAX_CRASHES = 3
# It is also given up after this many anywhere, so that it cannot hold the others back for ever.
MAX_SCATTERED_CRASHES = 10
# Its counts reset after this many new tokens.
CRASH_RESET_TOKENS = 16


@dataclass(frozen=True)
class _Record:
    """A record has the crashes that one request was running in, with no progress between them."""

    output_tokens: int  # at the last crash
    # What the last `at_site` crashes have in common: positions in flight, and the lost layers.
    positions: range
    layers: range
    at_site: int = 1
    in_a_row: int = 1

    def after(self, last: "_Record") -> "_Record":
        """Return this new crash's record, merged with `last`, the record of the earlier ones.

        `in_a_row` counts every crash. `at_site` grows only if the token positions and the layers
        both overlap with those of `last`, and otherwise starts again.
        """
        positions = _overlap(self.positions, last.positions)
        layers = _overlap(self.layers, last.layers)
        if positions and layers:
            at_site = last.at_site + 1
            return _Record(self.output_tokens, positions, layers, at_site, last.in_a_row + 1)
        return replace(self, in_a_row=last.in_a_row + 1)


class CrashRecords:
    def __init__(self) -> None:
        self._records: dict[Request, _Record] = {}

    def record(self, in_flight: Mapping[Request, range], layers: range) -> dict[Request, int]:
        """Count a crash in `layers` against the requests in flight, given with token positions.

        Return the requests that have crashed too often to try again, each with its number of
        crashes.
        """
        given_up = {}
        for request, positions in in_flight.items():
            record = _Record(request.output_tokens, positions, layers)
            if last := self._current(request):
                record = record.after(last)
            self._records[request] = record
            if record.at_site == MAX_CRASHES or record.in_a_row == MAX_SCATTERED_CRASHES:
                given_up[request] = record.in_a_row
        return given_up

    def suspect(self) -> Request | None:
        """Return a request that has been in so many crashes that it must run alone, if any.

        Of several, the one with the shortest prompt goes first.
        """
        suspects = (
            request
            for request in self._records
            if (record := self._current(request)) and record.in_a_row >= MAX_CRASHES - 1
        )
        return min(suspects, key=lambda request: len(request.prompt), default=None)

    def forget(self, request_id: str) -> None:
        """Drop a request's record of the pipeline crashes that it was running in."""
        self._records = {
            request: record for request, record in self._records.items() if request.id != request_id
        }

    def _current(self, request: Request) -> _Record | None:
        """Return the request's record of crashes, unless it has since generated enough tokens."""
        record = self._records.get(request)
        if record and request.output_tokens - record.output_tokens < CRASH_RESET_TOKENS:
            return record
        return None


def _overlap(one: range, other: range) -> range:
    return range(max(one.start, other.start), min(one.stop, other.stop))
