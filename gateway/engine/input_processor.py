"""Check what a client asks for, and turn it into a `Request` of token ids."""

import functools
import hashlib
import json
import math
import secrets
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import structlog

from evener.errors import ContextError, InputError, TooLargeError
from evener.pipeline.images import FIRST_IMAGE_TOKEN, without_images
from evener.pipeline.step import MAX_LOGIT_BIASES, Sampling
from evener.planning.model_shape import ModelShape
from evener.records import check_range
from gateway.engine.callers import current_caller
from gateway.engine.line_limits import LineLimits
from gateway.engine.output_processor import OutputProcessor
from gateway.engine.reasoning_budget import ReasoningBudget
from gateway.engine.truncation import truncated
from gateway.scheduler.request import Request
from gateway.settings import Defaults
from gateway.text.breakers import DEFAULT_BREAKERS, BreakerFinder, check_breakers
from gateway.text.chat import Chat, Json
from gateway.text.codec import load_codec
from gateway.text.detokenizer import TokenBytes
from gateway.text.grammar import Compiled, GrammarCompiler
from gateway.text.images import IMAGE_MARK
from gateway.text.infill import Infill, infill_prompt, infill_stop_tokens
from gateway.text.output_parser import OutputParser
from gateway.text.prompt import Prompt, chat_prompt, text_prompt
from gateway.text.reply import Syntax
from gateway.text.tokenizer import count_beyond, encode, too_long

MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 1024
MAX_SALT_LENGTH = 1024
MAX_BIASED_TOKENS = 1024
MAX_BIASED_CHARACTERS = 2**16
MAX_LISTED_TOKENS = 2**19  # to tokenise or detokenise
# Where a prompt is cut to fit, the reply is left this share of the context, if it may be as long.
_REPLY_SHARE = 1 / 8
_BYTES_PER_PROMPT_TOKEN = 48  # in a list of Python's integers, and in arrays
_SHOWN_IMAGE = "<__media__>"  # libmtmd's own marker

_SAMPLING_FIELDS = (
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "presence_penalty",
    "frequency_penalty",
    "repetition_penalty",
    "top_logprobs",
    "repeat_last_n",
    "top_n_sigma",
    "post_sampling_probs",
    "typical_p",
    "xtc_probability",
    "xtc_threshold",
    "dry_multiplier",
    "dry_base",
    "dry_allowed_length",
    "dry_penalty_last_n",
)
_WHOLE_NUMBERS = ("top_k", "repeat_last_n")

log = structlog.get_logger()


@dataclass(frozen=True)
class GenerateRequest:
    """Every API turns what a client asks for into this. `gateway.proto` documents each field.

    A setting of None takes the gateway's default, or else the model's own.
    """

    prompt: Chat | Infill | str | Sequence[int]
    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    seed: int | None = None
    choice: int = 0  # which of several replies to one prompt this is; it is added to the seed
    stop: Sequence[str] = ()
    ignore_eos: bool = False
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: Mapping[int | str, float] = field(default_factory=dict)  # by id, or by text
    top_logprobs: int | None = None
    post_sampling_probs: bool | None = None
    schema: Json | None = None
    grammar: str = ""
    repeat_last_n: int | None = None
    top_n_sigma: float | None = None
    typical_p: float | None = None
    xtc_probability: float | None = None
    xtc_threshold: float | None = None
    dry_multiplier: float | None = None
    dry_base: float | None = None
    dry_allowed_length: int | None = None
    dry_penalty_last_n: int | None = None
    dry_sequence_breakers: Sequence[str] | None = None
    reasoning_budget: int | None = None
    cache_prompt: bool = True
    cache_salt: str = ""
    truncates: bool = False  # whether a chat's oldest messages may be dropped to make it fit
    echo: bool = False  # whether the reply starts with the text that it continues
    min_indent: int = 0  # the reply ends at a line that is indented less
    max_decode_ms: float = 0  # if set, the reply ends at the first newline after this long

    def __post_init__(self) -> None:
        if len(self.stop) > MAX_STOP_STRINGS or any(len(s) > MAX_STOP_LENGTH for s in self.stop):
            raise InputError(
                f"stop takes at most {MAX_STOP_STRINGS} strings of {MAX_STOP_LENGTH} characters."
            )
        if self.grammar and self.schema is not None:
            raise InputError("Give a grammar or a JSON Schema, and not both.")
        check_breakers(self.dry_sequence_breakers or ())
        check_range("The length of cache_salt", len(self.cache_salt), 0, MAX_SALT_LENGTH)
        check_range("The number of logit_bias entries", len(self.logit_bias), 0, MAX_BIASED_TOKENS)
        characters = sum(len(key) for key in self.logit_bias if isinstance(key, str))
        check_range("The length of logit_bias's texts", characters, 0, MAX_BIASED_CHARACTERS)
        for bias in set(self.logit_bias.values()) - {-math.inf}:
            check_range("A value of logit_bias", bias, -100, 100)

    @property
    def reuse_salt(self) -> str | None:
        """Return the salt under which this request shares cached work, or None for no sharing."""
        return _salt_digest(current_caller().tenant, self.cache_salt) if self.cache_prompt else None


