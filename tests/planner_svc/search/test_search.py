"""Properties of the search, against an enumeration of every placement."""

import contextlib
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
from evener.presets import require_preset
from planner_svc.constants import FITTED
from planner_svc.cost.tables import build_tables, search_space
from planner_svc.kv_pool import with_default_pool
from planner_svc.objectives import pick
from planner_svc.planner import rank
from planner_svc.request import make_problem
from planner_svc.search import branch_and_bound
from planner_svc.search.goal import Placement
from testbed.machines import model_of, unequal_cards
from tests.planner_svc.search.strategies import requests

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=80)
TIE = 1 + 1e-6


class Priced(NamedTuple):
    prefill: float
    decode: float
    weighted: float
    workload: float
    devices: tuple[int, ...]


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
        return Priced(
            prefill, tables.decode.total(placement), weighted, workload, placement.devices
        )

    @functools.cached_property
    def by_choice(self) -> dict[tuple[int, ...], list[Priced]]:
        choices = {}
        for priced in self.fitting:
            choices.setdefault(priced.devices, []).append(priced)
        return choices

    def baseline(self, choice) -> Priced:
        fitting = self.by_choice[choice]
        least = min(p.weighted for p in fitting)
        return min((p for p in fitting if p.weighted <= least * TIE), key=lambda p: p.decode)

    def rule(self, choice, tolerance=0.0, cap=math.inf) -> Priced:
        """What `interactive` picks on one choice of devices."""
        cap = min(cap, self.baseline(choice).decode * (1 + tolerance)) * TIE
        allowed = [p for p in self.by_choice[choice] if p.decode <= cap]
        least = min(p.prefill for p in allowed)
        return min((p for p in allowed if p.prefill <= least * TIE), key=lambda p: p.decode)

    def figure(self, priced: Priced) -> float:
        by_objective = {"decode": priced.decode, "workload": priced.workload}
        return by_objective.get(self.options.objective, priced.prefill)

    def best_figure(self) -> float:
        if self.options.objective != "interactive":
            return min(map(self.figure, self.fitting))
        tolerance = self.options.decode_tolerance
        picks = [self.rule(choice) for choice in self.by_choice]
        cap = min(p.decode for p in picks) * max(1 / 0.95, 1 + tolerance)
        if len(list(search_space(self.problem).orders())) == 1:
            cap = math.inf
        near = [p.devices for p in picks if p.decode <= cap * TIE]
        return min(self.rule(choice, tolerance, cap).prefill for choice in near)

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


def with_options(request: PlanRequest, **options) -> PlanRequest:
    return dataclasses.replace(request, options=dataclasses.replace(request.options, **options))


@seeded
@given(requests(objective=st.just("interactive"), use_all_devices=st.just(False)), st.data())
def test_on_stated_devices_interactive_follows_its_rule_exactly(request, data):
    request = with_options(request, slots=1)
    brute = BruteForce(request)
    assume(brute.fitting)
    choice = data.draw(st.sampled_from(sorted(brute.by_choice)))
    ids = tuple(request.inventory.devices[index].id for index in choice)
    plan = rank(with_options(request, devices=ids, top=1)).plans[0]
    tolerance = request.options.decode_tolerance
    assert 1000 / plan.decode_tps <= brute.baseline(choice).decode * (1 + tolerance) * TIE**2
    prefill_ms = 1000 * request.options.prompt_tokens / plan.prompt_tps
    assert prefill_ms == pytest.approx(brute.rule(choice, tolerance).prefill, rel=3e-6)


@settings(seeded, max_examples=12)
@given(st.integers(2, 3), st.integers(0, 10**6), st.sampled_from(["gpt-oss-120b", "glm-4.5-air"]))
def test_the_pick_prefills_fastest_of_the_choices_within_five_percent_of_the_best_decode(
    count, seed, model
):
    cards = unequal_cards(count, seed)
    options = PlanOptions(context=32_768, kv_tokens=32_768, top=1)
    request = PlanRequest(cards, require_preset(model), options)
    choices = []
    for size in range(1, count + 1):
        for ids in itertools.permutations([card.id for card in cards.devices], size):
            with contextlib.suppress(NoRoomError):
                choices.append(rank(with_options(request, devices=ids)).plans[0])
    plan = plans_or_reject(request)[0]
    floor = 0.95 * max(choice.decode_tps for choice in choices)
    fastest = max(choice.prompt_tps for choice in choices if choice.decode_tps >= floor)
    assert plan.decode_tps * TIE >= floor
    assert plan.prompt_tps == pytest.approx(fastest, rel=3e-6)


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
