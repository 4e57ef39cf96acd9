"""The time to the first token of an image prompt, beside llama-server's, on the same two files."""

import contextlib
import itertools
import os
import time
from functools import partial
from pathlib import Path

from bench.client import Stream, alternate, connect, print_table
from bench.peer import BENCH_FOLDER, convert_to_gguf, llama_program
from testbed.pictures import SMOLVLM, noise, openai_part, saved
from testbed.servers import llama_server, serve
from worker_svc.vision.convert import open_mmproj

_SCREEN = 1280, 320  # five of SmolVLM's tiles
_CONTEXT = 4096
_seeds = itertools.count()


def smolvlm_files() -> tuple[Path, Path]:
    """Return SmolVLM's text model in Q8_0 and its mmproj in F16, from llama.cpp's converter."""
    path = BENCH_FOLDER / "smolvlm-Q8_0.gguf"
    if not path.exists():
        print(f"Making {path.name}, once", flush=True)
        convert_to_gguf(SMOLVLM, "q8_0", path)
    return path, open_mmproj(SMOLVLM, "auto")


def images() -> None:
    """Print the times of image prompts on llama-server, and on Evener with one and two stages."""
    model, mmproj = smolvlm_files()
    threads = len(os.sched_getaffinity(0))
    flags = "--mmproj", mmproj, "--context", _CONTEXT, "--slots", 2
    peer_flags = "--mmproj", mmproj, "-c", 2 * _CONTEXT, "-np", 2, "-t", threads
    with contextlib.ExitStack() as stack:
        servers = {
            "llama-server": llama_server(llama_program("llama-server"), model, *peer_flags),
            "Evener, one stage": serve(model, *flags, "--cpu-workers", 1),
            "Evener, two stages": serve(model, *flags, "--cpu-workers", 2),
        }
        urls = {name: stack.enter_context(server).url for name, server in servers.items()}
        for url in urls.values():
            _ask(url, _new_screenshot())
        figures = alternate({name: partial(_figures, url) for name, url in urls.items()})
    print_table(
        f"SmolVLM-256M, a {_SCREEN[0]} x {_SCREEN[1]} image, on {threads} threads",
        ["", "Prompt tokens", "First token, s", "Next turn, s", "Longest gap in another stream, s"],
        (
            [name, f"{tokens:.0f}", *(f"{each:.2f}" for each in seconds)]
            for name, (tokens, *seconds) in figures.items()
        ),
    )


def _figures(url: str) -> list[float]:
    """Return an image prompt's token count, and three times in seconds.

    They are the time to its first token, that of a follow-up turn, and the longest gap that an
    image prompt causes in another stream.
    """
    messages = _new_screenshot()
    tokens, first_s = _ask(url, messages)
    messages += [{"role": "assistant", "content": "Noise."}, {"role": "user", "content": "Why?"}]
    _, next_s = _ask(url, messages)

    counting = ", ".join(map(str, range(1, 20)))  # the model goes on counting
    stream = Stream(url, counting, _CONTEXT - 100).wait_for_events(8)
    _ask(url, _new_screenshot())
    stream.wait_for_events(len(stream.arrivals) + 1).abandon()
    return [tokens, first_s, next_s, stream.longest_gap_s]


def _new_screenshot() -> list[dict[str, object]]:
    """Return chat messages that ask about an image of noise that no server has cached yet."""
    image = noise((_SCREEN[0] // 8, _SCREEN[1] // 8), next(_seeds)).resize(_SCREEN)
    question = {"type": "text", "text": "What is on the screen?"}
    return [{"role": "user", "content": [openai_part(saved(image)), question]}]


def _ask(url: str, messages: list[dict[str, object]]) -> tuple[int, float]:
    """Return the prompt's tokens, and the seconds until a reply of one token."""
    with connect(url) as client:
        start_s = time.perf_counter()
        reply = client.post("/v1/chat/completions", json={"messages": messages, "max_tokens": 1})
        seconds = time.perf_counter() - start_s
    return reply.raise_for_status().json()["usage"]["prompt_tokens"], seconds