class InputProcessor:
    """This processor renders and tokenises prompts. That is slow, so call it off the event loop."""

    def __init__(self, model: str, shape: ModelShape, defaults: Defaults | None = None) -> None:
        """Load the tokenizer and chat template of the checkpoint `model`.

        `defaults` are the gateway's settings for what a request leaves unset. They override the
        sampling that the model's files recommend.
        """
        defaults = defaults or Defaults()
        self._defaults = defaults
        self._codec = load_codec(model, defaults.chat_template)
        self._shape = shape
        self._token_bytes = TokenBytes(self._codec.tokenizer)
        self._grammars = GrammarCompiler(self._codec, shape.vocabulary)
        self.template = self._codec.template
        self.default_sampling = Sampling(
            **{**_usable_sampling(self._codec.recommended), **defaults.sampling}
        )
        suppressed = [id for id in self._codec.suppressed_tokens if 0 <= id < shape.vocabulary]
        self._suppressed = dict.fromkeys(suppressed, -math.inf)
        limit = MAX_LOGIT_BIASES - MAX_BIASED_TOKENS
        check_range(f"The number of tokens that {shape.name} suppresses", len(suppressed), 0, limit)
        if defaults.dry_sequence_breakers:  # so that bad ones stop the start, and not each request
            self._sampling(GenerateRequest("", dry_multiplier=1))

    def shown_text(self, prompt: Prompt) -> str:
        """Return a chat's prompt as text for a client, with libmtmd's marker for each image.

        The BOS is left out if tokenising the text would add it again.
        """
        bos_text = b"".join(self.token_bytes(self._codec.encode_text(""))).decode(errors="replace")
        return IMAGE_MARK.sub(_SHOWN_IMAGE, prompt.text.removeprefix(bos_text))

    def encode_markup(self, text: str) -> list[int]:
        """Tokenise a text that no client wrote, so that the control tokens in it count as such."""
        return self._codec.guard.encode(text)

    def tokenize(self, text: str, adds_bos: bool, parses_control_tokens: bool) -> list[int]:
        """Return a client's text as tokens, or raise if it has too many to list.

        `adds_bos` adds the BOS only if the model uses one. Without `parses_control_tokens`, the
        likes of `<|im_end|>` are tokenised as plain text.
        """
        guard = self._codec.guard
        if count_beyond(self._codec.tokenizer, text, MAX_LISTED_TOKENS):
            raise TooLargeError(
                f"The text has over {MAX_LISTED_TOKENS:,} tokens. Send it in parts."
            )
        start = self._codec.encode_text("") if adds_bos else []
        return start + guard.encode(text if parses_control_tokens else guard.hide(text))

    def raw_text(self, tokens: Sequence[int]) -> str:
        """Return the tokens as text, with control tokens and without images."""
        return str(self._codec.tokenizer.decode(without_images(tokens), skip_special_tokens=False))

    def token_bytes(self, tokens: Sequence[int]) -> list[bytes]:
        """Return the bytes that each token spells. Raise if one is outside the vocabulary."""
        self._check_tokens("The list", tokens)
        return [self._token_bytes(token) for token in tokens]

    def prepare(
        self, asked: GenerateRequest, request_id: str, context: int, arrived_s: float = 0.0
    ) -> tuple[Request, OutputProcessor]:
        """Return a request for the scheduler, and the processor that will parse its reply.

        `context` is the most tokens that prompt and reply may have together. `arrived_s` is the
        request's arrival by `time.perf_counter`.
        """
        sampling = self._sampling(asked)
        limit = _first_given(asked.max_tokens, self._defaults.max_tokens, context)
        budget = _first_given(asked.reasoning_budget, self._defaults.reasoning_budget)
        prompt = self._prompt(asked, context, min(limit, int(_REPLY_SHARE * context)))
        tokens = prompt.tokens
        free_tokens = context - len(tokens)
        if free_tokens < 1:
            raise too_long(len(tokens), context)
        if not tokens:
            raise InputError("The prompt is empty.")
        is_chat = isinstance(asked.prompt, Chat)  # only then may it hold image tokens
        self._check_tokens("The prompt", [_highest_text_token(tokens)] if is_chat else tokens)

        caller = current_caller()
        caller.memory.add(_BYTES_PER_PROMPT_TOKEN * len(tokens))
        syntax = replace(prompt.syntax, stop=asked.stop, schema=asked.schema, grammar=asked.grammar)
        constraint, stage_grammar = self._compiled(asked, syntax) or (None, "")
        is_infill = isinstance(asked.prompt, Infill)
        stop_tokens = infill_stop_tokens(self._codec) if is_infill else self._codec.stop_tokens
        has_budget = budget is not None and syntax.reasoning != "none"
        request = Request(
            id=request_id,
            prompt=tokens,
            # Even with a limit of 0, the prompt's last token runs only in a step that samples.
            max_tokens=min(max(limit, 1), free_tokens),
            sampling=sampling,
            stop_tokens=frozenset() if asked.ignore_eos else stop_tokens,
            checkpoint_positions=prompt.checkpoint_positions,
            images=prompt.images,
            constraint=constraint,
            stage_grammar=stage_grammar,
            packed_tokenizer=self._grammars.packed_tokenizer,
            reasoning_budget=ReasoningBudget(budget, self._codec, syntax) if has_budget else None,
            reuses_cache=asked.cache_prompt,
            cache_salt=_salt_digest(caller.tenant, asked.cache_salt),
        )
        continues = not isinstance(asked.prompt, Chat) or asked.prompt.continues
        continued_tokens = without_images(tokens) if continues else ()
        parser = OutputParser(self._codec.tokenizer, syntax, continued_tokens)
        return request, OutputProcessor(
            len(tokens),
            parser,
            constraint,
            arrived_s,
            only_prefills=not limit,
            echoed=self._echoed(asked) if asked.echo else "",
            line_limits=LineLimits(asked.min_indent, asked.max_decode_ms),
        )

    def _prompt(self, asked: GenerateRequest, context: int, reply_tokens: int) -> Prompt:
        """Tokenise any kind of prompt: a text, an infill, token ids or a chat.

        An infill, or a chat that may be truncated, is cut to leave `reply_tokens` of the `context`.
        """
        given = asked.prompt
        if isinstance(given, str):
            return text_prompt(self._codec, given, context)
        if isinstance(given, Infill):
            return Prompt(infill_prompt(self._codec, given, context, reply_tokens))
        if not isinstance(given, Chat):
            return Prompt(list(given))

        salt = asked.reuse_salt

        def fits(chat: Chat) -> bool:
            try:
                return len(self.chat_prompt(chat, context, salt).tokens) + reply_tokens < context
            except ContextError:
                return False

        if asked.truncates:
            given = truncated(given, fits, self._codec.tokenizer, step_tokens=context // 4)
        return self.chat_prompt(given, context, salt)

    def chat_prompt(self, chat: Chat, context: int, cache_salt: str | None = None) -> Prompt:
        """Render and tokenise a chat, with the gateway's defaults for what it leaves unset.

        `context` is the limit on its tokens. Work is shared with chats of the same `cache_salt`, or
        with none if that is None.
        """
        defaults = self._defaults
        # A template variable overrides the chat's field of the same meaning, so a default variable
        # is dropped where the chat sets that field.
        asked = {"enable_thinking": chat.thinking, "reasoning_effort": chat.effort}
        variables = {
            name: value
            for name, value in defaults.template_variables.items()
            if asked.get(name) is None
        }
        chat = replace(
            chat,
            thinking=_first_given(chat.thinking, defaults.thinking),
            effort=chat.effort or defaults.effort,
            variables={**variables, **chat.variables},
        )
        return chat_prompt(self._codec, chat, context, cache_salt)

    def _check_tokens(self, owner: str, tokens: Collection[int]) -> None:
        """Raise if a token is outside the vocabulary. `owner` names their list in the error."""
        for token in (min(tokens, default=0), max(tokens, default=0)):
            if not 0 <= token < self._shape.vocabulary:
                raise InputError(
                    f"{owner} has token {token}, which is not among the model's "
                    f"{self._shape.vocabulary}."
                )

    def _compiled(self, asked: GenerateRequest, syntax: Syntax) -> Compiled | None:
        """Compile the grammar that the reply must follow, if it needs one."""
        if not syntax.needs_grammar:
            return None
        if asked.ignore_eos:
            raise InputError("A schema or a tool_choice needs the reply to end. Drop ignore_eos.")
        starts_midway = isinstance(asked.prompt, Chat) and asked.prompt.continues
        if starts_midway and (syntax.must_call or syntax.constrains_answer):
            raise InputError(
                "A schema or a required call cannot be enforced on a reply that is already "
                "begun. Drop the last, assistant's message."
            )
        return self._grammars.compile(syntax, current_caller().memory.add)

    def _sampling(self, asked: GenerateRequest) -> Sampling:
        """Return the request's sampling settings, with the defaults for those that it omits."""
        given = {
            name: value for name in _SAMPLING_FIELDS if (value := getattr(asked, name)) is not None
        }
        base_seed = _first_given(asked.seed, self._defaults.seed, secrets.randbits(64))
        seed = (base_seed + asked.choice) % 2**64
        biases = self._biases_by_id(asked.logit_bias) | self._suppressed
        sampling = replace(
            self.default_sampling, seed=seed, logit_bias=tuple(biases.items()), **given
        )
        if not sampling.dry_multiplier:
            return sampling
        texts = _first_given(
            asked.dry_sequence_breakers, self._defaults.dry_sequence_breakers, DEFAULT_BREAKERS
        )
        return replace(sampling, dry_breakers=self._breakers.find(tuple(texts)))

    @functools.cached_property
    def _breakers(self) -> BreakerFinder:
        """Return a finder of the tokens that spell DRY's sequence breakers in this vocabulary."""
        guard = self._codec.guard
        pieces = self.token_bytes(range(self._shape.vocabulary))
        # Hiding a breaker's control tokens has them tokenised as plain text.
        return BreakerFinder(pieces, lambda text: guard.encode(guard.hide(text)))

    def _biases_by_id(self, biases: Mapping[int | str, float]) -> dict[int, float]:
        """Return the logit biases by token id. A key that is text biases each of its tokens.

        Several biases of one token add up, to 100 at most.
        """
        by_id: dict[int, float] = {}
        for key, bias in biases.items():
            for token in encode(self._codec.tokenizer, key) if isinstance(key, str) else [key]:
                by_id[token] = min(100, by_id.get(token, 0) + bias)
        self._check_tokens("logit_bias", by_id)
        check_range("The number of tokens in logit_bias", len(by_id), 0, MAX_BIASED_TOKENS)
        return by_id

    def _echoed(self, asked: GenerateRequest) -> str:
        """Return the text that `echo` puts before the reply: the prompt, or a continued message."""
        given = asked.prompt
        if isinstance(given, Infill) or asked.top_logprobs is not None:
            raise InputError("Evener does not support 'echo' with logprobs or with a suffix.")
        if isinstance(given, Chat):
            return given.messages[-1].content if given.continues else ""
        return given if isinstance(given, str) else self.raw_text(given)


def _salt_digest(tenant: str, salt: str) -> str:
    """Return one digest of a caller's API key and its cache salt, under which to share caches.

    With neither it is empty, which the conversations stored on disk rely on.
    """
    if not (tenant or salt):
        return ""
    return hashlib.sha256(json.dumps([tenant, salt]).encode()).hexdigest()


def _highest_text_token(tokens: Sequence[int]) -> int:
    """Return the highest token id, leaving out the ids that stand for images."""
    ids = np.asarray(tokens)
    return int(ids.max(initial=0, where=ids < FIRST_IMAGE_TOKEN))


def _first_given(*values: Any) -> Any:
    return next((value for value in values if value is not None), None)


def _usable_sampling(recommended: Mapping[str, Any]) -> dict[str, Any]:
    """Return a model's own sampling settings, less any that would make every request fail."""
    settings: dict[str, Any] = {"temperature": 1.0}
    for name, value in recommended.items():
        try:
            setting: dict[str, Any] = {name: int(value) if name in _WHOLE_NUMBERS else float(value)}
            Sampling(**setting)
        except (InputError, TypeError, ValueError, OverflowError):
            log.warning(f"the model's files recommend a {name} of {value}, which Evener cannot use")
        else:
            settings |= setting
    return settings
