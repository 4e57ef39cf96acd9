"""Find the rates and fixed costs that explain a device's timings of a few layers."""

import dataclasses
import math
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from evener.checkpoint import open_checkpoint
from evener.checkpoint.formats import Quantize
from evener.errors import NoRoomError
from evener.models import config_for
from evener.models.config import Config
from evener.pipeline.stage_spec import check_formats
from evener.planning.fused_work import launch_share
from evener.planning.inventory import Inventory
from evener.planning.memory import KV_BYTES_PER_ELEMENT, KvFormat
from evener.planning.misses import expert_output_bytes
from evener.planning.model_shape import LayerShape, ModelShape
from evener.planning.ram import budget_bytes
from evener.planning.work import attended_keys, kv_read_bytes, plain_layers, touched_experts
from worker_svc.backends.interface import OutOfMemoryError
from worker_svc.hardware.devices import Cpu, DeviceChoice, Gpu, Hardware, open_hardware, with_device
from worker_svc.hardware.host import available_ram_bytes, usable_cores
from worker_svc.probe.disk import cache_disk_gbps, disk_gbps
from worker_svc.probe.link import link_gbps, link_timer
from worker_svc.probe.random_model import write_random_model
from worker_svc.probe.sample import Sample, Timer

# Random models. The dense ones are nearly all MLP, and larger than the device's cache.
_SIZES = {"head_dim": 128, "vocabulary": 256, "trained_context": 256}
_THIN = config_for("llama", layers=10, hidden=256, feed_forward=256, heads=2, **_SIZES)
_DENSE = _THIN.model_copy(update={"hidden": 1024, "feed_forward": 4096})
_LARGE_DENSE = _THIN.model_copy(update={"hidden": 4096, "feed_forward": 6144})
_MOE_SIZES = _SIZES | {"layers": 4, "experts": 32, "top_k": 8}
_MOE = config_for("qwen3moe", hidden=1024, heads=8, kv_heads=2, expert_width=512, **_MOE_SIZES)
_LARGE_MOE = config_for(
    "qwen3moe", hidden=2048, heads=32, kv_heads=4, expert_width=1024, **_MOE_SIZES
)
_GBPS_FOR_LARGE = 100  # a device that is faster on the small models is barely occupied by them

_FEW_TOKENS = 16
_CHUNK_MS = 1000  # the timed chunk is sized to take about this long
# The least and the most tokens of the chunk. Below 128 the CPU uses other kernels.
_CPU_CHUNKS = 128, 512
_CARD_CHUNKS = 64, 2048
_MAX_EXPERT_BYTES = 2**32  # more would take too long to load
_DEPTHS = 512, 8192
# A plain layer launches up to this many times the kernels of a dense one.
_MAX_KERNELS = 3
# A difference of two timings is taken as at least this share of the longer, against noise.
_MIN_DIFFERENCE = 0.05
# Attention's rates come from small differences, and a long context multiplies them. A rate that is
# over this many times lower than the weights' is put down to a stall.
_MAX_ATTENTION_SLOWDOWN = 8
# No lower rate is reported, however a timing was stalled.
_MIN_GBPS = 0.02
_MIN_HOST_GBPS = 0.1
_MIN_GFLOPS = 0.2


@dataclass(frozen=True)
class Speeds:
    """These measured figures go into an inventory's device, and two of them into its host."""

    prompt_gflops: float
    decode_gbps: float
    h2d_gbps: float | None = None
    host_gbps: float | None = None  # the host's memory_gbps: its CPU's rate on a card's misses
    attention_gflops: float | None = None
    kv_gbps: float | None = None
    step_ms: float | None = None
    layer_ms: float | None = None
    break_ms: float | None = None
    prefill_layer_ms: float | None = None
    disk_gbps: float | None = None  # the host's


@dataclass(frozen=True)
class ServedModel:
    """A `DescribeRequest` names the model to time the device on, with these fields."""

    model: str
    quantize: Quantize
    kv: KvFormat

    def __post_init__(self) -> None:
        check_formats(self.quantize, self.kv)


