"""What `snug bench` measures: one prefill and one decode, each with its floor and its parts."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple

from snugllm.cli.bench.floors import Demands, Floor
from snugllm.cli.bench.profile import HOST, seconds_by_part
from snugllm.cli.bench.roofline import Roofline
from snugllm.cli.bench.stopwatch import Stopwatch, generator
from snugllm.llm import LLM
from snugllm.model.memory.arena import torch_dtype
from snugllm.planner.plan import Plan
from snugllm.spec.errors import BadInputError
from snugllm.spec.options import Options
from snugllm.system.console import notice


class Workload(NamedTuple):
    prompt_tokens: int | None
    batch: int
    context: int  # of each request, as decode starts
    steps: int

    def length_within(self, plan: Plan) -> int:
        """The prompt's, once the plan is known to allow all of this."""
        limits, longest = plan.limits, self.context + self.steps + 1
        length = self.prompt_tokens or min(4096 if plan.gpu else 512, limits.max_model_len - 1)
        for need, asked, most, fix in (
            ("--prompt-tokens and one more come to", length + 1, limits.max_model_len, "--max-model-len"),
            ("--decode-from, --steps and one more come to", longest, limits.max_model_len, "--max-model-len"),
            ("--batch is", self.batch, limits.max_num_seqs, "--max-num-seqs"),
            ("The batch's tokens come to", self.batch * longest, limits.kv_cache_tokens, "--kv-cache-tokens"),
        ):
            if asked > most:
                raise BadInputError(f"{need} {asked:,}, and the plan allows {most:,}. Ask for less, or raise {fix}.")
        return length


@dataclass(frozen=True)
class Phase:
    tokens: int
    seconds: float  # of the whole prompt, or of one decode step
    floor: Floor
    parts: Mapping[str, float]  # seconds, in a run of its own

    @property
    def shares(self) -> dict[str, float]:
        """Largest first. Unless it was measured, the host's is whatever time the parts leave."""
        parts = {HOST: self.seconds - sum(self.parts.values()), **self.parts}
        parts = {name: seconds for name, seconds in parts.items() if seconds > 0}
        return {name: parts[name] / sum(parts.values()) for name in sorted(parts, key=lambda name: -parts[name])}

    def to_json(self) -> dict[str, Any]:
        return {
            "tokens": self.tokens,
            "seconds": self.seconds,
            "floor_seconds": self.floor.seconds,
            "bound": self.floor.bound,
            "shares": self.shares,
        }


@dataclass(frozen=True)
class Measured:
    plan: Plan
    workload: Workload
    roofline: Roofline
    prefill: Phase
    decode: Phase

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
        }


def measure(model: str, options: Options, workload: Workload, repeats: int) -> Measured:
    _, batch, context, steps = workload
    with LLM(model, **vars(replace(options, skip_tokenizer_init=True))) as llm:
        plan, demands, length = llm.plan, Demands.of(llm), workload.length_within(llm.plan)
        # Tokens are drawn, since a greedy loop would use the same few experts.
        stopwatch = Stopwatch(generator(llm, temperature=1), plan.model.vocab_size, repeats)
        notice("Timing.")
        stopwatch.generate(stopwatch.prompts(batch, context), 2)
        prefill, decode = stopwatch.seconds(1, length), stopwatch.step_seconds(batch, context, steps)
        if decode <= 0:
            raise BadInputError("Decode was too short to tell from the prompts' time. Raise --steps.")

        def parts(batch: int, length: int, new_tokens: int) -> dict[str, float]:
            return seconds_by_part(llm, lambda: stopwatch.generate(stopwatch.prompts(batch, length), new_tokens))

        notice("Profiling.")  # afterwards, since a GPU's profiler slows later launches
        prefill_parts, before, after = parts(1, length, 1), parts(batch, context, 1), parts(batch, context, steps + 1)
    decode_parts = {name: (seconds - before.get(name, 0)) / steps for name, seconds in after.items()}
    roofline = Roofline.measure("cuda" if plan.gpu else "cpu", torch_dtype(plan.model.dtype))
    return Measured(
        plan,
        workload,
        roofline,
        Phase(length, prefill, demands.prefill(roofline, length), prefill_parts),
        Phase(batch, decode, demands.decode(roofline, batch, context + steps / 2), decode_parts),
    )
