"""These steps lead from a model's name to a running engine, in an order that shows mistakes before anything slow."""

import logging
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import NoReturn

import torch

from snugllm.checkpoint.hub import NotCachedError
from snugllm.checkpoint.shards import has_weights
from snugllm.checkpoint.source import ModelSource, find_model
from snugllm.checkpoint.stored import StoredTensor
from snugllm.engine.follower import follow
from snugllm.engine.grammars.masks import GetTokenizer, Grammars
from snugllm.engine.loop import Engine
from snugllm.engine.ranks.membership import FollowingRank, LeadingRank, Ranks
from snugllm.engine.runner.base import Runner
from snugllm.engine.startup.building import load_runner
from snugllm.engine.startup.drafters import DrafterCheckpoint, open_drafter
from snugllm.engine.startup.inspection import open_checkpoint
from snugllm.engine.startup.planning import plan_here
from snugllm.engine.transfer.agent import require_nixl
from snugllm.engine.transfer.handover import Handover, TellServer
from snugllm.engine.transfer.identity import hash_weights, identify
from snugllm.engine.transfer.transfers import Transfers
from snugllm.kernels import native
from snugllm.model.spec import ModelSpec
from snugllm.planner.deployment import Deployment
from snugllm.planner.drafting import left_out
from snugllm.planner.plan import Plan
from snugllm.scheduler.scheduler import DECODE_HEADROOM, Scheduler
from snugllm.spec.commands import Ending, HashedWeights
from snugllm.spec.errors import BadInputError, SnugError
from snugllm.spec.handover import Node
from snugllm.spec.machine import Machine
from snugllm.spec.options import Options
from snugllm.system.quotas import usable_cores
from snugllm.system.site import ALONE, find_site
from snugllm.text.frontend import Frontend
from snugllm.text.templates.rendering import check_given_template
from snugllm.text.tokenising.loading import has_tokeniser

logger = logging.getLogger(__name__)

_NODES_MUST_AGREE = "Prefill and decode nodes must all have it or none. Give each the same --speculative-config."


class Startup:
    """Making one plans the model, and reads no weights. One that is `checked` can `load`."""

    def __init__(
        self, model: str | os.PathLike[str], options: Options, absent: Machine | None = None, ranks: Ranks | None = None
    ) -> None:
        """With an `absent` machine, the plan is for that one, and only good for reading. `ranks` come only to serve."""
        self.source = find_model(os.fspath(model), options.revision)
        self.ranks = LeadingRank(ALONE) if ranks is None else ranks
        options = replace(options, revision=self.source.revision)  # Other ranks take this commit.
        self._options = options
        self._is_elsewhere = absent is not None
        self._checkpoint = open_checkpoint(self.source, options)
        spec = self._checkpoint.describe()
        self._notes: list[str] = []
        self._drafter = self._open_drafter(spec, is_serving=ranks is not None)
        if self._drafter:
            spec = replace(spec, drafter=self._drafter.spec)
        self.plan, machine = plan_here(self.source.name, spec, options, absent, self.ranks)
        self.deployment = Deployment(spec, machine, options)
        if self.plan.model.drafter is None:
            self._drafter = None

    def _open_drafter(self, model: ModelSpec, *, is_serving: bool) -> DrafterCheckpoint | None:
        asked = self._options.speculation
        if asked is None:
            return None
        if asked.optional and asked.method != "ngram" and self._options.role != "both":
            self._notes.append(left_out(_NODES_MUST_AGREE))
            return None
        try:
            drafter = open_drafter(asked, model, self.source, self._options)
            if has_weights(self.source):
                drafter.require_weights()
            if is_serving and asked.optional and asked.model not in (None, self.source.name):
                drafter.fetch(model)  # Once the plan has it, it can no longer be left out.
        except SnugError as error:
            if not asked.optional:
                raise
            self._notes.append(left_out(str(error)))
            return None
        return drafter

    @classmethod
    def checked(
        cls, model: str | os.PathLike[str], options: Options, on_end: Callable[[Ending], None] | None = None
    ) -> "Startup":
        """Plan and check the model, as every rank does. `on_end` must end the process of any rank but the first."""
        if options.role != "both":
            require_nixl()
        site = find_site(options)
        ranks = FollowingRank(site, on_end) if site.rank else LeadingRank(site, on_end)
        with ranks.together():
            if site.port:  # First, so that every node hears of one's mistake.
                ranks.join()
                options = replace(options, nnodes=site.nodes)
            startup = cls(model, options, ranks=ranks)
            if site.rank == 0:
                for warning in [*startup._check(), *startup.plan.warnings]:
                    logger.warning(warning)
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
        warnings = [*self._notes, *self._checkpoint.check(self.plan)]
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

    def load(self, get_tokenizer: GetTokenizer = lambda: None) -> Engine:
        """Load the weights, and return rank 0's engine."""
        assert isinstance(self.ranks, LeadingRank)
        runner = self._load_runner()
        return Engine(Scheduler(runner.program.ram_stores.limits), runner, self.ranks, Grammars(get_tokenizer))

    def load_role(self, get_tokenizer: GetTokenizer, tell_server: TellServer) -> tuple[Engine, Node]:
        """Load a prefill or decode node, in place of `load`. Return its engine, and what it tells its peers."""
        assert isinstance(self.ranks, LeadingRank)
        runner = self._load_runner()
        headroom = DECODE_HEADROOM if self.plan.role == "decode" else 0
        scheduler = Scheduler(runner.program.ram_stores.limits, headroom)
        handover = Handover(self.ranks, self._transfers, tell_server)
        engine = Engine(scheduler, runner, self.ranks, Grammars(get_tokenizer), handover)
        stored = self._checkpoint.tensors(self.plan)
        return engine, identify(self.plan, stored, runner.program.stores, self._transfers.memories)

    def follow(self, on_ready: Callable[[], None] = lambda: None) -> NoReturn:
        """Load the weights and do rank 0's steps. The other ranks call this in place of `load`."""
        assert isinstance(self.ranks, FollowingRank)
        runner = self._load_runner()
        on_ready()
        follow(runner, self.ranks, self._transfers.pullers)

    def _share_out_threads(self) -> None:
        given = self._options.cpu_threads
        threads = max(1, (given or usable_cores()) // self.ranks.site.local_ranks)
        native.set_threads(threads)
        torch.set_num_threads(threads if given else min(torch.get_num_threads(), threads))

    def _load_runner(self) -> Runner:
        self._share_out_threads()
        with self.ranks.together():
            try:
                self._transfers = Transfers(self._options)
                stored = self._checkpoint.tensors(self.plan)
                if self.ranks.site.ranks > 1:
                    agree_on_weights(self.source, stored, self.ranks)
                runner = load_runner(self.plan, stored, self._drafter.tensors() if self._drafter else {}, self.ranks)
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
    ours = HashedWeights(model=name if stored else "--load-format dummy", weights=hash_weights(stored))
    first, *others = ranks.exchange(ours)
    for rank, other in enumerate(others, 1):
        if not ranks.site.rank and other.weights != first.weights:
            raise BadInputError(
                f"The weights of ranks 0 and {rank} differ: one has {first.model}, and the other {other.model}, "
                "each on its own node. Give every node a copy of the same checkpoint, or the same --revision."
            )
    ranks.meet()  # No rank loads before rank 0 has compared.
