"""Compare the plan in force with the measured timings, and advise a better split."""

import asyncio
import dataclasses
from collections.abc import Callable, Sequence
from statistics import median
from typing import NoReturn

import structlog

from evener.errors import EvenerError
from evener.pipeline.step import StepReport
from evener.planning.plan import Plan, PlanOptions, PlanRequest, Ranking, format_split
from gateway.cluster.planning import rank
from gateway.cluster.profiles import ProfileStore, well_measured
from gateway.settings import Settings

AGREEING_REVIEWS = 4  # in a row, before any advice is given
# A split is advised if it gains this share of a predicted speed.
MIN_GAIN = 0.10
# Under the interactive objective, it must also lose less than this share of the other speed.
_MAX_LOSS = 0.03

log = structlog.get_logger()


class PlanReviewer:
    """At each interval, saves what has been measured and asks the planner what it would choose."""

    def __init__(
        self,
        settings: Settings,
        in_force: Ranking,
        profiles: ProfileStore,
        measured_request: Callable[[], PlanRequest],
        on_advice: Callable[[Ranking], None] | None,
    ) -> None:
        """Review the ranking `in_force`. `measured_request` gives its request with new timings.

        `on_advice` gets each ranking that is advised. Without it, timings are only saved.
        """
        self.advice = ""
        self._settings = settings
        self._in_force = in_force
        self._profiles = profiles
        self._measured_request = measured_request
        self._on_advice = on_advice

    async def run(self) -> NoReturn:
        """Review the plan at each interval in which there were new timings, until cancelled.

        New measurements are saved. Once several reviews in a row favour another split, `advice`
        describes it and `on_advice` gets the planner's ranking.
        """
        reviewed = self._measured_request().profile
        consensus = Consensus()
        while True:
            await asyncio.sleep(self._settings.intervals.review_s)
            request = self._measured_request()
            before = reviewed
            reviewed = request.profile
            if reviewed != before:
                await asyncio.to_thread(self._profiles.save)
            if not self._on_advice or reviewed.timings == before.timings:
                continue
            try:
                advice, best = await self._review(request)
            except EvenerError as error:  # serving needs no planner
                log.info("cannot review the plan", reason=str(error))
                continue
            if (advice := consensus.add(advice)) and not self.advice:
                log.warning("another split would be faster", advice=advice)
            self.advice = advice
            if advice:
                self._on_advice(best)

    async def _review(self, request: PlanRequest) -> tuple[str, Ranking]:
        """Return the advice that the measured timings give, if any, and the ranking behind it."""
        request = dataclasses.replace(request, profile=well_measured(request.profile))
        if not request.profile.timings:
            return "", self._in_force
        sizes = self._in_force
        plan = sizes.plans[0]
        options = dataclasses.replace(
            request.options,
            slots=sizes.slots,
            context=sizes.context,
            prompt_tokens=sizes.prompt_tokens,
            kv_tokens=sizes.kv_tokens,
        )
        same_split = dataclasses.replace(
            options, devices=plan.devices, split=plan.split, chunk=plan.chunk, top=1
        )
        any_split = dataclasses.replace(options, split=None)

        async def ranked(options: PlanOptions) -> Ranking:
            asked = dataclasses.replace(request, options=options)
            return await rank(self._settings.planner, asked, self._settings.cluster)

        current = await ranked(same_split)
        best = await ranked(any_split)
        return advise(current.plans[0], best), best


def hop_ms(decodes: Sequence[Sequence[StepReport]]) -> float | None:
    """Return the mean time that a token takes from one stage to the next, if that can be told.

    `decodes` holds each stage's recent decode steps. From one of its steps to the next, a stage
    sees a token's whole way round. Medians leave out the waits for a prefill or a request.
    """
    if not all(decodes):
        return None
    period_ms = median(x.idle_ms + x.queued_ms + x.compute_ms for x in decodes[0])
    inside_ms = sum(median(x.compute_ms for x in stage) for stage in decodes)
    # With several tokens under way at once, a stage's steps come sooner than that.
    return (period_ms - inside_ms) / len(decodes) if period_ms > inside_ms else None


class Consensus:
    """Advice passes only once several reviews in a row give some, so a bad minute gives none."""

    def __init__(self) -> None:
        self._agreeing = 0

    def add(self, advice: str) -> str:
        """Return a review's advice if enough reviews in a row have had some, and else nothing."""
        self._agreeing = self._agreeing + 1 if advice else 0
        return advice if self._agreeing >= AGREEING_REVIEWS else ""


def advise(current: Plan, ranking: Ranking) -> str:
    """Say what to change, if the best of `ranking` clearly beats `current` by its objective."""
    best = ranking.plans[0]
    prompt = best.prompt_tps / current.prompt_tps - 1
    decode = best.decode_tps / current.decode_tps - 1
    gain = {
        "prompt": prompt,
        "decode": decode,
        "workload": current.workload_s / best.workload_s - 1,
        "interactive": max(prompt, decode) if min(prompt, decode) > -_MAX_LOSS else 0,
    }[ranking.objective]
    if gain < MIN_GAIN or (best.devices, best.split) == (current.devices, current.split):
        return ""
    split = f" --layer-split {format_split(best.split)}" if best.split else ""
    return (
        f"By the timings so far, --devices {','.join(best.devices)}{split} would change prompt "
        f"speed by {prompt:+.0%} and decode speed by {decode:+.0%}. POST /v1/plan/apply moves to "
        "it, as --rebalance auto does by itself."
    )
