"""The speed of the planner's search, and what its shortcut for many cards loses."""

import dataclasses
import json
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import mean, median
from typing import get_args

from evener.planning.inventory import Device, Host, Inventory, inventory_json
from evener.planning.model_shape import ModelShape
from evener.planning.plan import ObjectiveName, PlanOptions, PlanRequest
from evener.planning.presets import preset_shape
from planner_svc.constants import FITTED
from planner_svc.objectives import pick, workload_ms
from planner_svc.problem import make_problem
from planner_svc.ranking import rank
from planner_svc.space import Space
from planner_svc.tables import build_tables

_PROMPT_TOKENS = (29_000, 4096, 16_000)
_CARDS = {
    "RTX 4090": 24,
    "RTX 3090": 24,
    "RTX 5080": 16,
    "RTX 4060 Ti": 16,
    "RTX 3060": 12,
    "RTX 2080 Ti": 11,
    "Tesla P40": 24,
    "Tesla V100": 32,
    "RTX 5090": 32,
    "RTX 3080": 10,
}


def search() -> None:
    """Time whole rankings, alternatives included, under every objective on random machines."""
    print("cards  layers  rankings  proven best  median s  worst s")
    for cards, layers, machines in ((4, 48, 6), (8, 94, 3), (32, 94, 1)):
        exact, seconds = [], []
        for seed in range(machines):
            for objective in get_args(ObjectiveName):
                tokens = _PROMPT_TOKENS[seed % len(_PROMPT_TOKENS)]
                options = PlanOptions(objective=objective, context=32_768, prompt_tokens=tokens)
                request = PlanRequest(unequal_cards(cards, seed), model_of(layers), options)
                start = time.perf_counter()
                exact.append(rank(request).exact)
                seconds.append(time.perf_counter() - start)
        print(
            f"{cards:5}{layers:8}{len(exact):10}{sum(exact):13}"
            f"{median(seconds):10.2f}{max(seconds):9.2f}"
        )

    losses = [
        loss_when_inexact(PlanRequest(unequal_cards(8, seed), model_of(48), options))
        for seed in range(8)
        for options in (PlanOptions(objective=name) for name in ("decode", "prompt", "workload"))
    ]
    print(
        f"\nThe search for 32 cards, forced onto 8, {len(losses)} times: "
        f"mean loss {mean(losses):.2%}, worst {max(losses):.2%}"
    )

    with tempfile.TemporaryDirectory() as folder:
        inventory = Path(folder) / "inventory.json"
        inventory.write_text(json.dumps(inventory_json(unequal_cards(2, 0))))
        command = [
            str(Path(sys.executable).with_name("evener")),
            "plan",
            "qwen3.8-flash-next:IQ3_S",
        ]
        command += ["--inventory", str(inventory)]
        runs = [
            _seconds(lambda: subprocess.run(command, check=True, stdout=subprocess.DEVNULL))
            for _ in range(5)
        ]
    print(f"`evener plan` for two cards: median {median(runs):.2f} s, worst {max(runs):.2f} s")


def _seconds(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def unequal_cards(count: int, seed: int) -> Inventory:
    """One host's cards, no two with the same free memory and link."""
    chance = random.Random(seed)
    devices = tuple(
        Device(
            f"gpu{index}",
            name,
            free_gib=round(_CARDS[name] - chance.uniform(0.3, 1.5), 2),
            h2d_gbps=round(chance.choice([1.6, 3, 6, 12, 24, 24]) * chance.uniform(0.95, 1.05), 2),
        )
        for index, name in enumerate(chance.choices(list(_CARDS), k=count))
    )
    return Inventory((Host("rig", 256, devices),))


def model_of(layer_count: int) -> ModelShape:
    """A preset's unequal layers, repeated to any depth."""
    shape = preset_shape("qwen3.8-flash-next:IQ3_S")
    assert shape
    layers = tuple(shape.layers[index % len(shape.layers)] for index in range(layer_count))
    return dataclasses.replace(shape, layers=layers)


def loss_when_inexact(request: PlanRequest) -> float:
    """How much more the objective's figure costs with the narrow beam that 32 cards get."""
    problem = make_problem(request, FITTED)
    objective, tables, space = request.options.objective, build_tables(problem), Space.of(problem)

    def figure(space: Space) -> float:
        found = pick(problem, tables, space, objective)
        assert found
        if objective == "decode":
            return tables.decode.total(found.placement)
        if objective == "workload":
            return workload_ms(problem, tables, found.placement)
        return tables.best_read(found.placement)[1]

    return figure(dataclasses.replace(space, max_sets=0, beam_work=0)) / figure(space) - 1
