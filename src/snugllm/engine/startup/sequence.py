"""The steps from a model's name to a running engine, ordered so that mistakes show before anything slow."""

import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import NoReturn

import torch

from snugllm.checkpoint.hub import NotCachedError
from snugllm.checkpoint.shards import StoredTensor, has_weights
from snugllm.checkpoint.source import ModelSource, find_model
from snugllm.engine.loop import Engine
from snugllm.engine.ranks.follower import follow
from snugllm.engine.ranks.membership import FollowingRank, LeadingRank, Ranks
from snugllm.engine.roles import DecodeEngine, PrefillEngine, Tell
from snugllm.engine.runner.base import Runner
from snugllm.engine.startup.building import load_runner
from snugllm.engine.startup.inspection import Checkpoint
from snugllm.engine.startup.planning import plan_here
from snugllm.engine.transfer.agent import require_nixl
from snugllm.engine.transfer.identity import hash_weights, identify
from snugllm.engine.transfer.transfers import Transfers
from snugllm.kernels import native
from snugllm.planner.plan import Plan
from snugllm.spec.commands import Ending, Sampled
from snugllm.spec.errors import BadInputError, SnugError
from snugllm.spec.handover import Node
from snugllm.spec.machine import Gpu
from snugllm.spec.options import Options
from snugllm.system.console import warn
from snugllm.system.quotas import usable_cores
from snugllm.system.site import ALONE, find_site
from snugllm.text.frontend import Frontend
from snugllm.text.loading import has_tokeniser
from snugllm.text.rendering import check_given_template


