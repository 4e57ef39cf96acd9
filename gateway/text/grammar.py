"""Hold a reply to its syntax, by masking the tokens that would break it."""

import json
import time
from collections.abc import Callable
from typing import NamedTuple

from llguidance import LLTokenizer

from evener.errors import InputError
from evener.pipeline.constraint import (
    GrammarConstraint,
    load_tokenizer,
    on_deep_stack,
    pack_tokenizer,
)
from evener.pipeline.step import MAX_TOKENIZER_BYTES
from gateway.text.codec import Codec
from gateway.text.lark import TEXT, TOO_LARGE, LarkBuilder, literal, text_without
from gateway.text.markup import is_tag, pieces
from gateway.text.reply import Syntax
from gateway.text.tool_calls.grammar import CallGrammar

# The last stage's other requests wait while it compiles, so it is spared the slow grammars.
_MAX_STAGE_COMPILE_S = 0.25
_NEWLINES = r"/\n{1,2}/?"  # what models put around their reasoning and before their calls


class Compiled(NamedTuple):
    constraint: GrammarConstraint
    stage_grammar: str  # its source, or empty if only the gateway is to run it


class GrammarCompiler:
    """A compiler builds grammars over one vocabulary, which it indexes for llguidance.

    Building it holds the interpreter lock, so it is done once, before anyone is served.
    """

    def __init__(self, codec: Codec, vocabulary: int) -> None:
        """`vocabulary` counts the model's logits, and may differ from the tokenizer's size."""
        described = json.loads(codec.tokenizer.to_str())
        # What is special matches no text, so a grammar allows it only where it names it.
        for token in described["added_tokens"]:
            token["special"] = token["id"] in codec.guard.control_tokens
        self._vocabulary = vocabulary
        size = max(vocabulary, codec.tokenizer.get_vocab_size())
        self.packed_tokenizer = pack_tokenizer(json.dumps(described), size, codec.stop_tokens)
        self._tokens = None
        self._fault = ""
        try:
            self._tokens = load_tokenizer(self.packed_tokenizer)
        except ValueError as error:  # the model can still be served, without these features
            self._fault = str(error)

    @property
    def tokens(self) -> LLTokenizer:
        """Return llguidance's tokenizer, or raise if it could not be built from the model's."""
        if self._tokens is None:
            raise InputError(
                "This model's tokenizer allows no schema, grammar or forced tool call: "
                f"{self._fault}"
            )
        return self._tokens

    def compile(self, syntax: Syntax, claim: Callable[[int], object]) -> Compiled:
        """Compile the grammar that holds a reply to `syntax`, on a thread with a large stack.

        `claim` is called with the bytes of memory that each schema may take, and may raise to
        refuse.
        """
        return on_deep_stack(lambda: self._compile(syntax, claim))

    def _compile(self, syntax: Syntax, claim: Callable[[int], object]) -> Compiled:
        """Compile a reply's grammar, and return its source too if the last stage can afford to.

        With the source, that stage masks tokens without the gateway. `claim` is called with the
        bytes of memory that each schema may take.
        """
        grammar = _grammar(LarkBuilder(syntax.marker_tokens, claim), syntax)
        start_s = time.thread_time()
        constraint = GrammarConstraint(self.tokens, grammar, self._vocabulary)
        is_quick = time.thread_time() - start_s <= _MAX_STAGE_COMPILE_S
        if "grammar.symbols" in constraint.failure:  # an assertion of llguidance's
            raise InputError(TOO_LARGE)
        if constraint.failure:
            raise InputError(f"Evener cannot enforce the schema or grammar: {constraint.failure}")
        suits_stage = is_quick and len(self.packed_tokenizer) <= MAX_TOKENIZER_BYTES
        return Compiled(constraint, grammar if suits_stage else "")


def _grammar(lark: LarkBuilder, syntax: Syntax) -> str:
    """Return the grammar of a whole reply: any reasoning, and then its answer or its calls."""
    marks = syntax.reasoning_format
    answer = lark.rule(" | ".join(_answers(lark, syntax)))
    if syntax.reasoning == "none":
        return lark.grammar(answer)
    is_token = lark.is_token(marks.end)
    through_end = f"{TEXT} {lark.marker(marks.end)}" if is_token else lark.text_through(marks.end)
    after_end = lark.markup(pieces(marks.after_end.strip())) or _NEWLINES
    thought = f"{through_end} {after_end}"
    if syntax.reasoning == "possible":  # the prompt has not opened it, so the model may or may not
        thought = f"({_NEWLINES} {lark.markup(pieces(marks.start))} {thought})?"
    return lark.grammar(f"{thought} {answer}")


def _answers(lark: LarkBuilder, syntax: Syntax) -> list[str]:
    """Return an expression for each thing that may follow the reasoning: text, calls or both."""
    start = lark.markup(pieces(syntax.reasoning_format.answer_start))
    constrained = [] if syntax.schema is None else [f"{start} {lark.answer(syntax.schema)}"]
    constrained += [f"{start} {lark.gbnf(syntax.grammar)}"] if syntax.grammar else []
    if (format := syntax.tool_format) is None:
        return constrained
    if not syntax.tools:
        return constrained or [f"{start} {lark.terminal(text_without(format.openers))}"]

    calls = CallGrammar(lark, format, syntax.tools, syntax.parallel_calls)
    called = f"{_NEWLINES} {calls.whole()}"
    if syntax.must_call:
        return [called]
    if constrained:
        return [*constrained, called]
    text = TEXT
    if not is_tag(mark := format.starts[0]):  # a reply that begins with it is a call
        text = lark.terminal(rf"{TEXT} & ~(/\s*/ {literal(mark)} {TEXT})")
    answers = [called, f"{start} {text}"]
    for opener in format.openers:
        # The parser takes an opener for one however it is spelt, so the grammar must too.
        rest = calls.after(opener)
        answers.append(f"{start} {lark.text_through(opener, text)} {rest}")
        if lark.is_token(opener):
            answers.append(f"{start} {lark.text_through_token(opener, text)} {rest}")
    return answers
