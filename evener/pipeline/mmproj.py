"""Find a model's vision encoder, which llama.cpp keeps in an *mmproj* file, and size it."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from difflib import SequenceMatcher
from pathlib import Path
from typing import Any

from evener.checkpoint.gguf_file import Header, read_header
from evener.checkpoint.hf import read_json
from evener.checkpoint.locate import display_name, is_on_hub, locate
from evener.errors import InputError, NotFoundError
from evener.planning.memory import TILE_TOKENS
from evener.planning.model_shape import EncoderShape
from evener.records import check_range

# What `--mmproj` may say besides a file.
AUTO = "auto"
NONE = "none"
MIN_IMAGE_TOKENS = 16  # of --image-max-tokens
MAX_IMAGE_TOKENS = 16_384
_PREFERRED_FORMATS = ("f16", "q8_0")  # every card computes in these
_FLOAT_BYTES = 4
_TOKENS_KEY = "tokenizer.ggml.tokens"


@dataclass(frozen=True)
class VisionOptions:
    mmproj: str = NONE
    max_tokens: int | None = None  # of one image; None takes the encoder's own limit

    def __post_init__(self) -> None:
        check_range("--image-max-tokens", self.max_tokens, MIN_IMAGE_TOKENS, MAX_IMAGE_TOKENS)

    @property
    def is_turned_off(self) -> bool:
        return self.mmproj == NONE


NO_VISION = VisionOptions()


@dataclass(frozen=True)
class Projector:
    """Evener must know this much of a kind of encoder before libmtmd has loaded it."""

    architectures: tuple[str, ...]  # of the GGUF models that it may belong to
    model_types: tuple[str, ...]  # of the transformers models that hold it
    marker: str  # a token that such a model has
    tokens: range  # that libmtmd gives one grid by default
    patches_per_token: int
    has_tiles: bool = False  # then an image becomes several grids, each of a fixed size
    has_gated_mlp: bool = False
    has_mrope: bool = False
    is_bidirectional: bool = False


# By `clip.projector_type`.
PROJECTORS = {
    "idefics3": Projector(
        architectures=("llama",),
        model_types=("idefics3", "smolvlm"),
        marker="<fake_token_around_image>",
        tokens=range(64, 65),
        patches_per_token=16,
        has_tiles=True,
    ),
    "qwen3vl_merger": Projector(
        architectures=("qwen35", "qwen35moe", "qwen4exp"),
        model_types=("qwen3_5", "qwen3_5_moe", "qwen4_exp"),
        marker="<|vision_start|>",
        tokens=range(8, 4097),
        patches_per_token=4,
        has_mrope=True,
    ),
    "gemma4v": Projector(
        architectures=("gemma4",),
        model_types=("gemma4",),
        marker="<|image>",
        tokens=range(70, 1121),
        patches_per_token=9,
        has_gated_mlp=True,
        is_bidirectional=True,
    ),
}


def find_mmproj(model: str, choice: str, *, weights: bool) -> Path | None:
    """Return the model's mmproj, or the safetensors folder that one can be made from, if any.

    `choice` is `--mmproj`: a file, "auto" or "none". `weights` says whether to download a hub
    model's weights, and not only what describes them.
    """
    if choice == NONE:
        return None
    located = locate(model, weights=weights)
    if choice != AUTO:
        if not (path := Path(choice).expanduser()).is_file():
            raise NotFoundError(f"--mmproj is '{choice}', which is not a file.")
        if located.is_file() and _TOKENS_KEY not in read_header(located).metadata:
            raise InputError(
                f"{located} has no vocabulary, so the tokens that stand for an image are unknown. "
                "If it is a copy in Evener's cache, give the folder or hub id that it came from."
            )
        _TextModel.at(located).check(path)
        return path
    text_model = _TextModel.at(located)
    if not text_model.projectors:
        return None
    for path in _candidates(model, located, weights):
        with contextlib.suppress(InputError):  # a folder may hold other models' encoders
            text_model.check(path)
            return path
    return (
        located
        if located.is_dir() and read_json(located / "config.json").get("vision_config")
        else None
    )


def projector_of(header: Header, path: Path) -> Projector:
    """Return the kind of encoder in an mmproj, or refuse one that Evener cannot run."""
    metadata = header.metadata
    if not metadata.get("clip.has_vision_encoder"):
        raise InputError(f"{path} is not an mmproj: it holds no vision encoder.")
    kind = metadata.get("clip.vision.projector_type") or metadata.get("clip.projector_type")
    if kind not in PROJECTORS:
        raise InputError(
            f"{path} holds a {kind} encoder, and Evener runs only {', '.join(PROJECTORS)}."
        )
    if any(metadata.get("clip.vision.is_deepstack_layers", ())):
        raise InputError(f"{path} has deepstack layers, which Evener's models do not read.")
    return PROJECTORS[kind]


def encoder_shape(model: str, options: VisionOptions, chunk: int | None) -> EncoderShape | None:
    """Return the size of the model's vision encoder, if it has one, without reading any weights.

    `chunk` is the prefill chunk size, if one is set. It caps an image with bidirectional attention.
    """
    if not (path := find_mmproj(model, options.mmproj, weights=False)):
        return None
    tower = _Tower.in_folder(path) if path.is_dir() else _Tower.in_mmproj(path)
    projector = tower.projector
    if projector.has_tiles:  # a token limit makes fewer tiles, and none smaller
        buffer_bytes = tower.buffer_bytes(projector.tokens[-1])
        return EncoderShape(tower.weight_bytes, buffer_bytes, options.max_tokens or 0)
    tokens = options.max_tokens or projector.tokens[-1]
    if projector.is_bidirectional:  # the image must fit in one chunk, and in one prefill graph
        tokens = min(tokens, TILE_TOKENS, max(chunk or TILE_TOKENS, MIN_IMAGE_TOKENS))
    return EncoderShape(
        weight_bytes=tower.weight_bytes,
        buffer_bytes=tower.buffer_bytes(tokens),
        max_tokens=tokens,
        min_chunk=tokens if projector.is_bidirectional else 0,
    )


def _candidates(model: str, model_path: Path, weights: bool) -> Iterator[Path]:
    """Yield the mmproj files beside the model, the likeliest to belong to it first.

    `model_path` is where `model` lies on disk. Without `weights`, a hub file's header is enough.
    """
    if is_on_hub(model):
        if model_path.is_file():
            from evener.checkpoint.hub import fetch_side_file  # slow to import

            yield from filter(None, [fetch_side_file(model, "mmproj", _PREFERRED_FORMATS, weights)])
        return

    def likeness(path: Path) -> tuple[float, list[bool]]:
        """Rank an mmproj by its name's similarity to the model's, and then by its format."""
        words = path.stem.casefold().replace("mmproj", "").replace(".", "-").split("-")
        name = "-".join(word for word in words if word not in (*_PREFERRED_FORMATS, "bf16", "f32"))
        own_name = display_name(model).casefold().replace(".", "-")
        ratio = SequenceMatcher(None, name.strip("-"), own_name).ratio()
        return ratio, [kind in words for kind in _PREFERRED_FORMATS]

    # Publishers put a large quantisation's shards in a folder of their own.
    for folder in [model_path] if model_path.is_dir() else model_path.absolute().parents[:2]:
        sides = sorted(x for x in folder.glob("*.gguf") if "mmproj" in x.name.casefold())
        yield from sorted(sides, key=likeness, reverse=True)


@dataclass(frozen=True)
class _TextModel:
    """An encoder must match this much of a text model."""

    hidden: int
    projectors: tuple[Projector, ...]  # the kinds that it may have been trained with

    @classmethod
    def at(cls, path: Path) -> "_TextModel":
        """Read a text model's width, and the kinds of encoder that suit it."""
        if path.is_dir():
            config = read_json(path / "config.json")
            kind = str(config.get("model_type")).removesuffix("_text")
            suited = (each for each in PROJECTORS.values() if kind in each.model_types)
            return cls((config.get("text_config") or config).get("hidden_size", 0), tuple(suited))
        metadata = read_header(path).metadata
        kind = metadata.get("general.architecture", "")
        tokens = metadata.get(_TOKENS_KEY, ())
        suited = (x for x in PROJECTORS.values() if kind in x.architectures and x.marker in tokens)
        return cls(metadata.get(f"{kind}.embedding_length", 0), tuple(suited))

    def check(self, mmproj: Path) -> None:
        """Refuse an mmproj that was made for another model."""
        header = read_header(mmproj)
        if projector_of(header, mmproj) not in self.projectors:
            raise InputError(f"{mmproj} is the encoder of another family of models.")
        if (width := header.metadata.get("clip.vision.projection_dim")) != self.hidden:
            raise InputError(
                f"{mmproj} is another model's encoder: its embeddings have {width} values, and "
                f"this model's have {self.hidden}."
            )


