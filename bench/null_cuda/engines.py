"""Evener and libllama on the null device, through their public calls, behind one interface."""

import ctypes
import itertools
import math
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol
from unittest import mock

import llama_cpp
import structlog

from bench.null_cuda.device import CARD_GIB, NullDevice
from bench.offload.sizes import card_gib, expert_bytes
from bench.offload.stage_spec import stage_spec
from evener import ggml
from evener.pipeline.stage_spec import StageSpec
from evener.pipeline.step import Lane, Row, Sampling, Step
from evener.planning.fast_paths import FAST_PATHS
from evener.planning.inventory import Device, Host, Inventory
from evener.planning.model_shape import ModelShape
from evener.planning.plan import PlanOptions, PlanRequest
from gateway.scheduler.scheduler import SHORT_LANE_TOKENS
from planner_svc.hardware.links import estimated_gbps
from planner_svc.planner import rank
from worker_svc import loader
from worker_svc.backends.disk import Disk, Reading
from worker_svc.backends.ggml.device import GgmlDevice
from worker_svc.backends.ggml.experts import ram
from worker_svc.hardware.devices import Gpu
from worker_svc.model_runner import ModelRunner

_TOKEN = 5
_ONE_LINK_GBPS = (50.0,)  # an H100's
TWO_LINKS_GBPS = estimated_gbps(4, 16), estimated_gbps(4, 4)


@dataclass(frozen=True)
class Rig:
    """A rig holds the cards and the settings that an engine is counted with."""

    share: float = 0.5  # of the experts that the cards hold, beside the buffers for `chunk`
    context: int = 9216
    chunk: int = 2048
    cards: int = 1
    # These are Evener's alone.
    slots: int = 1
    fast_paths: frozenset[str] = frozenset(FAST_PATHS)
    memory_gib: float | None = None  # of each card, in place of `share`; the planner picks `chunk`
    # The CPU's products cost nothing here, so a share that followed its rate would mean nothing.
    pcie_frac: float | None = 0.55


class Engine(Protocol):
    chunk: int

    def run(self, position: int, tokens: int) -> None:
        """Run a step of `tokens` tokens at `position`, and wait for its last token's logits.

        A step of a single token is a decode step.
        """

    def take_hit_rate(self) -> float | None:
        """Return the expert cache's hit rate since the last call, or None if it is not known."""


