"""Properties of the search, against an enumeration of every placement."""

import dataclasses
import functools
import itertools
import math
from typing import NamedTuple

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from evener.errors import NoRoomError
from evener.planning.inventory import Inventory
from evener.planning.plan import PlanOptions, PlanRequest
from planner_svc.constants import FITTED
from planner_svc.cost.tables import build_tables, search_space
from planner_svc.kv_pool import with_default_pool
from planner_svc.objectives import pick
from planner_svc.planner import rank
from planner_svc.request import make_problem
from planner_svc.search import branch_and_bound
from planner_svc.search.goal import Placement
from tests.planner_svc.search.strategies import requests
from tests.support.machines import model_of, unequal_cards

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=80)
TIE = 1 + 1e-6


class Priced(NamedTuple):
    prefill: float
    decode: float
    weighted: float
    workload: float


class BruteForce:
    """The objectives as the manual words them, over every order, subset, split and chunk."""

    def __init__(self, request: PlanRequest) -> None:
        self.options = request.options
        self.problem = with_default_pool(make_problem(request, FITTED))
        self.tables = build_tables(self.problem)

    @functools.cached_property
    def fitting(self) -> list[Priced]:
        devices, layers = len(self.problem.devices), self.problem.layer_count
        in_order = self.options.cost_model == "reference"
        orders = itertools.combinations if in_order else itertools.permutations
        every = [
            Placement(order, (0, *split, layers))
            for count in range(devices if self.options.use_all_devices else 1, devices + 1)
            for order in orders(range(devices), count)
            for split in itertools.combinations(range(1, layers), count - 1)
        ]
        return [p for p in map(self.price, every) if p.prefill < math.inf]

    def price(self, placement: Placement) -> Priced:
        tables = self.tables
        terms = {mode: table.terms(placement) for mode, table in tables.prefill.items()}
        cuts = len(placement.devices) - 1
        prefill = min(
            (
                r.sum_weight * sum(t) + r.max_weight * max(t) + r.delay_ms * cuts
                for r, t in terms.items()
                if math.inf not in t
            ),
            default=math.inf,
        )
        answers = self.options.output_tokens * tables.batch_decode.total(placement)
        weighted = min(table.total(placement) for table in tables.weighted_decode)
        workload = self.problem.slots * prefill + answers
        return Priced(prefill, tables.decode.total(placement), weighted, workload)

    def baseline(self) -> Priced:
        least = min(p.weighted for p in self.fitting)
        return min((p for p in self.fitting if p.weighted <= least * TIE), key=lambda p: p.decode)

    def figure(self, priced: Priced) -> float:
        by_objective = {"decode": priced.decode, "workload": priced.workload}
        return by_objective.get(self.options.objective, priced.prefill)

    def best_figure(self) -> float:
        cap = math.inf
        if self.options.objective == "interactive":
            cap = self.baseline().decode * (1 + self.options.decode_tolerance) * TIE
        return min(self.figure(p) for p in self.fitting if p.decode <= cap)

    def searched(self, **space):
        changed = dataclasses.replace(search_space(self.problem), **space)
        options = self.options
        return pick(self.problem, self.tables, changed, options.objective, options.decode_tolerance)


@settings(seeded, max_examples=200)
@given(requests())
def test_the_search_equals_brute_force(request):
    brute = BruteForce(request)
    found = brute.searched()
    assert (found is None) == (not brute.fitting)
    if found:
        assert found.exact
        figure = brute.figure(brute.price(found.placement))
        assert figure == pytest.approx(brute.best_figure(), rel=3e-6)


@pytest.mark.parametrize("objective", ["interactive", "prompt", "workload"])
@pytest.mark.parametrize("seed", range(3))
def test_the_search_equals_brute_force_when_it_must_cut_bands(monkeypatch, objective, seed):
    # Small cases are otherwise settled by the first walks.
    monkeypatch.setattr(branch_and_bound, "_QUICK_WIDTH", 0)
    monkeypatch.setattr(branch_and_bound, "_BAND_WIDTH", 1)
    shape = model_of(12)
    heavy = [dataclasses.replace(x, expert_bytes=6 * x.expert_bytes) for x in shape.layers]
    options = PlanOptions(objective=objective, decode_tolerance=0.1, prompt_tokens=20_000)
    shape = dataclasses.replace(shape, layers=tuple(heavy))
    brute = BruteForce(PlanRequest(unequal_cards(4, seed), shape, options))
    found = brute.searched()
    assert found.exact
    assert brute.figure(brute.price(found.placement)) == pytest.approx(brute.best_figure(), 3e-6)


