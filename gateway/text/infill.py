"""Build the fill-in-the-middle prompt that asks a code model for the text between two others."""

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
    """Return the tokens of a fill-in-the-middle prompt.

    It starts with as many of the last of `infill.files` as leave `reply_tokens` of `context` free.
    """

    def plain(text: str) -> list[int]:
        """Tokenise a client's text, in which the likes of `<|im_end|>` stay plain text."""
        refuse_far_too_long(codec.tokenizer, text, context)
        return codec.guard.encode(codec.guard.hide(text))

    found = (tokens for names in _MARKERS if len(tokens := _tokens(codec, names)) == len(names))
    if (markers := next(found, None)) is None:
        raise InputError("This model has no fill-in-the-middle tokens, so it takes no suffix.")
    prefix, suffix, middle = markers
    start = codec.encode_text("")
    separator = _tokens(codec, _FILE)
    end = [prefix, *plain(infill.prefix), suffix, *plain(infill.suffix), middle]
    # Models were trained with names for the repository and the file, and clients send neither.
    if infill.files and separator:
        start += [*_tokens(codec, _REPOSITORY), *plain("project\n")]
        end = [*separator, *plain("file\n"), *end]

    free_tokens = context - reply_tokens - len(start) - len(end)
    files: list[list[int]] = []
    for name, text in reversed(infill.files):
        file = separator + plain(f"{name}\n{text}") if separator else plain(f"{text}\n\n")
        free_tokens -= len(file)
        if free_tokens < 0:
            break
        files.append(file)
    return [*start, *(token for file in reversed(files) for token in file), *end]


def infill_stop_tokens(codec: Codec) -> frozenset[int]:
    """Return the usual stop tokens, with those that pad the middle or begin another file."""
    return codec.stop_tokens.union(_tokens(codec, _REPOSITORY + _FILE + _PADDING))


def _tokens(codec: Codec, names: Sequence[str]) -> list[int]:
    """Return the ids of those of the named tokens that the vocabulary has."""
    return [token for name in names if (token := codec.tokenizer.token_to_id(name)) is not None]