@dataclass(frozen=True)
class _Tower:
    """A tower holds the sizes of a vision transformer."""

    projector: Projector
    weight_bytes: int
    hidden: int
    feed_forward: int

    @classmethod
    def in_mmproj(cls, path: Path) -> "_Tower":
        header = read_header(path)
        return cls(
            projector_of(header, path),
            weight_bytes=sum(tensor.nbytes for tensor in header.tensors.values()),
            hidden=header.metadata.get("clip.vision.embedding_length", 0),
            feed_forward=header.metadata.get("clip.vision.feed_forward_length", 0),
        )

    @classmethod
    def in_folder(cls, path: Path) -> "_Tower":
        """Read a vision tower's sizes from `config.json`. Missing ones are SigLIP-400M's.

        The weights are estimated at 2 bytes each. A layer counts four attention matrices and three
        MLP matrices, the third of which stands for the projector.
        """
        config: Mapping[str, Any] = read_json(path / "config.json")["vision_config"]
        hidden = config.get("hidden_size", 1152)
        feed_forward = config.get("intermediate_size", 4304)
        layers = config.get("depth") or config.get("num_hidden_layers", 27)
        (projector,) = _TextModel.at(path).projectors
        weight_bytes = 2 * layers * hidden * (4 * hidden + 3 * feed_forward)
        return cls(projector, weight_bytes, hidden, feed_forward)

    def buffer_bytes(self, tokens: int) -> int:
        """Return a bound on libmtmd's compute buffer for `tokens` image tokens.

        It assumes flash attention. At the published models' widths, libmtmd's own count for the CPU
        is 2 to 14% less for each patch.
        """
        mlp_tensors = 3 if self.projector.has_gated_mlp else 1
        values_per_patch = mlp_tensors * self.feed_forward + 4 * self.hidden
        return tokens * self.projector.patches_per_token * values_per_patch * _FLOAT_BYTES
