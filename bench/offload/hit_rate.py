"""How well the expert cache follows a change of subject."""

import argparse
import configparser
import dataclasses
import inspect
import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from bench.client import print_table
from bench.offload.stage_spec import stage_spec
from bench.peer import granite_gguf
from evener.checkpoint import read_shape
from evener.pipeline.stage_spec import StageSpec
from evener.pipeline.step import Lane, Row, Step
from gateway.text.codec import load_codec
from worker_svc.backends.interface import Backend
from worker_svc.hardware.devices import Gpu
from worker_svc.hardware.host import usable_cores
from worker_svc.loader import load_stage

_PROSE = Path(__file__).parents[2] / "LICENSE"
_CODE = argparse.HelpFormatter, configparser.RawConfigParser, json.JSONDecoder
_CODE_TOKENS = 512
_PROSE_TOKENS = 1024
_LINK_GBPS = 1.0


def hit_rate() -> None:
    """Print the hit rate on code of an expert cache that was filled for prose.

    The cache that adapts while it decodes is compared with one that would keep its first experts.
    """
    model = granite_gguf()
    layers = read_shape(str(model), "none").layers
    encode = load_codec(str(model)).encode_text
    sizes = np.repeat([layer.expert_bytes for layer in layers], layers[0].experts)
    spec = stage_spec(
        model,
        range(len(layers)),
        context=2048,
        chunk=_PROSE_TOKENS,
        cache_bytes=int(sizes.sum()),
        pcie_frac=0,
    )
    _, backend = _feed(spec, [encode(_PROSE.read_text())[:_PROSE_TOKENS]])
    profile = backend.take_routing_counts()

    hottest = np.argsort(-profile, kind="stable")[: len(sizes) // 2]
    spec = dataclasses.replace(
        spec, cache_bytes=int(sizes[hottest].sum()), routing_counts=tuple(profile)
    )
    rows = []
    for source in _CODE:
        tokens = encode(inspect.getsource(source))[:_CODE_TOKENS]
        figures, backend = _feed(spec, [[token] for token in tokens])
        routed = backend.take_routing_counts()
        rows.append(
            [
                f"{source.__name__}, {len(tokens)} tokens",
                f"{routed[hottest].sum() / routed.sum():.1%}",
                f"{figures['expert_hits'] / figures['expert_lookups']:.1%}",
                f"{figures['link_bytes'] / sizes.mean() / len(tokens):.2f}",
            ]
        )
    print_table(
        "Granite Q4_K_M on an emulated card, half of the experts cached, profiled on prose, "
        f"behind a link of {_LINK_GBPS:g} GB/s",
        ["Python's own source, a token at a time", "Fixed", "Adapting", "Swaps a token"],
        rows,
    )


def _feed(spec: StageSpec, steps: Sequence[Sequence[int]]) -> tuple[dict[str, float], Backend]:
    """Run each list of tokens as a step of a new stage, on an emulated card.

    Return the stage's counters by name, such as "expert_hits", and its back end.
    """
    card = Gpu.emulated(usable_cores(), memory_gib=4, link_gbps=_LINK_GBPS)
    stage = load_stage(spec, card, _LINK_GBPS)
    position = 0
    for tokens in steps:
        lane = Lane.DECODE if len(tokens) == 1 else Lane.LONG
        stage.run_whole(Step(0, lane, (Row(0, position, tokens),)), all_logits=True)
        position += len(tokens)
    return stage.meter.take(), stage.backend