class Startup:
    """Making one plans the model, and reads no weights. One that is `checked` can `load`."""

    def __init__(
        self, model: str | os.PathLike[str], options: Options, absent: Gpu | None = None, ranks: Ranks | None = None
    ) -> None:
        """With an `absent` GPU, the plan is for that one, and only good for reading."""
        self.source = find_model(os.fspath(model), options.revision)
        self.ranks = LeadingRank(ALONE) if ranks is None else ranks
        self._options = options = replace(options, revision=self.source.revision)  # Other ranks take this commit.
        self._is_elsewhere = absent is not None
        self._checkpoint = Checkpoint(self.source, options)
        spec = self._checkpoint.describe()
        self.plan = plan_here(self.source.name, spec, options, absent, self.ranks)

    @classmethod
    def checked(
        cls, model: str | os.PathLike[str], options: Options, on_end: Callable[[Ending], None] | None = None
    ) -> "Startup":
        """Every rank makes one. `on_end` must end the process of any but the first."""
        if options.role != "both":
            require_nixl()
        site = find_site(options)
        ranks = (FollowingRank if site.rank else LeadingRank)(site, on_end)
        with ranks.together():
            if site.port:  # First, so that every node hears of one's mistake.
                ranks.join()
                options = replace(options, nnodes=site.nodes)
            startup = cls(model, options, ranks=ranks)
            if site.rank == 0:
                for warning in (*startup._check(), *startup.plan.warnings):
                    warn(warning)
                startup._checkpoint.require_weights()
            ranks.meet()
        return startup

    def review(self) -> Plan:
        """Refuse what `snug serve` would before it reads weights, and return the plan with notes on what is unchecked.

        A plan that does not fit is returned as it is, since it says so itself.
        """
        if not self.plan.fits:
            return self.plan
        notes = [*self._check(), *self._review_files(), *self._review_machine()]
        return replace(self.plan, warnings=(*self.plan.warnings, *notes))

    def _check(self) -> list[str]:
        """Refuse a model that does not fit, and what shows of a bad checkpoint without a download. Return warnings."""
        self.plan.require_fit()
        warnings = self._checkpoint.check(self.plan)
        if self.plan.role == "decode" and not self._options.peers:
            warnings.append(
                "This decode node will pull pages from no other. List the prefill nodes' URLs in --prefill-peers."
            )
        return warnings

    def _review_files(self) -> Iterator[str]:
        """Make the `Frontend` that the server and `LLM` make, as far as the model's files are at hand."""
        options = self._options
        unchecked = self._checkpoint.unchecked
        if unchecked:
            yield unchecked
        try:
            if not (options.skip_tokenizer_init or has_weights(self.source) or has_tokeniser(self.source)):
                check_given_template(options)
                options = replace(options, skip_tokenizer_init=True)
                yield "There is no tokeniser to check. Serving needs one, or --skip-tokenizer-init."
            Frontend(self.source, options, self.plan.limits.max_model_len, self.plan.model.vocab_size)
        except NotCachedError:
            if not unchecked:  # The weights are cached, so this cache is meant to serve.
                raise
            yield "The tokeniser and the generation config are unchecked, since the offline cache lacks some files."

    def _review_machine(self) -> Iterator[str]:
        if self.plan.placement.nodes > 1:
            yield f"Ranks on {self.plan.placement.nodes} nodes need torchrun to start the command on each."
        if self.plan.role == "both":
            return
        if self._is_elsewhere:
            yield "That machine needs NIXL, which is Snug's extra `nixl`."
        else:
            require_nixl()
            Transfers(self._options)  # It refuses network devices that UCX cannot use.

    def load(self) -> Engine:
        assert isinstance(self.ranks, LeadingRank)
        return Engine(self.plan, self._load_runner(), self.ranks)

    def load_role(self, tell: Tell) -> tuple[Engine, Node]:
        """What a prefill or decode node does in place of `load`."""
        assert isinstance(self.ranks, LeadingRank)
        parts = (self.plan, self._load_runner(), self.ranks, tell)
        engine = PrefillEngine(*parts) if self.plan.role == "prefill" else DecodeEngine(*parts, self._transfers.lanes)
        return engine, identify(self.plan, self._checkpoint.tensors(self.plan), self._transfers.pools)

    def follow(self, on_ready: Callable[[], None] = lambda: None) -> NoReturn:
        """What the other ranks do in place of `load`."""
        assert isinstance(self.ranks, FollowingRank)
        runner = self._load_runner()
        on_ready()
        follow(runner, self.ranks, self._transfers.lanes)

    def _load_runner(self) -> Runner:
        given = self._options.cpu_threads
        threads = max(1, (given or usable_cores()) // self.ranks.site.local_ranks)
        native.set_threads(threads)
        torch.set_num_threads(threads if given else min(torch.get_num_threads(), threads))
        with self.ranks.together():
            try:
                self._transfers = Transfers(self._options)
                stored = self._checkpoint.tensors(self.plan)
                if self.ranks.site.ranks > 1:
                    agree_on_weights(self.source, stored, self.ranks)
                runner = load_runner(self.plan, stored, self.ranks)
                self._transfers.open(runner.program, self.plan, self.ranks)
                return runner
            except torch.OutOfMemoryError as error:
                raise SnugError(
                    "The GPU ran out of memory during start-up, although the plan fitted. If another program took "
                    "memory meanwhile, stop it or lower --gpu-memory-utilization."
                ) from error


def agree_on_weights(source: ModelSource, stored: Mapping[str, StoredTensor] | None, ranks: Ranks) -> None:
    """Refuse ranks whose weights differ. Their plans do not show that, since a fine-tune has its base's config."""
    name = f"{source.name} at {source.revision}" if source.revision else source.name
    first, *others = ranks.exchange(Sampled(name if stored else "--load-format dummy", hash_weights(stored)))
    for rank, other in enumerate(others, 1):
        if not ranks.site.rank and other.weights != first.weights:
            raise BadInputError(
                f"The weights of ranks 0 and {rank} differ: one has {first.model}, and the other {other.model}, "
                "each on its own node. Give every node a copy of the same checkpoint, or the same --revision."
            )
    ranks.meet()  # No rank loads before rank 0 has compared.
