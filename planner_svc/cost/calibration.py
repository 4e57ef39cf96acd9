"""Correct each device's figures so that the cost model reproduces what the device last did."""

import dataclasses

import numpy as np

from evener.errors import InputError
from evener.planning.memory import Floats
from evener.planning.profile import MeanStep, StageTiming
from planner_svc.cost import physical
from planner_svc.cost.engines import engine_rules
from planner_svc.cost.interface import PrefillMode, Problem
from planner_svc.cost.residency import residency
from planner_svc.hardware.resolve import Correction, ResolvedDevice

# A cost that is small beside the step's compute, as a share of it, says little about its factor.
_NEGLIGIBLE = 0.05


def calibrate(problem: Problem, timings: tuple[StageTiming, ...]) -> Problem:
    """Return the problem with each device corrected by its timing, if it has one."""
    if not engine_rules(problem).uses_timings or problem.options.cost_model != "physical":
        return problem
    by_device = {timing.device: timing for timing in timings}
    devices = (
        _calibrated(problem, device, by_device[device.id]) if device.id in by_device else device
        for device in problem.devices
    )
    return dataclasses.replace(problem, devices=tuple(devices))


def _calibrated(problem: Problem, device: ResolvedDevice, timing: StageTiming) -> ResolvedDevice:
    """Return the device with the factors of measured over predicted time as its `correction`.

    `timing` has the mean prefill chunk and decode step of a stage that the device once ran. That
    stage is predicted with the settings of the time, and compared by cause: compute and link in
    prefill, compute and misses in decode. A phase that was not timed keeps factors of 1.
    """
    if timing.end_layer > problem.layer_count:
        raise InputError(f"The timing of {device.id} is of layers that the model lacks.")
    # Predict the stage as it ran then, and compare.
    options = dataclasses.replace(
        problem.options, kv=timing.kv, kv_resident=timing.kv_resident or None, output_tokens=0
    )
    then = dataclasses.replace(
        problem,
        options=options,
        slots=timing.slots,
        context=timing.context,
        kv_tokens=timing.kv_tokens,
    )
    as_then = dataclasses.replace(device, link_gbps=timing.link_gbps or device.link_gbps)
    layers = np.array(timing.first_layer), np.array(timing.end_layer)
    # A lone stage's time between steps is its own. Across hosts it includes the network's.
    was_alone = timing.end_layer - timing.first_layer == problem.layer_count
    is_one_host = all(other.host == device.host for other in problem.devices)
    correction = Correction(hop_ms=timing.hop_ms if is_one_host and not was_alone else None)

    def without_copies(step: MeanStep, logit_rows: int) -> MeanStep:
        """Take the activations' time on the link out of a timing, since it is priced apart."""
        copies = float(physical.copy_ms(then, as_then, *layers, step.tokens, logit_rows))
        ms = min(copies, (1 - _NEGLIGIBLE) * step.compute_ms)
        total_ms = max(0.0, step.total_ms - ms)
        return dataclasses.replace(step, total_ms=total_ms, compute_ms=step.compute_ms - ms)

    if (step := without_copies(timing.prompt, logit_rows=0)).compute_ms:
        chunk = max(1, round(step.tokens))
        # The mean chunk of a prompt lies at its middle.
        then = dataclasses.replace(
            then, prompt_tokens=chunk * max(1, round(2 * step.depth / chunk))
        )
        mode = PrefillMode(chunk, sum_weight=1, max_weight=0)
        parts = physical.prefill_time(then, as_then, *layers, mode).parts
        link = _factor(step.link_ms, float(parts["link"]), step)
        # No link outruns its probe, so a shorter time means fewer bytes. A stage that lacks only a
        # few experts streams next to nothing, which must not make every other split look cheap.
        uncached = 1 - float(residency(then, as_then, *layers, chunk).cached_share)
        busy_ms = float(max(parts["compute"], parts["disk"] if device.is_cpu else np.zeros(())))
        correction = dataclasses.replace(
            correction,
            prefill_compute=_less_kv(step.compute_ms, parts) / busy_ms,
            prefill_link=max(1, link),
            unrouted_share=uncached * max(0, 1 - link),
            exposed_share=_exposed_share(step),
        )
    if (step := without_copies(timing.decode, logit_rows=1)).compute_ms:
        then = dataclasses.replace(then, prompt_tokens=max(1, round(step.depth)))
        parts = physical.decode_time(then, as_then, *layers).parts
        misses = _factor(step.total_ms - step.compute_ms, float(parts["misses"]), step)
        # Whatever that factor leaves unexplained goes with the compute, so the total is right.
        compute = max(step.compute_ms / 2, step.total_ms - misses * float(parts["misses"]))
        compute = _less_kv(compute, parts)
        compute += (timing.hop_ms or 0) if was_alone else 0
        factor = compute / float(parts["compute"] + parts["disk"])
        correction = dataclasses.replace(correction, decode_compute=factor, decode_misses=misses)
    return dataclasses.replace(device, correction=correction)


def _less_kv(compute_ms: float, parts: dict[str, Floats]) -> float:
    """Return a stage's measured time without its copies of KV cache to and from the host.

    `parts` has the predicted time by cause, and those copies are 0 without --kv-resident.
    """
    return max(compute_ms - float(parts["KV"]), _NEGLIGIBLE * compute_ms)


def _factor(measured_ms: float, predicted_ms: float, step: MeanStep) -> float:
    """Return measured over predicted time. Both count as at least 5% of the step's compute."""
    floor_ms = _NEGLIGIBLE * step.compute_ms
    return max(measured_ms, floor_ms) / max(predicted_ms, floor_ms)


def _exposed_share(step: MeanStep) -> float | None:
    """Return the share of the shorter of compute and streaming that the longer did not hide."""
    shorter_ms, longer_ms = sorted((step.compute_ms, step.link_ms))
    if shorter_ms < _NEGLIGIBLE * longer_ms:
        return None
    return min(1.0, max(0.0, step.total_ms - longer_ms) / shorter_ms)
