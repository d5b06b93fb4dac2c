"""Attention of one size chooses its backends here, once for all its blocks."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from snugllm.kernels.backend import TRITON, Backend, Phase
from snugllm.model.builder import Builder
from snugllm.model.hints import Hints
from snugllm.model.inputs import Inputs
from snugllm.model.libraries.library import HeadSizes, Library, LibrarySetting
from snugllm.spec.step import SHORT_STEP, Bucket, StepShape

MOST_ABSORBED_TOKENS = 64
"""In a bucket of up to this many tokens, latent attention expands no keys, which would take more arithmetic."""


@dataclass(frozen=True)
class AttentionBackends:
    """None leaves the work to Snug's own kernels."""

    decode: Library | None = None
    prefill: Library | None = None
    takes_short_steps: bool = False  # whether `prefill` also takes steps of up to SHORT_STEP tokens
    most_uncut_tokens: float = 0  # Attention needs the host in any larger bucket that has prompts.

    @classmethod
    def of(
        cls, builder: Builder, sizes: HeadSizes, *, decode: Sequence[type[Library]], prefill: Sequence[type[Library]]
    ) -> "AttentionBackends":
        """Choose among these libraries, fastest first, and Triton. A library needs memory, so this precedes a step."""
        key = (sizes, tuple(decode), tuple(prefill))
        return builder.shared(key, lambda: cls._choose(builder, sizes, decode, prefill))

    @classmethod
    def _choose(
        cls, builder: Builder, sizes: HeadSizes, decode: Sequence[type[Library]], prefill: Sequence[type[Library]]
    ) -> "AttentionBackends":
        choose = builder.choose
        if builder.gpu is None or choose is None:
            return cls(most_uncut_tokens=0 if sizes.latent else math.inf)
        setting = LibrarySetting(
            arena=builder.arena,
            gpu=builder.gpu,
            limits=builder.limits,
            sizes=sizes,
            dtype=builder.weights.dtype,
            cache_dtype=builder.cache_dtype,
            pages=builder.listed_pages,
        )

        def library_for(phase: Phase, libraries: Sequence[Library]) -> Library | None:
            backends: list[Backend] = [*libraries, TRITON]
            chosen = choose(f"Attention in {phase}, with {sizes}", backends, phase)
            return chosen if isinstance(chosen, Library) else None

        for_decode = library_for(Phase.DECODE, [kind(setting) for kind in decode])
        for_prefill = library_for(Phase.PREFILL, [kind(setting) for kind in prefill])
        takes_short_steps = bool(for_prefill and library_for(Phase.SHORT_PREFILL, [for_prefill]))
        if builder.limits.max_num_batched_tokens <= SHORT_STEP and not takes_short_steps:
            for_prefill = None  # No step would reach it.

        # A library's prefill varies its launch with the step, as the expansion of latents does.
        if takes_short_steps or (for_decode and not sizes.latent):
            most_uncut_tokens = 0.0
        elif sizes.latent:
            most_uncut_tokens = MOST_ABSORBED_TOKENS
        else:
            most_uncut_tokens = SHORT_STEP if for_prefill else math.inf

        chosen = cls(for_decode, for_prefill, takes_short_steps, most_uncut_tokens)
        for library in chosen.libraries:
            library.reserve()
        if for_prefill:
            builder.hints.append(Hints(step_sizes=frozenset({SHORT_STEP})))
        if sizes.latent:
            builder.hints.append(Hints(step_sizes=frozenset({MOST_ABSORBED_TOKENS})))
        builder.attention_backends.append(chosen)
        return chosen

    @property
    def libraries(self) -> list[Library]:
        return [library for library in (self.decode, self.prefill) if library]

    def needs_host(self, bucket: Bucket) -> bool:
        return bucket.has_prompts and bucket.tokens > self.most_uncut_tokens

    def prefill_for(self, bucket: Bucket, shape: StepShape) -> Library | None:
        if self.prefill and (self.takes_short_steps or bucket.tokens > SHORT_STEP):
            return self.prefill.for_step(bucket, shape)
        return None

    def prepare(self, inputs: Inputs[Tensor], bucket: Bucket, shape: StepShape) -> None:
        if self.needs_host(bucket):
            for library in (self.decode, self.prefill_for(bucket, shape)):
                if library:
                    library.prepare(inputs, shape)
        elif self.decode:  # Inside a graph, it takes each of the bucket's tokens as a decode.
            self.decode.prepare(inputs, StepShape.decoding(bucket.tokens))
