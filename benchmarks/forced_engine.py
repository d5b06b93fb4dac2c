"""This is Snug with a drafter of random weights, whose drafts are accepted at rates that drafts.py sets."""

import random
import statistics
from collections.abc import Sequence
from unittest import mock

import torch
from engine import Setup, obey
from generations import PROMPT
from peers.weights import DRAFTERS_MLP_GAIN
from snug_engine import Snug

from snugllm.model import program
from snugllm.model.batch import Batch
from snugllm.model.builder import Builder
from snugllm.model.drafters import dflash, ngram
from snugllm.model.drafters.drafter import Drafter
from snugllm.model.sampler import Sampler
from snugllm.model.slots import Slots
from snugllm.scheduler.drafting import Decodes, DraftPolicy
from snugllm.spec.limits import Limits
from snugllm.spec.step import Step

_STEPS = 24  # from which a step's cost and its experts are taken
_ROUTED_TOKENS = 4096  # A prompt of this length replays no graph, so its routing can be watched.
_SCATTERED_TOKENS = 32000


class ForcedSlots(Slots):
    """A draft replaces its sample if the row's random number is under the rate of that draft's position."""

    def __init__(self, builder: Builder) -> None:
        super().__init__(builder)
        self.rates = builder.arena.take("drafts", (builder.limits.drafts,), torch.float32).zero_()

    def accept(self, batch: Batch, sampler: Sampler) -> None:
        bucket = batch.bucket
        if bucket.drafts:
            samples = sampler.sampled[: bucket.tokens].view(bucket.rows, -1)[:, :-1]
            drafts = batch.inputs.tokens.view(bucket.rows, -1)[:, 1:]
            is_forced = torch.rand(bucket.rows, 1, device=drafts.device) < self.rates[: bucket.drafts]
            samples.copy_(torch.where(is_forced, drafts, samples))
        super().accept(batch, sampler)


def _scatter_drafts(drafter: type[Drafter]) -> None:
    """Let a drafter do its work, and then replace its drafts with random tokens, which hit as many experts as any."""
    propose = drafter.propose

    def propose_and_scatter(self: Drafter, batch: Batch, slots: Slots, scratch: torch.Tensor) -> None:
        propose(self, batch, slots, scratch)
        slots.drafts.random_(_SCATTERED_TOKENS)

    mock.patch.object(drafter, "propose", propose_and_scatter).start()


class _Watched(DraftPolicy):
    """It lists the steps of decodes, and may give all the same number of drafts."""

    def __init__(self, limits: Limits, drafts: int | None) -> None:
        super().__init__(limits)
        self.steps: list[tuple[Sequence[int], float]] = []
        self._drafts = drafts

    def choose(self, decodes: Decodes) -> int:
        return super().choose(decodes) if self._drafts is None else self._drafts

    def record(self, decodes: Decodes, drafts: int, accepted: Sequence[int], seconds: float) -> None:
        super().record(decodes, drafts, accepted, seconds)
        self.steps.append((accepted, seconds))


class Forced(Snug):
    @torch.inference_mode()
    def __init__(self, setup: Setup) -> None:
        _scatter_drafts(ngram.Ngram)  # It finds nothing in random prompts.
        _scatter_drafts(dflash.Dflash)  # With random weights, a row's masked tokens all give one draft.
        with mock.patch.object(program, "Slots", ForcedSlots):
            super().__init__(setup)
        self._program = self._llm.engine.runner.program
        for parameter in self._program.drafter.parameters:
            if "down_proj" in parameter.alternatives()[0][0].name:
                parameter.tensor.mul_(DRAFTERS_MLP_GAIN)

    @torch.inference_mode()
    def force(self, rates: Sequence[float], drafts: int | None) -> None:
        """From now on, accept at these rates. Unless `drafts` fixes their number, the engine learns it anew."""
        self._program.slots.rates.copy_(torch.tensor(rates))
        self._policy = self._llm.engine.scheduler.draft_policy = _Watched(self._llm.plan.limits, drafts)

    def tokens_per_step(self) -> float:
        return 1 + statistics.mean(count for accepted, _ in self._policy.steps for count in accepted)

    def draft_counts(self, batch: int) -> list[int]:
        """Return the numbers of drafts that a step of this batch can have."""
        return [drafts for drafts, most_rows in self._llm.plan.limits.rows_by_drafts.items() if batch <= most_rows]

    def step_seconds(self, batch: int, drafts: int) -> float:
        """Return the time of a step, with all that the drafter does."""
        self._decode(batch, drafts)
        return statistics.median(seconds for accepted, seconds in self._policy.steps if len(accepted) == batch)

    def experts_hit(self, batch: int, drafts: int) -> float:
        """Return how many of a layer's experts a step hits. Steps' tokens are laid end to end in a prompt."""
        runner = self._llm.engine.runner
        size = batch * (1 + drafts)
        start = runner.start
        tokens: list[int] = []

        def start_and_note(step: Step) -> None:
            start(step)
            if step.drafts and len(step.spans) == batch and len(tokens) + size <= _ROUTED_TOKENS:
                torch.get_device_module(self._program.inputs.tokens.device).synchronize()
                tokens.extend(self._program.inputs.tokens[:size].tolist())

        with mock.patch.object(runner, "start", start_and_note):
            self._decode(batch, drafts)
        layers = self.routing(tokens + [0] * (_ROUTED_TOKENS - len(tokens)))
        steps = [layer[first : first + size] for layer in layers for first in range(0, len(tokens), size)]
        return statistics.mean(len(set().union(*step)) for step in steps)

    def _decode(self, batch: int, drafts: int) -> None:
        self.force([0] * self._llm.plan.limits.drafts, drafts)
        vocabulary = range(self._llm.plan.model.vocab_size)
        prompts = [random.choices(vocabulary, k=PROMPT) for _ in range(batch)]
        self.generate(prompts, _STEPS + 2 * drafts, {"temperature": 0})  # The last steps have no room for all drafts.


if __name__ == "__main__":
    obey(Forced)
