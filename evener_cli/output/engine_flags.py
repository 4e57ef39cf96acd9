"""Write a plan as a command line for llama.cpp or Strata."""

import shlex
from dataclasses import dataclass

from evener.planning.inventory import Inventory
from evener.planning.memory import GIB
from evener.planning.plan import Plan, PlanOptions, PlanRequest, Ranking, format_split, strata_slots

_LLAMA_KV = {"f16": "f16", "int8": "q8_0", "f32": "f32"}
_STRATA_KV = {"f16": "fp16", "int8": "int8"}


@dataclass(frozen=True)
class Launch:
    environment: dict[str, str]
    program: str
    arguments: list[str]
    notes: list[str]

    def shell(self) -> str:
        settings = [f"{name}={shlex.quote(value)}" for name, value in self.environment.items()]
        return " ".join([*settings, shlex.join([self.program, *self.arguments])])


def launch(plan: Plan, ranking: Ranking, request: PlanRequest) -> Launch:
    """Return the llama-server or Strata command that runs the plan, less the model's arguments."""
    environment, notes = _select_cards(plan, request.inventory)
    if ranking.engine == "strata":
        arguments = _strata(plan, ranking, request.options)
        if request.options.split is None and _has_less_ram_than_experts(request):
            arguments.append("--resident-experts")
        return Launch(environment, "strata", arguments, notes)
    return Launch(environment, "llama-server", _llama_cpp(plan, ranking, request.options), notes)


def _has_less_ram_than_experts(request: PlanRequest) -> bool:
    expert_gib = sum(x.experts * x.expert_bytes for x in request.shape.layers) / GIB
    return any(host.ram_gib and host.ram_gib < expert_gib for host in request.inventory.hosts)


def _strata(plan: Plan, ranking: Ranking, options: PlanOptions) -> list[str]:
    """Return the arguments that make the Strata engine run this plan."""
    split = []
    slots = strata_slots(ranking.slots, len(plan.stages))
    if plan.split:
        # Without the second flag, older versions keep all layers' dense weights on every card.
        split = ["--layer-split", format_split(plan.split), "--trim-stage-weights"]
    return split + _arguments(
        ("--prefill", plan.chunk),
        ("--max-context", ranking.context),
        ("--kv", _STRATA_KV[options.kv]),
        ("--kv-resident", options.kv_resident),
        ("--batch", slots if slots > 1 else None),
        ("--pcie-frac", options.pcie_frac),
    )


def _llama_cpp(plan: Plan, ranking: Ranking, options: PlanOptions) -> list[str]:
    """Return the arguments that make llama.cpp run this plan."""
    # llama.cpp puts layer i on the first card whose running share of -ts is above i / n, where n
    # counts the output layer and a draft layer if the file has one. Two more on the last card
    # place every cut rightly in both cases.
    shares = [stage.end_layer - stage.first_layer for stage in plan.stages]
    shares[-1] += 2
    on_host = "|".join(str(layer) for stage in plan.stages for layer in stage.host_expert_layers)
    return _arguments(
        ("-ngl", 999),
        ("-sm", "layer"),
        ("-ts", ",".join(map(str, shares)) if plan.split else None),
        ("-ot", rf"blk\.({on_host})\.ffn_.*_exps=CPU" if on_host else None),
        ("--moe-cache-mib", (ranking.moe_cache_mib or None) if on_host else None),
        ("-c", ranking.slots * ranking.context),
        ("-np", ranking.slots),
        # Stages overlap only between the chunks of one logical batch.
        ("-b", plan.chunk * (1 if on_host else 4 * len(plan.stages))),
        ("-ub", plan.chunk),
        ("-fa", "on"),
        ("-ctk", _LLAMA_KV[options.kv]),
        ("-ctv", _LLAMA_KV[options.kv]),
    )


def _arguments(*flags: tuple[str, object]) -> list[str]:
    """Flatten pairs of a flag and its value, leaving out those whose value is None."""
    return [str(word) for flag in flags if flag[1] is not None for word in flag]


def _select_cards(plan: Plan, inventory: Inventory) -> tuple[dict[str, str], list[str]]:
    """Return the variables that show an engine just the plan's cards in order, and any notes."""
    card_and_index = {
        device.id: (device, position if device.index is None else device.index)
        for host in inventory.hosts
        for position, device in enumerate(d for d in host.devices if d.kind == "gpu")
    }
    by_hand = f"Give the engine its cards in this order: {', '.join(plan.devices)}."
    if not card_and_index.keys() >= set(plan.devices):
        return {}, ["These flags place layers on cards; this plan has a CPU stage."]
    if len({stage.host for stage in plan.stages}) > 1:
        return {}, [f"The plan spans several hosts, which these flags do not connect. {by_hand}"]
    cards = [card_and_index[device][0] for device in plan.devices]
    indexes = ",".join(str(card_and_index[device][1]) for device in plan.devices)
    makers = {_maker(card.name) for card in cards}
    if makers == {"amd"}:
        return {"HIP_VISIBLE_DEVICES": indexes}, []
    if makers != {"nvidia"}:
        return {}, [by_hand]
    if all(card.uuid for card in cards):
        return {"CUDA_VISIBLE_DEVICES": ",".join(str(card.uuid) for card in cards)}, []
    # CUDA otherwise numbers the fastest card first, unlike nvidia-smi.
    return {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", "CUDA_VISIBLE_DEVICES": indexes}, []


def _maker(name: str) -> str:
    words = set(name.lower().replace("(", " ").split())
    if words & {"amd", "radeon", "rx", "instinct", "mi50", "mi60", "mi100", "mi210", "r9700"}:
        return "amd"
    return "intel" if words & {"intel", "arc"} else "nvidia"
