"""How often the experts that real granite chooses would be on the GPU, as Snug places them.

    python benchmarks/expert_cache.py

It records the routing of one conversation after another on the CPU, and replays it. docs/offloading.md has the method.
"""

import argparse
from typing import Any

import numpy as np

from snugllm import LLM, SamplingParams
from snugllm.kernels.experts.route import Route
from snugllm.model.experts.popularity import PERIOD, Popularity

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
QUESTIONS = (
    "Write a Python class for a least-recently-used cache, with tests.",
    "Explain how vaccines train the immune system, in detail.",
    "Schreibe eine kurze Geschichte über einen Leuchtturmwärter.",
    "Solve step by step: a train covers 420 km in 3.5 hours. How far does it go in 50 minutes?",
    "Plan a three-day trip to Kyoto for a family, as JSON.",
    "Write a SQL schema for a library, and five queries on it.",
    "Compare the causes of the French and the Russian revolutions.",
    "Write a long poem about the sea in winter.",
)


def record(new_tokens: int) -> np.ndarray:
    """[decode steps, layers, experts], true where the token chose the expert."""
    chosen = []

    def note(operation: object, out: Any, _: float) -> None:
        if isinstance(operation, Route) and len(operation.logits) == 1:
            chosen.append(np.bincount(out.experts[0].numpy(), minlength=operation.logits.shape[1]) > 0)

    with LLM(MODEL, device="cpu", max_model_len=1024) as llm, llm.engine.runner.watching(note):
        for question in QUESTIONS:
            llm.chat([{"role": "user", "content": question}], SamplingParams(seed=0, max_tokens=new_tokens))
        return np.array(chosen).reshape(-1, len(llm.plan.model.layers), len(chosen[0]))


def replay(steps: np.ndarray, slots: int) -> None:
    first = np.broadcast_to(np.arange(steps.shape[2]) < slots, steps.shape[1:])
    popularity, hits, swaps = Popularity(first.copy(), ~first), 0, 0
    for start in range(0, len(steps), PERIOD):
        uses = steps[start : start + PERIOD].sum(0)
        hits += uses[popularity.resident].sum()
        swaps += len(popularity.update(uses))
    totals = steps.sum(0)
    fixed, hindsight = totals[first].sum(), np.sort(totals)[:, -slots:].sum()
    rates = (f"{count / totals.sum():.1%}" for count in (fixed, hits, hindsight))
    print("{:5}  {:>6}  {:>9}  {:>9}  {:13.2f}".format(slots, *rates, swaps / len(steps)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--new-tokens", type=int, default=256)
    steps = record(parser.parse_args().new_tokens)
    print(f"{len(steps)} tokens, {steps.shape[2]} experts a layer\nslots   fixed  following  hindsight  swaps a token")
    for slots in (4, 8, 16, 24):
        replay(steps, slots)


if __name__ == "__main__":
    main()
