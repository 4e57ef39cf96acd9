"""Load a model's tokenizer, chat template, end-of-text tokens and sampling defaults."""

from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, processors

from evener.checkpoint.gguf_file import read_header
from evener.checkpoint.hf import read_json
from evener.checkpoint.locate import display_name, locate
from evener.errors import InputError
from gateway.text.chat_template import ChatTemplate
from gateway.text.control_tokens import ControlTokenGuard
from gateway.text.reasoning import THINK
from gateway.text.token_cache import TokenCache
from gateway.text.tokenizer import adds_bos, encode, tokenizer_from_gguf
from gateway.text.tool_listing import ToolListing

# A GGUF names one end-of-text token, and chat models also end a turn with these.
_TURN_ENDS = (
    *("<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end_of_text|>", "<|endoftext|>"),
    *("<|return|>", "<|call|>", "<end_of_turn>", "<turn|>", "<eos>", "[EOS]", "[EOT]", "[e~["),
)

# Each sampling setting that a model may recommend, and its key under `general.sampling` in a GGUF.
_RECOMMENDED = {
    "temperature": "temp",
    "top_p": "top_p",
    "top_k": "top_k",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
    "repeat_last_n": "penalty_last_n",
    "xtc_probability": "xtc_probability",
    "xtc_threshold": "xtc_threshold",
    "mirostat": "mirostat",
}
# These values ask for nothing, even where Evener lacks the sampler.
_OFF = {"top_k": -1, "repeat_last_n": -1, "xtc_probability": 0, "mirostat": 0}


class Codec:
    """All that turns one model's text into tokens and back."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        template: ChatTemplate,
        stop_tokens: Iterable[int | None],
        recommended: Mapping[str, Any],
        suppressed_tokens: Iterable[int] = (),
    ) -> None:
        """`recommended` holds the model's own sampling defaults, by name.

        Any None among `stop_tokens` is ignored. The model must never write `suppressed_tokens`.
        """
        self.tokenizer = tokenizer
        self.template = template
        self.recommended = {
            name: recommended[name]
            for name in _RECOMMENDED
            if recommended.get(name) not in (None, _OFF.get(name))
        }
        self.suppressed_tokens = frozenset(suppressed_tokens)  # the model must never write these
        self.guard = ControlTokenGuard(tokenizer, template.source + THINK.start + THINK.end)
        self.token_cache = TokenCache(self.guard)
        self.tool_listing = ToolListing(template, self.guard)
        turn_ends = template.tool_format.stops if template.tool_format else ()
        ends = (*stop_tokens, *_added_ids(tokenizer, turn_ends))
        self.stop_tokens = frozenset(id for id in ends if id is not None)
        has_think = THINK.start in self.guard.control_tokens.values()
        self.reasoning_format = template.reasoning_format or (THINK if has_think else None)

    def encode_text(self, text: str) -> list[int]:
        """Tokenise a plain prompt, with its control tokens and any BOS that the model wants."""
        return encode(self.tokenizer, text, add_special_tokens=True)


def load_codec(model: str, chat_template: str | None = None) -> Codec:
    """Read a model's codec. `chat_template` is the source of one to use in place of its own."""
    path = locate(model, weights=False)
    if path.is_file():
        return _from_gguf(path, display_name(model), chat_template)
    return _from_folder(path, chat_template)


def _from_gguf(path: Path, name: str, chat_template: str | None) -> Codec:
    """Read a model's codec from its GGUF's metadata. `name` stands for the model in errors.

    `chat_template` is the source of one to use in place of the model's own.
    """
    metadata = read_header(path).metadata
    tokenizer = tokenizer_from_gguf(metadata, name)
    roles = ("bos", "eos", "eot", "eom")
    ids = {role: metadata.get(f"tokenizer.ggml.{role}_token_id") for role in roles}
    texts = {
        f"{role}_token": text
        for role, id in ids.items()
        if id is not None and (text := tokenizer.id_to_token(id))
    }
    if adds_bos(metadata) and "bos_token" in texts:
        bos = {"id": "bos", "ids": [ids["bos"]], "tokens": [texts["bos_token"]]}
        tokenizer.post_processor = processors.TemplateProcessing("bos $A", special_tokens=[bos])
    stops = {ids["eos"], ids["eot"], ids["eom"], *_added_ids(tokenizer, _TURN_ENDS)}
    template = ChatTemplate(chat_template or metadata.get("tokenizer.chat_template"), texts)
    recommended = {
        name: metadata.get(f"general.sampling.{key}") for name, key in _RECOMMENDED.items()
    }
    suppressed = metadata.get("tokenizer.ggml.suppress_tokens", ())
    return Codec(tokenizer, template, stops, recommended, suppressed)


def _from_folder(folder: Path, chat_template: str | None) -> Codec:
    """Read the codec of a model in transformers' layout.

    `chat_template` is the source of one to use in place of the model's own.
    """
    try:
        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    except Exception as error:  # the library raises nothing narrower
        raise InputError(f"Cannot read {folder / 'tokenizer.json'}: {error}.") from None
    tokenizer.no_truncation()
    tokenizer.no_padding()

    def settings(name: str) -> dict[str, Any]:
        return read_json(folder / name) if (folder / name).exists() else {}

    config = settings("tokenizer_config.json")
    texts = {
        key: value["content"] if isinstance(value, dict) else value
        for key in ("bos_token", "eos_token")
        if (value := config.get(key))
    }
    source = config.get("chat_template") or settings("chat_template.json").get("chat_template")
    if (folder / "chat_template.jinja").exists():
        source = (folder / "chat_template.jinja").read_text("utf-8", "replace")
    elif isinstance(source, list):
        source = next((each["template"] for each in source if each["name"] == "default"), None)

    stops = {tokenizer.token_to_id(texts.get("eos_token", ""))}
    for name in ("config.json", "generation_config.json"):
        stated = settings(name).get("eos_token_id")
        stops.update(stated if isinstance(stated, list) else [stated])
    recommended = settings("generation_config.json")
    if recommended.get("do_sample") is False:
        recommended["temperature"] = 0
    recommended["repeat_last_n"] = recommended.get("penalty_last_n")
    template = ChatTemplate(chat_template or source, texts)
    return Codec(tokenizer, template, stops, recommended, recommended.get("suppress_tokens") or ())


def _added_ids(tokenizer: Tokenizer, texts: Collection[str]) -> list[int]:
    """Return the ids of those texts that are added tokens. Any other may be an ordinary word."""
    added = tokenizer.get_added_tokens_decoder()
    return [id for id, token in added.items() if token.content in texts]