class _Dense(NamedTuple):
    """A device decodes dense Q4_K layers at this rate, and with these fixed costs."""

    gbps: float
    step_ms: float
    layer_ms: float


def measured_inventory(choice: DeviceChoice, threads: int | None = None) -> Inventory:
    """Open a device, time it on random models and the cache's disk too, and describe the host."""
    hardware = open_hardware(choice, threads or usable_cores())
    speeds = measure(hardware)
    with suppress(OSError):  # a cache that cannot be written leaves the disk unknown
        speeds = dataclasses.replace(speeds, disk_gbps=_rounded(cache_disk_gbps()))
    return with_speeds(hardware.inventory(), speeds)


def with_speeds(inventory: Inventory, speeds: Speeds) -> Inventory:
    """Return a worker's inventory with the measured figures in its one device and its host."""
    figures = dataclasses.asdict(speeds)
    of_host = {"memory_gbps": figures.pop("host_gbps"), "disk_gbps": figures.pop("disk_gbps")}
    device = dataclasses.replace(inventory.devices[0], **figures)
    return with_device(inventory, device, **{name: x for name, x in of_host.items() if x})


def measure(hardware: Hardware, served: ServedModel | None = None) -> Speeds:
    """Time the device on the model's own layers, or on random ones if there is none or no room."""
    dense = _dense_speeds(hardware)
    figures = None
    checkpoint = open_checkpoint(served.model, served.quantize) if served else None
    if served and checkpoint:
        # The CPU's kernels depend on the tokens that an expert gets, and its RAM is plentiful.
        ram_bytes = budget_bytes(available_ram_bytes(), hardware.ram_gib)
        room_bytes = min(ram_bytes // 4, _MAX_EXPERT_BYTES) if isinstance(hardware, Cpu) else 0
        sample = Sample.of(checkpoint, room_bytes)
        with suppress(NoRoomError, OutOfMemoryError):
            figures = _sample_speeds(hardware, sample, served.kv, dense)
    if not figures:
        with _random(_LARGE_MOE if dense.gbps > _GBPS_FOR_LARGE else _MOE) as sample:
            figures = _sample_speeds(hardware, sample, "f16", dense)
    if checkpoint:
        files = {tensor.file for tensor in checkpoint.tensors.values()}
        figures["disk_gbps"] = disk_gbps(max(files, key=lambda file: file.nbytes))
    return Speeds(**{name: _rounded(value) for name, value in figures.items()})


def _rounded(figure: float) -> float:
    return float(f"{figure:.2g}")


@contextmanager
def _random(config: Config) -> Iterator[Sample]:
    """Yield a sample of a random model to time, whose file lasts as long as the context."""
    with tempfile.TemporaryDirectory(prefix="evener-probe-") as folder:
        path = write_random_model(Path(folder) / "probe.gguf", config, {"": "Q4_K"}, alike=True)
        yield Sample.of(open_checkpoint(str(path), "none"))


def _dense_speeds(hardware: Hardware) -> _Dense:
    """Return the GB/s at which decode reads dense weights, and a step's and a layer's fixed ms.

    Random layers of next to no weights give the fixed costs, and wide ones give the rate.
    """

    def decode_ms(sample: Sample, count: int) -> float:
        with dataclasses.replace(sample, layers=sample.layers[-count:]).loaded(hardware) as timer:
            return timer.decode().ms

    count = _THIN.layers - 1  # without the first, which looks the embedding up
    with _random(_THIN) as thin:
        one_ms = decode_ms(thin, 1)
        thin_ms = decode_ms(thin, count)
    for config in (_DENSE, _LARGE_DENSE):
        with _random(config) as wide:
            wide = dataclasses.replace(wide, layers=thin.layers)
            more_bytes = count * (wide.shapes[0].dense_bytes - thin.shapes[0].dense_bytes)
            gbps = _rate(more_bytes, decode_ms(wide, count), thin_ms)
        if gbps < _GBPS_FOR_LARGE:
            break
    layer_ms = max(0, thin_ms - one_ms) / (count - 1)
    return _Dense(gbps, max(0, one_ms - layer_ms), layer_ms)


def _sample_speeds(
    hardware: Hardware, sample: Sample, kv: KvFormat, dense: _Dense
) -> dict[str, float]:
    """Time a few layers' decode, prefill and misses, and return fields of `Speeds`.

    `dense` holds the device's figures on plain dense layers.
    """
    shape = sample.checkpoint.shape
    layers = sample.shapes
    # At this depth, attention outweighs a layer's other arithmetic.
    depth = int(np.clip(layers[-1].flops_per_token / shape.query_width / 2, *_DEPTHS))
    is_card = isinstance(hardware, Gpu) and not hardware.device.is_host
    chunks = _CARD_CHUNKS if is_card else _CPU_CHUNKS
    min_chunk, max_chunk = chunks
    with sample.loaded(hardware, kv, context=depth + max_chunk, chunk=max_chunk) as timer:
        other_bytes = 0.0
        if isinstance(hardware, Cpu):
            timer.page_in(min_chunk)
            other_bytes = _read_bytes(shape, shape.layers[: sample.layers.start], 1)
        shallow_ms = timer.decode(0, other_bytes).ms
        deep_ms = timer.decode(depth, other_bytes).ms
        gbps, layer_ms = _fit_decode(hardware, sample, dense, shallow_ms)
        kv_bytes = sum(kv_read_bytes(shape, x, depth, KV_BYTES_PER_ELEMENT[kv]) for x in layers)
        kv_gbps = _rate(kv_bytes, deep_ms, shallow_ms)
        figures = {
            "decode_gbps": gbps,
            "kv_gbps": max(kv_gbps, gbps / _MAX_ATTENTION_SLOWDOWN, _MIN_GBPS),
            "step_ms": dense.step_ms,
            "layer_ms": layer_ms,
            **_prefill_speeds(timer, shape, layers[: sample.period], gbps, depth, chunks),
        }
    if isinstance(hardware, Gpu):
        # The link comes after the kernels, since an idle card drops it to the slowest generation.
        figures["h2d_gbps"] = h2d_gbps = link_gbps(link_timer(hardware))
        if any(layer.experts for layer in layers):
            figures |= _miss_speeds(hardware, sample, kv, gbps, h2d_gbps, shallow_ms)
    return figures


def _fit_decode(
    hardware: Hardware, sample: Sample, dense: _Dense, decode_ms: float
) -> tuple[float, float]:
    """Return the GB/s and the fixed milliseconds of a layer that explain the sample's decode.

    What the dense rate leaves unexplained is fixed cost, up to a limit. The rest is put down to
    formats that are slower to unpack.
    """
    shape = sample.checkpoint.shape
    layers = sample.shapes
    read_bytes = _read_bytes(shape, layers, 1) + sum(layer.state_bytes for layer in layers)
    paths = hardware.device.features if isinstance(hardware, Gpu) else ()
    # The sample launches as many kernels as this many plain layers would.
    plain = launch_share(shape, paths) * sum(plain_layers(shape, layer) for layer in layers)
    unexplained_ms = decode_ms - dense.step_ms - read_bytes / dense.gbps / 1e6
    layer_ms = min(max(0, unexplained_ms / plain), _MAX_KERNELS * dense.layer_ms)
    gbps = _rate(read_bytes, decode_ms, dense.step_ms + plain * layer_ms)
    return max(_MIN_GBPS, gbps), layer_ms


def _miss_speeds(
    card: Gpu, sample: Sample, kv: KvFormat, gbps: float, h2d_gbps: float, cached_ms: float
) -> dict[str, float]:
    """Time a decode with half the experts cached, and return what misses cost, as `Speeds` fields.

    Those are `break_ms`, a layer's fixed cost of stopping for the host, and `host_gbps`, the CPU's
    rate on missed experts. `cached_ms` is the same step's time with all experts cached, `gbps` the
    card's rate of reading weights in it, and `h2d_gbps` the link's upload rate.
    """
    with sample.loaded(card, kv, cached_share=0.5) as timer:
        timing = timer.decode()
    layers = sample.shapes
    shape = sample.checkpoint.shape
    moe_layers = sum(layer.experts > 0 for layer in layers)
    layer_misses = timing.miss_rate * shape.top_k
    missed_bytes = layer_misses * sum(layer.expert_bytes for layer in layers)
    outputs_ms = moe_layers * layer_misses * expert_output_bytes(shape) / h2d_gbps / 1e6
    card_ms = cached_ms - missed_bytes / gbps / 1e6
    breaks_ms = max(0, timing.ms - timing.cpu_experts_ms - outputs_ms - card_ms)
    figures = {"break_ms": breaks_ms / moe_layers}
    if timing.cpu_experts_ms:
        figures["host_gbps"] = max(_MIN_HOST_GBPS, _rate(missed_bytes, timing.cpu_experts_ms, 0))
    return figures


def _prefill_speeds(
    timer: Timer,
    shape: ModelShape,
    layers: Sequence[LayerShape],
    gbps: float,
    depth: int,
    chunks: tuple[int, int],
) -> dict[str, float]:
    """Time prefills of `layers`, and return the fields of `Speeds` that explain them, by name.

    A small chunk and a large one give the arithmetic's rate and a layer's fixed cost. The large one
    again, after `depth` tokens of context, gives attention's rate. `gbps` is the device's rate of
    reading weights, and `chunks` are the least and the most tokens of the large chunk.
    """
    few = _FEW_TOKENS
    few_ms = sum(timer.prefill(few, 0, len(layers)))
    chunk = int(np.clip(2 ** round(math.log2(few * _CHUNK_MS / few_ms)), *chunks))
    if chunk > chunks[0]:  # then both can run a prefill's kernels, whose fixed costs are higher
        few = chunks[0]
        few_ms = sum(timer.prefill(few, 0, len(layers)))
    shallow = timer.prefill(chunk, 0, len(layers))
    deep = timer.prefill(chunk, depth, len(layers))

    def attention_flops(position: float, tokens: int = chunk) -> float:
        """Return attention's operations for a chunk that starts at this position."""
        keys = sum(attended_keys(shape, x, position + tokens / 2, math.inf) for x in layers)
        return tokens * 4 * shape.query_width * keys

    def attending(times: Sequence[float]) -> float:
        """Return the time of those layers that have attention."""
        return sum(ms for ms, layer in zip(times, layers, strict=True) if layer.kv_width)

    more_flops = attention_flops(depth) - attention_flops(0) or attention_flops(0)  # if windowed
    attention_gflops = max(_MIN_GFLOPS, _rate(more_flops, attending(deep), attending(shallow)))

    def unexplained(ms: float, tokens: int) -> float:
        """Return a chunk's time without that of its attention and of reading its weights."""
        attention = attention_flops(0, tokens) / attention_gflops
        return ms - (attention + _read_bytes(shape, layers, tokens) / gbps) / 1e6

    chunk_ms = unexplained(sum(shallow), chunk)
    few_ms = unexplained(few_ms, few)
    # The line through the two chunks gives a cost for each token, and a fixed one.
    token_ms = (chunk_ms - few_ms) / (chunk - few)
    fixed_ms = min(max(0, few_ms - few * token_ms), max(0, few_ms))
    flops = sum(x.flops_per_token for x in layers)
    explained_ms = sum(shallow) - chunk_ms + fixed_ms
    gflops = max(_MIN_GFLOPS, _rate(chunk * flops, sum(shallow), explained_ms))
    return {
        "prompt_gflops": gflops,
        "attention_gflops": max(attention_gflops, gflops / _MAX_ATTENTION_SLOWDOWN),
        "prefill_layer_ms": fixed_ms / sum(plain_layers(shape, x) for x in layers),
    }


def _read_bytes(shape: ModelShape, layers: Sequence[LayerShape], tokens: int) -> float:
    """Return the weights that a step of so many tokens is expected to read in these layers."""
    return sum(
        x.dense_bytes + touched_experts(x.experts, shape.top_k, tokens) * x.expert_bytes
        for x in layers
    )


def _rate(amount: float, ms: float, explained_ms: float) -> float:
    """Return the GB/s or GFLOP/s of `amount` bytes or operations in `ms` less `explained_ms`."""
    return amount / max(ms - explained_ms, _MIN_DIFFERENCE * ms, 1e-6) / 1e6
