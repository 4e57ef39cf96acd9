"""This host's first card, and Evener and llama-server started on it.

Both load the module that `evener setup` built, so they run the same kernels. Nothing is downloaded.
"""

import contextlib
import os
import statistics
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import httpx
import psutil

from bench.client import ROUNDS, Stream, random_prompt
from bench.peer import built_program, random_gguf
from evener.checkpoint import read_shape
from evener.models.config import Config
from evener.planning.model_shape import ModelShape
from testbed.models.random_gguf import FAMILY_CONFIGS, FULL, WIDE, WIDE_FORMATS
from testbed.servers import llama_server, serve, services
from worker_svc.hardware.cards import VISIBILITY_VARIABLES
from worker_svc.hardware.discovery import find_cards
from worker_svc.hardware.found_card import FoundCard, Route
from worker_svc.hardware.host import available_ram_bytes, usable_cores
from worker_svc.hardware.modules import is_installed

_GROWTH_SAMPLE_S = 1.5
_STEADY_BYTES = 2**26


@dataclass(frozen=True)
class Workload:
    name: str
    config: Config
    formats: Mapping[str, str]
    alike: bool = False  # whether all layers have equal weights, which are quicker to write
    prompt_tokens: int = 8192
    output_tokens: int = 128
    chunks: tuple[int, ...] = (2048, 8192)
    long_prompt_tokens: int = 131_072
    agent_depth: int = 32_768
    agent_read_tokens: int = 600
    agent_output_tokens: int = 200
    depths: tuple[int, ...] = (128_000, 400_000)

    @cached_property
    def model(self) -> Path:
        return random_gguf(self.name, self.config, self.formats, self.alike)

    @cached_property
    def shape(self) -> ModelShape:
        return read_shape(str(self.model), "none")

    def context(self, prompt_tokens: int) -> int:
        """Return a context that holds this prompt and its reply, with a margin."""
        return prompt_tokens + self.output_tokens + 256


_TINY_SIZES = {"layers": 4, "index_groups": (0, 4, 0, 4), "experts": 128, "expert_width": 512}
WORKLOADS = {
    "wide": Workload("wide", WIDE, WIDE_FORMATS),
    "full": Workload("full", FULL, WIDE_FORMATS, alike=True),
    # lavapipe can run this one. It shows that a benchmark runs, and nothing of any speed.
    "tiny": Workload(
        "tiny",
        FAMILY_CONFIGS["qwen4_exp"].model_copy(update=_TINY_SIZES),
        {"": "Q8_0"},
        prompt_tokens=64,
        output_tokens=8,
        chunks=(32, 64),
        long_prompt_tokens=128,
        agent_depth=64,
        agent_read_tokens=16,
        agent_output_tokens=4,
        depths=(128,),
    ),
}


def first_card() -> tuple[FoundCard, Route]:
    """Return the first card that has a back end installed, and how that back end reaches it.

    If TEST_DEVICE is set, only the card of that name counts. Without a card, this exits.
    """
    found = find_cards(available_ram_bytes())
    wanted = os.environ.get("TEST_DEVICE")
    for card in found.cards + found.spare:
        for route in card.routes:
            if is_installed(route.module) and wanted in (None, route.name):
                return card, route
    sys.exit(" ".join(["No card here has its back end. Run `evener setup`.", *found.notes]))


def llama_server_program() -> Path:
    return built_program("llama-server") or sys.exit(
        "This needs llama-server. Build it with `make bench NAME=peer`, or set LLAMA_BIN to a "
        "folder with one from the same llama.cpp, built with shared libraries."
    )


@contextlib.contextmanager
def workers(route: Route, *flags_of_each: Sequence[object]) -> Iterator[str]:
    """Start a worker on the card for each list of flags, and yield the value for --workers."""
    with services(*(("worker", "--device", route.name, *x) for x in flags_of_each)) as addresses:
        yield ",".join(addresses)


@contextlib.contextmanager
def gateway(work: Workload, addresses: str, context: int, *flags: object) -> Iterator[str]:
    """Yield the URL of a gateway over these workers, once they have loaded everything."""
    sizes = "--slots", 1, "--context", context, "--park-gib", 0
    with serve(work.model, "--workers", addresses, *sizes, *flags) as served:
        _wait_for_loading()
        yield served.url


def _wait_for_loading() -> None:
    """Wait until our processes stop growing, since workers serve while they still fill RAM."""
    last_bytes = 0
    while True:
        nbytes = sum(x.memory_info().rss for x in psutil.Process().children(recursive=True))
        if nbytes < last_bytes + _STEADY_BYTES:
            return
        last_bytes = nbytes
        time.sleep(_GROWTH_SAMPLE_S)


@contextlib.contextmanager
def peer(work: Workload, route: Route, context: int, *flags: object) -> Iterator[str]:
    """Yield the URL of a llama-server that runs on the card, with Evener's ggml back end."""
    environment = os.environ | {
        "GGML_BACKEND_PATH": str(route.module.library),
        VISIBILITY_VARIABLES[route.backend]: route.selector,
        "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
    }
    # Naming the device makes it refuse to start if the module did not load.
    device = {"cuda": "CUDA0", "hip": "ROCm0", "vulkan": "Vulkan0"}[route.backend]
    placement = "--device", device, "-ngl", "all", "-fa", "on", "-t", usable_cores()
    sizes = "-np", 1, "-c", context, "-b", max(work.chunks), "--cache-ram", 0
    pinned = "--load-mode", "none"  # as llama.cpp advises for experts on the host
    arguments = *placement, *sizes, *pinned, *flags
    program = llama_server_program()
    with llama_server(program, work.model, *arguments, environment=environment) as served:
        yield served.url


def running_plan(url: str) -> Any:
    """Return the JSON of the plan that the gateway at `url` is running."""
    return httpx.get(f"{url}/v1/plan", trust_env=False).json()["plans"][0]


def rates(work: Workload, name: str, url: str, prompt_tokens: int) -> tuple[float, float]:
    """Return the server's median prefill and decode rates, in tok/s, on random prompts.

    A first run only warms the engine. `name` labels the line that prints each run's rates.
    """
    prompts = (random_prompt(prompt_tokens, work.config.vocabulary) for _ in range(ROUNDS + 1))
    _, *runs = (Stream(url, prompt, work.output_tokens).finish() for prompt in prompts)
    prefill = [round(run.prompt_tps, 1) for run in runs]
    decode = [round(run.decode_tps, 1) for run in runs]
    print(f"{name}: prefill {prefill}, decode {decode}", flush=True)
    return statistics.median(prefill), statistics.median(decode)
