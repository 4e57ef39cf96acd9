"""`evener worker` runs the worker of one device."""

import asyncio
import contextlib
import os
import time
from typing import TYPE_CHECKING, Annotated, Literal, NoReturn

from evener.errors import DeviceError, InputError
from evener.planning.fast_paths import parse_fast_paths
from evener.records import check_range
from evener.rpc.tasks import first_of
from evener_cli import flags
from evener_cli.flags import option
from evener_cli.flags.access import ClusterFlags, Insecure
from evener_cli.flags.groups import with_flag_groups
from evener_cli.processes.lifetime import exit_now, run_until_signalled, serve_grpc
from worker_svc.watchdog import HANG_S

if TYPE_CHECKING:
    from worker_svc.service import WorkerServer

_LAST_WORDS_S = 0.5  # for ggml's fatal error to reach the gateway, before the process ends


@with_flag_groups
def worker(
    cluster: ClusterFlags,
    listen: flags.Listen = "127.0.0.1:50051",
    device: Annotated[
        str, option("device", "cpu, cuda:N, hip:N, vulkan:N or a GPU-UUID.", "DEVICE", "Device")
    ] = "cpu",
    backend: Annotated[
        Literal["ggml", "torch"],
        option("backend", "torch is the slow f32 reference, on any torch device.", None, "Device"),
    ] = "ggml",
    threads: Annotated[
        int | None, option("threads", "CPU threads: one for each usable core.", "N", "Device")
    ] = None,
    burst_threads: Annotated[
        int | None,
        option("burst-threads", "Threads for a step that is alone in the pipeline.", "N", "Device"),
    ] = None,
    memory_gib: Annotated[
        float | None,
        option("memory-gib", "Use this much of a card. The CPU emulates one.", "G", "Device"),
    ] = None,
    emulate_link_gbps: Annotated[
        float | None,
        option("emulate-link-gbps", "Slow a card's link to this many GB/s.", "B", "Device"),
    ] = None,
    ram: flags.Ram = None,
    fast_paths: flags.FastPaths = "auto",
    hang_s: flags.HangS = HANG_S,
    exit_on_fault: Annotated[
        bool,
        option(
            "exit-on-fault", "End once the device hangs or fails, to be restarted.", None, "Device"
        ),
    ] = False,
    allow_model: Annotated[
        list[str] | None,
        option("allow-model", "Load only this model. May be repeated.", "ID|PATH", "Access"),
    ] = None,
    insecure: Insecure = False,
    log_level: flags.LogLevel = "info",
) -> None:
    """Run one worker alone."""
    address = cluster.listen_address(listen, insecure)
    if not (address.is_loopback or allow_model):
        raise InputError("A worker beyond loopback needs --allow-model, to name what it may load.")
    check_range("--memory-gib", memory_gib, 0.001, 1024)
    check_range("--ram", ram, 0.01, 16_384)
    check_range("--hang-s", hang_s, 0, 86_400)
    check_range("--emulate-link-gbps", emulate_link_gbps, 0.002, 500)
    if emulate_link_gbps and device == "cpu" and not memory_gib:
        raise InputError("--emulate-link-gbps needs a card: give --device, or --memory-gib.")
    if backend == "torch" and memory_gib:
        raise InputError("--backend torch has no expert cache, so it takes no --memory-gib.")
    if backend == "torch" and ram:
        raise InputError("--backend torch holds a whole stage in memory, so it takes no --ram.")
    check_range("--threads", threads, 1, 512)
    check_range("--burst-threads", burst_threads, 1, 512)
    paths = parse_fast_paths(fast_paths)

    # Idle threads otherwise spin for milliseconds, on cores that other services need between steps.
    os.environ.setdefault("GOMP_SPINCOUNT", "30000")
    from evener.logs import configure_logs
    from worker_svc.hardware.devices import DeviceChoice
    from worker_svc.hardware.host import usable_cores
    from worker_svc.service import worker_server

    async def main() -> None:
        choice = DeviceChoice(device, memory_gib, emulate_link_gbps, backend, paths, ram)
        server = worker_server(
            address,
            threads or usable_cores(),
            allow_model or (),
            choice,
            cluster.credentials(),
            burst_threads,
            hang_s,
        )
        await _serve(server, exit_on_fault)

    configure_logs("worker", log_level)
    run_until_signalled(main())


async def _serve(server: "WorkerServer", exit_on_fault: bool) -> NoReturn:
    """Serve until a signal, or with `exit_on_fault` until the device fails, and then exit."""
    from evener import ggml

    loop = asyncio.get_running_loop()
    watchdog = server.watchdog

    def tell_gateway(last_words: str) -> None:
        """Report ggml's fatal error as a lost device, and delay the abort while it is sent."""
        loop.call_soon_threadsafe(watchdog.lose_device, last_words)
        time.sleep(_LAST_WORDS_S)

    async def until_fault() -> None:
        with contextlib.suppress(DeviceError):
            await watchdog.raise_fault()
        await asyncio.sleep(3 * _LAST_WORDS_S)  # an abort ends it sooner, and logs more

    ggml.before_abort(tell_gateway)
    serving = serve_grpc("worker", server, server.drain)
    with contextlib.suppress(asyncio.CancelledError):
        await (first_of(serving, until_fault()) if exit_on_fault else serving)
    exit_now(1 if watchdog.fault else 0)
