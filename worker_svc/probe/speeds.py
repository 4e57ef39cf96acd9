"""The timed probe: a device's speed on the real kernels, and its link's on the real path."""

import dataclasses
import functools
import math
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from evener.checkpoint.formats import Q4_K
from evener.checkpoint.header import StoredTensor
from evener.planning.inventory import Inventory
from worker_svc.devices.host import HostDevice
from worker_svc.devices.interface import Card
from worker_svc.devices.link import Urgency
from worker_svc.hardware import Cpu, DeviceChoice, Hardware, Nvidia, open_hardware, with_device
from worker_svc.probe.host import usable_cores
from worker_svc.storage import map_bytes

_EXPERT_BYTES = 2**21
_LINK_RUN_S = 0.05


@dataclass(frozen=True)
class _Workload:
    """Together the matrices are larger than the processor's cache."""

    matrices: int
    shape: tuple[int, int]
    tokens: int


_ON_CPU = _Workload(32, (4096, 1024), 64)
_ON_CARD = _Workload(12, (8192, 4096), 1024)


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
    on_cpu = _cpu_speeds(hardware.threads)
    if hardware.card is None:
        return on_cpu
    is_real = isinstance(hardware, Nvidia)
    with _random_matrices(_ON_CARD if is_real else _ON_CPU) as matrices:
        speeds = _kernel_speeds(hardware, matrices, _ON_CARD.tokens) if is_real else on_cpu
        # After the kernels, since an idle card drops its link to the slowest generation.
        h2d_gbps = link_gbps(hardware.card, list(map(map_bytes, matrices)))
    hardware.card.release()
    return dataclasses.replace(speeds, h2d_gbps=_two_digits(h2d_gbps), host_gbps=on_cpu.decode_gbps)


def link_gbps(card: Card, sources: Sequence[NDArray[np.uint8]]) -> float:
    """Copies expert-sized pieces, in runs that double until they are long enough to time."""
    pieces = [
        source[start : start + _EXPERT_BYTES]
        for source in sources
        for start in range(0, len(source) - _EXPERT_BYTES + 1, _EXPERT_BYTES)
    ]
    targets = torch.empty(8, _EXPERT_BYTES, dtype=torch.uint8, device=card.memory)

    def run(nbytes: int) -> None:
        size, after = min(nbytes, _EXPERT_BYTES), card.mark()
        copies = [(targets[i % 8, :size], pieces[i % len(pieces)]) for i in range(nbytes // size)]
        sent = [card.link.send(into, [part[:size]], after, Urgency.MISS) for into, part in copies]
        for each in sent:
            each.result()

    nbytes = 2**15
    while _least_seconds(functools.partial(run, nbytes), 1) < _LINK_RUN_S:
        nbytes *= 2
    return nbytes / _least_seconds(functools.partial(run, nbytes), 3) / 1e9


@functools.cache
def _cpu_speeds(threads: int) -> Speeds:
    with _random_matrices(_ON_CPU) as matrices:
        return _kernel_speeds(Cpu(threads), matrices, _ON_CPU.tokens)


@torch.inference_mode()
def _kernel_speeds(hardware: Hardware, matrices: Sequence[StoredTensor], tokens: int) -> Speeds:
    device, backend = hardware.card or HostDevice(), hardware.backend(_no_experts)
    products = [backend.projection(None, matrix) for matrix in matrices]
    outputs, inputs = matrices[0].shape
    chunk = torch.randn(tokens, inputs, device=device.memory)

    def multiply_all(x: Tensor) -> Tensor:
        return [product(x)[0] for product in products][-1]

    def decode() -> None:
        device.replay(multiply_all, multiply_all, chunk[:1])
        device.mark().wait()

    def read() -> None:
        products[0](chunk)
        device.mark().wait()

    gflops = 2 * tokens * outputs * inputs / _least_seconds(read, 6) / 1e9
    gbps = sum(matrix.nbytes for matrix in matrices) / _least_seconds(decode, 6) / 1e9
    return Speeds(_coarse(max(gflops, 0.2)), _coarse(max(gbps, 0.02)))


@contextmanager
def _random_matrices(workload: _Workload) -> Iterator[list[StoredTensor]]:
    size = Q4_K.nbytes(workload.shape)
    blocks = np.frombuffer(bytearray(np.random.default_rng(0).bytes(size)), np.float16)
    blocks.reshape(-1, Q4_K.block_bytes // 2)[:, :2] = 1e-3  # each block's two factors
    with tempfile.NamedTemporaryFile(prefix="evener-probe-") as file:
        file.writelines([blocks.data] * workload.matrices)
        file.flush()
        yield [
            StoredTensor(str(index), workload.shape, Q4_K, Path(file.name), index * size)
            for index in range(workload.matrices)
        ]


def _no_experts(*_: object) -> NoReturn:
    raise NotImplementedError("The probe multiplies dense matrices only.")


def _least_seconds(action: Callable[[], None], runs: int) -> float:
    """The least, because warming up and disturbances only ever add."""
    least = math.inf
    for _ in range(runs):
        start = time.perf_counter()
        action()
        least = min(least, time.perf_counter() - start)
    return least


def _coarse(rate: float) -> float:
    """In steps of about a fifth, so that noise seldom changes a plan."""
    return _two_digits(2 ** (round(4 * math.log2(rate)) / 4))


def _two_digits(rate: float) -> float:
    return float(f"{rate:.2g}")
