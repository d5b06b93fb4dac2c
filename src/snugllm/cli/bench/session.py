"""`snug bench` times one prefill and one decode. Each comes with its floor, and with the time that its parts took."""

import logging
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple

from snugllm.cli.bench.profile import HOST, seconds_by_part
from snugllm.cli.bench.stopwatch import Stopwatch, generator
from snugllm.engine.loop import Counters
from snugllm.kernels.roofline import Roofline
from snugllm.llm import LLM
from snugllm.model.memory.arena import torch_dtype
from snugllm.planner.expected import usual_prompt
from snugllm.planner.floors import Demands, Floor
from snugllm.planner.plan import Plan
from snugllm.spec.errors import BadInputError
from snugllm.spec.options import Options

logger = logging.getLogger(__name__)


class Workload(NamedTuple):
    """A workload is the size of the prefill and of the decode that are timed."""

    prompt_tokens: int | None  # None chooses a length that suits the device
    batch: int
    context: int  # of each request, as decode starts
    steps: int

    def prompt_length(self, plan: Plan) -> int:
        return self.prompt_tokens or usual_prompt(plan)

    def require_within(self, plan: Plan) -> None:
        """Refuse a workload that is past one of the plan's limits."""
        limits = plan.limits
        longest = self.context + self.steps + 1
        _require(
            "--prompt-tokens and one more come to",
            asked=self.prompt_length(plan) + 1,
            most=limits.max_model_len,
            flag="--max-model-len",
        )
        _require(
            "--decode-from, --steps and one more come to",
            asked=longest,
            most=limits.max_model_len,
            flag="--max-model-len",
        )
        _require("--batch is", asked=self.batch, most=limits.max_num_seqs, flag="--max-num-seqs")
        _require(
            "The batch's tokens come to",
            asked=self.batch * longest,
            most=limits.kv_cache_tokens,
            flag="--kv-cache-tokens",
        )


def _require(subject: str, *, asked: int, most: int, flag: str) -> None:
    if asked > most:
        raise BadInputError(f"{subject} {asked:,}, and the plan allows {most:,}. Ask for less, or raise {flag}.")


@dataclass(frozen=True)
class TimedPhase:
    """A phase is what was measured of the prefill, or of the decode."""

    tokens: int
    seconds: float  # of the whole prompt, or of one decode step
    floor: Floor
    parts: Mapping[str, float]  # seconds, in a run of its own

    @property
    def shares(self) -> dict[str, float]:
        """Return each part's share of the time, largest first.

        Unless it was measured, the host's time is whatever the other parts leave.
        """
        with_host = {HOST: self.seconds - sum(self.parts.values()), **self.parts}
        parts = {name: seconds for name, seconds in with_host.items() if seconds > 0}
        total = sum(parts.values())
        largest_first = sorted(parts, key=lambda name: -parts[name])
        return {name: parts[name] / total for name in largest_first}

    def to_json(self) -> dict[str, Any]:
        return {
            "tokens": self.tokens,
            "seconds": self.seconds,
            "floor_seconds": self.floor.seconds,
            "bound": self.floor.bound,
            "shares": self.shares,
        }


class Drafting(NamedTuple):
    """This is what came of the drafts in the timed decode."""

    draft_tokens: int
    accepted_tokens: int
    tokens_per_step: float  # of one request

    @classmethod
    def between(cls, before: Counters, after: Counters) -> "Drafting":
        accepted = after.accepted_tokens - before.accepted_tokens
        generated = after.generated_tokens - before.generated_tokens
        return cls(after.draft_tokens - before.draft_tokens, accepted, generated / max(generated - accepted, 1))


@dataclass(frozen=True)
class Measured:
    """This is everything that one run of `snug bench` reports."""

    plan: Plan
    workload: Workload
    roofline: Roofline
    prefill: TimedPhase
    # With drafts, a step stands for one token of each request, and the floor is that of one without.
    decode: TimedPhase
    drafting: Drafting | None = None

    @property
    def device(self) -> str:
        return self.plan.gpu.name if self.plan.gpu else "CPU"

    def to_json(self) -> dict[str, Any]:
        return {
            "model": self.plan.name,
            "device": self.device,
            **asdict(self.roofline),
            "speeds": asdict(self.plan.speeds) if self.plan.speeds else None,
            "prefill": self.prefill.to_json(),
            "decode": self.decode.to_json() | {"context": self.workload.context, "steps": self.workload.steps},
            "drafting": self.drafting._asdict() if self.drafting else None,
        }


def measure(model: str, options: Options, workload: Workload, repeats: int) -> Measured:
    """Load the model, time and profile the workload, and then measure the device's roofline."""
    _, batch, context, steps = workload
    with LLM(model, **vars(replace(options, skip_tokenizer_init=True))) as llm:
        plan = llm.plan
        demands = Demands.of(llm.plan)
        workload.require_within(plan)
        length = workload.prompt_length(plan)
        # Tokens are sampled at random, since a greedy loop would use the same few experts.
        stopwatch = Stopwatch(generator(llm, temperature=1), vocab_size=plan.model.vocab_size, repeats=repeats)

        logger.info("Timing.")
        stopwatch.generate(stopwatch.prompts(batch=batch, length=context), 2)  # to warm up
        prefill_seconds = stopwatch.seconds(batch=1, length=length)
        before = llm.counters
        decode_seconds = stopwatch.step_seconds(batch=batch, length=context, steps=steps)
        drafting = Drafting.between(before, llm.counters) if plan.limits.drafts else None
        if decode_seconds <= 0:
            raise BadInputError("Decode was too short to tell from the prompts' time. Raise --steps.")

        logger.info("Profiling.")  # This comes second, since a GPU's profiler slows later launches.
        prefill_parts = _profile(llm, stopwatch, batch=1, length=length, new_tokens=1)
        prompts_alone = _profile(llm, stopwatch, batch=batch, length=context, new_tokens=1)
        with_decode = _profile(llm, stopwatch, batch=batch, length=context, new_tokens=steps + 1)
        decode_parts = {name: (seconds - prompts_alone.get(name, 0)) / steps for name, seconds in with_decode.items()}

    roofline = Roofline.measure("cuda" if plan.gpu else "cpu", torch_dtype(plan.model.dtype))
    prefill_floor = demands.prefill(roofline, tokens=length)
    decode_floor = demands.decode(roofline, batch=batch, context=context + steps / 2)
    return Measured(
        plan=plan,
        workload=workload,
        roofline=roofline,
        prefill=TimedPhase(tokens=length, seconds=prefill_seconds, floor=prefill_floor, parts=prefill_parts),
        decode=TimedPhase(tokens=batch, seconds=decode_seconds, floor=decode_floor, parts=decode_parts),
        drafting=drafting,
    )


def _profile(llm: LLM, stopwatch: Stopwatch, *, batch: int, length: int, new_tokens: int) -> dict[str, float]:
    """Answer a batch of fresh prompts, and return the seconds that each part of the model took."""
    return seconds_by_part(llm, lambda: stopwatch.generate(stopwatch.prompts(batch=batch, length=length), new_tokens))
