"""Timing any engine from outside."""

import random
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

from snugllm.llm import LLM
from snugllm.spec.sampling import SamplingParams

Tokens: TypeAlias = list[list[int]]

Generate: TypeAlias = Callable[[Tokens, int], Tokens]
"""Takes prompts and the length of every answer, and gives the answers."""


def generator(llm: LLM, **sampling: Any) -> Generate:
    def generate(prompts: Tokens, new_tokens: int) -> Tokens:
        params = SamplingParams(max_tokens=new_tokens, ignore_eos=True, **sampling)
        results = llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], params)
        return [result.outputs[0].token_ids for result in results]

    return generate


@dataclass(frozen=True)
class Stopwatch:
    generate: Generate
    vocab_size: int
    repeats: int = 1
    rest: float = 0  # seconds before each call, for an engine that works on after it has answered

    def prompts(self, batch: int, length: int) -> Tokens:
        """Fresh ones, which no prefix cache helps."""
        return [random.choices(range(self.vocab_size), k=length) for _ in range(batch)]

    def seconds(self, batch: int, length: int, new_tokens: int = 1) -> float:
        """The median, for a whole call."""
        times = []
        for _ in range(self.repeats):
            prompts = self.prompts(batch, length)
            time.sleep(self.rest)
            start = time.perf_counter()
            self.generate(prompts, new_tokens)
            times.append(time.perf_counter() - start)
        return statistics.median(times)

    def step_seconds(self, batch: int, length: int, steps: int) -> float:
        """Of one decode step. The prompts' time is taken off."""
        return (self.seconds(batch, length, steps + 1) - self.seconds(batch, length)) / steps
