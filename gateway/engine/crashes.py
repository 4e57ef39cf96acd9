"""Tells a request that brings pipelines down from those that only happen to be running."""

from collections.abc import Mapping
from dataclasses import dataclass

from gateway.scheduler.request import Request

# A request that causes a crash causes it again at the same tokens. It is given up at this many
# there, the last of them with the other requests held back.
MAX_CRASHES = 3
# And at this many wherever they happen, so that it cannot hold the others back for ever.
MAX_SCATTERED_CRASHES = 10
# Its counts reset after this many new tokens.
CRASH_RESET_TOKENS = 16


@dataclass(frozen=True)
class _Record:
    output_tokens: int  # at the last crash
    site: range  # positions that were in flight in each of the last `at_site`
    at_site: int = 1
    in_a_row: int = 1


class CrashRecords:
    def __init__(self) -> None:
        self._records: dict[Request, _Record] = {}

    def record(self, in_flight: Mapping[Request, range]) -> dict[Request, int]:
        """Count a lost pipeline against its requests. Returns those to give up, with counts."""
        given_up = {}
        for request, positions in in_flight.items():
            record = _Record(request.output_tokens, positions)
            if last := self._current(request):
                both = range(
                    max(last.site.start, positions.start), min(last.site.stop, positions.stop)
                )
                at_site = last.at_site + 1 if both else 1
                record = _Record(
                    record.output_tokens, both or positions, at_site, last.in_a_row + 1
                )
            self._records[request] = record
            if record.at_site == MAX_CRASHES or record.in_a_row == MAX_SCATTERED_CRASHES:
                given_up[request] = record.in_a_row
        return given_up

    def suspect(self) -> Request | None:
        """The request to run alone, if any. Of several, the shortest prompt goes first."""
        suspects = (
            request
            for request in self._records
            if (record := self._current(request)) and record.in_a_row >= MAX_CRASHES - 1
        )
        return min(suspects, key=lambda request: len(request.prompt), default=None)

    def forget(self, request_id: str) -> None:
        self._records = {each: x for each, x in self._records.items() if each.id != request_id}

    def _current(self, request: Request) -> _Record | None:
        record = self._records.get(request)
        if record and request.output_tokens - record.output_tokens < CRASH_RESET_TOKENS:
            return record
        return None
