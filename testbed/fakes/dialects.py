"""These weightless models each speak one format of tool calls, over a vocabulary of bytes.

Their templates are short stand-ins that keep the habits of the real ones.
"""

import json
from dataclasses import dataclass
from pathlib import Path

import pytest
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

END = 0
_SPECIAL = ("<|end|>", "<|role|>", "<|tool_call|>")
_TAGS = ("<think>", "</think>", "<tool_call>", "</tool_call>", "<result>", "</result>")
VOCABULARY = 288  # padded past the tokenizer's, as real models' are

# It leaves earlier calls out.
_GRANITE = """
{%- if tools %}<|role|>tools
Call with <|tool_call|>. {{ tools | tojson }}<|end|>{% endif %}
{%- for m in messages %}<|role|>{{ m.role }}
{{ m.content }}<|end|>{% endfor %}
{%- if add_generation_prompt %}{{ '<|role|>assistant\\n' }}{% endif %}
"""
_QWEN = """
{%- set turn = namespace(start=0) %}
{%- for m in messages %}{% if m.role == 'user' %}{% set turn.start = loop.index %}{% endif %}
{%- endfor %}
{%- if tools %}<|role|>tools
{{ tools | tojson }}<|end|>{% endif %}
{%- for m in messages %}
  {%- if m.role == 'system' and not loop.first %}@LATE@{% endif %}
  {{- '<|role|>' + m.role + '\\n' }}
  {%- if m.reasoning_content and loop.index > turn.start %}
    {{- '<think>\\n' + m.reasoning_content + '\\n</think>\\n\\n' }}
  {%- endif %}
  {{- '<result>' + m.content + '</result>' if m.role == 'tool' else m.content }}
  {%- for call in m.tool_calls %}
    {{- '\\n' if m.content or not loop.first }}
    {{- '<tool_call>\\n' }}@CALL@{{ '\\n</tool_call>' }}
  {%- endfor %}<|end|>
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|role|>assistant\\n' }}
  {%- if enable_thinking is false %}{{ '<think>\\n\\n</think>\\n\\n' }}{% else %}@OPEN@{% endif %}
{%- endif %}
"""
_JSON_CALL = """{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments
    | tojson }}}"""
_XML_CALL = """{{ '<function=' + call.function.name + '>\\n' }}
{%- for key, value in call.function.arguments.items() %}
  {{- '<parameter=' + key + '>\\n' + (value if value is string else value | tojson) }}
  {{- '\\n</parameter>\\n' }}
{%- endfor %}</function>"""
_EFFORT = """
{%- if reasoning_effort is defined %}
  {%- if reasoning_effort not in ('low', 'medium', 'xhigh') %}{{ raise_exception('No such.') }}
  {%- endif %}<|role|>effort {{ reasoning_effort }}<|end|>
{%- endif %}"""


@dataclass(frozen=True)
class Dialect:
    name: str
    template: str
    thinks: str | None  # what the model itself writes to open its reasoning

    def tokenizer(self):
        """Return a byte-level tokenizer, with a token for each tag if the model reasons."""
        alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
        vocabulary = {token: id for id, token in enumerate([*_SPECIAL, *alphabet])}
        tokenizer = Tokenizer(models.BPE(vocabulary, []))
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        tokenizer.add_special_tokens(list(_SPECIAL))
        if self.thinks is not None:
            tokenizer.add_tokens([AddedToken(tag, normalized=False) for tag in _TAGS])
        return tokenizer

    def write(self, folder: Path, **generation_config):
        """Write a Hugging Face model without weights into `folder`, and return its path."""
        config = {
            "model_type": "llama",
            "vocab_size": VOCABULARY,
            "hidden_size": 64,
            "intermediate_size": 96,
            "num_hidden_layers": 2,
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
            "max_position_embeddings": 2**20,
            "rms_norm_eps": 1e-5,
            "rope_theta": 1e4,
            "eos_token_id": END,
        }
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "config.json").write_text(json.dumps(config))
        (folder / "generation_config.json").write_text(json.dumps(generation_config))
        (folder / "chat_template.jinja").write_text(self.template)
        self.tokenizer().save(str(folder / "tokenizer.json"))
        return str(folder)

    def reply(self, text="", calls=(), reasoning=""):
        """Return the raw text that this model would generate for such a reply.

        `calls` are pairs of a tool's name and its arguments.
        """
        objects = [{"name": name, "arguments": arguments} for name, arguments in calls]
        if self.name == "granite":
            name_last = [dict(reversed(each.items())) for each in objects]
            return text + ("<tool_call>" + _json(name_last) if calls else "")
        write = _xml if self.name == "qwen-xml" else _json
        parts = [text] if text else []
        parts += [f"<tool_call>\n{write(each)}\n</tool_call>" for each in objects]
        is_open = reasoning or not self.thinks
        return (f"{self.thinks}{reasoning}\n</think>\n\n" if is_open else "") + "\n".join(parts)


def _json(value):
    return json.dumps(value, ensure_ascii=False)


def _xml(call):
    """Write a tool call, a dict of its name and arguments, in Qwen's XML format."""
    parameters = "".join(
        f"<parameter={key}>\n{value if isinstance(value, str) else _json(value)}\n</parameter>\n"
        for key, value in call["arguments"].items()
    )
    return f"<function={call['name']}>\n{parameters}</function>"


def _qwen(call, late="", opens=""):
    """Return a Qwen-like chat template, with three pieces of Jinja filled in.

    `call` writes a tool call, `late` runs at a system message that is not the first message, and
    `opens` ends the generation prompt unless thinking is off.
    """
    return _QWEN.replace("@CALL@", call).replace("@LATE@", late).replace("@OPEN@", opens)


GRANITE = Dialect("granite", _GRANITE, None)
QWEN_JSON = Dialect("qwen-json", _qwen(_JSON_CALL), "<think>\n")
QWEN_XML = Dialect(
    "qwen-xml",
    _EFFORT + _qwen(_XML_CALL, "{{ raise_exception('System first.') }}", "{{ '<think>\\n' }}"),
    "",
)
DIALECTS = {dialect.name: dialect for dialect in (GRANITE, QWEN_JSON, QWEN_XML)}
every_dialect = pytest.mark.parametrize("dialect", DIALECTS, indirect=True)
reasoning_dialects = pytest.mark.parametrize("dialect", ["qwen-json", "qwen-xml"], indirect=True)

WEATHER = {
    "type": "object",
    "properties": {"city": {"type": "string"}, "days": {"type": "integer", "maximum": 9}},
    "required": ["city"],
    "additionalProperties": False,
}
CALLS = [("weather", {"city": 'Zürich "{😀', "days": 2}), ("weather", {"city": "7"})]
