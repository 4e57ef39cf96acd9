"""What a tool-call format provides: a parser of calls, and a grammar that allows only those."""

import abc
from collections.abc import Mapping, Sequence
from typing import Protocol

from gateway.text.chat import Json, Tool
from gateway.text.lark import LarkBuilder
from gateway.text.scanner import Parsing, Scanner


class CallSink(Protocol):
    """Takes a call as it is parsed. Its arguments come in parts that add up to a JSON object."""

    tools: Mapping[str, Tool]

    def begin_call(self, name: str) -> None: ...

    def add_arguments(self, text: str) -> None: ...

    def end_call(self) -> None: ...


class ToolParser(abc.ABC):
    """It holds no state, and serves every request."""

    name: str  # for error messages
    # What may open a call, the usual one first, each with the text between it and the call's body.
    openers: Mapping[str, str]
    markers: Sequence[str]  # the parts of a call that a vocabulary may hold as single tokens

    @abc.abstractmethod
    def matches(self, template: str) -> bool:
        """Whether a chat template's source teaches its model this format."""

    @abc.abstractmethod
    def parse(self, opener: str, scanner: Scanner, sink: CallSink) -> Parsing[bool]:
        """Parse what follows an opener, and return whether it was a call."""

    @abc.abstractmethod
    def grammar(self, lark: LarkBuilder, tools: Sequence[Tool], several: bool) -> str:
        """An expression for the rest of the reply, once its first call is open."""

    def render(self, calls: Sequence[Json]) -> str:
        """Earlier calls as the model writes them. Needed only if its template leaves them out."""
        return ""
