"""Time trials through a gateway's own engine, which also records them in the model's profile."""

import asyncio
import dataclasses
import itertools
import statistics
from collections.abc import Callable, Sequence
from pydoc_data.topics import topics
from typing import NoReturn

from evener.checkpoint.fingerprint import fingerprint
from evener.errors import NoRoomError, UnavailableError
from evener.planning.model_shape import ModelShape
from evener.rpc.tasks import first_of
from evener_cli.benchmark.stored import profile_unchanged
from evener_cli.benchmark.trials import Results, Speeds, Trial, choose_trials
from gateway.cluster.planning import ClusterPlan, Replanner
from gateway.cluster.profiles import ProfileStore
from gateway.cluster.workers import WorkerRegistry
from gateway.engine.engine import Engine
from gateway.engine.input_processor import GenerateRequest
from gateway.settings import Settings
from gateway.text.codec import load_codec
from gateway.text.reply import Finish

Report = Callable[[str, int, int], None]  # an activity, and how much of it is done out of how much

_WARM_UP_PROMPT = 256
_WARM_UP_OUTPUT = 32
_REPORT_S = 1.0


class Benchmark:
    def __init__(self, settings: Settings, shape: ModelShape, repeat: int, report: Report) -> None:
        """Prepare to time each prompt `repeat` times, calling `report(activity, done, total)`."""
        self._settings = settings
        self._shape = shape
        self._repeat = repeat
        self._report = report
        self._was_contended = False
        # Random tokens would route unlike text. Python's help pages hold prose and code.
        self._text = load_codec(settings.model).encode_text("\n".join(topics.values()))

    async def run(self, depths: Sequence[int], sweep: bool) -> Results:
        """Time the plan that `serve` would run, at its typical prompt length and at `depths`.

        With `sweep`, rival splits are timed first. Their timings are not kept in the model's
        profile.
        """
        self._report("probing the devices", 0, 0)
        plan = await self._first_plan()
        (served, *rivals), notes = choose_trials(plan.request, plan.ranking, depths, sweep)
        timed = []
        count = len(rivals) + 1
        for number, rival in enumerate(rivals, 1):
            # Its routing counts would fill later trials' caches for these very prompts.
            with profile_unchanged(self._shape):
                try:
                    timed.append((rival, await self._time_trial(rival, f"[{number}/{count}] ")))
                except NoRoomError as error:
                    notes.append(f"{rival.placement} did not load: {error}")
        speeds = await self._time_trial(served, f"[{count}/{count}] " if rivals else "")
        return Results(
            plan.request, plan.ranking, [(served, speeds), *timed], notes, self._was_contended
        )

    async def _first_plan(self) -> ClusterPlan:
        """Return the plan that `evener serve` would run."""
        settings = self._settings
        workers = WorkerRegistry(settings, fingerprint(settings.model, fetch=False))
        try:
            await workers.wait_for_all()
        finally:
            await workers.close()
        replanner = Replanner(settings, self._shape, ProfileStore(self._shape))
        return await replanner.first_plan(workers.present)

    async def _time_trial(self, trial: Trial, prefix: str) -> dict[int, Speeds]:
        """Load a trial's placement in a new engine, and return its speeds by prompt length.

        `prefix` starts each progress message.
        """
        title = prefix + trial.placement
        self._report(f"{title}: loading", 0, 0)
        engine = Engine(dataclasses.replace(self._settings, options=trial.options))
        return await first_of(engine.run(), self._time_depths(engine, trial, title))

    async def _time_depths(self, engine: Engine, trial: Trial, title: str) -> dict[int, Speeds]:
        """Warm the engine up, and return its median speeds by the trial's prompt lengths.

        `title` starts each progress message. If other programs take the workers' cores meanwhile,
        that is noted for the results.
        """
        async for is_ready in engine.watch_readiness():
            if is_ready:
                break
        deployment = engine.serving
        output = trial.options.output_tokens
        warm_up = min(_WARM_UP_PROMPT, trial.options.prompt_tokens or 1)
        await self._generate(engine, start=0, tokens=warm_up, output=min(_WARM_UP_OUTPUT, output))
        contended_before = [stage.contended_steps for stage in deployment.stages]
        speeds = {}
        for depth in trial.predicted:
            runs = []
            # Every trial gets the same prompts, and each run of a depth gets another.
            for start in range(depth, depth * (self._repeat + 1), depth):
                work = self._generate(engine, warm_up + start, depth, output)
                progress = self._follow(engine, f"{title}: prompt of {depth:,}", depth + output)
                runs.append(await first_of(work, progress))
            speeds[depth] = Speeds(
                statistics.median(run.prompt_tps for run in runs),
                statistics.median(run.decode_tps for run in runs),
            )
        if engine.serving is not deployment:
            raise UnavailableError("A worker was lost during the benchmark.")
        if [stage.contended_steps for stage in deployment.stages] != contended_before:
            self._was_contended = True
        return speeds

    async def _generate(self, engine: Engine, start: int, tokens: int, output: int) -> Speeds:
        """Time a request for `output` tokens, prompted by `tokens` of sample text from `start`."""
        prompt = list(itertools.islice(itertools.cycle(self._text), start, start + tokens))
        # Greedy decoding falls into loops, whose experts an expert cache would all hold.
        request = GenerateRequest(
            prompt, output, temperature=1, top_k=40, seed=0, ignore_eos=True, cache_prompt=False
        )
        generation = await engine.generate(request)
        try:
            (finish,) = [event async for event in generation if isinstance(event, Finish)]
        finally:
            generation.cancel()
        return Speeds(
            1000 * finish.prompt_tokens / finish.prompt_ms,
            1000 * (finish.completion_tokens - 1) / finish.decode_ms,
        )

    async def _follow(self, engine: Engine, activity: str, tokens: int) -> NoReturn:
        """Report how many of a trial's `tokens` the engine has done, until cancelled."""
        while True:
            done = sum(slot.tokens for slot in engine.status().slots if slot.request_id)
            self._report(activity, done, tokens)
            await asyncio.sleep(_REPORT_S)
