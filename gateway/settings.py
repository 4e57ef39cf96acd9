"""These settings hold everything that a gateway is started with."""

import contextlib
import dataclasses
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from evener.checkpoint import check_runnable, read_shape
from evener.checkpoint.draft import NONE
from evener.checkpoint.formats import Quantize
from evener.errors import InputError
from evener.pipeline.mmproj import NO_VISION, VisionOptions, encoder_shape
from evener.pipeline.stage_spec import MAX_YARN_FACTOR
from evener.planning.memory import check_kv_resident
from evener.planning.model_shape import ModelShape
from evener.planning.plan import PlanOptions, check_split
from evener.rpc.address import Address
from evener.rpc.auth import OPEN, Credentials
from gateway.scheduler.scheduler import Policy


@dataclass(frozen=True)
class Intervals:
    """The gateway waits this long before it tries something again. No flag sets these."""

    worker_retry_s: float = 0.25  # to call a worker that did not answer
    refused_worker_retry_s: float = 2.0  # to call one that was refused, say for its checkpoint
    plan_retry_s: float = 0.5  # to plan, after a failure that may pass by itself
    replan_s: float = 5.0  # to plan, after any other failure
    # To call a worker whose stage failed to load twice in a row, three times, and so on.
    backoff_s: tuple[float, ...] = (5, 10, 20, 40, 80, 160, 320)
    turn_s: float = 60.0  # to time a worker's device, while another's is still being timed
    review_s: float = 20.0  # to compare the plan in force with the timings so far


@dataclass(frozen=True)
class Defaults:
    """A request gets these values where it says nothing. Unset ones are left to the model."""

    sampling: Mapping[str, Any] = field(default_factory=dict)  # fields of `Sampling`
    dry_sequence_breakers: Sequence[str] | None = None
    seed: int | None = None
    max_tokens: int | None = None
    thinking: bool | None = None
    effort: str | None = None
    reasoning_budget: int | None = None
    chat_template: str | None = None  # its source
    template_variables: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Settings:
    model: str
    planner: Address
    workers: tuple[Address, ...]
    quantize: Quantize
    options: PlanOptions
    policy: Policy
    clients: Credentials = OPEN  # what the gateway asks of clients
    cluster: Credentials = OPEN  # what it presents to the planner and the workers
    disk_cache_gib: float = 0.0  # on each host
    rebalances: bool = False  # whether the gateway takes its own advice
    rope_scaling: str = "model"
    draft: str = NONE  # which draft layer: see `checkpoint.draft`
    vision: VisionOptions = NO_VISION
    drain_s: float = 30.0  # how long open requests may hold up a stop, or a change of pipeline
    rejoin_s: float = 10.0  # how long a lost worker is waited for
    aliases: tuple[str, ...] = ()  # the model's names for clients
    log_prompts: Path | None = None
    defaults: Defaults = field(default_factory=Defaults)
    intervals: Intervals = field(default_factory=Intervals)
    # This names the gateway's run to its workers.
    run_id: str = field(default_factory=lambda: secrets.token_hex(16))


def servable_shape(
    model: str,
    quantize: Quantize,
    options: PlanOptions,
    rope_scaling: str,
    draft: str = NONE,
    vision: VisionOptions = NO_VISION,
) -> tuple[ModelShape, list[str]]:
    """Return the model's shape, and the names of its parts that will not be run.

    This raises for every fault of the model or the flags that can be found without weights or
    workers. `rope_scaling` and `draft` are the values of `--rope-scaling` and `--draft`.
    """
    skipped = check_runnable(model)
    shape = read_shape(model, quantize, draft)
    if shape.draft_layer and "draft layer" in skipped:
        skipped.remove("draft layer")
    shape = dataclasses.replace(shape, encoder=encoder_shape(model, vision, options.chunk))
    if (shape.encoder or vision.is_turned_off) and "vision tower" in skipped:
        skipped.remove("vision tower")
    if options.split is not None:
        check_split(options.split, len(shape.layers), len(options.devices) or None)
    if options.kv_resident:
        check_kv_resident(shape, options.kv_resident, options.spec)
    context = options.context or 0
    if factor := yarn_factor(rope_scaling, shape, context):
        check_runnable(model, factor)
    if context / shape.trained_context > max(1, factor):
        raise InputError(
            f"--context is {context}, and {shape.name} was trained on {shape.trained_context} "
            "tokens. Lower it, or stretch the model with --rope-scaling yarn."
        )
    return shape, skipped


def yarn_factor(rope_scaling: str, shape: ModelShape, context: int) -> float:
    """Return the YaRN factor that `--rope-scaling` asks for, or 0 for the model's own scaling.

    `yarn` with no factor stretches the model's trained context to `context`, if that is longer.
    """
    kind, _, given = rope_scaling.partition(":")
    if rope_scaling == "model" or (rope_scaling == "yarn" and context <= shape.trained_context):
        return 0.0
    with contextlib.suppress(ValueError):
        factor = float(given or context / shape.trained_context)
        if kind == "yarn" and 1 <= factor <= MAX_YARN_FACTOR:
            return factor
    raise InputError(
        f"--rope-scaling is '{rope_scaling}'. Write model, yarn, or yarn:FACTOR, and stretch by "
        f"1 to {MAX_YARN_FACTOR} times."
    )
