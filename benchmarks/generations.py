"""What end_to_end.py asks of every engine."""

import argparse
import statistics
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from shapes import MODELS
from torch import Tensor

from snugllm.cli.bench.floors import Demands
from snugllm.cli.bench.roofline import Roofline
from snugllm.cli.bench.stopwatch import Generate, Stopwatch

Times = dict[str, float]  # seconds, by case

PROMPT, NEW, LONG_PROMPT, LARGE_BATCH = 128, 128, 4096, 64
GREEDY, DRAWN = {"temperature": 0}, {"temperature": 0.7, "top_p": 0.9}


class Decode(NamedTuple):
    batch: int
    sampling: dict[str, float]

    @property
    def name(self) -> str:
        return f"Decode, batch {self.batch}, {'top-p' if self.sampling['temperature'] else 'greedy'}"

    def seconds(self, stopwatch: Stopwatch) -> float:
        stopwatch.generate(stopwatch.prompts(self.batch, PROMPT), 4)
        return stopwatch.step_seconds(self.batch, PROMPT, NEW)

    def floor(self, demands: Demands, roofline: Roofline) -> float:
        return demands.decode(roofline, self.batch, PROMPT + NEW / 2).seconds

    def describe(self, seconds: float) -> str:
        return f"{self.batch / seconds:,.1f} tokens/s"


class FirstToken:
    name, sampling = f"First token of {LONG_PROMPT}", GREEDY

    def seconds(self, stopwatch: Stopwatch) -> float:
        stopwatch.generate(stopwatch.prompts(1, LONG_PROMPT), 1)
        return stopwatch.seconds(1, LONG_PROMPT)

    def floor(self, demands: Demands, roofline: Roofline) -> float:
        return demands.prefill(roofline, LONG_PROMPT).seconds

    def describe(self, seconds: float) -> str:
        return f"{1000 * seconds:,.1f} ms"


CASES = (FirstToken(), *(Decode(batch, sampling) for sampling in (GREEDY, DRAWN) for batch in (1, LARGE_BATCH)))


def _stopwatch(generate: Generate, args: argparse.Namespace) -> Stopwatch:
    return Stopwatch(generate, MODELS[args.model]["vocab_size"], args.repeats, rest=0.05)


def measure(
    generator: Callable[..., Generate], args: argparse.Namespace, cases: Sequence[Decode | FirstToken] = CASES
) -> Times:
    """`generator` takes a case's sampling."""
    times = {}
    for case in (case for case in cases if args.only.search(case.name)):
        times[case.name] = case.seconds(_stopwatch(generator(**case.sampling), args))
        print(f"  {case.name}: {case.describe(times[case.name])}", flush=True)
    return times


def routed_prompt(generate: Generate, args: argparse.Namespace) -> list[int]:
    """The tokens of a large batch's last decode steps, step after step. In a prompt, their routing can be watched."""
    answers = generate(_stopwatch(generate, args).prompts(LARGE_BATCH, PROMPT), NEW)
    return [answer[step] for step in range(NEW - 32, NEW) for answer in answers]


def show_routing(engine: str, layers: Sequence[Tensor]) -> None:
    """Each layer gives the experts that it chose for `routed_prompt`."""
    hit = statistics.mean(len(step.unique()) for experts in layers for step in experts.split(LARGE_BATCH))
    print(f"{engine}: the {LARGE_BATCH} tokens of a step hit {hit:.1f} of a layer's experts", flush=True)


@torch.no_grad()
def draw_weights(model: torch.nn.Module) -> None:
    """As Snug's --load-format dummy does."""
    for name, parameter in model.named_parameters():
        if "norm" in name:
            parameter.fill_(1)
        else:
            scorer = "lm_head" in name or name.endswith("mlp.gate.weight")
            parameter.normal_(0, 4 if "embed" in name else 0.02 if scorer else 0.01)
