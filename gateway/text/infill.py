"""Fill-in-the-middle: the prompt that asks a code model for the text between two others."""

from collections.abc import Sequence
from dataclasses import dataclass

from evener.errors import InputError
from gateway.text.codec import Codec
from gateway.text.tokenizer import refuse_far_too_long

# The tokens that open the prefix, the suffix and the middle, in each vocabulary that has them.
_MARKERS = (
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # Granite, StarCoder
    ("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),  # GLM
    ("<\uff5cfim▁begin\uff5c>", "<\uff5cfim▁hole\uff5c>", "<\uff5cfim▁end\uff5c>"),  # DeepSeek
    ("▁<PRE>", "▁<SUF>", "▁<MID>"),  # Code Llama
)
_REPOSITORY = ("<|repo_name|>", "<reponame>")
_FILE = ("<|file_sep|>",)
_PADDING = ("<|fim_pad|>", "<fim_pad>")


@dataclass(frozen=True)
class Infill:
    prefix: str
    suffix: str
    files: Sequence[tuple[str, str]] = ()  # names and texts, the least relevant first


def infill_prompt(codec: Codec, infill: Infill, context: int, reply_tokens: int) -> list[int]:
    """The first files are left out as far as is needed to leave `reply_tokens` free."""

    def plain(text: str) -> list[int]:
        refuse_far_too_long(codec.tokenizer, text, context)
        return codec.guard.encode(codec.guard.hide(text))

    found = (tokens for names in _MARKERS if len(tokens := _tokens(codec, names)) == len(names))
    if (markers := next(found, None)) is None:
        raise InputError("This model has no fill-in-the-middle tokens, so it takes no suffix.")
    prefix, suffix, middle = markers
    start, separator = codec.encode_text(""), _tokens(codec, _FILE)
    end = [prefix, *plain(infill.prefix), suffix, *plain(infill.suffix), middle]
    # Models were trained with names for the repository and the file, and clients send neither.
    if infill.files and separator:
        start += [*_tokens(codec, _REPOSITORY), *plain("project\n")]
        end = [*separator, *plain("file\n"), *end]

    room, files = context - reply_tokens - len(start) - len(end), list[list[int]]()
    for name, text in reversed(infill.files):
        file = separator + plain(f"{name}\n{text}") if separator else plain(f"{text}\n\n")
        if (room := room - len(file)) < 0:
            break
        files.append(file)
    return [*start, *(token for file in reversed(files) for token in file), *end]


def infill_stop_tokens(codec: Codec) -> frozenset[int]:
    """The middle also ends where the model pads it, or goes on to another file."""
    return codec.stop_tokens.union(_tokens(codec, _REPOSITORY + _FILE + _PADDING))


def _tokens(codec: Codec, names: Sequence[str]) -> list[int]:
    return [token for name in names if (token := codec.tokenizer.token_to_id(name)) is not None]
