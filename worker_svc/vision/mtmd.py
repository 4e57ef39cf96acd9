"""Call libmtmd, which resizes an image, frames it with text and encodes it."""

import contextlib
import ctypes
import hashlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import llama_cpp
import numpy as np
from llama_cpp import mtmd_cpp as mtmd

from evener import ggml
from evener.checkpoint.gguf_file import Header, read_header
from evener.errors import InputError, NoRoomError
from evener.pipeline.images import Embeddings, ImageLayout, ImagePart
from evener.pipeline.mmproj import projector_of
from worker_svc.vision.pixels import Pixels

# libmtmd wants a llama.cpp model's vocabulary, only to tokenise the text around an image. It gets
# one of single bytes and the few tokens that it looks up whole, so that the text can be read back
# for the model's own tokenizer.
_WHOLE_TOKENS = (b"\n\n", b"<fake_token_around_image>", b"<global-img>")
_PIECES = (*(bytes([byte]) for byte in range(256)), *_WHOLE_TOKENS)


@llama_cpp.llama_log_callback  # type: ignore[untyped-decorator]
def _forward_errors(level: int, text: bytes, user_data: int) -> None:
    """Log errors alone. Warnings are about the stand-in vocabulary or llama-server's flags."""
    if level == ggml.LOG_LEVEL_ERROR:
        ggml.forward_log(level, text, user_data)


class Encoder:
    def __init__(self, mmproj: Path, max_tokens: int, threads: int, card: int | None) -> None:
        """Load an mmproj on `card`, which is a ggml device handle, or on the CPU if that is None.

        `max_tokens` limits an image's tokens. For an encoder that cuts images into tiles, 0 means
        no limit.
        """
        header = read_header(mmproj)
        self._projector = projector_of(header, mmproj)
        self._width: int = header.metadata["clip.vision.projection_dim"]
        self._max_tokens = max_tokens
        self._digest = _digest(header, max_tokens)
        llama_cpp.llama_log_set(_forward_errors, ctypes.c_void_p())
        mtmd.mtmd_log_set(_forward_errors, ctypes.c_void_p())

        params = mtmd.mtmd_context_params_default()
        params.use_gpu = card is not None
        params.device = card
        params.n_threads = threads
        params.print_timings = False
        params.image_max_tokens = max_tokens
        if max_tokens < self._projector.tokens.start and not self._projector.has_tiles:
            params.image_min_tokens = max_tokens
        vocabulary = _load_vocabulary(self._projector.has_mrope)
        context = mtmd.mtmd_init_from_file(bytes(mmproj), vocabulary, params)
        if not context:
            raise NoRoomError(ggml.with_logged_errors(f"libmtmd cannot load {mmproj}."))
        self._context = context

    def lay_out(self, pixels: Pixels) -> ImageLayout:
        """Return the token grids that an image becomes and the text around them, unencoded.

        Each part is some text and then a grid, and the last has only the closing text. The layout's
        digest covers the pixels and the encoder, and so identifies the embeddings.
        """
        parts = []
        text = ""
        with self._chunks(pixels, reads_pixels=False) as chunks:
            for chunk in chunks:
                if _is_text(chunk):
                    text = _text(chunk)
                else:
                    lines, columns = self._grid(chunk)
                    is_non_causal = mtmd.mtmd_decode_use_non_causal(self._context, chunk)
                    parts.append(ImagePart(text, lines, columns, is_non_causal))
                    text = ""
        digest = hashlib.sha256(self._digest + repr(pixels.shape).encode())
        digest.update(pixels.data)
        return ImageLayout(digest.digest(), (*parts, ImagePart(text)))

    def encode(self, pixels: Pixels) -> Embeddings:
        """Return the embeddings of all the image's grids, in order."""
        with self._chunks(pixels, reads_pixels=True) as chunks:
            return np.concatenate([self._encode(chunk) for chunk in chunks if not _is_text(chunk)])

    def _encode(self, chunk: Any) -> Embeddings:
        """Encode one of libmtmd's image chunks, and return its embeddings as [tokens, width]."""
        if mtmd.mtmd_encode_chunk(self._context, chunk):
            raise NoRoomError(
                ggml.with_logged_errors("The vision encoder failed. Lower --image-max-tokens.")
            )
        shape = mtmd.mtmd_input_chunk_get_n_tokens(chunk), self._width
        output: Any = mtmd.mtmd_get_output_embd(self._context)
        embeddings: Embeddings = np.ctypeslib.as_array(output, shape).copy()
        if not np.isfinite(embeddings).all():
            raise NoRoomError(
                "The vision encoder's values became NaN or infinite. Give --mmproj one in BF16."
            )
        return embeddings

    def _grid(self, chunk: Any) -> tuple[int, int]:
        """Return the chunk's lines and columns. Without M-RoPE, it is all one line."""
        count = mtmd.mtmd_input_chunk_get_n_tokens(chunk)
        if count > self._max_tokens and not self._projector.has_tiles:
            raise InputError(
                f"An image is so narrow that it takes {count} tokens, and the limit is "
                f"{self._max_tokens}. Crop it, or raise --image-max-tokens."
            )
        if not self._projector.has_mrope:
            return 1, count
        tokens: Any = mtmd.mtmd_input_chunk_get_tokens_image(chunk)
        last = mtmd.mtmd_image_tokens_get_decoder_pos(tokens, 0, count - 1)
        return last.y + 1, last.x + 1

    @contextlib.contextmanager
    def _chunks(self, pixels: Pixels, reads_pixels: bool) -> Iterator[list[Any]]:
        """Split an image into libmtmd's chunks: runs of framing text, and grids of image tokens.

        The chunks are freed when the block ends. Without `reads_pixels`, libmtmd gets only the
        image's size, so they can be measured but not encoded.
        """
        height, width, _ = pixels.shape
        data: Any = pixels.ctypes.data_as(ctypes.POINTER(ctypes.c_uint8)) if reads_pixels else None
        marker = mtmd.mtmd_default_marker()
        text = mtmd.mtmd_input_text(marker, len(marker), add_special=False, parse_special=True)
        with contextlib.ExitStack() as stack:
            bitmap: Any = mtmd.mtmd_bitmap_init(width, height, data)
            stack.callback(mtmd.mtmd_bitmap_free, bitmap)
            chunks: Any = mtmd.mtmd_input_chunks_init()
            stack.callback(mtmd.mtmd_input_chunks_free, chunks)
            bitmaps = (ctypes.c_void_p * 1)(bitmap)
            if mtmd.mtmd_tokenize(self._context, chunks, ctypes.pointer(text), bitmaps, 1):
                raise InputError(ggml.with_logged_errors("The encoder cannot resize an image."))
            count = mtmd.mtmd_input_chunks_size(chunks)
            yield [mtmd.mtmd_input_chunks_get(chunks, index) for index in range(count)]


