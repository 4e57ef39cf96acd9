"""Decode under default flags, beside a process that keeps one core busy."""

import contextlib
import sys
import time
from functools import partial

from bench.client import Stream, alternate, fresh_prompt, print_table
from testbed.models.hub import GRANITE
from testbed.servers import running, serve
from worker_svc.hardware.host import usable_cores

TOKENS = 256
_GIVE_UP_S = 30


def contention() -> None:
    """Time decode with and without the load, including the steps that a worker takes to adapt."""
    with serve(GRANITE) as served:

        def decode_tps(is_loaded: bool) -> list[float]:
            busy = running(sys.executable, "-c", "while True: pass")
            with busy if is_loaded else contextlib.nullcontext():
                time.sleep(0.5)
                stream = Stream(served.url, fresh_prompt(16), TOKENS)
                stream.join(_GIVE_UP_S)
                if not stream.is_alive():
                    return [stream.finish().decode_tps]
                stream.abandon()
                return [len(stream.arrivals) / _GIVE_UP_S]

        decode_tps(is_loaded=False)  # pages the weights in
        loads = {"idle": False, "one busy process": True}
        rates = alternate({name: partial(decode_tps, load) for name, load in loads.items()})
    print_table(
        f"{TOKENS} tokens on {usable_cores()} cores",
        ["Host", "Decode, tok/s", "Of the idle speed"],
        ([name, f"{tps:.1f}", f"{tps / rates['idle'][0]:.2f}"] for name, (tps,) in rates.items()),
    )
