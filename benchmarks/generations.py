"""These are the cases that end_to_end.py asks of every engine."""

import random
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, cast

import mix
from engine import Engine, Sampling, SteppedEngine, Tokens

from snugllm.kernels.roofline import Roofline
from snugllm.planner.floors import Demands
from snugllm.spec.sizes import ceil_div

PROMPT = 128  # tokens of each request that decodes
STEPS = 128
GREEDY: Sampling = {"temperature": 0}

_ROUTED_TOKENS = 4096  # A prompt of this length replays no graph, so its routing can be watched.
_WIDEST_SPREAD = 0.15  # of a sane time
_ATTEMPTS = 4


class Timing(NamedTuple):
    seconds: float
    spread: float = 0  # from the fastest repeat to the median, as a share of that
    remark: str = ""

    def doubt(self, floor: float) -> str | None:
        """Return why this time cannot be trusted, if there is a reason."""
        if self.seconds < 0.9 * floor:
            return "it is under the floor, so routing may have collapsed"
        if self.spread > _WIDEST_SPREAD:
            return f"one of its repeats was {self.spread:.0%} faster"
        return None


@dataclass(frozen=True)
class Trial:
    """A trial gives one engine random prompts, which no prefix cache helps."""

    engine: Engine
    vocab_size: int
    repeats: int

    def run(self, batch: int, length: int, new_tokens: int, sampling: Sampling = GREEDY) -> tuple[float, Tokens]:
        prompts = [random.choices(range(self.vocab_size), k=length) for _ in range(batch)]
        return self.engine.timed(prompts, new_tokens, sampling)

    def median(self, batch: int, length: int, new_tokens: int, sampling: Sampling = GREEDY) -> Timing:
        times = [self.run(batch, length, new_tokens, sampling)[0] for _ in range(self.repeats)]
        median = statistics.median(times)
        return Timing(median, spread=(median - min(times)) / median)

    def steady(self, case: "Case") -> Timing:
        """Measure a case again while its repeats disagree, as they do until an engine has compiled all its kernels."""
        for _ in range(_ATTEMPTS):
            timing = case.measure(self)
            if timing.seconds > 0 and timing.spread <= _WIDEST_SPREAD:
                break
        return timing

    def experts_hit(self, batches: Sequence[int]) -> dict[int, float]:
        """Return how many of a layer's experts a decode step of each size hits, if the engine shows its routing.

        The tokens of the largest batch's steps are laid end to end in a prompt, and stand for those steps.
        """
        largest = max(batches)
        steps = ceil_div(_ROUTED_TOKENS, largest)
        _, answers = self.run(largest, PROMPT, min(steps, STEPS))
        tokens = [token for step in zip(*answers, strict=True) for token in step]
        filler = random.choices(range(self.vocab_size), k=max(0, _ROUTED_TOKENS - len(tokens)))
        layers = self.engine.routing(tokens + filler)
        steps_of_layers = [
            layer[first : first + largest] for layer in layers for first in range(0, len(tokens), largest)
        ]
        return {
            batch: statistics.mean(len(set().union(*step[:batch])) for step in steps_of_layers)
            for batch in batches
            if layers
        }


class Decode(NamedTuple):
    batch: int
    sampling: Sampling = GREEDY

    @property
    def name(self) -> str:
        return f"Decode, batch {self.batch}"

    def measure(self, trial: Trial) -> Timing:
        """A step's time is the difference between calls with and without the steps."""
        _, answers = trial.run(self.batch, PROMPT, 16, self.sampling)
        trial.run(self.batch, PROMPT, 1, self.sampling)  # An engine may compile kernels for either kind of call.
        with_steps = trial.median(self.batch, PROMPT, STEPS + 1, self.sampling)
        without = trial.median(self.batch, PROMPT, 1, self.sampling)
        seconds = with_steps.seconds - without.seconds
        spread = (with_steps.spread * with_steps.seconds + without.spread * without.seconds) / abs(seconds)
        distinct = len({answer[-1] for answer in answers})
        return Timing(seconds / STEPS, spread, remark=f", {distinct} distinct tokens")

    def floor(self, demands: Demands, roofline: Roofline) -> float:
        return demands.decode(roofline, self.batch, PROMPT + STEPS / 2).seconds

    def describe(self, seconds: float) -> str:
        return f"{self.batch / seconds:,.1f} tokens/s"


class FirstToken(NamedTuple):
    length: int

    @property
    def name(self) -> str:
        return f"First token of {self.length}"

    def measure(self, trial: Trial) -> Timing:
        for _ in range(2):
            trial.run(1, self.length, 1)
        return replace(trial, repeats=2 * trial.repeats + 1).median(1, self.length, 1)  # These calls are short.

    def floor(self, demands: Demands, roofline: Roofline) -> float:
        return demands.prefill(roofline, self.length).seconds

    def describe(self, seconds: float) -> str:
        return f"{1000 * seconds:,.1f} ms"


class Mix(NamedTuple):
    requests: int

    @property
    def name(self) -> str:
        return f"{self.requests} mixed requests from {mix.CLIENTS} clients"

    def measure(self, trial: Trial) -> Timing:
        engine = cast(SteppedEngine, trial.engine)
        warm_up = mix.draw_requests(mix.CLIENTS, trial.vocab_size, prompts=(32, 1024), answers=(2, 32), seed=1)
        engine.serve(warm_up, mix.CLIENTS, mix.SAMPLING)
        return Timing(engine.serve(mix.draw_requests(self.requests, trial.vocab_size), mix.CLIENTS, mix.SAMPLING))

    def floor(self, demands: Demands, roofline: Roofline) -> float:
        """Decodes may share their steps with prompts, so only the arithmetic counts."""
        requests = mix.draw_requests(self.requests, demands.plan.model.vocab_size)
        lengths = [len(request.prompt) + request.new_tokens for request in requests]
        return sum(demands.prefill(roofline, length).bounds["arithmetic"] for length in lengths)

    def describe(self, seconds: float) -> str:
        return f"{seconds:,.1f} s"


Case = Decode | FirstToken | Mix