def _is_text(chunk: Any) -> bool:
    return bool(mtmd.mtmd_input_chunk_get_type(chunk) == mtmd.MTMD_INPUT_CHUNK_TYPE_TEXT)


def _text(chunk: Any) -> str:
    """Return the text of a libmtmd text chunk, whose tokens index our stand-in vocabulary."""
    count = ctypes.c_size_t()
    tokens: Any = mtmd.mtmd_input_chunk_get_tokens_text(chunk, ctypes.pointer(count))
    return b"".join(_PIECES[token] for token in tokens[: count.value]).decode()


def _digest(header: Header, max_tokens: int) -> bytes:
    """Digest all that decides an image's embeddings, and nothing that names the file."""
    settings = sorted(item for item in header.metadata.items() if item[0].startswith("clip."))
    digest = hashlib.sha256(repr((settings, max_tokens)).encode())
    for tensor in header.tensors.values():
        digest.update(tensor.file.read(tensor.offset, tensor.nbytes).data)
    return digest.digest()


def _load_vocabulary(has_mrope: bool) -> Any:
    """Return a stand-in llama.cpp model with no weights and a byte-level vocabulary, for libmtmd.

    libmtmd needs one to tokenise the text around an image. It also infers M-RoPE from the model's
    architecture, which `has_mrope` therefore chooses.
    """
    params = llama_cpp.llama_model_default_params()
    params.vocab_only = True
    with tempfile.NamedTemporaryFile(suffix=".gguf") as file:
        writer = gguf.GGUFWriter(file.name, "qwen3vl" if has_mrope else "llama")
        writer.add_tokenizer_model("llama")
        writer.add_token_list([*(b"<0x%02X>" % byte for byte in range(256)), *_WHOLE_TOKENS])
        kinds = [gguf.TokenType.BYTE] * 256 + [gguf.TokenType.USER_DEFINED] * len(_WHOLE_TOKENS)
        writer.add_token_types(kinds)
        writer.add_add_space_prefix(False)
        with contextlib.closing(writer):
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
        return llama_cpp.llama_model_load_from_file(file.name.encode(), params)
