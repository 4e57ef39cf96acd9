"""The speed of the planner's search, and what its shortcut for many cards loses."""

import dataclasses
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import mean, median
from typing import get_args

from evener.planning.inventory import inventory_json
from evener.planning.plan import ObjectiveName, PlanOptions, PlanRequest
from planner_svc.constants import FITTED
from planner_svc.cost.tables import build_tables, search_space
from planner_svc.objectives import pick, workload_ms
from planner_svc.planner import rank
from planner_svc.request import make_problem
from planner_svc.search.space import Space
from tests.support.machines import model_of, unequal_cards

_PROMPT_TOKENS = (29_000, 4096, 16_000)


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


def loss_when_inexact(request: PlanRequest) -> float:
    """How much more the objective's figure costs with the narrow beam that 32 cards get."""
    problem = make_problem(request, FITTED)
    objective, tables, space = (
        request.options.objective,
        build_tables(problem),
        search_space(problem),
    )

    def figure(space: Space) -> float:
        found = pick(problem, tables, space, objective)
        assert found
        if objective == "decode":
            return tables.decode.total(found.placement)
        if objective == "workload":
            return workload_ms(problem, tables, found.placement)
        return tables.best_prefill(found.placement)[1]

    return figure(dataclasses.replace(space, max_sets=0, beam_work=0)) / figure(space) - 1
