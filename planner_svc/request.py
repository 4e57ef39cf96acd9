"""Check a plan request and resolve its defaults."""

import dataclasses
import math

import numpy as np

from evener.errors import InputError
from evener.planning.memory import GIB, kv_pool_tokens
from evener.planning.model_shape import ModelShape
from evener.planning.plan import MAX_LAYERS, MAX_TOKENS, PlanOptions, PlanRequest, check_split
from evener.records import check_range, did_you_mean
from planner_svc.constants import Constants
from planner_svc.cost.engines import ENGINES
from planner_svc.cost.interface import Problem
from planner_svc.cost.tables import COST_MODELS
from planner_svc.hardware.resolve import ResolvedDevice, resolve_devices

# The context of a request that states none, until `context.py` has lengthened it.
BASE_CONTEXT = 8192
# A CPU streams no weights, so a larger chunk gains next to nothing and holds up other slots,
# once each expert gets enough of its tokens for the matrix kernels.
CPU_CHUNK = 512
_CPU_TOKENS_PER_EXPERT = 40
_MIN_COUNTS_PER_EXPERT = 100


def make_problem(request: PlanRequest, fit: Constants) -> Problem:
    """Check the request, and return it with its defaults and its devices' figures resolved.

    `fit` holds the cost model's fitted constants. A KV pool that the options leave open gets its
    smallest size here, one context, since that decides what can fit.
    """
    shape = request.shape
    options = request.options
    devices = _less_reserves(resolve_devices(request.inventory, fit), options)
    _check_shape(shape)
    _check_placement(options, [device.id for device in devices], shape)
    engine = ENGINES[options.engine]
    engine.check(options)
    engine.check_model(shape, options)
    asked = options.prompt_tokens + options.output_tokens if options.prompt_tokens else 0
    context = options.context or max(asked, min(shape.trained_context, BASE_CONTEXT))
    prompt_tokens = options.prompt_tokens or max(1, context // 2)
    if prompt_tokens > context:
        raise InputError(f"--prompt-tokens {prompt_tokens} is more than --context {context}.")
    options.check_pool(context)
    slots = options.slots or engine.default_slots
    pool = kv_pool_tokens(slots, context, options.kv_tokens or context)
    experts = max(layer.experts for layer in shape.layers)
    cpu_chunk = max(CPU_CHUNK, _CPU_TOKENS_PER_EXPERT * experts // max(1, shape.top_k))
    max_chunk = cpu_chunk if all(device.is_cpu for device in devices) else MAX_TOKENS
    return Problem(
        shape=shape,
        options=options,
        fit=fit,
        devices=devices,
        slots=slots,
        context=context,
        kv_tokens=pool if engine.pools_kv else slots * context,
        prompt_tokens=prompt_tokens,
        chunks=_holding_an_image(_chunks(options, prompt_tokens, max_chunk), request),
        hit_curve=_hit_curve(request),
    )


def _less_reserves(
    devices: tuple[ResolvedDevice, ...], options: PlanOptions
) -> tuple[ResolvedDevice, ...]:
    """Return the devices with each card's --reserve-gib taken off its free memory."""
    named = {reserve.device for reserve in options.reserve_gib}
    cards = [device.id for device in devices if not device.is_cpu]
    if unknown := sorted(named - {"", *cards}):
        among = f" among {', '.join(cards)}" if cards else ""
        raise InputError(f"--reserve-gib: there is no card '{unknown[0]:.60}'{among}.")

    def less(card: ResolvedDevice) -> ResolvedDevice:
        if not (gib := options.reserved_gib(card.id)):
            return card
        note = f"{card.id}: {gib:g} GiB of its free memory is reserved, and not counted."
        return dataclasses.replace(
            card,
            free_bytes=max(0.0, card.free_bytes - gib * GIB),
            estimates=(*card.estimates, note),
        )

    return tuple(device if device.is_cpu else less(device) for device in devices)


def _hit_curve(request: PlanRequest) -> tuple[float, ...]:
    """Return the expert cache's hit rate at 65 even steps, from no experts cached to all.

    The curve comes from the profile's routing counts, with the most used experts cached first. It
    is empty if there are too few counts to outweigh noise.
    """
    counts = np.array(request.profile.routing_counts)
    layers = request.shape.layers
    expert_count = sum(layer.experts for layer in layers)
    if len(counts) not in (0, expert_count):
        raise InputError(f"There are {len(counts)} routing counts for {expert_count} experts.")
    by_layer = np.split(counts, np.cumsum([layer.experts for layer in layers])[:-1])
    # A stage without a cache counts nothing, and every layer is routed equally often.
    shares = [row / row.sum() for row in by_layer if row.sum() > _MIN_COUNTS_PER_EXPERT * len(row)]
    if not shares:
        return ()
    cumulative = np.cumsum([0, *np.sort(np.concatenate(shares))[::-1]])
    steps = np.interp(
        np.linspace(0, 1, 65), np.linspace(0, 1, len(cumulative)), cumulative / cumulative[-1]
    )
    return tuple(steps.tolist())


def _chunks(options: PlanOptions, tokens: int, max_chunk: int) -> tuple[int, ...]:
    """Return the chunk sizes worth trying for a prompt of this many tokens, rising."""
    if options.chunk:
        return (options.chunk,)
    if fixed := COST_MODELS[options.cost_model].FIXED_CHUNK:
        return (min(fixed, max_chunk),)
    offered = ENGINES[options.engine].chunk_sizes
    sizes = [size for size in offered if size <= max_chunk]
    # Of sizes that cut the prompt into as many chunks, the smallest leaves the most room.
    by_count = {math.ceil(tokens / size): size for size in reversed(sizes)}
    return tuple(sorted(by_count.values()))


def _holding_an_image(chunks: tuple[int, ...], request: PlanRequest) -> tuple[int, ...]:
    """Return the chunk sizes, each raised if need be to hold a whole image.

    In some models an image's tokens all attend to each other, so they must be in one step.
    """
    encoder = request.shape.encoder
    if not encoder or request.options.engine != "evener":
        return chunks
    if (stated := request.options.chunk) and stated < encoder.min_chunk:
        raise InputError(
            f"--chunk {stated} cannot hold an image of {encoder.min_chunk} tokens, which this "
            "model reads in one step. Raise it, or start with a lower --image-max-tokens."
        )
    return tuple(sorted({max(size, encoder.min_chunk) for size in chunks}))


def _check_shape(shape: ModelShape) -> None:
    check_range("The model's layer count", len(shape.layers), 1, MAX_LAYERS)
    check_range("The model's trained_context", shape.trained_context, 1, 2**32)
    for layer in shape.layers:
        check_range("A layer's flops_per_token", layer.flops_per_token, 1, 10**15)
        check_range("A layer's dense_bytes", layer.dense_bytes, 1, 2**40)


def _check_placement(options: PlanOptions, ids: list[str], shape: ModelShape) -> None:
    """Refuse --devices or a --layer-split that the inventory or the model rules out."""
    layer_count = len(shape.layers)
    for wanted in options.devices:
        if wanted not in ids:
            raise InputError(
                f"--devices: there is no '{wanted:.60}' among {', '.join(ids)}."
                + did_you_mean(wanted, ids)
            )
    stages = len(options.devices) or (len(ids) if options.use_all_devices else None)
    if stages and stages > layer_count:
        raise InputError(f"{stages} stages are too many for {layer_count} layers. Use fewer.")
    if stages and options.engine == "evener" and stages > (max_stages := len(shape.cuts) + 1):
        raise InputError(
            f"{shape.name} makes at most {max_stages} stages, since its layers share KV caches. "
            f"Use fewer than {stages} devices."
        )
    if options.split is not None:
        too_few = len(options.split) >= len(ids)
        check_split(options.split, layer_count, stages or (len(ids) if too_few else None))
