"""Evener beside llama.cpp on this host's first card, with all and with half of the experts on it.

Both load the module that `evener setup` built, so they run the same kernels. Nothing is downloaded.
"""

import contextlib
import math
import os
import statistics
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import httpx
from prometheus_client.parser import text_string_to_metric_families

from bench.client import ROUNDS, Stream, print_table, random_prompt
from bench.peer import built_program, random_gguf
from evener.checkpoint import read_shape
from evener.models.config import Config
from evener.planning.memory import GIB, card_workspace_bytes, stage_memory
from tests.support.models.random_gguf import FAMILY_CONFIGS, WIDE, WIDE_FORMATS
from tests.support.servers import llama_server, serve, services
from worker_svc.hardware import CARD_RUNTIME_BYTES
from worker_svc.probe.cards import VISIBILITY_VARIABLES
from worker_svc.probe.discovery import find_cards
from worker_svc.probe.found_card import FoundCard, Route
from worker_svc.probe.host import available_ram_bytes, usable_cores
from worker_svc.setup.modules import is_installed


@dataclass(frozen=True)
class _Work:
    name: str
    config: Config
    formats: Mapping[str, str]
    prompt_tokens: int = 8192
    chunk: int = 2048
    output_tokens: int = 128
    alike: bool = False  # layers of equal weights, which are quicker to write

    @property
    def context(self) -> int:
        return self.prompt_tokens + self.output_tokens + 256


def gpu() -> None:
    _compare(_Work("wide", WIDE, WIDE_FORMATS))


def full() -> None:
    """As deep as Qwen3.8-Flash-Next, so a step's fixed costs weigh what they do in that model."""
    config = WIDE.model_copy(update={"layers": 48, "index_groups": WIDE.index_groups * 12})
    _compare(_Work("full", config, WIDE_FORMATS, alike=True))


def tiny() -> None:
    """Small enough for lavapipe. It shows that the benchmark runs, and nothing of any speed."""
    sizes = {"layers": 4, "index_groups": (0, 4, 0, 4), "experts": 128, "expert_width": 512}
    config = FAMILY_CONFIGS["qwen4_exp"].model_copy(update=sizes)
    _compare(_Work("tiny", config, {"": "Q8_0"}, prompt_tokens=64, chunk=32, output_tokens=8))


def _compare(work: _Work) -> None:
    card, route = _first_card()
    if not (program := built_program("llama-server")):
        sys.exit(
            "This needs llama-server. Build it with `make bench NAME=peer`, or set LLAMA_BIN to a "
            "folder with one from the same llama.cpp, built with shared libraries."
        )
    model = random_gguf(work.name, work.config, work.formats, work.alike)
    shape, layers = read_shape(str(model), "none"), work.config.layers
    held, reading = (
        stage_memory(shape, range(layers), slots=1, context=work.context, chunk=chunk, kv="f16")
        for chunk in (1, work.chunk)
    )
    fixed_bytes = CARD_RUNTIME_BYTES + float(card_workspace_bytes(shape, layers, 1))
    fixed_bytes += held.dense_bytes + held.kv_bytes + reading.buffer_bytes

    rows = []
    for label, share in (("All", 1.0), ("Half", 0.5)):
        # llama.cpp's buffers come on top of its experts, so Evener gets room for its own too.
        gib = math.ceil(64 * (fixed_bytes + share * held.expert_bytes) / GIB) / 64
        cache_mib = math.ceil(share * held.expert_bytes / 2**20)
        with _evener(work, model, route, () if share == 1 else ("--memory-gib", gib)) as url:
            ours = _rates(work, "Evener", url)
            plan = httpx.get(f"{url}/v1/plan", trust_env=False).json()["plans"][0]
            hit_rate = _decode_hit_rate(url)
        (stage,) = plan["stages"]
        cached = f"{stage['cached_experts'] / stage['experts']:.0%} cached and {hit_rate:.0%} hits"
        rows.append([label, f"Evener, {cached}", *(f"{rate:.1f}" for rate in ours), "", ""])
        for flags in (
            ("--n-cpu-moe", round((1 - share) * layers)),
            ("--cpu-moe", "--moe-cache-mib", cache_mib),
        ):
            name = " ".join(map(str, ("llama.cpp", *flags)))
            with _peer(work, model, route, program, flags) as url:
                theirs = _rates(work, name, url)
            ratios = (f"{mine / other:.2f}x" for mine, other in zip(ours, theirs, strict=True))
            rows.append([label, name, *(f"{rate:.1f}" for rate in theirs), *ratios])
    print_table(
        f"{layers} random layers on {card} through {route.name}, in tok/s: {work.prompt_tokens} "
        f"tokens in chunks of {work.chunk}, then {work.output_tokens} decoded",
        ["Experts", "Engine", "Prefill", "Decode", "Evener's prefill", "Evener's decode"],
        rows,
    )


def _first_card() -> tuple[FoundCard, Route]:
    """TEST_DEVICE names another, as --device would."""
    found, wanted = find_cards(available_ram_bytes()), os.environ.get("TEST_DEVICE")
    for card in found.cards + found.spare:
        for route in card.routes:
            if is_installed(route.module) and wanted in (None, route.name):
                return card, route
    sys.exit(" ".join(["No card here has its back end. Run `evener setup`.", *found.notes]))


def _rates(work: _Work, name: str, url: str) -> list[float]:
    """Medians of prefill and decode. A first run, which compiles and warms, is left out."""
    prompts = (random_prompt(work.prompt_tokens, work.config.vocabulary) for _ in range(ROUNDS + 1))
    _, *runs = (Stream(url, prompt, work.output_tokens).finish() for prompt in prompts)
    rates = [(round(run.prompt_tps, 1), round(run.decode_tps, 1)) for run in runs]
    print(f"{name}, prefill and decode in each round: {rates}", flush=True)
    return [statistics.median(each) for each in zip(*rates, strict=True)]


def _decode_hit_rate(url: str) -> float:
    families = text_string_to_metric_families(httpx.get(f"{url}/metrics", trust_env=False).text)
    samples = (sample for family in families for sample in family.samples)
    totals = {x.name: x.value for x in samples if x.labels.get("phase") == "decode"}
    return totals["evener_stage_expert_hits_total"] / totals["evener_stage_expert_lookups_total"]


@contextlib.contextmanager
def _evener(work: _Work, model: Path, route: Route, limit: Sequence[object]) -> Iterator[str]:
    sizes = "--slots", 1, "--context", work.context, "--chunk", work.chunk, "--park-gib", 0
    with (
        services(("worker", "--device", route.name, *limit)) as (worker,),
        serve(model, "--workers", worker, *sizes) as served,
    ):
        yield served.url


@contextlib.contextmanager
def _peer(
    work: _Work, model: Path, route: Route, program: Path, experts: Sequence[object]
) -> Iterator[str]:
    environment = os.environ | {
        "GGML_BACKEND_PATH": str(route.module.library),
        VISIBILITY_VARIABLES[route.backend]: route.selector,
        "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
    }
    # Naming the device makes it refuse to start if the module did not load.
    device = {"cuda": "CUDA0", "hip": "ROCm0", "vulkan": "Vulkan0"}[route.backend]
    flags = "--device", device, "-ngl", "all", "-fa", "on", "-t", usable_cores(), "--cache-ram", 0
    sizes = "-np", 1, "-c", work.context, "-b", work.chunk, "-ub", work.chunk
    pinned = "--load-mode", "none"  # as it advises for experts on the host
    arguments = *flags, *sizes, *pinned, *experts
    with llama_server(program, model, *arguments, environment=environment) as served:
        yield served.url
