"""Turns a stage's step reports into timings for the planner, and two rankings into advice."""

from evener.pipeline.step import Lane, Step, StepReport
from evener.planning.plan import Plan, Ranking, format_split
from evener.planning.profile import MeanStep

CLEARLY_BETTER = 0.10
_NO_WORSE = 0.03


class RunningMean:
    """Of about the last `window` steps. The very first pays for page faults and compiling."""

    def __init__(self, window: int) -> None:
        self._window = window
        self._steps = -1
        self._means = [0.0] * 5

    def add(self, step: Step, report: StepReport) -> None:
        self._steps += 1
        if self._steps:
            (row,) = step.rows
            compute_ms = max(0, report.compute_ms - report.link_wait_ms - report.cpu_experts_ms)
            depth = row.position + report.tokens / 2
            values = report.tokens, depth, report.compute_ms, compute_ms, report.link_busy_ms
            weight = 1 / min(self._steps, self._window)
            self._means = [m + weight * (v - m) for m, v in zip(self._means, values, strict=True)]

    def value(self) -> MeanStep:
        return MeanStep(self._steps, *self._means) if self._steps > 0 else MeanStep()


class StageMeter:
    """Keeps the steps that are like those which the planner prices."""

    def __init__(self, chunk: int) -> None:
        self._chunk = chunk
        self.prompt, self.decode = RunningMean(64), RunningMean(512)

    def add(self, step: Step, report: StepReport) -> None:
        if len(step.rows) != 1 or step.drafts:
            return
        if step.lane is Lane.DECODE:
            self.decode.add(step, report)
        # The link runs on through a pause, which would hide its cost.
        elif 2 * report.tokens > self._chunk and report.paused_ms < 0.05 * report.compute_ms:
            self.prompt.add(step, report)


def advise(current: Plan, ranking: Ranking) -> str:
    """What to change, if the best of `ranking` clearly beats `current` by its objective."""
    best = ranking.plans[0]
    prompt, decode = (
        best.prompt_tps / current.prompt_tps - 1,
        best.decode_tps / current.decode_tps - 1,
    )
    gain = {
        "prompt": prompt,
        "decode": decode,
        "workload": current.workload_s / best.workload_s - 1,
        "interactive": max(prompt, decode) if min(prompt, decode) > -_NO_WORSE else 0,
    }[ranking.objective]
    if gain < CLEARLY_BETTER or (best.devices, best.split) == (current.devices, current.split):
        return ""
    split = f" --layer-split {format_split(best.split)}" if best.split else ""
    return (
        f"By the timings so far, --devices {','.join(best.devices)}{split} would change prompt "
        f"speed by {prompt:+.0%} and decode speed by {decode:+.0%}. Restart to use it."
    )
