"""Record which experts the real granite chooses, and which Snug guesses, for other benchmarks to replay.

    python benchmarks/routing.py routing.npz

It runs on the CPU, and takes a few minutes.
"""

import argparse
from typing import Any, NamedTuple

import numpy as np

from snugllm import LLM, SamplingParams
from snugllm.kernels.experts.route import Route
from snugllm.kernels.matmul.linear import Linear
from snugllm.kernels.matmul.reference import matmul

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
EXPERTS = 32
_NEW_TOKENS = 256
_TUNED_ON = (
    "Write a Python class for a least-recently-used cache, with tests.",
    "Explain how vaccines train the immune system, in detail.",
    "Schreibe eine kurze Geschichte über einen Leuchtturmwärter.",
    "Solve step by step: a train covers 420 km in 3.5 hours. How far does it go in 50 minutes?",
    "Plan a three-day trip to Kyoto for a family, as JSON.",
    "Write a SQL schema for a library, and five queries on it.",
    "Compare the causes of the French and the Russian revolutions.",
    "Write a long poem about the sea in winter.",
)
_HELD_OUT = (
    "Write a Rust function that returns the longer of two strings, and explain its lifetimes.",
    "Explique en français comment fonctionne une pompe à chaleur.",
    "Write a bash script that backs up a folder every night and keeps seven copies.",
    "What should I cook tonight with lentils, spinach and a lemon? Give a full recipe.",
    "Prove that the square root of 2 is irrational.",
    "Draft a polite email that asks a landlord to repair the heating.",
    "Write a React component for a sortable table, in TypeScript.",
    "请介绍一下长城的历史。",
)
QUESTIONS = {"tuned": _TUNED_ON, "held-out": _HELD_OUT}  # No constant of Snug's was chosen on the second set.


class Recorded(NamedTuple):
    """Each array is [decode steps, layers, top_k], with the likeliest expert first."""

    chosen: np.ndarray
    guessed: np.ndarray  # by a layer's router from the layer before's input. The first layer's is of no use.

    @classmethod
    def load(cls, path: str, name: str) -> "Recorded":
        return cls(*np.load(path)[name].astype(np.int32))


def record(llm: LLM, questions: tuple[str, ...]) -> Recorded:
    chosen = []
    guessed = []
    routers: list[Linear] = []  # the last two matmuls that led to a routing, each with a copy of its input
    latest = None

    def note(operation: object, out: Any, _: float) -> None:
        nonlocal latest
        if isinstance(operation, Linear):
            latest = Linear(operation.x.clone(), operation.matrix)
        if isinstance(operation, Route) and len(operation.logits) == 1:
            routers[:] = [*routers[-1:], latest]
            chosen.append(out.experts[0].tolist())
            guessed.append(matmul(routers[0].x, routers[-1].matrix)[0].topk(len(chosen[-1])).indices.tolist())

    with llm.engine.runner.watching(note):
        for question in questions:
            llm.chat([{"role": "user", "content": question}], SamplingParams(seed=0, max_tokens=_NEW_TOKENS))
    shape = (-1, len(llm.plan.model.layers), len(chosen[0]))
    return Recorded(np.reshape(chosen, shape), np.reshape(guessed, shape))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("path")
    path = parser.parse_args().path
    with LLM(MODEL, device="cpu", max_model_len=1024) as llm:
        recordings = {name: np.array(record(llm, questions), dtype=np.int8) for name, questions in QUESTIONS.items()}
    np.savez_compressed(path, **recordings)


if __name__ == "__main__":
    main()
