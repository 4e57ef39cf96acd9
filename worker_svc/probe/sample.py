"""Cut a few of a model's layers down to load in a moment, and time them on the real engine."""

import dataclasses
import math
import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import NamedTuple

import numpy as np

from evener.checkpoint import Checkpoint
from evener.checkpoint.gguf_file import StoredTensor
from evener.models.cache_spec import IndexCache, TokenCache, rows_for
from evener.models.roles import is_expert, layer_of, name_in_layer
from evener.pipeline.stage_spec import StageSpec
from evener.pipeline.step import Lane, Row, Step
from evener.planning.memory import KvFormat
from evener.planning.model_shape import LayerShape
from worker_svc.backends.batch import Batch
from worker_svc.hardware.devices import Gpu, Hardware
from worker_svc.loader import load_layers
from worker_svc.model_runner import ModelRunner

_SAMPLE_BYTES = 256 * 2**20  # more than a processor's or a card's cache holds
_MAX_EVICTING_BYTES = _SAMPLE_BYTES // 2
_ANY_GIB = 1024
_DECODE_RUNS = 15
_PREFILL_RUNS = 3
_MAX_TIMING_S = 0.6  # after this, a figure is not taken again


@dataclasses.dataclass(frozen=True)
class Sample:
    checkpoint: Checkpoint
    layers: range
    period: int  # so many layers in a row hold every kind of attention

    @classmethod
    def of(cls, checkpoint: Checkpoint, room_bytes: int = 0) -> "Sample":
        """Return a sample of the model's last layers, since the first are often unlike the rest.

        It has whole periods of layers, where a period is a run that holds every kind of attention,
        and a layer may keep only its first experts. A larger `room_bytes`, the memory for one
        period's experts, keeps more of them, so that each gets a truer number of tokens.
        """
        layers = checkpoint.shape.layers
        config = checkpoint.config
        kinds = Counter((x.kv_width > 0, x.window > 0) for x in layers)
        period = len(layers) // min(kinds.values())
        # A period keeps as many experts as fit, and enough periods are taken to overflow a cache.
        affordable = max(_SAMPLE_BYTES, room_bytes) // max(1, period * layers[-1].expert_bytes)
        cut = _with_experts(checkpoint, min(config.experts, max(2 * config.top_k, affordable)))
        period_bytes = sum(map(_weight_bytes, cut.shape.layers[-period:]))
        count = min(len(layers), period * math.ceil(_SAMPLE_BYTES / period_bytes))
        # With one more layer to come, the last one runs in full and the head stays out.
        config = cut.config.model_copy(update={"layers": len(layers) + 1})
        cut = dataclasses.replace(cut, config=config)
        first = max(x for x in (0, *checkpoint.shape.cuts) if x <= len(layers) - count)
        chosen = range(first, first + count)
        if cut.config.experts * layers[-1].expert_bytes >= _SAMPLE_BYTES:
            cut = _sharing_experts(cut, chosen)
        return cls(cut, chosen, period)

    @property
    def shapes(self) -> tuple[LayerShape, ...]:
        return self.checkpoint.shape.layers[self.layers.start : self.layers.stop]

    @contextmanager
    def loaded(
        self,
        hardware: Hardware,
        kv: KvFormat = "f16",
        *,
        context: int = 256,
        chunk: int = 1,
        cached_share: float | None = None,
    ) -> Iterator["Timer"]:
        """Load the sample's layers as a stage of one slot, and yield a timer of its steps.

        The slot holds `context` tokens, and a prefill may have `chunk`. A card's expert cache holds
        all the experts, or only `cached_share` of them, and the CPU then computes every miss.
        """
        expert_bytes = sum(x.experts * x.expert_bytes for x in self.shapes)
        spec = StageSpec(
            pipeline_id="probe",
            model="",
            quantize="none",
            first_layer=self.layers.start,
            end_layer=self.layers.stop,
            slots=1,
            context=context,
            kv=kv,
            next_worker="",
            overtake_share=0,
            chunk=chunk,
            cache_bytes=int(expert_bytes * (cached_share or 2)),
            pcie_frac=0,
        )
        device = hardware.limited_to(_ANY_GIB) if isinstance(hardware, Gpu) else hardware
        runner = load_layers(spec, self.checkpoint, device, link_gbps=1)
        try:
            _write_token_caches(runner, context)
            yield Timer(runner, hardware.use_cores)
        finally:
            runner.backend.close()
            hardware.use_cores(is_alone=False)


class DecodeTiming(NamedTuple):
    ms: float
    cpu_experts_ms: float  # of that
    miss_rate: float


