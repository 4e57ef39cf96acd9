"""Holds a reply to its syntax, by masking the tokens that would break it."""

import json
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from evener.errors import InputError
from gateway.text.codec import Codec
from gateway.text.lark import TEXT, TOO_LARGE, LarkBuilder, literal, text_without
from gateway.text.markup import is_tag, pieces
from gateway.text.reply import Syntax
from gateway.text.tool_calls.grammar import CallGrammar

# Ten and twenty times the defaults: an object's row has four items for each optional property.
_LIMITS = LLParserLimits(max_items_in_row=20_000, step_max_items=1_000_000)
# llguidance compiles by recursion, and a chain of 3,000 references overflows a stack of 8 MiB.
_STACK_BYTES = 256 * 2**20
_STACK_SIZE_LOCK = threading.Lock()
_NEWLINES = r"/\n{1,2}/?"  # what models put around their reasoning and before their calls


class GrammarCompiler:
    """Compiles grammars over one vocabulary, which it indexes for llguidance.

    Building it holds the interpreter lock, so it is done once, before anyone is served.
    """

    def __init__(self, codec: Codec, vocabulary: int) -> None:
        described = json.loads(codec.tokenizer.to_str())
        # What is special matches no text, so a grammar allows it only where it names it.
        for token in described["added_tokens"]:
            token["special"] = token["id"] in codec.guard.control_tokens
        self._mask_bytes = (vocabulary + 7) // 8
        self._tokens, self._fault = None, ""
        try:
            size = max(vocabulary, codec.tokenizer.get_vocab_size())
            self._tokens = LLTokenizer(json.dumps(described), size, sorted(codec.stop_tokens))
        except ValueError as error:  # the model can still be served, without these features
            self._fault = str(error)

    @property
    def tokens(self) -> LLTokenizer:
        if self._tokens is None:
            raise InputError(
                "This model's tokenizer allows neither schemas, forced tool calls nor logprobs: "
                f"{self._fault}"
            )
        return self._tokens

    def token_bytes(self, token: int) -> bytes:
        return self.tokens.decode_bytes([token])

    def constraint(self, syntax: Syntax, claim: Callable[[int], object]) -> "GrammarConstraint":
        """Compile the reply's grammar. `claim` is told of the bytes it may take, and may refuse."""
        with ThreadPoolExecutor(1) as pool:
            with _STACK_SIZE_LOCK:  # the setting is the whole process's
                usual = threading.stack_size(_STACK_BYTES)
                try:
                    compiled = pool.submit(self._compile, syntax, claim)
                finally:
                    threading.stack_size(usual)
            return compiled.result()

    def _compile(self, syntax: Syntax, claim: Callable[[int], object]) -> "GrammarConstraint":
        grammar = _grammar(LarkBuilder(syntax.marker_tokens, claim), syntax)
        matcher = LLMatcher(self.tokens, grammar, log_level=0, limits=_LIMITS)
        constraint = GrammarConstraint(matcher, self._mask_bytes)
        constraint.mask(())  # the first is the slowest, and the others are made on the event loop
        if "grammar.symbols" in constraint.failure:  # an assertion of llguidance's
            raise InputError(TOO_LARGE)
        if constraint.failure:
            raise InputError(f"Evener cannot enforce the schema or grammar: {constraint.failure}")
        return constraint


class GrammarConstraint:
    def __init__(self, matcher: LLMatcher, mask_bytes: int) -> None:
        self._matcher, self._mask_bytes, self._consumed = matcher, mask_bytes, 0
        self.masked_tokens = 0  # of the output: those that it has made a valid mask for

    @property
    def failure(self) -> str:
        return self._matcher.get_error().partition("\n")[0]

    def mask(self, output: Sequence[int]) -> bytes:
        """All zeros once the grammar has failed, which leaves only the stop tokens."""
        self._matcher.consume_tokens(list(output[self._consumed :]))  # it only ever grows
        self._consumed = len(output)
        mask = self._matcher.compute_bitmask()
        has_failed = self._matcher.is_error()
        self.masked_tokens = len(output) if has_failed else len(output) + 1
        return bytes(self._mask_bytes) if has_failed else mask[: self._mask_bytes]

    def draft_masks(self, drafts: Sequence[int]) -> list[bytes]:
        """On a copy, since a draft may be wrong, and may even make the grammar fail."""
        matcher, masks = self._matcher.deep_copy(), list[bytes]()
        for draft in drafts:
            matcher.consume_token(draft)
            mask = matcher.compute_bitmask()[: self._mask_bytes]
            if matcher.is_error() or not any(mask):
                break
            masks.append(mask)
        self.masked_tokens += len(masks)
        return masks


def _grammar(lark: LarkBuilder, syntax: Syntax) -> str:
    marks = syntax.reasoning_format
    answer = lark.rule(" | ".join(_answers(lark, syntax)))
    if syntax.reasoning == "none":
        return lark.grammar(answer)
    is_token = lark.is_token(marks.end)
    text = f"{TEXT} {lark.marker(marks.end)}" if is_token else lark.text_through(marks.end)
    thought = f"{text} {lark.markup(pieces(marks.after_end.strip())) or _NEWLINES}"
    if syntax.reasoning == "possible":
        thought = f"({_NEWLINES} {lark.markup(pieces(marks.start))} {thought})?"
    return lark.grammar(f"{thought} {answer}")


def _answers(lark: LarkBuilder, syntax: Syntax) -> list[str]:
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
            answers.append(f"{start} {text} {lark.marker(opener)} {rest}")
    return answers
