"""One layer of Qwen3.5-35B's delta rule on the CPU, against its torch reference and the memory's bandwidth.

    python benchmarks/cpu_delta_rule.py --threads 2

docs/performance.md has the method.
"""

import argparse
import statistics
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from ram import memory_reader

from snugllm.kernels import native
from snugllm.kernels.recurrent.convolution import Convolution
from snugllm.kernels.recurrent.delta_rule import DeltaRule
from snugllm.kernels.recurrent.spans import SpanTable
from snugllm.system.quotas import usable_cores
from snugllm.system.timing import seconds

KEY_HEADS = 16
MEMBERS = 2
WIDTH = 128
TAPS = 4
SLOTS = 256  # Their states take 512 MiB, which is several times the largest cache.
ROUNDS = 5
STEPS = ((1, 1), (8, 1), (1, 512))  # requests, and the tokens of each


def step(states: torch.Tensor, requests: int, tokens: int) -> DeltaRule:
    """Return a step in which the first slots' requests each go on by this many tokens."""

    def heads(members: int, width: int) -> torch.Tensor:
        return torch.randn(requests * tokens, KEY_HEADS, members, width, dtype=torch.bfloat16)

    def convolution(members: int) -> Convolution:
        rings = torch.randn(SLOTS, TAPS, KEY_HEADS * members, WIDTH, dtype=torch.bfloat16)
        return Convolution(heads(members, WIDTH), torch.randn(TAPS, KEY_HEADS * members * WIDTH), rings, None)

    rows = torch.arange(requests, dtype=torch.int32)
    spans = SpanTable(
        query_starts=torch.arange(requests + 1, dtype=torch.int32) * tokens,
        lengths=torch.full_like(rows, 1000),
        slots=rows,
        snapshot_rows=torch.full_like(rows, -1),
        snapshot_lengths=torch.zeros_like(rows),
        token_spans=rows.repeat_interleave(tokens),
        prefill_spans=torch.tensor([0 if tokens > 1 else requests, requests], dtype=torch.int32),
    )
    return DeltaRule(
        queries=convolution(1),
        keys=convolution(1),
        values=convolution(MEMBERS),
        betas=heads(MEMBERS, 1),
        decays=heads(MEMBERS, 1),
        gates=heads(MEMBERS, WIDTH),
        decay_bias=torch.zeros(KEY_HEADS * MEMBERS),
        log_rates=torch.linspace(-5, 1, KEY_HEADS * MEMBERS),
        gain=torch.ones(WIDTH),
        eps=1e-6,
        states=states,
        saved_states=None,
        spans=spans,
        has_prompts=tokens > 1,
    )


def in_turn(operation: DeltaRule, count: int) -> list[DeltaRule]:
    """Return the same step for other slots each time, so that states come from memory as they do in a model."""
    spans = operation.spans
    slots = [spans.slots + index * len(spans.slots) for index in range(count)]
    return [replace(operation, spans=spans._replace(slots=each)) for each in slots]


def prepared(operation: DeltaRule, out: torch.Tensor) -> Callable[[], None]:
    """Pack a call's arguments only once, as a recorded decode step does."""
    calls = []
    with native.deferring(lambda call, _: calls.append(call)):
        operation.native(out)
    return calls[0]


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--threads", type=int, default=usable_cores())
    threads = parser.parse_args().threads
    torch.set_num_threads(threads)
    native.set_threads(threads)
    states = torch.randn(KEY_HEADS * MEMBERS, WIDTH, WIDTH).repeat(SLOTS, 1, 1, 1)
    bandwidth = memory_reader(states.nbytes)

    print("| Requests | Tokens each | Library, ms | torch, ms | Ratio | Floor, ms |\n|---|---|---|---|---|---|")
    for requests, tokens in STEPS:
        operations = in_turn(step(states, requests, tokens), count=SLOTS // requests if tokens == 1 else 1)
        out = operations[0].output()
        library = [prepared(each, out) for each in operations]
        reference = [partial(each.reference, out) for each in operations]
        moved = 2 * requests * states[0].nbytes  # A step reads each state, and writes it.
        rounds = [
            (
                statistics.median(map(seconds, library)),
                statistics.median(map(seconds, reference)),
                moved / bandwidth(),
            )
            for _ in range(ROUNDS)
        ]
        ours, theirs, floor = (1e3 * statistics.median(column) for column in zip(*rounds, strict=True))
        print(f"| {requests} | {tokens} | {ours:.3f} | {theirs:.2f} | {theirs / ours:.1f} | {floor:.3f} |")


if __name__ == "__main__":
    main()
