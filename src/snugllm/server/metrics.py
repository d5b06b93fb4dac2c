"""Operators watch Prometheus metrics under vLLM's names, and a line of status."""

import time
from collections.abc import Iterator, Sequence

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from snugllm.spec.limits import Limits
from snugllm.spec.messages import Load, Update
from snugllm.spec.step import PAGE_SIZE

_SECONDS = [round(step * 10.0**power, 4) for power in range(-3, 4) for step in (1, 1.5, 2.5, 4, 6)]
_TOKENS = [step * 10**power for power in range(6) for step in (1, 2, 5)]


class Metrics(Collector):
    def __init__(self, model_name: str, limits: Limits, *, prefix_caching: bool = True) -> None:
        self.load = Load(accepted_by_position=(0,) * limits.drafts)
        self._prefix_caching = prefix_caching
        self._model_name = model_name
        self._limits = limits
        self._registry = CollectorRegistry()
        self._shown = self.load
        self._shown_at = time.monotonic()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)
        histogram = self.histogram
        self.first_token = histogram("time_to_first_token_seconds", "From a request's arrival to its first token.")
        self.between_tokens = histogram("inter_token_latency_seconds", "From one token of a request to the next.")
        self.queued = histogram("request_queue_time_seconds", "From reaching the engine to first running.")
        self.whole = histogram("e2e_request_latency_seconds", "From a request's arrival to its last token.")
        self.prompt_length = histogram("request_prompt_tokens", "Tokens in a request's prompt.", _TOKENS)
        self.answer_length = histogram("request_generation_tokens", "Tokens in a request's answer.", _TOKENS)
        labels = ["model_name", "finished_reason"]
        ended = Counter("vllm:request_success", "Requests that have ended.", labels, registry=self._registry)
        self.ended = {reason: ended.labels(model_name, reason) for reason in ("stop", "length", "abort", "error")}

    def histogram(self, name: str, meaning: str, buckets: Sequence[float] = _SECONDS) -> Histogram:
        family = Histogram(f"vllm:{name}", meaning, ["model_name"], registry=self._registry, buckets=buckets)
        return family.labels(self._model_name)

    def counter(self, name: str, meaning: str) -> Counter:
        return Counter(f"vllm:{name}", meaning, ["model_name"], registry=self._registry).labels(self._model_name)

    def collect(self) -> Iterator[Metric]:
        load = self.load
        gauge = GaugeMetricFamily
        counter = CounterMetricFamily
        for kind, name, meaning, value in (
            (gauge, "num_requests_running", "Requests that have a slot.", load.running),
            (gauge, "num_requests_waiting", "Requests that wait for a slot or for pages.", load.waiting),
            (gauge, "kv_cache_usage_perc", "Share of the KV pool that requests hold, from 0 to 1.", self._usage),
            (counter, "prompt_tokens", "Tokens of prompts.", load.prompt_tokens),
            (counter, "generation_tokens", "Tokens of answers.", load.generated_tokens),
            (counter, "prefix_cache_queries", "Tokens looked up in the prefix cache.", load.prompt_tokens),
            (counter, "prefix_cache_hits", "Tokens found in the prefix cache.", load.cached_tokens),
            (counter, "external_prefix_cache_hits", "Tokens pulled from a prefill node.", load.pulled_tokens),
            (counter, "num_preemptions", "Times that a request had to give up its pages.", load.preemptions),
            (counter, "spec_decode_num_drafts", "Times that a request had drafts in a step.", load.drafted_rows),
            (counter, "spec_decode_num_draft_tokens", "Tokens that were drafted.", load.draft_tokens),
            (counter, "spec_decode_num_accepted_tokens", "Drafted tokens that were accepted.", load.accepted_tokens),
        ):
            family = kind(f"vllm:{name}", meaning, labels=["model_name"])
            family.add_metric([self._model_name], value)
            yield family
        by_position = counter(
            "vllm:spec_decode_num_accepted_tokens_per_pos",
            "Accepted tokens, by their place among a step's drafts.",
            labels=["model_name", "position"],
        )
        for position, accepted in enumerate(load.accepted_by_position):
            by_position.add_metric([self._model_name, str(position)], accepted)
        yield by_position
        cache = {
            "block_size": PAGE_SIZE,
            "num_gpu_blocks": self._limits.pages,
            "enable_prefix_caching": self._prefix_caching,
        }
        info = gauge("vllm:cache_config_info", "The KV pool's shape.", labels=["model_name", *cache])
        info.add_metric([self._model_name] + [str(value) for value in cache.values()], 1)
        yield info

    def exposition(self) -> bytes:
        return generate_latest(self._registry)

    def status(self) -> str | None:
        """Return a line on the work since the last call, or None if there was none."""
        load = self.load
        before = self._shown
        now = time.monotonic()
        seconds = now - self._shown_at
        self._shown = load
        self._shown_at = now
        if load == before and not load.running and not load.waiting:
            return None
        prompt = load.prompt_tokens - before.prompt_tokens
        cached = load.cached_tokens - before.cached_tokens
        generated = load.generated_tokens - before.generated_tokens
        drafted = load.draft_tokens - before.draft_tokens
        accepted = load.accepted_tokens - before.accepted_tokens
        acceptance = f" ({accepted / drafted:.0%} of {drafted:,} drafts accepted)" if drafted else ""
        return (
            f"{time.strftime('%H:%M:%S')} {load.running} running, {load.waiting} waiting, "
            f"KV cache {self._usage:.0%} full; prompts {prompt / seconds:,.0f} tokens/s "
            f"({cached / max(prompt, 1):.0%} cached), "
            f"answers {generated / seconds:,.1f} tokens/s{acceptance}, "
            f"{load.preemptions - before.preemptions} preempted"
        )

    @property
    def _usage(self) -> float:
        return self.load.held_pages / self._limits.pages


class Timing:
    """A timing records one job's metrics, by when tokens leave the engine, however slowly the client reads."""

    def __init__(self, metrics: Metrics, arrived: float, prompt_length: int) -> None:
        self._metrics = metrics
        self._arrived = arrived
        self._prompt_length = prompt_length
        self._latest = arrived
        self._tokens = 0

    def token(self, update: Update, now: float) -> None:
        if self._tokens:
            self._metrics.between_tokens.observe(now - self._latest)
        else:
            self._metrics.first_token.observe(now - self._arrived)
            self._metrics.queued.observe(update.queued_seconds)
        self._latest = now
        self._tokens += 1

    def end(self, reason: str) -> None:
        self._metrics.ended[reason].inc()
        if reason in ("stop", "length"):
            self._metrics.whole.observe(self._latest - self._arrived)
            self._metrics.prompt_length.observe(self._prompt_length)
            self._metrics.answer_length.observe(self._tokens)
