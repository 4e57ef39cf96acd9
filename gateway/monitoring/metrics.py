"""Count what `/metrics` shows Prometheus. The names are public: docs/monitoring.md lists them."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, get_args

from prometheus_client import CollectorRegistry, disable_created_metrics, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.metrics import Counter, Histogram
from prometheus_client.registry import Collector

from evener.pipeline.step import Lane, StepReport
from gateway.monitoring.status import SlotState, Status
from gateway.text.reply import Finish

MEDIA_TYPE = "text/plain; version=0.0.4"

Outcome = Literal["finished", "cancelled", "failed"]

# A prompt of 400,000 tokens takes minutes to prefill.
_FIRST_TOKEN_BUCKETS_S = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 50, 100, 250, 500, 1000)
_PER_TOKEN_BUCKETS_S = (0.005, 0.01, 0.02, 0.03, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 1, 2.5)


@dataclass(slots=True)
class _StageTotals:
    tokens: int = 0
    compute_ms: float = 0.0
    link_wait_ms: float = 0.0
    link_bytes: int = 0
    expert_lookups: int = 0
    expert_hits: int = 0


# By name: the field of `_StageTotals`, what turns it into the name's unit, and the help text.
_STAGE_COUNTERS = {
    "tokens": ("tokens", 1, "Tokens that passed through the stage."),
    "busy_seconds": ("compute_ms", 1e-3, "Time spent on steps, waits for the link included."),
    "link_wait_seconds": ("link_wait_ms", 1e-3, "Time spent waiting for experts on the link."),
    "link_bytes": ("link_bytes", 1, "Bytes sent over the stage's link."),
    "expert_lookups": ("expert_lookups", 1, "(token, expert) pairs looked up in the cache."),
    "expert_hits": ("expert_hits", 1, "Lookups that found the expert in the cache."),
}


class Metrics(Collector):
    """The metrics count over all of a gateway's pipelines. Only the event loop may call them."""

    def __init__(self) -> None:
        # These are plain sums, since the library's counters take a lock and `step` runs for every
        # token. The key is a device's id, and whether the totals are of decode steps.
        self._stages = defaultdict[tuple[str, bool], _StageTotals](_StageTotals)
        self._status = Status(ready=False)
        # Otherwise each series would have a twin that holds its start time.
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self._registry = registry = CollectorRegistry()
        registry.register(self)

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(f"evener_{name}", text, labels, registry=registry)

        def histogram(name: str, text: str, buckets: tuple[float, ...]) -> Histogram:
            return Histogram(f"evener_{name}", text, buckets=buckets, registry=registry)

        self._requests = counter("requests", "Accepted requests that have ended.", "outcome")
        for outcome in get_args(Outcome):
            self._requests.labels(outcome)
        self._prompt = counter("prompt_tokens", "Prompt tokens of finished requests.")
        self._cached = counter("cached_tokens", "Prompt tokens that were reused and not prefilled.")
        self._completion = counter("completion_tokens", "Tokens in finished replies.")
        self._losses = counter("pipeline_losses", "Times that a serving pipeline was lost.")
        self._first_token = histogram(
            "time_to_first_token_seconds",
            "From a request's arrival to its first token.",
            _FIRST_TOKEN_BUCKETS_S,
        )
        self._per_token = histogram(
            "time_per_output_token_seconds",
            "A reply's mean time for each token after the first.",
            _PER_TOKEN_BUCKETS_S,
        )

    def step(self, device_id: str, report: StepReport) -> None:
        """Add a step that one stage has reported to that stage's totals."""
        totals = self._stages[device_id, report.lane is Lane.DECODE]
        totals.tokens += report.tokens
        totals.compute_ms += report.compute_ms
        totals.link_wait_ms += report.link_wait_ms
        totals.link_bytes += report.link_bytes
        totals.expert_lookups += report.expert_lookups
        totals.expert_hits += report.expert_hits

    def request_ended(self, outcome: Outcome, finish: Finish | None) -> None:
        """Count an ended request. Only a finished one has a `finish`, with its tokens and times."""
        self._requests.labels(outcome).inc()
        if finish:
            self._prompt.inc(finish.prompt_tokens)
            self._cached.inc(finish.cached_tokens)
            self._completion.inc(finish.completion_tokens)
            self._first_token.observe(finish.prompt_ms / 1e3)
            if finish.completion_tokens > 1:
                self._per_token.observe(finish.decode_ms / 1e3 / (finish.completion_tokens - 1))

    def pipeline_lost(self) -> None:
        self._losses.inc()

    def render(self, status: Status) -> bytes:
        """Return the metrics in Prometheus's text format, with the gauges read from `status`."""
        self._status = status
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        """Yield the last rendered status's metrics and each stage's counters, for the registry."""
        yield from _from_status(self._status)
        for name, (field, scale, text) in _STAGE_COUNTERS.items():
            family = CounterMetricFamily(f"evener_stage_{name}", text, labels=("device", "phase"))
            for (device, decoding), totals in self._stages.items():
                phase = "decode" if decoding else "prompt"
                family.add_metric((device, phase), getattr(totals, field) * scale)
            yield family


def _from_status(status: Status) -> Iterator[Metric]:
    yield GaugeMetricFamily("evener_ready", "1 if requests can be served.", status.ready)
    slots = GaugeMetricFamily("evener_slots", "Slots in each state.", labels=("state",))
    for state in get_args(SlotState):
        slots.add_metric((state,), sum(slot.state == state for slot in status.slots))
    yield slots
    yield GaugeMetricFamily("evener_queued_requests", "Requests without a slot.", len(status.queue))
    yield GaugeMetricFamily(
        "evener_parked_tokens", "Tokens of conversations in host memory.", status.parked_tokens
    )
    yield GaugeMetricFamily("evener_kv_pool_tokens", "Size of the KV pool.", status.kv_pool_tokens)
    yield GaugeMetricFamily(
        "evener_kv_pool_used_tokens",
        "What running requests have of it.",
        status.kv_pool_used_tokens,
    )
    yield CounterMetricFamily("evener_drafted_tokens", "Tokens drafted.", status.drafted_tokens)
    yield CounterMetricFamily("evener_accepted_tokens", "Drafts accepted.", status.accepted_tokens)