@seeded
@given(requests())
def test_the_search_for_many_cards_finds_a_plan_and_claims_only_what_it_proved(request):
    brute = BruteForce(request)
    assume(brute.fitting)
    found = brute.searched(max_sets=0, beam_work=0)
    figure = brute.figure(brute.price(found.placement))
    assert figure <= TIE**3 * brute.best_figure() if found.exact else figure < math.inf


@pytest.mark.parametrize("objective", ["decode", "prompt", "workload"])
@pytest.mark.parametrize("seed", range(2))
def test_the_search_for_many_cards_loses_under_two_percent_on_real_ones(objective, seed):
    brute = BruteForce(
        PlanRequest(unequal_cards(6, seed), model_of(48), PlanOptions(objective=objective))
    )
    beam, proven = (
        brute.figure(brute.price(brute.searched(**space).placement))
        for space in ({"max_sets": 0, "beam_work": 0}, {})
    )
    assert beam <= 1.02 * proven


@seeded
@given(requests(objective=st.just("interactive")))
def test_interactive_keeps_its_guard_and_prefills_no_slower_than_its_baseline(request):
    brute = BruteForce(request)
    assume(brute.fitting)
    plan, baseline = rank(request).plans[0], brute.baseline()
    allowed_ms = baseline.decode * (1 + request.options.decode_tolerance)
    assert 1000 / plan.decode_tps <= allowed_ms * TIE**2
    assert 1000 * request.options.prompt_tokens / plan.prompt_tps <= baseline.prefill * TIE**2


def improved(inventory: Inventory, wanted: str, figure: str, factor: float) -> Inventory:
    def better(record):
        return dataclasses.replace(record, **{figure: getattr(record, figure) * factor})

    hosts = [
        better(host)
        if figure == "ram_gib"
        else dataclasses.replace(
            host, devices=tuple(better(d) if d.id == wanted else d for d in host.devices)
        )
        for host in inventory.hosts
    ]
    return Inventory(tuple(hosts))


@settings(seeded, max_examples=150)
@given(
    requests(
        objective=st.sampled_from(["decode", "prompt"]),
        chunk=st.sampled_from([512, 4096]),
        top=st.just(1),
    ),
    st.sampled_from(["h2d_gbps", "free_gib", "ram_gib"]),
    st.sampled_from([1.02, 1.5, 8]),
    st.data(),
)
def test_a_faster_link_or_more_memory_never_worsens_the_optimised_speed(
    request, figure, factor, data
):
    cards = [device.id for device in request.inventory.devices if device.kind == "gpu"]
    assume(cards)
    # Evener's workers choose tiles and stacks by room alone, and so not always the fastest.
    options = request.options
    case = options.engine, options.cost_model, options.objective, figure
    assume(case != ("evener", "physical", "prompt", "free_gib"))
    inventory = improved(request.inventory, data.draw(st.sampled_from(cards)), figure, factor)
    speed = f"{request.options.objective}_tps"
    before = plans_or_reject(request)[0]
    after = rank(dataclasses.replace(request, inventory=inventory)).plans[0]
    assert getattr(after, speed) * TIE**2 >= getattr(before, speed)


@seeded
@given(requests())
def test_every_plan_fits_and_covers_each_layer_once(request):
    for plan in plans_or_reject(request):
        layers = [layer for s in plan.stages for layer in range(s.first_layer, s.end_layer)]
        assert layers == list(range(len(request.shape.layers)))
        assert len(set(plan.devices)) == len(plan.stages)
        stages = {stage.device: stage for stage in plan.stages}
        for host in request.inventory.hosts:
            unmapped = 0
            for device in (device for device in host.devices if device.id in stages):
                memory = stages[device.id].memory
                if device.kind == "gpu":
                    assert memory.total_bytes <= device.free_gib * 2**30
                else:
                    unmapped += memory.total_bytes - memory.dense_bytes - memory.expert_bytes
            assert unmapped <= host.ram_gib * 2**30


def plans_or_reject(request: PlanRequest):
    try:
        return rank(request).plans
    except NoRoomError:
        assume(False)


def test_many_unequal_cards_get_a_plan_that_says_it_is_not_proven_best():
    options = PlanOptions(objective="prompt", chunk=2048, top=1)
    ranking = rank(PlanRequest(unequal_cards(32, 0), model_of(24), options))
    assert not ranking.exact
    assert any("not exhaustive" in warning for warning in ranking.warnings)
