"""What this machine's arithmetic and memory would allow, for the work that `speed` times."""

import timeit

import torch

from bench.client import print_table
from bench.peer import granite_gguf
from evener.checkpoint import read_shape
from evener.planning.memory import kv_bytes_per_token
from worker_svc.hardware.host import usable_cores


def limits() -> None:
    torch.set_num_threads(usable_cores())
    square, large = torch.randn(2048, 2048), torch.ones(2**28)
    flops = 2 * len(square) ** 3 / min(timeit.repeat(lambda: square @ square, number=1, repeat=9))
    bytes_per_s = large.nbytes / min(timeit.repeat(large.sum, number=1, repeat=9))
    shape = read_shape(str(granite_gguf()), "none")

    def read(tokens: int) -> float:
        attention = 4 * shape.query_width * tokens / 2
        return flops / sum(layer.flops_per_token + attention for layer in shape.layers)

    def decode(depth: int, streams: int = 1) -> float:
        nbytes = shape.head_bytes + sum(
            x.dense_bytes
            + x.expert_bytes * x.experts * (1 - (1 - shape.top_k / x.experts) ** streams)
            for x in shape.layers
        )
        nbytes += streams * depth * kv_bytes_per_token(shape, range(len(shape.layers)), "f16")
        return streams * bytes_per_s / nbytes

    rates = {
        "512-token prompt": read(512),
        "4,096-token prompt": read(4096),
        "Decode at 4,096 tokens": decode(4096),
        "Decode at 128 tokens": decode(128),
        "Decode of four streams": decode(52, 4),
    }
    print_table(
        f"At {flops / 1e9:.0f} GFLOP/s in f32 and {bytes_per_s / 1e9:.1f} GB/s",
        ["Work", "Predicted limit, tok/s"],
        ([work, f"{rate:.0f}"] for work, rate in rates.items()),
    )
