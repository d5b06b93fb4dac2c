"""Time sparse attention over 2,048 chosen keys, beside FlashMLA's kernels, and the indexer that chooses them.

    python benchmarks/sparse_kernels.py --peers flashmla

It needs a GPU with 16 GB, and for the peer a Hopper GPU and vLLM. docs/performance.md has the method.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from itertools import product

import torch
from contest import contest
from results import SNUG, Results, Row, arguments
from torch import Tensor
from unplanned import Unplanned, by_reference

from snugllm.cli.bench.replays import microseconds
from snugllm.kernels.attention.absorbed import AbsorbedAttention
from snugllm.kernels.fp8 import FP8
from snugllm.kernels.indexer.scores import IndexScores
from snugllm.kernels.indexer.top_k import ChooseKeys
from snugllm.kernels.roofline import Roofline
from snugllm.spec.step import PAGE_SIZE

TOP_K = 2048
RANK = 512
ROPE = 64
INDEX_WIDTH = 128
CACHES = {"bf16": torch.bfloat16, "fp8": FP8}
PHASES = {"decode": (1, 16, 64), "prefill": (256,)}  # The engine takes a prompt in runs of 256 tokens.
CONTEXT = 65536


@dataclass(frozen=True)
class Case:
    phase: str
    tokens: int
    heads: int
    cache: str
    context: int = CONTEXT

    @property
    def name(self) -> str:
        return f"{self.phase} of {self.tokens} at {self.context}, {self.heads} heads, {self.cache}"

    @property
    def requests(self) -> int:
        return self.tokens if self.phase == "decode" else 1

    def draw_cache(self, page_size: int, width: int) -> Tensor:
        shape = (self.requests * self.context // page_size, page_size, width)
        return torch.randn(shape, dtype=torch.bfloat16).to(CACHES[self.cache])


def attention(case: Case) -> AbsorbedAttention:
    """Each token has its own keys, drawn evenly from its request's."""
    tokens = torch.arange(case.tokens)
    positions = torch.rand(case.tokens, case.context).topk(TOP_K).indices.sort().values
    chosen = positions + (tokens % case.requests * case.context)[:, None]
    return AbsorbedAttention(
        queries=torch.randn(case.tokens, case.heads, RANK, dtype=torch.bfloat16),
        rotary=torch.randn(case.tokens, case.heads, ROPE, dtype=torch.bfloat16),
        cache=case.draw_cache(1, RANK + ROPE),
        lengths=torch.full_like(tokens, TOP_K).int(),
        page_starts=(tokens * TOP_K).int(),
        pages=chosen.flatten().int(),
        max_length=TOP_K,
        scale=(RANK + ROPE) ** -0.5,
    )


def indexer(case: Case) -> tuple[IndexScores, ChooseKeys]:
    tokens = torch.arange(case.tokens)
    cache = case.draw_cache(PAGE_SIZE, INDEX_WIDTH)
    lengths = (case.context - (tokens // case.requests).flip(0)).int()
    page_starts = (tokens % case.requests * (case.context // PAGE_SIZE)).int()
    pages = torch.randperm(len(cache)).int()
    scores = IndexScores(
        queries=torch.randn(case.tokens, case.heads, INDEX_WIDTH, dtype=torch.bfloat16),
        weights=torch.randn(case.tokens, case.heads),
        cache=cache,
        lengths=lengths,
        page_starts=page_starts,
        pages=pages,
        first_token=0,
        top_k=TOP_K,
        share_keys=case.phase == "prefill",
        into=torch.zeros(case.tokens, case.context),
    )
    choice = ChooseKeys(
        scores=scores.into,
        candidates=torch.empty_like(scores.into, dtype=torch.int32),
        lengths=lengths,
        page_starts=page_starts,
        pages=pages,
        page_size=PAGE_SIZE,
        first_token=0,
        into=lengths.new_empty(case.tokens, TOP_K),
    )
    return scores, choice


def cases(*heads: int) -> Iterator[Case]:
    for phase, token_counts in PHASES.items():
        for tokens, count, cache in product(token_counts, heads, CACHES):
            yield Case(phase, tokens, count, cache)


def attention_floor(operation: AbsorbedAttention, roofline: Roofline) -> float:
    """Return microseconds. A key that several tokens have chosen need leave memory only once."""
    tokens, heads, _ = operation.queries.shape
    size = len(operation.pages.unique()) * operation.cache[0].nbytes + 2 * operation.queries.nbytes
    return 1e6 * roofline.seconds(size, 2 * tokens * heads * TOP_K * (2 * RANK + ROPE))


def time_indexer(case: Case, snug: Unplanned, roofline: Roofline) -> Row:
    with torch.device("cuda"):
        scores, choice = indexer(case)
    floor = roofline.seconds(scores.cache.nbytes, 2 * case.tokens * case.context * case.heads * INDEX_WIDTH)
    scoring = microseconds(partial(snug.run, scores))
    both = microseconds(lambda: (snug.run(scores), snug.run(choice)))
    note = f"{scoring:.1f} µs to score, and {both - scoring:.1f} to choose"
    return Row(f"Indexer, {case.phase}", f"Indexer, {case.name}", 1e6 * floor, {SNUG: both}, {SNUG: note})


def main() -> None:
    args = arguments(__doc__, ["flashmla"]).parse_args()
    peers = [import_module(f"peers.{name}_attention") for name in args.peers]
    results = Results(args.json)
    snug = Unplanned()
    torch.manual_seed(0)
    for case in cases(128, 64, 16):
        name = f"Attention, {case.name}"
        if args.only.search(name):
            with torch.device("cuda"):
                operation = attention(case)
            row = Row(f"Attention, {case.phase}, {case.cache}", name, attention_floor(operation, results.roofline))
            expected = by_reference(replace(operation, queries=operation.queries.float()))
            entries = (entry for peer in peers for entry in peer.entries(operation, case.phase))
            results.add(contest(row, partial(snug.run, operation), entries, expected, tolerance=1e-2))
    for case in cases(64, 32):
        if args.only.search(f"Indexer, {case.name}"):
            results.add(time_indexer(case, snug, results.roofline))
    results.summarise()


if __name__ == "__main__":
    main()
