"""Attention of one size chooses its backends here, once for all its blocks."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from snugllm.kernels.backend import TRITON, Backend, Phase
from snugllm.model.builder import Builder
from snugllm.model.hints import Hints
from snugllm.model.inputs import Inputs
from snugllm.model.libraries.library import HeadSizes, Library, LibrarySetting
from snugllm.spec.step import SHORT_STEP, StepShape


@dataclass(frozen=True)
class AttentionBackends:
    """None leaves the work to Snug's own kernels."""

    decode: Library | None = None
    prefill: Library | None = None
    takes_short_steps: bool = False  # whether `prefill` also takes the steps that would otherwise have a graph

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
            return cls()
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

        chosen = cls(decode=for_decode, prefill=for_prefill, takes_short_steps=takes_short_steps)
        for library in chosen.libraries:
            library.reserve()
        if for_prefill:  # Its launch varies with the step, so no graph can hold it.
            builder.hints.append(Hints(step_sizes=frozenset({SHORT_STEP}), prompts_in_graphs=not takes_short_steps))
        builder.attention_backends.append(chosen)
        return chosen

    @property
    def libraries(self) -> list[Library]:
        return [library for library in (self.decode, self.prefill) if library]

    def prefill_for(self, shape: StepShape) -> Library | None:
        if self.prefill and shape.prefills and (self.takes_short_steps or shape.tokens > SHORT_STEP):
            return self.prefill.for_step(shape)
        return None

    def prepare(self, inputs: Inputs[Tensor], shape: StepShape) -> None:
        for library in (self.decode, self.prefill_for(shape)):
            if library:
                library.prepare(inputs, shape)