class Timer:
    """A timer gives medians, without the activations' way to the device and back."""

    def __init__(self, runner: ModelRunner, use_cores: Callable[[bool], bool]) -> None:
        """`use_cores` turns a worker's extra threads for decode on or off."""
        self._runner = runner
        self._use_cores = use_cores
        self._rng = np.random.default_rng(0)

    def page_in(self, tokens: int) -> None:
        """Run one untimed prefill, since mapped weights are slow the first time they are read."""
        self._step(Lane.LONG, tokens, 0, len(self._runner.model.layers))

    def decode(self, position: int = 0, other_bytes: float = 0) -> DecodeTiming:
        """Time the decode of one token at `position`, with the cores that a lone request gets.

        Return the medians of its milliseconds, of those that the CPU spent on missed experts, and
        of the miss rate. `other_bytes` is what the model's unsampled layers would read. Up to that
        much is read before each run, to push the sample's weights out of the processor's cache.
        """
        others = np.ones(int(min(other_bytes, _MAX_EVICTING_BYTES)) // 8, np.int64)

        def run() -> list[float]:
            others.sum()
            (ms,), totals = self._step(Lane.DECODE, 1, position, 1)
            lookups = totals["expert_lookups"]
            hits = totals["expert_hits"]
            return [ms, totals["cpu_experts_ms"], 1 - hits / lookups if lookups else 0]

        run()  # builds the graph
        return DecodeTiming(*_medians(run, _DECODE_RUNS, lambda figures: figures[0]))

    def prefill(self, tokens: int, position: int, layers: int) -> list[float]:
        """Time a prefill, and return the milliseconds of each of the first `layers`."""
        return _medians(
            lambda: self._step(Lane.LONG, tokens, position, layers)[0], _PREFILL_RUNS, sum
        )

    def _step(
        self, lane: Lane, tokens: int, position: int, pauses: int
    ) -> tuple[list[float], Counter[str]]:
        """Run a step of `tokens` random tokens at `position`, until it has paused `pauses` times.

        A prefill pauses between layers, and a step's end counts as a pause. Return the milliseconds
        up to each pause, without the activations' way to the device and back, and the meter's
        totals by field of `StepReport`.
        """
        self._use_cores(lane is Lane.DECODE)
        runner = self._runner
        model = runner.model
        ids = self._rng.integers(model.config.vocabulary, size=(tokens, 1))
        step = Step(0, lane, (Row(0, position, [0] * tokens),))
        batch = Batch(step, runner.backend.extents, lambda _, n: ids.repeat(n + 1, 1))
        x = self._rng.standard_normal(model.residual_shape(tokens), np.float32)
        times = []
        totals = Counter[str]()
        with closing(runner.backend.forward(batch, None if model.is_first else x)) as layers:
            for _ in range(pauses):
                start_s = time.perf_counter()
                next(layers, None)
                ms = 1e3 * (time.perf_counter() - start_s)
                figures = runner.meter.take()
                times.append(ms - figures.get("handoff_ms", 0))
                totals.update(figures)
        return times, totals


def _medians(
    run: Callable[[], list[float]], max_runs: int, milliseconds: Callable[[list[float]], float]
) -> list[float]:
    """Return the low median of each figure that `run` gives, over two to `max_runs` runs.

    `milliseconds` gives a run's time from its figures, and slow runs are repeated less often. The
    first run compiles kernels, which the low median leaves out.
    """
    runs = [run(), run()]
    while len(runs) < max_runs and sum(map(milliseconds, runs)) < 1e3 * _MAX_TIMING_S:
        runs.append(run())
    return [statistics.median_low(column) for column in zip(*runs, strict=True)]


def _weight_bytes(layer: LayerShape) -> int:
    return layer.dense_bytes + layer.experts * layer.expert_bytes


def _with_experts(checkpoint: Checkpoint, count: int) -> Checkpoint:
    """Return the checkpoint with only the first `count` experts of each layer."""
    config = checkpoint.config
    shape = checkpoint.shape
    if count == config.experts:
        return checkpoint
    config = config.model_copy(update={"experts": count, "expert_groups": 0, "top_groups": 0})
    tensors = {
        spec.name: dataclasses.replace(checkpoint.tensors[spec.name], shape=spec.shape)
        for spec in checkpoint.family.tensors(config, shape.tied_head)
    }
    layers = tuple(dataclasses.replace(x, experts=min(x.experts, count)) for x in shape.layers)
    return dataclasses.replace(
        checkpoint,
        config=config,
        shape=dataclasses.replace(shape, layers=layers),
        tensors={**checkpoint.tensors, **tensors},
    )


def _sharing_experts(checkpoint: Checkpoint, layers: range) -> Checkpoint:
    """Return the checkpoint with these layers all reading one layer's expert weights.

    Only tensors of the same format are shared. So a probe needs no more memory than a stage.
    """
    tensors = dict(checkpoint.tensors)
    shared: dict[object, StoredTensor] = {}
    for name, tensor in checkpoint.tensors.items():
        if is_expert(name) and layer_of(name) in layers:
            first = shared.setdefault((name_in_layer(name), tensor.format), tensor)
            tensors[name] = dataclasses.replace(first, name=name)
    return dataclasses.replace(checkpoint, tensors=tensors)


def _write_token_caches(runner: ModelRunner, tokens: int) -> None:
    """Fill the first `tokens` rows of the KV caches with zeros.

    Unwritten pages all map to one, which a CPU would keep in its cache and so read too fast.
    """
    for key, spec in runner.model.caches.items():
        if isinstance(spec, TokenCache | IndexCache):
            cache = runner.backend.caches[key]
            cache.write(0, np.zeros((rows_for(spec, tokens), cache.row_bytes), np.uint8))
