"""A real worker keeps to `--ram`, with a model whose experts exceed that."""

import os
import random
import threading
from contextlib import contextmanager

import httpx
import psutil
import pytest

from evener.checkpoint.open_files import OpenFile
from evener.planning.memory import GIB
from testbed.file_cache import cached_bytes, skip_without_a_disk
from testbed.models.random_gguf import FAMILY_CONFIGS, write_model
from testbed.servers import serve, services
from worker_svc.backends.disk import drop_from_file_cache

pytestmark = pytest.mark.large

RAM_GIB = 1
SIZES = {"layers": 24, "hidden": 512, "experts": 128, "expert_width": 512, "top_k": 4}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("ram") / "model.gguf"
    skip_without_a_disk(path.parent)
    config = FAMILY_CONFIGS["granitemoe"].model_copy(update=SIZES)
    write_model(path, config, {"": "Q4_K"}, alike=True)
    with path.open("rb") as file:
        os.fsync(file.fileno())
    assert path.stat().st_size > 1.25 * RAM_GIB * GIB
    yield path
    path.unlink()


@contextmanager
def sampling(figure):
    samples = []
    has_ended = threading.Event()

    def sample():
        while not has_ended.wait(0.05):
            samples.append(figure())

    thread = threading.Thread(target=sample)
    thread.start()
    try:
        yield samples
    finally:
        has_ended.set()
        thread.join()


@pytest.mark.parametrize("card_gib", [0, 0.25], ids=["cpu", "emulated card"])
def test_the_worker_and_the_file_cache_together_stay_within_it(path, card_gib):
    card = ("--memory-gib", card_gib) if card_gib else ()
    drop_from_file_cache(OpenFile(path))
    with services(("worker", "--ram", RAM_GIB, *card)) as (address,):
        (worker,) = (x for x in psutil.Process().children() if "--ram" in x.cmdline())
        with (
            sampling(lambda: worker.memory_info().rss + cached_bytes(path)) as samples,
            serve(path, "--workers", address, "--slots", 2, "--context", 1024) as served,
        ):
            for seed, tokens in enumerate([600, 20, 300]):
                prompt = random.Random(seed).choices(range(256), k=tokens)
                body = {"prompt": prompt, "max_tokens": 24, "ignore_eos": True, "seed": seed}
                httpx.post(
                    f"{served.url}/v1/completions", json=body, timeout=600
                ).raise_for_status()
            (stage,) = httpx.get(f"{served.url}/v1/plan").json()["plans"][0]["stages"]
    print(f"The peak was {max(samples) / GIB:.2f} GiB")
    assert stage["disk_experts"]
    # An emulated card's own memory lies in the worker's process too.
    assert RAM_GIB / 2 < max(samples) / GIB - card_gib <= RAM_GIB
