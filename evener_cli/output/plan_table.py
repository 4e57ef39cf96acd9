"""Show the ranked plans as a table, within 80 columns."""

from rich.console import Console
from rich.text import Text

from evener.planning.memory import GIB, kv_capacity
from evener.planning.plan import EncoderPlan, Plan, Ranking, SpeedRange, StagePlan, format_split
from evener_cli.output.tables import figure, print_notes, print_table, short_name


def print_ranking(ranking: Ranking, console: Console) -> None:
    best = ranking.plans[0]
    is_drafted = any(plan.drafted_tps > plan.decode_tps for plan in ranking.plans)
    slots = "1 slot" if ranking.slots == 1 else f"{ranking.slots} slots"
    console.print(Text(ranking.model, "bold"), Text(f"on {ranking.engine}"))
    console.print(
        Text(
            f"{slots} of {ranking.context:,} tokens, {ranking.prompt_tokens:,}-token prompts, "
            f"ranked by {ranking.objective}"
        )
    )
    if ranking.engine == "evener" and ranking.slots > 1 and ranking.kv_tokens:
        console.print(Text(_pool_line(ranking)))
    console.print()
    print_notes(console, ("Warning", "yellow", ranking.warnings))
    print_table(
        console,
        [
            "#",
            "Devices",
            "Split",
            ">Chunk",
            ">Prefill\ntok/s",
            ">Decode\ntok/s",
            *([">Without\ndrafts"] if is_drafted else []),
            "Prefill\nlimited by",
        ],
        (_plan_row(place, plan, is_drafted) for place, plan in enumerate(ranking.plans, 1)),
        "Predicted speeds",
        first_style="bold green",
    )
    print_table(
        console,
        [
            "Device",
            "Layers",
            ">Cached\nexperts",
            ">Hit\nrate",
            ">Link\nGB/s",
            ">Link\nfactor",
            "Prefill\nms a chunk",
            "Decode\nms a step",
        ],
        map(_time_row, best.stages),
        "Plan 1, by stage",
    )
    print_table(
        console,
        ["Device", "Name", ">Dense", ">Experts", ">KV", ">Buffers", ">Runtime", ">Total", ">Free"],
        map(_memory_row, best.stages),
        "Plan 1, GiB during prefill with the KV cache full",
    )
    print_notes(
        console,
        ("Range", "green", [_range_note(best)] if best.prompt_range.high else []),
        ("Estimate", "dim", ranking.estimates),
        ("Measured", "green", [f"{id}: corrected by its timings." for id in ranking.calibrated]),
        (
            "KV",
            "cyan",
            [_resident_note(ranking)] if any(x.host_kv_bytes for x in best.stages) else [],
        ),
        ("RAM", "cyan", [*_tier_notes(best), *_conversation_notes(best)]),
        ("Kernels", "cyan", _fast_path_notes(best)),
        ("Drafts", "cyan", [_drafts_note(best, ranking.spec)] if ranking.spec else []),
        ("Images", "cyan", [_encoder_note(ranking.encoder)] if ranking.encoder else []),
        ("Left out", "cyan", ranking.left_out),
        ("Tip", "cyan", ranking.advice),
    )


def _fast_path_notes(plan: Plan) -> list[str]:
    """Say which of Evener's own kernels the plan counts on, a line for each set of devices."""
    devices: dict[tuple[str, ...], list[str]] = {}
    for stage in plan.stages:
        devices.setdefault(stage.fast_paths, []).append(stage.device)
    return [f"{' '.join(ids)}: {', '.join(paths)}." for paths, ids in devices.items() if paths]


def _encoder_note(place: EncoderPlan) -> str:
    gib = f"{place.memory_bytes / GIB:.1f} GiB"
    if place.is_on_card:
        return f"The vision encoder takes {gib} of {place.device}. --no-mmproj frees that."
    return f"The vision encoder runs on the CPU, and takes {gib} of RAM."


def _pool_line(ranking: Ranking) -> str:
    contexts = ranking.kv_tokens / kv_capacity(ranking.context)
    pool = f"KV pool of {ranking.kv_tokens:,} tokens"
    if contexts >= ranking.slots:
        return f"{pool}: a full context for each slot"
    return f"{pool}: the slots share {contexts:.1f} contexts (--kv-tokens)"


def _resident_note(ranking: Ranking) -> str:
    """Return the note for a plan whose KV cache is in the host's RAM, and only partly on cards."""
    gib = sum(stage.host_kv_bytes for stage in ranking.plans[0].stages) / GIB
    return (
        f"The cards keep {ranking.kv_resident:,} tokens of each slot. All keys and values are in "
        f"RAM, where they take {gib:.1f} GiB."
    )


