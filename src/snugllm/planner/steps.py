"""The planner tries these sizes of step."""

from collections.abc import Iterator
from typing import NamedTuple

from snugllm.planner.deployment import Deployment
from snugllm.spec.limits import MOST_DRAFTED_TOKENS, Limits
from snugllm.spec.step import PAGE_SIZE


class _StepSize(NamedTuple):
    tokens: int
    requests: int


# The most wanted come first. A CPU takes seconds over a few hundred tokens, and over the experts of many requests.
_ON_GPU = (_StepSize(8192, 256), _StepSize(2048, 64), _StepSize(512, 16), _StepSize(128, 4))
_OFFLOADED = (_StepSize(8192, 32), _StepSize(2048, 16), _StepSize(512, 8), _StepSize(128, 4))
_ON_CPU = (_StepSize(512, 16), _StepSize(128, 4))
_DECODE_TOKENS = 256  # A decode node meets a prompt only when it recomputes one.


def step_sizes(deployment: Deployment, context: int, *, offloaded: bool) -> Iterator[Limits]:
    """Yield the limits to try, most wanted first, each with a pool of one page."""
    options = deployment.options
    sizes: tuple[_StepSize, ...] = _OFFLOADED if offloaded else _ON_GPU
    if deployment.machine.gpu is None:
        sizes = _ON_CPU
    drafter = deployment.model.drafter
    drafts = drafter.most_drafts if drafter and options.role != "prefill" else 0
    for tokens, requests in sizes:
        if options.role == "decode":
            tokens = min(tokens, MOST_DRAFTED_TOKENS if drafts else _DECODE_TOKENS)
        tokens = options.max_num_batched_tokens or max(tokens, options.max_num_seqs or 0)
        requests = min(options.max_num_seqs or requests, tokens)
        if not options.max_num_batched_tokens:
            tokens = min(tokens, requests * context)
        yield Limits(
            context, max_num_seqs=requests, max_num_batched_tokens=tokens, kv_cache_tokens=PAGE_SIZE, drafts=drafts
        )
