"""The server's and the engine's counts, for Prometheus."""

from collections.abc import Iterator

import prometheus_client as prometheus
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.responses import Response

from moe_jax.serving.engine import Engine

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 50, 100, 250, 500)
_GAUGES = {
    "running": "Completions that hold pages.",
    "waiting": "Completions that have yet to start, or to resume.",
    "pages_in_use": "Pages that running completions hold.",
    "pages": "Pages in the cache.",
}
_COUNTERS = {
    "computed_tokens": "Tokens that went through the model.",
    "cached_tokens": "Tokens of prompts that were found in the cache.",
    "generated_tokens": "New tokens.",
    "drafted_tokens": "Tokens that speculation guessed.",
    "accepted_tokens": "Guessed tokens that were right.",
    "preemptions": "Times that a completion had to give up its pages.",
}


class Metrics(Collector):
    def __init__(self, engine: Engine):
        self._engine = engine
        self._registry = registry = prometheus.CollectorRegistry()
        self.requests = prometheus.Counter(
            "moe_jax_requests", "HTTP requests that ended.", ["route", "status"], registry=registry
        )
        self.broken_streams = prometheus.Counter(
            "moe_jax_broken_streams", "Streams that ended in an error event.", registry=registry
        )
        self.first_token_seconds, self.answer_seconds = (
            prometheus.Histogram(f"moe_jax_{name}", help, buckets=_SECONDS, registry=registry)
            for name, help in [
                ("first_token_seconds", "From a request's arrival to its first token."),
                ("answer_seconds", "From a request's arrival to its last token."),
            ]
        )
        prometheus.ProcessCollector(registry=registry)
        registry.register(self)

    def collect(self) -> Iterator[Metric]:
        stats = self._engine.stats()
        for family, helps in [(GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS)]:
            for name, help in helps.items():
                yield family(f"moe_jax_{name}", help, getattr(stats, name))

    def response(self) -> Response:
        text = prometheus.generate_latest(self._registry)
        return Response(text, media_type="text/plain; version=0.0.4")
