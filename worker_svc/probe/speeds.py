"""The timed probe: a device's speed on a random model, and its link's on the experts' path."""

import dataclasses
import functools
import math
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from evener.ggml import Type
from evener.models.config import Config
from evener.pipeline.stage_spec import StageSpec
from evener.pipeline.step import Lane, Row, Step
from evener.planning.inventory import Inventory
from worker_svc.backends.ggml.tensor import TensorLayout
from worker_svc.hardware import Cpu, DeviceChoice, Gpu, Hardware, open_hardware, with_device
from worker_svc.loader import load_stage
from worker_svc.offload.uploader import Part, Urgency
from worker_svc.probe.host import usable_cores
from worker_svc.probe.random_model import write_random_model

_EXPERT_BYTES = 2**21
_LINK_RUN_S = 0.05
_LONGEST_TIMING_S = 1.0  # after this, a slow device's figure is not taken again


@dataclass(frozen=True)
class _Workload:
    """Dense Q4_K layers that are nearly all MLP, and together larger than the processor's cache."""

    layers: int
    hidden: int
    feed_forward: int
    prefill_tokens: int


_SMALL = _Workload(layers=10, hidden=1024, feed_forward=4096, prefill_tokens=64)
_LARGE = _Workload(layers=4, hidden=4096, feed_forward=8192, prefill_tokens=1024)
_GFLOPS_FOR_LARGE = 500  # a device that is faster on the small workload is barely occupied by it


@dataclass(frozen=True)
class Speeds:
    prompt_gflops: float
    decode_gbps: float
    h2d_gbps: float | None = None
    host_gbps: float | None = None  # the CPU's decode_gbps, where it takes a card's misses


def measured_inventory(choice: DeviceChoice, threads: int | None = None) -> Inventory:
    hardware = open_hardware(choice, threads or usable_cores())
    return with_speeds(hardware.inventory(), measure(hardware))


def with_speeds(inventory: Inventory, speeds: Speeds) -> Inventory:
    device = dataclasses.replace(
        inventory.devices[0],
        prompt_gflops=speeds.prompt_gflops,
        decode_gbps=speeds.decode_gbps,
        h2d_gbps=speeds.h2d_gbps,
    )
    host_figures = {"memory_gbps": max(0.1, speeds.host_gbps)} if speeds.host_gbps else {}
    return with_device(inventory, device, **host_figures)


def measure(hardware: Hardware) -> Speeds:
    if isinstance(hardware, Cpu):
        return _cpu_speeds(hardware.device.threads)
    if not isinstance(hardware, Gpu):
        return _kernel_speeds(hardware, _SMALL)
    speeds = on_cpu = _cpu_speeds(hardware.device.threads)
    if not hardware.device.is_host:
        unlimited = hardware.limited_to(None)
        speeds = _kernel_speeds(unlimited, _SMALL)
        if speeds.prompt_gflops > _GFLOPS_FOR_LARGE:
            speeds = _kernel_speeds(unlimited, _LARGE)
    # After the kernels, since an idle card drops its link to the slowest generation.
    h2d_gbps = _two_digits(link_gbps(_link_timer(hardware)))
    return dataclasses.replace(speeds, h2d_gbps=h2d_gbps, host_gbps=on_cpu.decode_gbps)


def link_gbps(seconds_for: Callable[[int], float]) -> float:
    """Doubles the bytes until they take long enough to time. A stall only ever adds time."""
    nbytes = 2**15
    while (seconds := seconds_for(nbytes)) < _LINK_RUN_S or (
        seconds := min(seconds, seconds_for(nbytes), seconds_for(nbytes))
    ) < _LINK_RUN_S:
        nbytes *= 2
    return nbytes / seconds / 1e9


def _link_timer(card: Gpu) -> Callable[[int], float]:
    """Times copies of expert-sized pieces, from more pageable memory than a CPU's cache holds."""
    source = np.ones((32, _EXPERT_BYTES), np.uint8)
    targets = card.device.allocate_tensors([TensorLayout(Type.I8, (_EXPERT_BYTES,))] * 8)

    def seconds_for(nbytes: int) -> float:
        size, start_s = min(nbytes, _EXPERT_BYTES), time.perf_counter()
        parts = (Part(targets[i % 8], 0, source[i % 32, :size]) for i in range(nbytes // size))
        card.uploader.send(parts, Urgency.MISS).wait()
        return time.perf_counter() - start_s

    return seconds_for


@functools.cache
def _cpu_speeds(threads: int) -> Speeds:
    return _kernel_speeds(Cpu(threads), _SMALL)


def _kernel_speeds(hardware: Hardware, work: _Workload) -> Speeds:
    # The stage leaves out the model's first layer and its last, and with them embedding and head.
    config = Config(
        architecture="llama",
        layers=work.layers + 2,
        hidden=work.hidden,
        feed_forward=work.feed_forward,
        heads=2,
        head_dim=128,
        vocabulary=256,
        trained_context=work.prefill_tokens,
    )
    tokens, layers = work.prefill_tokens, range(1, work.layers + 1)
    with tempfile.TemporaryDirectory(prefix="evener-probe-") as folder:
        path = write_random_model(Path(folder) / "probe.gguf", config, {"": "Q4_K"}, alike=True)
        spec = StageSpec(
            "", str(path), "none", layers.start, layers.stop, 1, tokens, "f16", "", 0, tokens
        )
        runner = load_stage(spec, hardware)
    x = np.random.default_rng(0).standard_normal((tokens, work.hidden), np.float32)

    def prefill_one_layer() -> None:
        next(runner.run(Step(0, Lane.LONG, (Row(0, 0, [0] * tokens),)), x))

    def decode() -> None:
        list(runner.run(Step(0, Lane.DECODE, (Row(0, 0, [0]),)), x[:1]))

    weights = runner.model.dense_weights
    flops = 2 * tokens * sum(math.prod(weight.shape) for weight in weights) / work.layers
    gflops = flops / _least_seconds(prefill_one_layer) / 1e9
    gbps = sum(weight.nbytes for weight in weights) / _least_seconds(decode) / 1e9
    return Speeds(_coarse(max(gflops, 0.2)), _coarse(max(gbps, 0.02)))


def _least_seconds(action: Callable[[], None]) -> float:
    """The least of a few runs, because warming up and disturbances only ever add."""
    times: list[float] = []
    while len(times) < 6 and sum(times[1:]) < _LONGEST_TIMING_S:
        start_s = time.perf_counter()
        action()
        times.append(time.perf_counter() - start_s)
    return min(times)


def _coarse(rate: float) -> float:
    """In steps of about a fifth, so that noise seldom changes a plan."""
    return _two_digits(2 ** (round(4 * math.log2(rate)) / 4))


def _two_digits(rate: float) -> float:
    return float(f"{rate:.2g}")
