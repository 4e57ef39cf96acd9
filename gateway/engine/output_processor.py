"""Turn a request's tokens into deltas of text, reasoning and tool calls, and find its end."""

import dataclasses
import time
from collections.abc import Iterator

from evener.errors import InputError
from evener.pipeline.constraint import GrammarConstraint
from gateway.engine.line_limits import LineLimits
from gateway.scheduler.request import Output
from gateway.text.output_parser import OutputParser
from gateway.text.reply import Delta, Finish


class OutputProcessor:
    """An output processor parses one reply, and decides whether and why it has ended."""

    def __init__(
        self,
        prompt_tokens: int,
        parser: OutputParser,
        constraint: GrammarConstraint | None,
        arrived_s: float,
        only_prefills: bool = False,
        echoed: str = "",
        line_limits: LineLimits | None = None,
    ) -> None:
        """Start on one reply, whose tokens `parser` turns into text, reasoning and tool calls.

        `constraint` is the grammar that the tokens are checked against, if any. `arrived_s` is the
        request's arrival by `time.perf_counter`. `only_prefills` is for a limit of 0 tokens.
        """
        self._prompt_tokens = prompt_tokens
        self._parser = parser
        self._constraint = constraint
        self._arrived_s = self._first_token_s = arrived_s
        self._only_prefills = only_prefills  # if so, the one token that is sampled is dropped
        self._echoed = echoed  # the text that the reply starts with
        self._line_limits = line_limits or LineLimits()
        self.tokens: list[int] = []

    def process(self, output: Output) -> tuple[list[Delta], Finish | None]:
        """Return what one more token adds to the reply, and its end if this is the last."""
        echo = []
        if not self.tokens:
            self._first_token_s = time.perf_counter()
            echo = [Delta("text", self._echoed)] if self._echoed else []
        if self._only_prefills:
            return echo, self._finish(dataclasses.replace(output, finish="length"))
        self.tokens.append(output.token)
        constraint = self._constraint
        if constraint and output.finish != "stop":
            constraint.consume(self.tokens)  # checks tokens that the last stage masked by itself
        if constraint and len(self.tokens) > constraint.valid_tokens:
            raise InputError(
                f"The schema's grammar failed at token {len(self.tokens)}: {constraint.failure}"
            )
        parser = self._parser
        deltas = [] if output.finish == "stop" else parser.push(output.token, output.logprobs)
        if output.finish:
            deltas += parser.close()
        deltas = list(self._within_line_limits(deltas))
        has_ended = output.finish or parser.text.stopped or self._line_limits.is_reached
        return echo + deltas, self._finish(output) if has_ended else None

    def _within_line_limits(self, deltas: list[Delta]) -> Iterator[Delta]:
        """Yield the deltas, cut where the reply passes its limit on indentation or decode time."""
        for delta in deltas:
            if not self._line_limits.is_reached:
                text = self._line_limits.admit(delta.text, self._decode_ms())
                yield Delta(delta.part, text, delta.logprobs, end_token=len(self.tokens))

    def _decode_ms(self) -> float:
        return 1e3 * (time.perf_counter() - self._first_token_s)

    def _finish(self, last: Output) -> Finish:
        """Return the reply's `Finish`, given its `last` output. Any limit's reason is "length"."""
        text = self._parser.text
        was_cut = text.call_is_open or (last.finish == "length" and not text.stopped)
        was_cut = was_cut or self._line_limits.is_reached
        return Finish(
            reason="length" if was_cut else "tool_calls" if text.calls else "stop",
            prompt_tokens=self._prompt_tokens,
            cached_tokens=last.cached_tokens,
            completion_tokens=len(self.tokens),
            prompt_ms=round(1e3 * (self._first_token_s - self._arrived_s), 1),
            decode_ms=round(self._decode_ms(), 1),
            reasoning_tokens=self._parser.reasoning_tokens,
            stop_string=text.stop_string,
        )