def _tier_notes(plan: Plan) -> list[str]:
    """Say what shares of the experts lie on cards, in RAM and on disk.

    Say nothing if a host's RAM is unknown, or if all are on cards or all in RAM.
    """
    experts = sum(stage.experts for stage in plan.stages)
    on_cards = sum(stage.cached_experts for stage in plan.stages if stage.link_gbps)
    on_disk = sum(stage.disk_experts for stage in plan.stages)
    is_known = all(stage.ram_bytes is not None for stage in plan.stages)
    if not (is_known and (on_disk or 0 < on_cards < experts)):
        return []
    counts = {"on cards": on_cards, "in RAM": experts - on_cards - on_disk, "on disk": on_disk}
    shares = ", ".join(f"{count / experts:.0%} {tier}" for tier, count in counts.items() if count)
    return [f"Plan 1 has its experts {shares}."]


def _conversation_notes(plan: Plan) -> list[str]:
    """Say how much RAM the plan keeps for swapped-out KV caches and recurrent-state snapshots."""
    uses = []
    if parked_gib := sum(stage.parked_bytes for stage in plan.stages) / GIB:
        uses.append(f"{parked_gib:.2f} GiB for parked conversations (--park-gib)")
    if snapshot_gib := sum(stage.snapshot_bytes for stage in plan.stages) / GIB:
        # A slot that keeps no snapshot still needs one while its state is copied, saved or loaded.
        kept = {0: "states in transit, with no snapshot kept", 1: "1 snapshot a slot"}.get(
            plan.max_snapshots, f"{plan.max_snapshots} snapshots a slot"
        )
        uses.append(f"{snapshot_gib:.2f} GiB for {kept} (--snapshot-gib)")
    return [f"Plan 1 also takes up to {', and '.join(uses)}."] if uses else []


def _range_note(plan: Plan) -> str:
    def span(speeds: SpeedRange) -> str:
        return f"{figure(speeds.low)} to {figure(speeds.high)}"

    return (
        f"Expect plan 1 to prefill at {span(plan.prompt_range)} tok/s, and to decode at "
        f"{span(plan.decode_range)}{' without drafts' if plan.drafted_tps else ''}."
    )


def _drafts_note(plan: Plan, spec: int) -> str:
    """Say what speculative decoding, with up to `spec` drafts a step, does for the best plan."""
    if plan.draft_cost >= 1:
        return "A draft would cost plan 1 more than a step of its own, so none will be run."
    if plan.drafted_tps > plan.decode_tps:
        return (
            "Decode counts on the model's draft layer being right about two times in three. "
            "It backs off where it is not, and --spec 0 turns drafts off."
        )
    step_cost = 1 + spec * plan.draft_cost
    return (
        f"A reply that copies earlier text gets up to {spec} drafts a step, and then decodes at up "
        f"to {figure(plan.decode_tps * (1 + spec) / step_cost)} tok/s. --spec 0 turns drafts off."
    )


def _plan_row(place: int, plan: Plan, is_drafted: bool) -> list[str]:
    """Return the table row of the plan ranked `place`. `is_drafted` adds its undrafted speed."""
    return [
        str(place),
        " ".join(plan.devices),
        format_split(plan.split) or "-",
        str(plan.chunk),
        figure(plan.prompt_tps),
        figure(plan.headline_tps),
        *([figure(plan.decode_tps)] if is_drafted else []),
        plan.bottleneck,
    ]


def _time_row(stage: StagePlan) -> list[str]:
    """Return a stage's row in the table of layers, expert cache, link and predicted times."""
    has_link = stage.link_gbps is not None
    return [
        stage.device,
        f"{stage.first_layer}-{stage.end_layer - 1}",
        f"{stage.cached_experts}/{stage.experts}" if stage.experts else "-",
        f"{stage.hit_rate:.0%}" if stage.experts else "-",
        f"{stage.link_gbps:.1f}" if has_link else "-",
        f"{stage.link_scale:.1f}" if has_link else "-",
        f"{figure(stage.prompt_ms)} {stage.prompt_limit}",
        f"{figure(stage.decode_ms)} {stage.decode_limit}",
    ]


def _memory_row(stage: StagePlan) -> list[str]:
    memory = stage.memory
    sizes = (
        memory.dense_bytes,
        memory.expert_bytes,
        memory.kv_bytes,
        memory.buffer_bytes,
        memory.runtime_bytes,
        memory.total_bytes,
    )
    name = short_name(stage.name)
    free = f"{stage.free_bytes / GIB:.2f}" if stage.free_bytes else "?"
    return [stage.device, name, *(f"{size / GIB:.2f}" for size in sizes), free]
