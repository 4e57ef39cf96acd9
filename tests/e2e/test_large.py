"""Four random layers as wide as Qwen3.8-Flash-Next's, through `evener serve`."""

import random
from pathlib import Path

import httpx
import psutil
import pytest

from evener.checkpoint import open_checkpoint
from testbed.models.random_gguf import WIDE, WIDE_FORMATS, write_model
from testbed.servers import peak_bytes, serve

pytestmark = pytest.mark.large

FORMATS = WIDE_FORMATS | {"": "IQ4_NL"}
TOKENS, PAGE = 4096, 4096


def mapped_ranges(process, path):
    for line in Path(f"/proc/{process.pid}/maps").read_text().splitlines():
        if line.endswith(str(path)):
            addresses, _, offset = line.split()[:3]
            start, end = addresses.split("-")
            yield int(offset, 16), int(offset, 16) + int(end, 16) - int(start, 16)


def test_two_stages_read_a_long_prompt_within_their_plan(tmp_path):
    path = write_model(tmp_path / "wide.gguf", WIDE, FORMATS)
    tensors = open_checkpoint(str(path), "none").tensors.values()
    sizes = "--slots", 1, "--context", TOKENS + 16, "--chunk", 512
    with serve(path, "--devices", "cpu0,cpu1", "--layer-split", 2, *sizes) as served:
        prompt = random.Random(0).choices(range(WIDE.vocabulary), k=TOKENS)
        body = {"prompt": prompt, "max_tokens": 12, "ignore_eos": True, "seed": 1}
        reply = httpx.post(f"{served.url}/v1/completions", json=body, timeout=1500).json()
        print(reply["timings"])
        assert reply["usage"]["total_tokens"] == TOKENS + 12
        assert len(set(reply["choices"][0]["text"].split())) > 6  # NaN would repeat one token

        stages = httpx.get(f"{served.url}/v1/plan").json()["plans"][0]["stages"]
        children = psutil.Process(served.process.pid).children()
        workers = sorted((c for c in children if "worker" in c.cmdline()), key=lambda c: c.pid)
        for stage, worker in zip(stages, workers, strict=True):
            planned, peak = sum(stage["memory"].values()), peak_bytes(worker.pid)
            print(f"{stage['device']}: peak {peak / 1e6:.0f} MB of {planned / 1e6:.0f} planned")
            assert peak <= planned

            layers = range(stage["first_layer"], stage["end_layer"])
            others = [
                t for t in tensors if t.name.startswith("blk.") and int(t.name[4]) not in layers
            ]
            ranges = list(mapped_ranges(worker, path))
            assert ranges
            for start, end in ranges:
                overlaps = (min(end, t.offset + t.nbytes) - max(start, t.offset) for t in others)
                assert max(overlaps) < PAGE
    path.unlink()
