"""`evener bench` measures a model's speeds on this rig, beside the planner's predictions."""

import dataclasses
import json
import math
import secrets
import signal
from asyncio.subprocess import Process
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NoReturn

import typer

from evener.errors import InputError, UnavailableError
from evener.planning.plan import MAX_TOKENS, PlanOptions
from evener.records import check_range
from evener.rpc.tasks import first_of
from evener_cli import flags
from evener_cli.commands.local_workers import (
    ANY_PORT,
    allowing,
    any_on_a_card,
    check_cpu_workers,
    prepare_model,
    worker_arguments,
)
from evener_cli.flags import option
from evener_cli.flags.access import ClusterFlags
from evener_cli.flags.groups import environment, with_flag_groups
from evener_cli.flags.planning import PlanningFlags
from evener_cli.flags.serving import ServingFlags, addresses
from evener_cli.processes.children import ChildFailedError, Children
from evener_cli.processes.lifetime import run_until_signalled

if TYPE_CHECKING:
    from evener_cli.benchmark.trials import Results

_INTERRUPTED = 128 + signal.SIGINT

Depths = Annotated[
    str | None,
    option("depths", "Prompt lengths: else up to --prompt-tokens.", "N,...", "Benchmark"),
]
Sweep = Annotated[
    bool, option("sweep", "Also time the next best splits and the even one.", None, "Benchmark")
]
Repeat = Annotated[int, option("repeat", "Take the median of this many runs.", "N", "Benchmark")]
AsJson = Annotated[bool, option("json", "Print a case in JSON, to share.", panel="Output")]
Plot = Annotated[Path | None, option("plot", "Draw the speeds: PNG, SVG or PDF.", "FILE", "Output")]
CpuWorkers = Annotated[
    int | None,
    option("cpu-workers", "Make N stages on the CPU.", "N", "Service"),
]
Workers = Annotated[
    str | None, option("workers", "Use these running workers.", "HOST:PORT,...", "Service")
]


@with_flag_groups
def bench(
    model: flags.Model,
    planning: PlanningFlags,
    cluster: ClusterFlags,
    depths: Depths = None,
    sweep: Sweep = False,
    repeat: Repeat = 1,
    as_json: AsJson = False,
    plot: Plot = None,
    cpu_workers: CpuWorkers = None,
    workers: Workers = None,
    log_level: flags.LogLevel = "warning",
) -> None:
    """Time a model's prefill and decode as `serve` would run it, beside the predictions."""
    from evener_cli.benchmark.runner import Benchmark
    from evener_cli.output.setup_console import SetupConsole
    from gateway.settings import Intervals, Settings, servable_shape
    from planner_svc.service import planner_server

    # Whatever can be refused is refused before minutes are spent.
    check_range("--repeat", repeat, 1, 100)
    lengths = _lengths(depths)
    planning = planning.without_default_drafts()
    options = _holding(planning.plan_options(use_all_devices=True), lengths)
    if workers and cpu_workers is not None:
        raise InputError("--workers uses running workers and --cpu-workers starts some. Pick one.")
    if plot:
        from evener_cli.output.plan_plot import check_plot_path

        check_plot_path(plot)
    remote = addresses(workers) if workers else ()
    shape, _ = servable_shape(
        model, planning.quantize, options, "model", planning.wanted_draft, planning.vision
    )
    if cpu_workers is not None:
        check_cpu_workers(cpu_workers, len(shape.layers))
    local = [] if remote else worker_arguments(cpu_workers, options, len(shape.layers))
    if local:
        prepare_model(model, planning.quantize)
    if any_on_a_card(local):  # as in `serve`, a slow card may be left out
        options = dataclasses.replace(options, use_all_devices=False)

    token = cluster.cluster_token or secrets.token_urlsafe()
    cluster = dataclasses.replace(cluster, cluster_token=token)
    planner_address = cluster.listen_address(ANY_PORT, insecure=False)
    credentials = cluster.credentials()
    worker_flags = (
        "--listen",
        ANY_PORT,
        *allowing(model, planning.wanted_draft, planning.vision.mmproj),
    )
    outcome: list[Results] = []

    async def main() -> None:
        async with (
            Children(log_level) as children,
            planner_server(planner_address, credentials) as planner,
        ):
            own = [
                await children.start("worker", *worker_flags, *x, environment=environment(cluster))
                for x in local
            ]
            settings = Settings(
                model=model,
                planner=planner.address,
                workers=(*remote, *[await children.next_address(worker) for worker in own]),
                quantize=planning.quantize,
                options=dataclasses.replace(options, park_gib=0),
                policy=ServingFlags(**vars(planning)).policy(),
                draft=planning.wanted_draft,
                vision=planning.vision,
                cluster=credentials,
                intervals=Intervals(review_s=math.inf),  # planning would disturb the timings
            )
            with SetupConsole().progress("tokens") as report:
                work = Benchmark(settings, shape, repeat, report).run(lengths, sweep)
                outcome.append(await first_of(work, *map(_fail_on_exit, own)))

    try:
        run_until_signalled(main())
    except ChildFailedError:
        raise typer.Exit(1) from None
    if not outcome:
        raise typer.Exit(_INTERRUPTED)
    _show(outcome[0], model, planning, as_json, plot)


def _lengths(depths: str | None) -> list[int]:
    """Parse `--depths`, a list of prompt lengths such as 512,4k,32k."""
    try:
        lengths = [flags.size(part) for part in depths.split(",")] if depths else []
    except typer.BadParameter:
        raise InputError(f"--depths is '{depths:.60}'. Write the like of 512,4k,32k.") from None
    for length in lengths:
        check_range("--depths", length, 1, MAX_TOKENS)
    return lengths


def _holding(options: PlanOptions, lengths: Sequence[int]) -> PlanOptions:
    """Return the options with the longest of `lengths` as the prompt length to plan for.

    The planner then chooses a context that holds that prompt. `--prompt-tokens` overrides this.
    """
    if not lengths or options.prompt_tokens:
        return options
    if options.context and max(lengths) >= options.context:
        raise InputError(f"A depth of {max(lengths):,} fills --context {options.context:,}.")
    return dataclasses.replace(options, prompt_tokens=max(lengths))


async def _fail_on_exit(worker: Process) -> NoReturn:
    raise UnavailableError(f"A worker ended with status {await worker.wait()}.")


def _show(
    results: "Results", model: str, planning: PlanningFlags, as_json: bool, plot: Path | None
) -> None:
    """Print and plot the results, and save the rig for `evener plan --calibrated`."""
    from rich.console import Console

    from evener_cli.benchmark.case import field_case
    from evener_cli.benchmark.report import print_results
    from evener_cli.benchmark.stored import save_rig

    print_results(results, Console(stderr=as_json))
    if as_json:
        print(json.dumps([field_case(results, model, planning.quantize)], indent=1))
    if plot:
        from evener_cli.benchmark.plot import save_plot

        save_plot(results, plot)
    save_rig(results.request.shape, results.request.inventory)
