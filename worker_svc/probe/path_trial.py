"""Try a fast path on a card: a model must give the same logits with it, and in less time."""

import json
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from evener.checkpoint import read_shape
from evener.checkpoint.gguf_file import read_header
from evener.models import config_for
from evener.models.config import Config
from evener.pipeline.stage_spec import StageSpec
from evener.pipeline.step import Lane, Row, Step
from evener.planning.fast_paths import FUSED_PREFILL, ONE_GRAPH, parse_fast_paths
from worker_svc.backends.interface import Floats
from worker_svc.hardware.devices import DeviceChoice, Hardware, open_hardware
from worker_svc.hardware.fast_paths import Verdict
from worker_svc.loader import load_stage
from worker_svc.model_runner import ModelRunner
from worker_svc.probe.random_model import FLASH_NEXT_SIZES, write_random_model

# The chains have Qwen3.8-Flash-Next's sizes, so the machine code under test is what will serve it.
# The routed experts are scaled up, so that one wrong expert shows in the logits.
MODEL = config_for(
    **FLASH_NEXT_SIZES,
    vocabulary=256,
    trained_context=2048,
    heads=4,
    head_dim=128,
    experts=16,
    top_k=4,
    selection_bias=True,
    routed_scale=4.0,
    expert_width=256,
    shared_width=256,
)
_MIXERS = "hc_attn_down", "hc_attn_up", "hc_ffn_down", "hc_ffn_up"
_FORMATS = {"": "Q4_K"} | dict.fromkeys(_MIXERS, "Q8_0")
_THREADS = 2
_WINDOW_TOKENS = 3
_CACHED_SHARE = 7 / 8  # of the experts that are chosen, where the path is there to serve misses
_TOLERANCE = 0.08  # of a token's logits; each side rounds the inputs of products in its own way


@dataclass(frozen=True)
class Trial:
    """A trial's verdict is by the median step, which passes over those that compile or record."""

    model: Config
    chunk: int = 2048  # with fewer tokens, a fast card would wait for the host to record graphs
    chunks: int = 7
    decode_steps: int = 120

    def run(self, path: str, without: Hardware, with_path: Hardware) -> Verdict:
        """Judge whether the fast path named `path` keeps a test model's logits and saves time.

        `without` and `with_path` are one card, opened with the path off and on. They run each step
        by turns, so that the card's clocks favour neither.
        """
        steps = self._prefills() if path == FUSED_PREFILL else self._decodes()
        chunk = self.chunk if path == FUSED_PREFILL else _WINDOW_TOKENS
        with tempfile.TemporaryDirectory(prefix="evener-test-") as folder, ExitStack() as loaded:
            file = self._write_model(Path(folder) / "test.gguf")
            spec = self._spec(file, has_misses=path == ONE_GRAPH, chunk=chunk)
            plain = load_stage(spec, without)
            loaded.callback(plain.backend.close)
            fast = load_stage(spec, with_path)
            loaded.callback(fast.backend.close)
            errors, time_shares = np.transpose([_compare(step, plain, fast) for step in steps])
        if not (error := np.max(errors)) < _TOLERANCE:
            limit = f"{_TOLERANCE:.0%} is the limit"
            return Verdict(False, f"It moved a test model's logits by {error:.0%}, and {limit}.")
        share = float(np.median(time_shares))
        return Verdict(share < 1, f"With it, a test model took {share:.0%} of the time.")

    def _write_model(self, file: Path) -> Path:
        """Write a random model to `file`, in which router biases alone choose each layer's experts.

        The biases lie 2 apart, which outweighs the router's scores, so rounding cannot change the
        choice.
        """
        write_random_model(file, self.model, _FORMATS)
        rng = np.random.default_rng(0)
        for name, tensor in read_header(file).tensors.items():
            if name.endswith("exp_probs_b.bias"):
                bias = np.memmap(file, np.float32, "r+", tensor.offset, tensor.shape)
                bias[:] = 2 * rng.permutation(len(bias))
        return file

    def _spec(self, file: Path, has_misses: bool, chunk: int) -> StageSpec:
        """Return a stage of the whole test model. If `has_misses`, only some experts are cached."""
        layers = read_shape(str(file), "none").layers
        cached_experts = _CACHED_SHARE * self.model.top_k if has_misses else self.model.experts
        return StageSpec(
            pipeline_id="self-test",
            model=str(file),
            quantize="none",
            first_layer=0,
            end_layer=len(layers),
            slots=1,
            context=self.model.trained_context,
            kv="f16",
            next_worker="",
            overtake_share=0,
            chunk=chunk,
            cache_bytes=int(cached_experts * sum(layer.expert_bytes for layer in layers)),
            pcie_frac=0.5,
            spec=_WINDOW_TOKENS - 1,
        )

    def _prefills(self) -> Iterator[Step]:
        """Yield the test's prefill steps, each one chunk at the start of slot 0."""
        for _ in range(self.chunks):
            yield Step(0, Lane.LONG, (Row(0, 0, self._tokens(0, self.chunk)),))

    def _decodes(self) -> Iterator[Step]:
        """Yield decode steps, of which every fourth has drafts that are all accepted."""
        position = 0
        for number in range(1, self.decode_steps + 1):
            count = 1 if number % 4 else _WINDOW_TOKENS
            yield Step(0, Lane.DECODE, (Row(0, position, self._tokens(position, count)),))
            position += count

    def _tokens(self, position: int, count: int) -> list[int]:
        """Return `count` random token ids, which are always the same for one `position`."""
        tokens: list[int] = (
            np.random.default_rng(position).integers(self.model.vocabulary, size=count).tolist()
        )
        return tokens


def try_on_card(name: str, path: str, proven: str) -> str:
    """Test the fast path `path` on the card with this `--device` name, and return a JSON verdict.

    `proven` lists the paths that have passed already, as `--fast-paths` does. Both sides of the
    comparison use those.
    """
    base = parse_fast_paths(proven) or frozenset()
    without = open_hardware(DeviceChoice(name, fast_paths=base), _THREADS)
    with_path = open_hardware(DeviceChoice(name, fast_paths=base | {path}), _THREADS)
    return json.dumps(Trial(MODEL).run(path, without, with_path))


def _compare(step: Step, plain: ModelRunner, fast: ModelRunner) -> tuple[float, float]:
    """Run a step on both runners, and return the logits' worst relative error and a time ratio.

    The ratio is the time of `fast` over that of `plain`.
    """
    expected, plain_s = _timed(plain, step)
    got, fast_s = _timed(fast, step)
    errors = np.linalg.norm(got - expected, axis=1) / np.linalg.norm(expected, axis=1)
    return errors.max(), fast_s / plain_s


def _timed(runner: ModelRunner, step: Step) -> tuple[Floats, float]:
    start_s = time.perf_counter()
    logits = runner.run_whole(step, all_logits=True)
    return logits, time.perf_counter() - start_s
