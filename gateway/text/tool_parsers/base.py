"""What a call format provides: a reader of calls, and a grammar that allows only those."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from gateway.text.chat import Tool
from gateway.text.lark import Lark
from gateway.text.scanner import Reading, Scanner


class CallSink(Protocol):
    tools: Mapping[str, Tool]

    def begin_call(self, name: str) -> None: ...

    def add_arguments(self, text: str) -> None: ...

    def end_call(self) -> None: ...


class CallFormat(Protocol):
    @property
    def openers(self) -> Mapping[str, str]:
        """What may open a call, the usual one first, each with what comes before the body."""

    @property
    def markers(self) -> Sequence[str]:
        """The parts of a call that a vocabulary may hold as single tokens."""

    def read(self, opener: str, scanner: Scanner, sink: CallSink) -> Reading[bool]:
        """Read what follows an opener, and return whether it was a call."""

    def body(self, lark: Lark, tools: Sequence[Tool], several: bool) -> str:
        """An expression for the rest of the reply, once its first call is open."""
