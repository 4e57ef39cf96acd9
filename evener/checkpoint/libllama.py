"""Tokenise plain text with libllama, which knows the pre-tokenizer of every GGUF."""

import contextlib
import ctypes
import re
import tempfile
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gguf
import llama_cpp

from evener.errors import InputError

# libllama's regular expressions recurse for each character of a match, so a long enough one would
# overflow the stack and end the process. Longer text is cut between two words, if it has any.
MAX_PART_CHARACTERS = 4096
_PART = re.compile(
    rf".{{1,{MAX_PART_CHARACTERS}}}(?:\Z|(?<=\w)(?= \w))|.{{{MAX_PART_CHARACTERS}}}", re.DOTALL
)
_SILENCE = llama_cpp.llama_log_callback(lambda level, text, data: None)


class LibllamaEncoder:
    """This thread-safe encoder knows no added tokens, so text that spells one stays text."""

    def __init__(self, metadata: Mapping[str, Any], name: str) -> None:
        """Load the vocabulary in a GGUF's `metadata` into libllama. `name` is for errors."""
        llama_cpp.llama_log_set(_SILENCE, ctypes.c_void_p())
        options = llama_cpp.llama_model_default_params()
        options.vocab_only = True
        with tempfile.TemporaryDirectory(prefix="evener-vocabulary-") as folder:
            path = _write_vocabulary(Path(folder) / "vocabulary.gguf", metadata)
            model = llama_cpp.llama_model_load_from_file(bytes(path), options)
        if not model:
            raise InputError(
                f"{name} needs the pre-tokenizer '{metadata['tokenizer.ggml.pre']}', and neither "
                "Evener nor its llama.cpp can tokenise with that. Serve the model's safetensors."
            )
        self._vocabulary = llama_cpp.llama_model_get_vocab(model)
        weakref.finalize(self, llama_cpp.llama_model_free, model)

    def encode(self, text: str) -> list[int]:
        """Return the text's token ids. Long text goes in parts, to spare libllama's stack."""
        return [id for part in _PART.findall(text) for id in self._encode_part(part.encode())]

    def _encode_part(self, text: bytes) -> list[int]:
        ids = (llama_cpp.llama_token * (3 * len(text)))()  # normalising may triple the bytes
        # The two flags are add_special and parse_special.
        count = llama_cpp.llama_tokenize(
            self._vocabulary, text, len(text), ids, len(ids), False, False
        )
        return list(ids[:count])


def _write_vocabulary(path: Path, metadata: Mapping[str, Any]) -> Path:
    """Write a GGUF at `path` with only the BPE tokenizer in `metadata`, and return `path`."""
    with contextlib.closing(gguf.GGUFWriter(path, "llama")) as writer:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(metadata["tokenizer.ggml.pre"])
        writer.add_token_list(metadata["tokenizer.ggml.tokens"])
        writer.add_token_merges(metadata.get("tokenizer.ggml.merges", ()))
        for key, value in metadata.items():
            if key.startswith("tokenizer.ggml.normalizer.") and isinstance(value, bool):
                writer.add_bool(key, value)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
    return path
