"""Holds a reply to its syntax, by masking the tokens that would break it."""

import json
from collections.abc import Sequence

from llguidance import LLMatcher, LLTokenizer

from evener.errors import InputError
from gateway.text.codec import Codec
from gateway.text.lark import TEXT, LarkBuilder, literal, text_without
from gateway.text.reply import END_THINK, THINK, Syntax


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

    def constraint(self, syntax: Syntax) -> "GrammarConstraint":
        matcher = LLMatcher(self.tokens, _grammar(syntax), log_level=0)
        constraint = GrammarConstraint(matcher, self._mask_bytes)
        constraint.mask(())  # the first is the slowest, and the others are made on the event loop
        if constraint.failure:
            raise InputError(f"Evener cannot enforce the schema: {constraint.failure}")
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


def _grammar(syntax: Syntax) -> str:
    lark = LarkBuilder(syntax.marker_tokens)
    answer = lark.rule(" | ".join(_answers(lark, syntax)))
    if syntax.reasoning == "none":
        return lark.grammar(answer)
    if lark.is_token(END_THINK):
        thought = rf'{TEXT} {lark.marker(END_THINK)} "\n\n"?'
    else:
        thought = rf'{lark.text_through(END_THINK)} "\n\n"?'
    if syntax.reasoning == "possible":
        thought = f"({lark.marker(THINK)} {thought})?"
    return lark.grammar(f"{thought} {answer}")


def _answers(lark: LarkBuilder, syntax: Syntax) -> list[str]:
    json_or_none = [] if syntax.schema is None else [lark.answer(syntax.schema)]
    if (calls := syntax.tool_parser) is None:
        return json_or_none
    if not syntax.tools:
        return json_or_none or [lark.terminal(text_without(list(calls.openers)))]

    body = lark.rule(calls.grammar(lark, syntax.tools, syntax.parallel_calls))
    rest = {
        opener: f"{literal(lead) if lead else ''} {body}" for opener, lead in calls.openers.items()
    }
    called = {opener: f"{lark.marker(opener)} {after}" for opener, after in rest.items()}
    if syntax.must_call:
        return [*called.values()]
    if json_or_none:
        return [*json_or_none, *called.values()]
    by_token = [f"{TEXT} {call}" for opener, call in called.items() if lark.is_token(opener)]
    # The parser takes an opener for one however it is spelt, so the grammar must too.
    spelt_out = [f"{lark.text_through(opener)} {after}" for opener, after in rest.items()]
    return [TEXT, *by_token, *spelt_out]
