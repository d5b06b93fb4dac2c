"""Where a plan is slow or its context is short, this finds the changes that help most. Each is planned again."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from snugllm.engine.startup.forecast import Forecast
from snugllm.planner.deployment import Deployment
from snugllm.planner.search import AGENTS_CONTEXT, LEAST_OFFLOADED_POOL
from snugllm.spec.errors import BadInputError
from snugllm.spec.formats import packed_int4
from snugllm.spec.quantisation import EVERY_MODULE, Quantisation, Scheme

_MOST_ADVICE = 2
_LEAST_GAIN = 1.1
_LEAST_SPEED = 0.75
_IN_4_BITS = Quantisation((Scheme(EVERY_MODULE, (packed_int4(32, symmetric=True),)),), is_exact=True)


class Advice(NamedTuple):
    change: str
    forecast: Forecast


def advise(present: Forecast) -> list[Advice]:
    """Return the changes that gain most, best first."""
    if present.speed is None or not (_is_slow(present) or _is_tight(present)):
        return []
    gains = []
    for change, deployment in _changes(present):
        try:
            forecast = Forecast.of_memory(present.plan.name, deployment)
        except BadInputError:  # The model's sizes, or another option, rule it out.
            continue
        gains.append((_gain(present, forecast), Advice(change, forecast)))
    gains.sort(key=lambda each: -each[0])
    return [advice for gain, advice in gains[:_MOST_ADVICE] if gain >= _LEAST_GAIN]


def _is_slow(present: Forecast) -> bool:
    """The CPU computes some of it."""
    return bool(present.speed and present.speed.host)


def _is_tight(present: Forecast) -> bool:
    return _is_context_open(present) and present.plan.limits.max_model_len < _wanted_context(present)


def _is_context_open(forecast: Forecast) -> bool:
    options = forecast.deployment.options
    return not (options.max_model_len or options.kv_cache_tokens)


def _wanted_context(forecast: Forecast) -> int:
    return min(forecast.plan.model.max_positions, AGENTS_CONTEXT)


def _gain(present: Forecast, changed: Forecast) -> float:
    """Return the factor in speed, or in the context if that is larger. A change that slows a phase much has none."""
    if not (present.speed and changed.speed):
        return 0
    before = present.speed.of_role(present.plan.role)
    after = changed.speed.of_role(present.plan.role)
    factors = [after[phase].tokens / rate.tokens for phase, rate in before.items()]
    if not factors or min(factors) < _LEAST_SPEED:
        return 0
    gains = [factors[0]] if _is_slow(present) else []
    if _is_tight(present):
        context = min(changed.plan.limits.max_model_len, _wanted_context(present))
        gains.append(context / present.plan.limits.max_model_len * min(1, *factors))
    return max(gains)


def _changes(present: Forecast) -> Iterator[tuple[str, Deployment]]:
    deployment = present.deployment
    options = deployment.options
    plan = present.plan
    formats = plan.model.quantisation.formats
    untimed = replace(deployment, machine=replace(deployment.machine, speeds=None))  # Other weights have other speeds.

    def with_options(base: Deployment, **changes: Any) -> Deployment:
        return replace(base, options=replace(options, **changes))

    if all(each.kind in ("fp8", "mxfp8", "q8_0") for each in formats):
        in_4_bits = replace(untimed, published=replace(deployment.published, quantisation=_IN_4_BITS))
        yield "A checkpoint in 4 bits", with_options(in_4_bits, quantization=None)
    if not formats:
        yield "--quantization fp8", with_options(untimed, quantization="fp8")
    if options.kv_cache_dtype == "auto":
        yield "--kv-cache-dtype fp8", with_options(deployment, kv_cache_dtype="fp8")
    if options.gpu_experts is not None:
        yield "--gpu-experts left out", with_options(deployment, gpu_experts=None)
    if _is_tight(present):
        context = _wanted_context(present)
        yield f"--max-model-len {context}", with_options(deployment, max_model_len=context)
    pool = LEAST_OFFLOADED_POOL
    if plan.placement.offload and _is_context_open(present) and plan.limits.kv_cache_tokens > pool:
        yield f"--kv-cache-tokens {pool}", with_options(deployment, kv_cache_tokens=pool)
