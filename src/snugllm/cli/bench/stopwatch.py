"""The stopwatch times any engine from outside, by how long it takes to answer."""

import random
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

from snugllm.llm import LLM
from snugllm.spec.sampling import SamplingParams
from snugllm.system import timing

Tokens: TypeAlias = list[list[int]]

Generate: TypeAlias = Callable[[Tokens, int], Tokens]
"""This function takes prompts and the length that every answer must have, and returns the answers."""


def generator(llm: LLM, **sampling: Any) -> Generate:
    """Return Snug's `Generate`, with these fields of `SamplingParams`."""

    def generate(prompts: Tokens, new_tokens: int) -> Tokens:
        params = SamplingParams(max_tokens=new_tokens, ignore_eos=True, **sampling)
        results = llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], params)
        return [result.outputs[0].token_ids for result in results]

    return generate


@dataclass(frozen=True)
class Stopwatch:
    """A stopwatch times calls of one engine's `generate`, on random prompts."""

    generate: Generate
    vocab_size: int
    repeats: int = 1

    def prompts(self, batch: int, length: int) -> Tokens:
        """Make fresh prompts, which no prefix cache helps."""
        return [random.choices(range(self.vocab_size), k=length) for _ in range(batch)]

    def seconds(self, batch: int, length: int, new_tokens: int = 1) -> float:
        """Return the median time of a whole call."""
        calls = (self.prompts(batch=batch, length=length) for _ in range(self.repeats))
        return statistics.median(timing.seconds(self.generate, prompts, new_tokens) for prompts in calls)

    def step_seconds(self, batch: int, length: int, steps: int) -> float:
        """Return the time of one decode step, as the difference between calls with and without these steps."""
        with_decode = self.seconds(batch=batch, length=length, new_tokens=steps + 1)
        prompts_alone = self.seconds(batch=batch, length=length, new_tokens=1)
        return (with_decode - prompts_alone) / steps
