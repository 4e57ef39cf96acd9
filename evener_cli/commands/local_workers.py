"""Prepare and start the workers that `serve` and `bench` run on this host."""

from collections.abc import Callable, Sequence

from evener.errors import InputError
from evener.planning.fast_paths import parse_fast_paths
from evener.planning.model_shape import ModelShape
from evener.planning.plan import PlanOptions, check_split
from evener.records import check_range
from evener_cli.flags.models import ModelFlags
from evener_cli.flags.planning import Quantize

ANY_PORT = "127.0.0.1:0"
_MAX_CPU_WORKERS = 32

FindCards = Callable[[tuple[str, ...]], list[str]]


def checked_shape(flags: ModelFlags, has_workers: bool) -> ModelShape:
    """Return the model's shape, after every check of its flags that needs no weights.

    `has_workers` says that `--workers` names running workers, so flags for new ones are refused.
    """
    from gateway.settings import servable_shape

    serving = flags.serving
    serving.policy()
    flags.requests.defaults()
    check_range("--threads", flags.threads, 1, 512)
    check_range("--hang-s", flags.hang_s, 0, 86_400)
    if parse_fast_paths(flags.fast_paths) is not None and has_workers:
        raise InputError("--workers uses running workers. Give --fast-paths to each of those.")
    check_range("--ram", flags.ram, 0.01, 16_384)
    if has_workers and flags.ram:
        raise InputError("--workers uses running workers. Give --ram to each of those.")
    if has_workers and flags.threads:
        raise InputError("--workers uses running workers. Give --threads to each of those.")
    if has_workers and flags.cpu_workers is not None:
        raise InputError("--workers uses running workers and --cpu-workers starts some. Pick one.")
    options = serving.plan_options(use_all_devices=True)
    shape, _ = servable_shape(
        flags.model,
        serving.quantize,
        options,
        serving.rope_scaling,
        serving.wanted_draft,
        serving.vision,
    )
    if flags.cpu_workers is not None:
        check_cpu_workers(flags.cpu_workers, len(shape.layers))
    return shape


def common_arguments(flags: ModelFlags) -> list[str]:
    """Return the arguments that every worker of this model gets."""
    return [
        *allowing(flags.model, flags.serving.wanted_draft, flags.serving.vision.mmproj),
        f"--hang-s={flags.hang_s}",
        f"--fast-paths={flags.fast_paths}",
        "--exit-on-fault",
        *([f"--threads={flags.threads}"] if flags.threads else []),
        *([f"--ram={flags.ram}"] if flags.ram else []),
    ]


def any_on_a_card(workers: Sequence[Sequence[str]]) -> bool:
    """Return whether any of these workers' command lines names a GPU, and not `--device cpu`."""
    return any("cpu" not in arguments for arguments in workers)


def worker_arguments(
    count: int | None,
    options: PlanOptions,
    layers: int,
    threads: int | None = None,
    find_cards: FindCards | None = None,
) -> list[Sequence[str]]:
    """Return the arguments of each worker to start: one for each card, or else CPU workers.

    `count` is `--cpu-workers`, `threads` is `--threads`, and `layers` is the model's layer count.
    `find_cards` maps the ids in `--devices`, if any, to the `--device` of each usable card.
    """
    wants_cpu = count is not None or any(id.startswith("cpu") for id in options.devices)
    if not wants_cpu and (cards := (find_cards or ready_cards)(options.devices)):
        return [("--device", card, *_cores(len(cards), threads)) for card in cards]

    stages = None if options.split is None else len(options.split) + 1
    if count is None:
        count = len(options.devices) or stages or min(2, layers)
        check_cpu_workers(count, layers)
    if options.split is not None and not options.devices:
        check_split(options.split, layers, count)
    return [("--device", "cpu", *_cores(count, threads))] * count


def allowing(model: str, *side_files: str) -> list[str]:
    """Return the flags that let a worker load this model and nothing else.

    `side_files` are its `--draft` and `--mmproj`, which are allowed too where they name a file.
    """
    from evener.checkpoint.locate import canonical

    files = [model, *(name for name in side_files if name not in ("auto", "none"))]
    return [f"--allow-model={canonical(name)}" for name in files]


def _cores(stages: int, threads: int | None) -> Sequence[str]:
    """Return the thread flags of one of `stages` workers, which `threads` overrides if given.

    A worker gets an equal share of the cores, and all of them when no other step is in flight.
    """
    from worker_svc.hardware.host import usable_cores

    share = threads or usable_cores() // stages
    burst = threads or usable_cores()
    return f"--threads={max(1, share)}", f"--burst-threads={burst}"


def ready_cards(ids: Sequence[str]) -> list[str]:
    """Return the `--device` of each card to use, after building any back end that it needs.

    Those are the cards that `ids` names, or all if it names none. [] means to serve on the CPU.
    """
    from evener_cli.output.setup_console import SetupConsole
    from worker_svc.hardware.discovery import find_cards
    from worker_svc.hardware.host import available_ram_bytes
    from worker_svc.setup.prepare import prepare_to_serve

    console = SetupConsole()
    found = find_cards(available_ram_bytes())
    for note in found.notes:
        console.say(note)
    named = [card for card in found.cards if card.listed.id in ids]
    cards = named or found.cards
    ready = prepare_to_serve(cards, console) if cards else {}
    if unready := [card.listed.id for card in named if card not in ready]:
        raise InputError(f"--devices names {', '.join(unready)}, which cannot be used: see above.")
    if not ready and not all(card.integrated for card in cards):
        raise InputError(
            "No card can be used, for the reasons above. To serve on the CPU, add --cpu-workers 1."
        )
    if not ready and (cards or found.notes):
        console.say("Serving on the CPU.")
    return [route.name for route in ready.values()]


def check_cpu_workers(count: int, layers: int) -> None:
    if not 1 <= count <= (max_workers := min(layers, _MAX_CPU_WORKERS)):
        raise InputError(
            f"--cpu-workers is {count}, and must be from 1 to {max_workers} for this model."
        )


def prepare_model(model: str, quantize: Quantize) -> None:
    """Download and quantise a safetensors model with progress bars, so that workers find it done.

    For a GGUF model this does neither.
    """
    from rich.console import Console
    from rich.progress import DownloadColumn, Progress

    from evener.checkpoint import open_checkpoint
    from evener.checkpoint.locate import locate
    from evener_cli.output.progress_lines import ProgressLines
    from gateway.text.codec import load_codec

    if locate(model, weights=False).suffix == ".gguf":
        return  # nothing slow lies ahead, so the gateway's own checks come soon enough
    load_codec(model)

    bars = Progress(*Progress.get_default_columns(), DownloadColumn(), console=Console(stderr=True))
    task = bars.add_task(f"Quantising to {quantize}, once", start=False)
    lines = ProgressLines(bars.console, f"Downloading {model}")

    def advance(done: int, total: int) -> None:
        lines.activity = f"Quantising to {quantize}, once: {done / total:.0%}"
        bars.start()
        bars.start_task(task)
        bars.update(task, completed=done, total=total)

    try:
        with lines:
            open_checkpoint(model, quantize, advance)
    finally:
        if bars.live.is_started:
            bars.stop()