class Evener:
    def __init__(self, device: NullDevice, model: Path, shape: ModelShape, rig: Rig) -> None:
        """Load the model on the rig's null cards, with its layers split evenly among them."""
        bounds = [len(shape.layers) * card // rig.cards for card in range(rig.cards + 1)]
        ranges = list(itertools.starmap(range, itertools.pairwise(bounds)))
        limits_gib = [
            rig.memory_gib or card_gib(shape, layers, rig.context, rig.chunk, rig.share, rig.slots)
            for layers in ranges
        ]
        links_gbps = _ONE_LINK_GBPS if rig.cards == 1 else TWO_LINKS_GBPS
        self.chunk = _planned_chunk(shape, rig, bounds[1:-1]) if rig.memory_gib else rig.chunk
        self._stages = []
        for index, layers in enumerate(ranges):
            spec = stage_spec(
                model,
                layers,
                slots=rig.slots,
                context=rig.context,
                chunk=self.chunk,
                cache_bytes=2**40,
                pcie_frac=rig.pcie_frac,
            )
            card = open_card(device, index, rig, limits_gib[index] if rig.share < 1 else None)
            self._stages.append(load_hollow_stage(spec, card, links_gbps[index]))

    def run(self, position: int, tokens: int) -> None:
        """Run a step of `tokens` tokens at `position` in slot 0, to its end."""
        for _ in self.start(0, position, tokens):
            pass

    def start(self, slot: int, position: int, tokens: int) -> Iterator[None]:
        """Run a step of `tokens` tokens, and yield wherever a more urgent step may run first."""
        step = Step(0, self._lane(tokens), (Row(slot, position, [_TOKEN] * tokens, Sampling()),))
        activations = None
        for stage in self._stages:
            activations = yield from stage.run(step, activations)
            if failure := stage.as_carried_out(step).rows[0].failure:
                raise RuntimeError(f"A step of {tokens} tokens at {position} failed: {failure}")

    def take_hit_rate(self) -> float | None:
        """Return the expert caches' hit rate since the last call, or None without lookups."""
        readings = [stage.meter.take() for stage in self._stages]
        lookups = sum(reading["expert_lookups"] for reading in readings)
        return sum(reading["expert_hits"] for reading in readings) / lookups if lookups else None

    def _lane(self, tokens: int) -> Lane:
        """Return the priority that the scheduler would give a step of this many tokens."""
        if tokens == 1:
            return Lane.DECODE
        if tokens <= SHORT_LANE_TOKENS:
            return Lane.SHORT
        return Lane.MEDIUM if tokens < self.chunk else Lane.LONG


def load_hollow_stage(spec: StageSpec, card: Gpu, link_gbps: float | None = None) -> ModelRunner:
    """Load a stage as a host with ample RAM would, but never read its experts' weights.

    So the stage takes no real RAM for them. `link_gbps` is the speed of the card's link.
    """
    with (
        mock.patch.object(loader, "available_ram_bytes", lambda: 2**50),
        mock.patch.object(ram, "MIN_BACKGROUND_BYTES", math.inf),
        mock.patch.object(Disk, "start", lambda *_: Reading([])),
    ):
        return loader.load_stage(spec, card, link_gbps)


def _planned_chunk(shape: ModelShape, rig: Rig, split: list[int]) -> int:
    """Return the planner's chunk for the longest prompt, on RTX 3090s with x16 and x4 links."""
    devices = tuple(
        Device(f"gpu{card}", "RTX 3090", free_gib=rig.memory_gib, h2d_gbps=gbps)
        for card, gbps in enumerate(TWO_LINKS_GBPS)
    )
    options = PlanOptions(
        devices=tuple(device.id for device in devices),
        split=tuple(split),
        objective="prompt",
        slots=rig.slots,
        context=rig.context,
        prompt_tokens=rig.context - rig.context % rig.chunk,
        top=1,
    )
    inventory = Inventory((Host("null", 256, devices),))
    return rank(PlanRequest(inventory, shape, options)).plans[0].chunk


def open_card(device: NullDevice, card: int, rig: Rig, memory_gib: float | None) -> Gpu:
    """Return the null device's card at index `card` as a worker's hardware.

    It has the rig's fast paths, and is limited to `memory_gib` unless that is None.
    """
    listed = Device("null", "null H100", memory_gib=CARD_GIB, free_gib=CARD_GIB)
    opened = GgmlDevice(1, device.cards[card], None, device.kernels(card), rig.fast_paths)
    return Gpu(opened, listed, memory_gib)


class LlamaCpp:
    """libllama caches experts on one card, as with `--cpu-moe --moe-cache-mib`.

    On two, every upload crosses the first card's link, even of an expert that the second has
    cached. So there it keeps whole layers, as with `--n-cpu-moe`, which uploads a third less.
    """

    def __init__(self, device: NullDevice, model: Path, shape: ModelShape, rig: Rig) -> None:
        """Load the model in libllama, with `rig.share` of its experts on the rig's null cards."""
        self.chunk = rig.chunk
        layers = len(shape.layers)
        is_caching = rig.share < 1 and rig.cards == 1
        host_layers = layers if is_caching else round((1 - rig.share) * layers)
        split = [(layers - host_layers) / rig.cards] * rig.cards
        split[0] += host_layers

        # libllama keeps pointers to these. The lists of cards and of overrides end with a null.
        self._cards = (ctypes.c_void_p * (rig.cards + 1))(*device.cards[: rig.cards])
        self._split = (ctypes.c_float * llama_cpp.llama_max_devices())(*split)
        numbers = "|".join(map(str, range(host_layers)))
        self._pattern = ctypes.create_string_buffer(rf"blk\.({numbers})\..*_exps\.weight".encode())
        in_ram = ggml.lib.backend_dev_buffer_type(ggml.lib.backend_dev_by_type(ggml.DeviceType.CPU))
        self._overrides = (ctypes.c_void_p * 4)(ctypes.addressof(self._pattern), in_ram)

        loading: Any = llama_cpp.llama_model_default_params()
        loading.devices = ctypes.addressof(self._cards)
        loading.n_gpu_layers = -1
        loading.tensor_split = self._split
        loading.tensor_buft_overrides = ctypes.addressof(self._overrides) if host_layers else None
        loading.load_mode = llama_cpp.LLAMA_LOAD_MODE_MMAP
        loading.use_extra_bufts = False
        options = llama_cpp.llama_context_default_params()
        options.n_ctx = rig.context
        options.n_batch = rig.chunk
        options.n_ubatch = rig.chunk
        options.n_threads = 1
        options.n_threads_batch = 1
        options.flash_attn_type = llama_cpp.LLAMA_FLASH_ATTN_TYPE_ENABLED
        options.swa_full = False
        options.moe_cache_size = math.ceil(rig.share * expert_bytes(shape)) if is_caching else 0
        loaded = llama_cpp.llama_model_load_from_file(bytes(model), loading)
        context = llama_cpp.llama_init_from_model(loaded, options) if loaded else None
        if not context:
            raise RuntimeError(f"libllama cannot load {model.name}.")
        self._context = context

    def run(self, position: int, tokens: int) -> None:
        """Run a step of `tokens` tokens, and wait for its logits. Position 0 clears the KV."""
        if not position:
            llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self._context), False)
        ids = (llama_cpp.llama_token * tokens)(*[_TOKEN] * tokens)
        batch = llama_cpp.llama_batch_get_one(ids, tokens)
        if status := llama_cpp.llama_decode(self._context, batch):
            raise RuntimeError(f"llama_decode ended with status {status}.")
        llama_cpp.llama_get_logits(self._context)

    def take_hit_rate(self) -> float | None:
        return None


def quieten_logs() -> None:
    structlog.configure(wrapper_class=structlog.make_filtering_bound_logger("warning"))
    llama_cpp.llama_log_set(_print_errors, ctypes.c_void_p())


@llama_cpp.llama_log_callback  # type: ignore[untyped-decorator]
def _print_errors(level: int, text: bytes, _: object) -> None:
    if level == ggml.LOG_LEVEL_ERROR:
        sys.stderr.write(text.decode(errors="replace"))


ENGINES: dict[str, type[Evener | LlamaCpp]] = {"evener": Evener, "llama.cpp": LlamaCpp}
