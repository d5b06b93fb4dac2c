"""This is Snug, as end_to_end.py runs it."""

import random
import statistics
import time
from collections import defaultdict
from itertools import count

import triton
from engine import CACHED_TOKENS, MOST_REQUESTS, Sampling, Setup, SteppedEngine, Tokens, obey
from generations import PROMPT, Case
from mix import Request

from snugllm import LLM, __version__
from snugllm.cli.bench.stopwatch import generator
from snugllm.kernels.experts.fused import FusedExperts
from snugllm.kernels.roofline import Roofline
from snugllm.planner.floors import Demands
from snugllm.spec import sampling as settled
from snugllm.spec.messages import Job

_STEPS_EACH = 12  # that `step_times` takes at every batch


class Snug(SteppedEngine):
    def __init__(self, setup: Setup) -> None:
        sizes = {"max_model_len": setup.longest, "max_num_seqs": MOST_REQUESTS, "kv_cache_tokens": CACHED_TOKENS}
        self._llm = LLM(setup.folder, load_format="dummy", skip_tokenizer_init=True, **sizes | dict(setup.options))
        self._request_ids = count(2**32)  # These are apart from those of `generate`.
        self._compiled: list[object] = []
        triton.knobs.compilation.listener = lambda **event: self._compiled.append(event["src"])

    def describe(self) -> str:
        plan = self._llm.plan
        return f"Snug {__version__}, with {plan.limits} and {plan.to_json()['attention']}"

    def generate(self, prompts: Tokens, new_tokens: int, sampling: Sampling) -> Tokens:
        answers = generator(self._llm, **sampling)(prompts, new_tokens)
        assert not self._compiled, "A kernel was compiled or loaded after start-up"
        return answers

    def submit(self, number: int, request: Request, sampling: Sampling) -> None:
        request_id = next(self._request_ids)
        seeded = settled.Sampling(seed=number, **sampling)
        self._llm.engine.submit(Job(request_id, request.prompt, request.new_tokens, seeded, client=request_id))

    def step(self) -> int:
        return sum(update.finish_reason is not None for update in self._llm.engine.step())

    def routing(self, prompt: list[int]) -> list[Tokens]:
        layers: dict[int, Tokens] = defaultdict(list)

        def note(operation: object, *_: object) -> None:
            if isinstance(operation, FusedExperts):
                layers[id(operation.gate_up)] += operation.routing.experts.tolist()

        with self._llm.engine.runner.watching(note):
            self.generate([prompt], 1, {})
        return list(layers.values())

    def floor(self, case: Case, roofline: Roofline) -> float:
        return case.floor(Demands.of(self._llm.plan), roofline)

    def step_times(self, largest: int) -> dict[int, float]:
        """Return the median seconds of a decode step at every batch up to `largest`, as its requests end one by one."""
        engine = self._llm.engine
        vocabulary = range(self._llm.plan.model.vocab_size)
        for number in range(largest):
            request = Request(random.choices(vocabulary, k=PROMPT), new_tokens=(number + 2) * _STEPS_EACH)
            self.submit(number, request, {})
        times = defaultdict(list)
        while not engine.idle:
            start = time.perf_counter()
            batch = len(engine.step())
            times[batch].append(time.perf_counter() - start)
        return {batch: statistics.median(times[batch]) for batch in range(1, largest + 1)}


if __name__ == "__main__":
    obey(Snug)
