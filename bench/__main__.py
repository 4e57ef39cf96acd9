"""Runs the named benchmarks, or the default ones."""

import argparse
import importlib
import inspect
import os

BENCHMARKS = {
    "peer": "peer:build_server",
    "speed": "speed:one_stage",
    "speed-split": "speed:two_stages",
    "wide": "speed:wide",
    "thin": "speed:thin",
    "limits": "limits:limits",
    "ram": "ram:ram",
    "sampling": "sampling:sampling",
    "agent-turn": "agent_turn:agent_turn",
    "images": "images:images",
    "schema": "schema:schema",
    "drafts": "scheduler.drafts:drafts",
    "mtp": "scheduler.drafts:draft_layer",
    "pieces": "scheduler.pieces:pieces",
    "restore": "conversations:restore",
    "rebalance": "conversations:rebalance",
    "contention": "contention:contention",
    "bodies": "stress:bodies",
    "crowd": "stress:crowd",
    "queue": "stress:queue",
    "simulated": "scheduler.simulated:simulated",
    "planner-field": "planner.field:field",
    "predictions": "planner.predictions:predictions",
    "planner-search": "planner.search:search",
    "perplexity": "perplexity:perplexity",
    "rigs": "offload.rigs:rigs",
    "slow-link": "offload.slow_link:slow_link",
    "two-cards": "offload.two_cards:two_cards",
    "hit-rate": "offload.hit_rate:hit_rate",
    "counts": "offload.counts:counts",
    "draft-counts": "drafts.counts:draft_counts",
    "gpu": "offload.gpu:gpu",
    "gpu-full": "offload.gpu:full",
    "gpu-split": "offload.gpu_plans:split",
    "gpu-deep": "offload.gpu_plans:deep",
    "gpu-tiny": "offload.gpu:tiny",
    "gpu-ram": "gpu_ram:gpu_ram",
    "gpu-drafts": "drafts.gpu:full",
    "gpu-drafts-tiny": "drafts.gpu:tiny",
}

parser = argparse.ArgumentParser(prog="make bench NAME=", description=", ".join(BENCHMARKS))
parser.add_argument("names", nargs="*", metavar="NAME", help="default: all that need no GPU")
options, rest = parser.parse_known_args()
names = options.names or [name for name in BENCHMARKS if not name.startswith("gpu")]
if unknown := set(names) - BENCHMARKS.keys():
    parser.error(f"no benchmark is named {min(unknown)}. There are: {', '.join(BENCHMARKS)}")
# Peers run without drafts, and so does Evener in a benchmark that does not ask for them.
os.environ["EVENER_SPEC"] = "0"
for name in names:
    module, function = BENCHMARKS[name].split(":")
    print(f"\n== {name}", flush=True)
    benchmark = getattr(importlib.import_module(f"bench.{module}"), function)
    if inspect.signature(benchmark).parameters:  # the benchmark parses options of its own
        benchmark(rest)
    elif rest:
        parser.error(f"{name} takes no options, and was given {' '.join(rest)}")
    else:
        benchmark()
