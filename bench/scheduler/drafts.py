"""Drafts from lookups, where a reply copies its prompt and where not, and from a draft layer."""

import contextlib
import inspect
import itertools
import tempfile
import textwrap
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from bench.client import ROUNDS, Stream, alternate, gateway_status, print_table, random_prompt
from bench.peer import granite_gguf
from evener.checkpoint.gguf_file import read_header
from gateway.text.codec import load_codec
from testbed.models.hub import GRANITE
from testbed.models.random_gguf import THIN, THIN_FORMATS, write_model
from testbed.servers import serve, services

SPEC = 4
TOKENS = 256
# How far the constructed model's embeddings outweigh its layers. This sets the acceptance.
_EMBEDDING_GAIN = 150

_TOPICS = "lighthouses", "the history of tea", "why rivers meander", "learning the cello", "bees"


def _prompt(request: str, opening: str = "") -> list[int]:
    """Return a request in Granite's chat format, with a reply that begins with `opening`."""
    turn = "<|start_of_role|>{}<|end_of_role|>{}"
    text = f"{turn.format('user', request)}<|end_of_text|>\n{turn.format('assistant', opening)}"
    return load_codec(GRANITE).encode_text(text)


def _rewriting_prompt() -> list[int]:
    """Return a prompt whose reply mostly copies the code in it, which suits prompt lookup."""
    code = inspect.getsource(textwrap.TextWrapper._handle_long_word)
    request = "Rename `space_left` to `room` in this code, and print all of it, comments too."
    return _prompt(f"{request}\n\n```python\n{textwrap.dedent(code)}```", "```python\n")


def _measure(url: str, prompts: Iterator[list[int]]) -> list[float]:
    """Return the next reply's decode rate, and its drafted and accepted tokens."""
    before = gateway_status(url)
    tps = Stream(url, next(prompts), TOKENS).finish().decode_tps
    after = gateway_status(url)
    return [tps, *(after[key] - before[key] for key in ("drafted_tokens", "accepted_tokens"))]


def drafts() -> None:
    """Time drafts from lookups, on a reply that copies its prompt and on one that does not."""
    model = granite_gguf()
    essays = [_prompt(f"Write a long essay on {topic}.") for topic in _TOPICS]
    works = {"Rewriting a file": [_rewriting_prompt()], "Free prose": essays}

    rows = []
    with contextlib.ExitStack() as stack:
        urls = {
            str(spec): stack.enter_context(serve(model, "--cpu-workers", 1, "--spec", spec)).url
            for spec in (0, SPEC)
        }
        for url in urls.values():
            Stream(url, _rewriting_prompt(), 32).finish()  # pages the weights in
        for work, prompts in works.items():
            arms = {n: partial(_measure, url, itertools.cycle(prompts)) for n, url in urls.items()}
            (plain, *_), (tps, drafted, accepted) = alternate(arms).values()
            ratio = f"{tps / plain:.2f}x"
            counts = f"{accepted:.0f} of {drafted:.0f}"
            rows.append([work, f"{plain:.1f}", f"{tps:.1f}", ratio, counts])
    print_table(
        f"Granite Q4_K_M, one stage, {TOKENS} greedy tokens, in tok/s",
        ["", "No drafts", f"--spec {SPEC}", "Ratio", "Drafts accepted"],
        rows,
    )


def _constructed_model(path: Path) -> Path:
    """Write a narrow random model at `path`, edited so that a token mostly decides the next one.

    Its draft (MTP) layer predicts from the token's embedding alone. So a draft is wrong only where
    the 48 layers change the outcome.
    """
    write_model(path, THIN, THIN_FORMATS | {"token_embd": "F32", "eh_proj": "F32"}, has_draft=True)
    tensors = read_header(path).tensors
    draft = f"blk.{THIN.layers}.nextn."

    def stored(name: str, kind: Any = np.float32) -> Any:
        tensor = tensors[f"{name}.weight"]
        return np.memmap(path, np.uint8, "r+", tensor.offset, tensor.nbytes).view(kind)

    stored("token_embd")[:] *= _EMBEDDING_GAIN
    stored(f"{draft}enorm")[:] = 1
    stored(f"{draft}eh_proj")[:] = 1e4 * np.eye(THIN.hidden, 2 * THIN.hidden).ravel()
    for part in "norm", "down", "up":
        stored(f"{draft}hc_head_{part}", np.uint8)[:] = stored(f"output_hc_{part}", np.uint8)
    return path


def draft_layer() -> None:
    """Time decode with a draft (MTP) layer, beside no drafts and drafts from prompt lookup.

    Lookups are timed too because a random model may repeat itself.
    """
    settings = {
        "No drafts": (),
        "Lookups alone": ("--spec", SPEC, "--draft", "none"),
        "Draft layer": ("--spec", SPEC),
    }
    prompts = [random_prompt(32, THIN.vocabulary) for _ in range(2 * ROUNDS + 1)]
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        model = _constructed_model(folder / "constructed.gguf")
        arms = {}
        for name, flags in settings.items():
            workers = stack.enter_context(services(*[("worker", "--threads", 1)] * 2))
            layout = "--workers", ",".join(workers), "--slots", 1, "--context", 512
            url = stack.enter_context(serve(model, *layout, *flags)).url
            Stream(url, random_prompt(32, THIN.vocabulary), 400).finish()  # builds the graphs
            arms[name] = partial(_measure, url, iter(prompts))
        figures = alternate(arms, len(prompts))
    plain = figures["No drafts"][0]
    print_table(
        f"A constructed model on two CPU stages, {TOKENS} greedy tokens",
        ["", "tok/s", "Ratio", "Drafts accepted"],
        (
            [name, f"{tps:.1f}", f"{tps / plain:.2f}x", f"{accepted:.0f} of {drafted:.0f}"]
            for name, (tps, drafted, accepted) in figures.items()
        ),
    )
