"""Draft windows where the reply copies its prompt, and where it does not."""

import contextlib
import inspect
import itertools
import textwrap
from collections.abc import Iterator
from functools import partial

import httpx

from bench.client import Stream, alternate, print_table
from bench.peer import granite_gguf
from gateway.text.codec import load_codec
from tests.support.models.hub import GRANITE
from tests.support.servers import serve

SPEC = 4
TOKENS = 256

_TOPICS = "lighthouses", "the history of tea", "why rivers meander", "learning the cello", "bees"


def _prompt(request: str, opening: str = "") -> list[int]:
    """In Granite's chat format, with the reply begun."""
    turn = "<|start_of_role|>{}<|end_of_role|>{}"
    text = f"{turn.format('user', request)}<|end_of_text|>\n{turn.format('assistant', opening)}"
    return load_codec(GRANITE).encode_text(text)


def _rewrite() -> list[int]:
    code = inspect.getsource(textwrap.TextWrapper._handle_long_word)
    request = "Rename `space_left` to `room` in this code, and print all of it, comments too."
    return _prompt(f"{request}\n\n```python\n{textwrap.dedent(code)}```", "```python\n")


def drafts() -> None:
    model = granite_gguf()
    essays = [_prompt(f"Write a long essay on {topic}.") for topic in _TOPICS]
    works = {"Rewriting a file": [_rewrite()], "Free prose": essays}

    def measure(url: str, prompts: Iterator[list[int]]) -> list[float]:
        before = httpx.get(f"{url}/v1/status", trust_env=False).json()
        tps = Stream(url, next(prompts), TOKENS).finish().decode_tps
        after = httpx.get(f"{url}/v1/status", trust_env=False).json()
        return [tps, *(after[key] - before[key] for key in ("drafted_tokens", "accepted_tokens"))]

    rows = []
    with contextlib.ExitStack() as stack:
        urls = {
            str(spec): stack.enter_context(serve(model, "--cpu-workers", 1, "--spec", spec)).url
            for spec in (0, SPEC)
        }
        for url in urls.values():
            Stream(url, _rewrite(), 32).finish()  # pages the weights in
        for work, prompts in works.items():
            arms = {n: partial(measure, url, itertools.cycle(prompts)) for n, url in urls.items()}
            (plain, *_), (tps, drafted, accepted) = alternate(arms).values()
            ratio, counts = f"{tps / plain:.2f}x", f"{accepted:.0f} of {drafted:.0f}"
            rows.append([work, f"{plain:.1f}", f"{tps:.1f}", ratio, counts])
    print_table(
        f"Granite Q4_K_M, one stage, {TOKENS} greedy tokens, in tok/s",
        ["", "No drafts", f"--spec {SPEC}", "Ratio", "Drafts accepted"],
        rows,
    )
