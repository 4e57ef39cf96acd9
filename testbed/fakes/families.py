"""Write a reply as each family does, over a vocabulary of bytes and its own control tokens.

Its template is a stand-in that only shows its formats, unless a test gives it the published one.
"""

import functools
import itertools
import json
from dataclasses import dataclass

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from gateway.text.markup import DSML
from gateway.text.output_parser import OutputParser
from gateway.text.reasoning import THINK, find_reasoning_format
from gateway.text.reply import Call, Syntax, joined
from gateway.text.text_parser import TextParser
from gateway.text.tool_calls.formats import TOOL_FORMATS, ToolFormat
from testbed.fakes.dialects import Dialect

_FORMATS = {format.name: format for format in TOOL_FORMATS}

TYPED = {
    "type": "object",
    "properties": {
        "text": {"type": "string"},
        "count": {"type": "integer"},
        "flag": {"type": "boolean"},
        "list": {"$ref": "#/$defs/list"},
        "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "map": {"type": "object"},
        "path": {"type": "string"},
    },
    "$defs": {"list": {"type": "array", "items": {"type": "string"}}},
}


@dataclass(frozen=True)
class Family(Dialect):
    """`thinks` is all that it writes of its reasoning, with `{}` for that."""

    format: ToolFormat
    tokens: tuple[str, ...]  # the first ends a turn
    published: tuple[str, ...]  # its templates in llama.cpp's `models/templates`

    def __str__(self):
        return self.name

    def tokenizer(self):
        return _tokenizer(self.tokens)

    def write(self, folder, **generation_config):
        """Write a model without weights, with its BOS and EOS tokens, and return its path."""
        model = super().write(folder, **generation_config)
        names = {"bos_token": "<s>", "eos_token": self.tokens[0]}
        (folder / "tokenizer_config.json").write_text(json.dumps(names))
        return model

    def reply(self, text="", calls=(), reasoning=""):
        """Return the raw text that a model of this family would generate for such a reply.

        `calls` are pairs of a tool's name and its arguments.
        """
        written = [{"name": name, "arguments": arguments} for name, arguments in calls]
        body = text + (self.format.write(written) if calls else "")
        if text and self.name == "gpt-oss":
            header = f"<|channel|>{'commentary' if calls else 'final'}<|message|>{text}"
            body = header + "<|end|><|start|>assistant" * bool(calls) + body.removeprefix(text)
        return (self.thinks.format(reasoning) if self.thinks and reasoning else "") + body

    def syntax(self, tools, **options):
        """Return the `Syntax` by which the gateway parses this family's replies, given `tools`.

        `options` replace its fields.
        """
        markers = {token: id for id, token in enumerate(self.tokens)}
        marks = find_reasoning_format(self.template) or THINK
        usual = Syntax(
            reasoning="possible" if self.thinks else "none",
            reasoning_format=marks,
            tool_format=self.format,
            tools=tools,
            marker_tokens={m: markers[m] for m in marks.tags + self.format.tokens if m in markers},
        )
        return Syntax(**vars(usual) | options)


