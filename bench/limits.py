"""What this machine's arithmetic and memory would allow, for the work that `speed` times."""

import timeit
from collections.abc import Callable

import torch

from bench.client import print_table
from bench.peer import granite_gguf
from evener.checkpoint import read_shape
from evener.planning.memory import kv_bytes_per_token
from worker_svc.hardware.host import usable_cores


def _fastest_s(work: Callable[[], object]) -> float:
    return min(timeit.repeat(work, number=1, repeat=9))


def limits() -> None:
    """Print the tok/s that this machine's measured FLOP/s and memory bandwidth allow Granite."""
    torch.set_num_threads(usable_cores())
    square = torch.randn(2048, 2048)
    large = torch.ones(2**28)
    flops = 2 * len(square) ** 3 / _fastest_s(lambda: square @ square)
    bytes_per_s = large.nbytes / _fastest_s(large.sum)
    shape = read_shape(str(granite_gguf()), "none")

    def prefill_tps(tokens: int) -> float:
        # The mean token attends to half of the prompt, in two products.
        attention_flops = 4 * shape.query_width * tokens / 2
        return flops / sum(layer.flops_per_token + attention_flops for layer in shape.layers)

    def decode_tps(depth: int, streams: int = 1) -> float:
        """Return the memory bandwidth's limit on `streams` streams at `depth` tokens each."""
        nbytes: float = shape.head_bytes
        for layer in shape.layers:
            used_share = 1 - (1 - shape.top_k / layer.experts) ** streams
            nbytes += layer.dense_bytes + used_share * layer.experts * layer.expert_bytes
        nbytes += streams * depth * kv_bytes_per_token(shape, range(len(shape.layers)), "f16")
        return streams * bytes_per_s / nbytes

    rates = {
        "512-token prompt": prefill_tps(512),
        "4,096-token prompt": prefill_tps(4096),
        "Decode at 4,096 tokens": decode_tps(4096),
        "Decode at 128 tokens": decode_tps(128),
        "Decode of four streams": decode_tps(52, streams=4),  # their mean depth
    }
    print_table(
        f"At {flops / 1e9:.0f} GFLOP/s in f32 and {bytes_per_s / 1e9:.1f} GB/s",
        ["Work", "Predicted limit, tok/s"],
        ([work, f"{rate:.0f}"] for work, rate in rates.items()),
    )
