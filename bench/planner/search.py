"""The speed of the planner's search, and what its shortcut for many cards loses."""

import dataclasses
import json
import sys
import tempfile
import time
import timeit
from pathlib import Path
from statistics import mean, median
from typing import get_args

from bench.peer import run_tool
from evener.planning.inventory import inventory_json
from evener.planning.plan import ObjectiveName, PlanOptions, PlanRequest
from planner_svc.constants import FITTED
from planner_svc.cost.tables import build_tables, search_space
from planner_svc.objectives import pick, workload_ms
from planner_svc.planner import rank
from planner_svc.request import make_problem
from planner_svc.search.space import Space
from testbed.machines import model_of, unequal_cards

_PROMPT_TOKENS = (29_000, 4096, 16_000)


def search() -> None:
    _time_rankings()
    _print_beam_loss()
    _time_command()


def _time_rankings() -> None:
    """Time whole rankings, alternatives included, under every objective on random machines."""
    print("cards  layers  rankings  proven best  median s  worst s")
    for cards, layers, machines in ((4, 48, 6), (8, 94, 3), (32, 94, 1)):
        exact = []
        seconds = []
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


def _print_beam_loss() -> None:
    """Print how much worse plans for 8 cards get under the inexact search that 32 cards need."""
    losses = [
        loss_when_inexact(PlanRequest(unequal_cards(8, seed), model_of(48), options))
        for seed in range(8)
        for options in (PlanOptions(objective=name) for name in ("decode", "prompt", "workload"))
    ]
    print(
        f"\nThe search for 32 cards, forced onto 8, {len(losses)} times: "
        f"mean loss {mean(losses):.2%}, worst {max(losses):.2%}"
    )


def _time_command() -> None:
    """Print how long the whole `evener plan` command takes for two cards."""
    with tempfile.TemporaryDirectory() as folder:
        inventory = Path(folder) / "inventory.json"
        inventory.write_text(json.dumps(inventory_json(unequal_cards(2, 0))))
        evener = Path(sys.executable).with_name("evener")
        command = evener, "plan", "qwen3.8-flash-next:IQ3_S", "--inventory", inventory
        runs = timeit.repeat(lambda: run_tool(*command), number=1, repeat=5)
    print(f"`evener plan` for two cards: median {median(runs):.2f} s, worst {max(runs):.2f} s")


def loss_when_inexact(request: PlanRequest) -> float:
    """Return the share by which the best plan's cost rises under the narrowest beam search.

    That is the search that 32 cards get. It is compared with the request's ordinary search.
    """
    problem = make_problem(request, FITTED)
    objective = request.options.objective
    tables = build_tables(problem)
    space = search_space(problem)

    def cost_ms(space: Space) -> float:
        found = pick(problem, tables, space, objective)
        assert found
        if objective == "decode":
            return tables.decode.total(found.placement)
        if objective == "workload":
            return workload_ms(problem, tables, found.placement)
        return tables.best_prefill(found.placement)[1]

    return cost_ms(dataclasses.replace(space, max_sets=0, beam_work=0)) / cost_ms(space) - 1