@functools.cache
def _tokenizer(tokens):
    """Return a byte-level tokenizer whose first ids are these special tokens."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {token: id for id, token in enumerate([*tokens, *alphabet])}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(list(tokens))
    return tokenizer


def _family(name, format, thinks, tokens, *published):
    """Return a family whose stand-in template shows just enough for its formats to be detected.

    `format` names its tool call format. `thinks` is how it writes reasoning, with `{}` for the
    text, or None. `tokens` has its control tokens between spaces, the end of a turn first.
    `published` names its real templates in llama.cpp's source.
    """
    shown = " ".join((*_FORMATS[format].signs, thinks or ""))
    template = f"{{# {shown} #}}{{{{ tools | tojson }}}}{{{{ messages | tojson }}}}"
    return Family(name, template, thinks, _FORMATS[format], tuple(tokens.split()), published)


_QWEN = "<|im_end|> <|im_start|> <think> </think> <tool_call> </tool_call>"
_GLM = (
    "<|user|> <|observation|> <|assistant|> <|system|> [gMASK] <sop> <think> </think> "
    "<tool_call> </tool_call> <arg_key> </arg_key> <arg_value> </arg_value>"
)
_DEEPSEEK = (
    "<|end_of_sentence|> <|User|> <|Assistant|> <think> </think> <|tool_calls_begin|> "
    "<|tool_calls_end|> <|tool_call_begin|> <|tool_call_end|> <|tool_sep|>"
).translate({ord("|"): 0xFF5C, ord("_"): 0x2581})
_DSML = f"{_DEEPSEEK} {DSML}"
_MISTRAL = (
    "</s> [INST] [/INST] [TOOL_CALLS] [ARGS] [CALL_ID] [TOOL_RESULTS] [/TOOL_RESULTS] "
    "[AVAILABLE_TOOLS]"
)
_SPACED, _TIGHT = "<think>\n{}\n</think>\n\n", "<think>{}</think>"

FAMILIES = {
    family.name: family
    for family in (
        _family(
            "gpt-oss",
            "Harmony",
            "<|channel|>analysis<|message|>{}<|end|><|start|>assistant",
            "<|return|> <|call|> <|start|> <|end|> <|channel|> <|message|> <|constrain|>",
            "openai-gpt-oss-120b",
        ),
        _family("glm-4.5", "GLM-4.5", "\n<think>{}</think>\n", _GLM, "GLM-4.6"),
        _family("glm-4.7", "GLM-4.7", _TIGHT, _GLM, "GLM-4.7-Flash"),
        _family(
            "deepseek-v3",
            "DeepSeek V3",
            _TIGHT,
            _DEEPSEEK,
            "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B",
        ),
        _family("deepseek-v3.1", "DeepSeek V3.1", _TIGHT, _DEEPSEEK, "deepseek-ai-DeepSeek-V3.1"),
        _family("deepseek-v3.2", "DeepSeek V3.2", _TIGHT, _DSML, "deepseek-ai-DeepSeek-V3.2"),
        _family(
            "deepseek-v4",
            "DeepSeek V4",
            _TIGHT,
            _DSML,
            "deepseek-ai-DeepSeek-V4",
            "deepseek-ai-DeepSeek-V4-Flash-0731",
        ),
        _family("deepseek-v4.1", "DeepSeek V4.1", _TIGHT, _DSML),
        _family(
            "kimi-k2",
            "Kimi K2",
            _TIGHT,
            "<|im_end|> <|im_system|> <|im_user|> <|im_assistant|> <|im_middle|> <think> </think> "
            "<|tool_calls_section_begin|> <|tool_calls_section_end|> <|tool_call_begin|> "
            "<|tool_call_argument_begin|> <|tool_call_end|>",
            "moonshotai-Kimi-K2",
            "Kimi-K2-Thinking",
        ),
        _family(
            "minimax-m2",
            "MiniMax-M2",
            _SPACED,
            "[e~[ ]~!b[ ]~b] <think> </think> <minimax:tool_call> </minimax:tool_call>",
            "MiniMax-M2",
        ),
        _family(
            "gemma-4",
            "Gemma 4",
            "<|channel>thought\n{}\n<channel|>",
            '<turn|> <|turn> <|think|> <|channel> <channel|> <|tool> <tool|> <|"|> '
            "<|tool_call> <tool_call|> <|tool_response> <tool_response|>",
            "google-gemma-4-31B-it",
        ),
        _family("qwen3.5", "Qwen XML", _SPACED, _QWEN, "Qwen3.5-4B", "Qwen3-Coder"),
        _family("qwen3", "Qwen JSON", _SPACED, _QWEN, "Qwen-Qwen3-0.6B", "Qwen-QwQ-32B"),
        _family(
            "qwen2.5",
            "Qwen JSON",
            None,
            "<|im_end|> <|im_start|> <tool_call> </tool_call>",
            "Qwen-Qwen2.5-7B-Instruct",
        ),
        _family("granite", "Granite", None, "<|end_of_text|> <|tool_call|>"),
        _family(
            "llama-3",
            "Llama 3",
            None,
            "<|eot_id|> <|eom_id|> <|start_header_id|> <|end_header_id|> <|python_tag|>",
            "meta-llama-Llama-3.1-8B-Instruct",
            "meta-llama-Llama-3.2-3B-Instruct",
        ),
        _family(
            "mistral",
            "Mistral",
            "[THINK]{}[/THINK]",
            f"{_MISTRAL} [THINK] [/THINK]",
            "mistralai-Ministral-3-14B-Reasoning-2512",
            "Mistral-Small-3.2-24B-Instruct-2506",
        ),
        _family(
            "mistral-nemo", "Mistral Nemo", None, _MISTRAL, "mistralai-Mistral-Nemo-Instruct-2407"
        ),
    )
}
each_family = pytest.mark.parametrize("dialect", FAMILIES.values(), ids=FAMILIES)


def parts(deltas):
    """Join a parser's deltas, and return each part of the reply as a pair of its kind and text.

    A tool call's kind is its index and name. Its id is left out, since that is random.
    """
    return [
        ((each.part.index, each.part.name) if isinstance(each.part, Call) else each.part, each.text)
        for each in joined(deltas)
    ]


def parsed(syntax, text, cuts=()):
    """Parse `text`, fed in pieces that end at the offsets `cuts`, and return the reply's parts.

    Markers such as <think> are matched as plain text, not as tokens.
    """
    parser = TextParser(Syntax(**vars(syntax) | {"marker_tokens": {}}))
    edges = [0, *sorted(cuts), len(text)]
    deltas = [delta for a, b in itertools.pairwise(edges) for delta in parser.push(text[a:b])]
    return parts(deltas + parser.close())


def read(tokenizer, syntax, tokens):
    """Parse a reply token by token, and return each of its parts as a pair of its kind and text."""
    parser = OutputParser(tokenizer, syntax)
    return parts([delta for token in tokens for delta in parser.push(token)] + parser.close())
