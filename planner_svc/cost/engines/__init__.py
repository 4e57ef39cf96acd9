"""Each file says how one of the engines that can be planned for uses a card."""

from evener.planning.plan import EngineName
from planner_svc.cost.engines.base import EngineRules
from planner_svc.cost.engines.evener import EvenerRules
from planner_svc.cost.engines.llama_cpp import LlamaCppRules
from planner_svc.cost.engines.strata import StrataRules
from planner_svc.cost.interface import Problem

ENGINES: dict[EngineName, EngineRules] = {
    "evener": EvenerRules(),
    "strata": StrataRules(),
    "llama.cpp": LlamaCppRules(),
}


def engine_rules(problem: Problem) -> EngineRules:
    return ENGINES[problem.options.engine]
