"""The steps from a model's name to a running engine, ordered so that mistakes show before anything slow."""

import os
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import cached_property
from typing import NoReturn

import torch

from snugllm.checkpoint.quantisation import refuse_undeclared
from snugllm.checkpoint.shards import StoredTensor, list_tensors, tensor_names
from snugllm.checkpoint.source import LocalSource, find_model
from snugllm.console import warn
from snugllm.kernels import native
from snugllm.memory.arena import Arena
from snugllm.memory.sources import Parameter
from snugllm.models import read_model
from snugllm.planner.planner import make_plan, plan_memory
from snugllm.planner.probe import least, probe, suppose
from snugllm.planner.speeds import expert_costs
from snugllm.program.program import Program
from snugllm.quotas import usable_cores
from snugllm.runtime.building import load_runner
from snugllm.runtime.engine import Engine
from snugllm.runtime.follower import follow
from snugllm.runtime.matching import leftovers, match, require_names
from snugllm.runtime.ranks import Followers, Leader, Ranks
from snugllm.runtime.roles import DecodeEngine, PrefillEngine, Tell
from snugllm.runtime.runner import Runner
from snugllm.runtime.transfers import Transfers
from snugllm.spec.commands import Ending, Hashed, Probed
from snugllm.spec.errors import BadInputError, SnugError
from snugllm.spec.handover import Node
from snugllm.spec.machine import Gpu
from snugllm.spec.messages import Start
from snugllm.spec.model import ModelSpec
from snugllm.spec.options import Options
from snugllm.spec.plan import Plan
from snugllm.spec.site import ALONE, find_site
from snugllm.transfer.agent import require_nixl
from snugllm.transfer.identity import identify


class Startup:
    """Making one plans the model, and reads no weights. One that is `checked` can `load`."""

    def __init__(
        self, model: str | os.PathLike[str], options: Options, absent: Gpu | None = None, ranks: Ranks | None = None
    ) -> None:
        """With an `absent` GPU, the plan is for that one, and only good for reading."""
        self.source = find_model(os.fspath(model), options.revision)
        self.ranks = Followers(ALONE) if ranks is None else ranks
        self._options = options
        spec = self._describe()
        if self.ranks.site.ranks == 1:
            machine = suppose(absent, options) if absent else probe(options)
            self.plan = make_plan(self.source.name, spec, machine, options)
        else:
            self.plan = agree_on_plan(self.source.name, spec, options, self.ranks)

    @classmethod
    def checked(
        cls, model: str | os.PathLike[str], options: Options, on_end: Callable[[Ending], None] | None = None
    ) -> "Startup":
        """Every rank makes one. `on_end` must end the process of any but the first."""
        if options.role != "both":
            require_nixl()
        site = find_site(options)
        ranks = (Leader if site.rank else Followers)(site, on_end)
        with ranks.together():
            if site.port:  # First, so that every node hears of one's mistake.
                ranks.join()
                options = replace(options, nnodes=site.nodes)
            startup = cls(model, options, ranks=ranks)
            if site.rank == 0:
                startup._check()
            ranks.meet()
        return startup

    def _check(self) -> None:
        """Refuse a model that does not fit, and what shows of a bad checkpoint without a download."""
        self.plan.require_fit()
        if isinstance(self.source, LocalSource):
            _ = self._stored
        elif self._options.load_format != "dummy" and self._names:
            require_names(self._parameters(), set(map(self.plan.model.own_name, self._names)))
        for warning in self.plan.warnings:
            warn(warning)
        if self.plan.role == "decode" and not self._options.peers:
            warn("This decode node will pull pages from no other. List the prefill nodes' URLs in --prefill-peers.")

    def load(self) -> Engine:
        assert isinstance(self.ranks, Followers)
        return Engine(self.plan, self._load_runner(), self.ranks)

    def load_role(self, tell: Tell) -> tuple[Engine, Node]:
        """What a prefill or decode node does in place of `load`."""
        assert isinstance(self.ranks, Followers)
        parts = (self.plan, self._load_runner(), self.ranks, tell)
        engine = PrefillEngine(*parts) if self.plan.role == "prefill" else DecodeEngine(*parts, self._transfers.lanes)
        return engine, identify(self.plan, self._stored, self._transfers.pools)

    def follow(self, on_ready: Callable[[], None] = lambda: None) -> NoReturn:
        """What the other ranks do in place of `load`."""
        assert isinstance(self.ranks, Leader)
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
                runner = load_runner(self.plan, self._stored, self.ranks)
                self._transfers.open(runner.program, self.plan, self.ranks)
                return runner
            except torch.OutOfMemoryError as error:
                raise SnugError(
                    "The GPU ran out of memory during start-up, although the plan fitted. If another program took "
                    "memory meanwhile, stop it or lower --gpu-memory-utilization."
                ) from error

    def _describe(self) -> ModelSpec:
        """From the config and, if that speaks of quantisation, the names of the checkpoint's tensors."""
        model = read_model(self.source.config(self._options.hf_overrides))
        if self._options.load_format == "dummy":
            return model
        if not model.quantisation.schemes:
            refuse_undeclared(self.source)
        elif self._names:
            tensors = frozenset(map(model.own_name, self._names))
            return replace(model, quantisation=replace(model.quantisation, tensors=tensors))
        return model

    @cached_property
    def _names(self) -> Collection[str] | None:
        return tensor_names(self.source)

    def _parameters(self) -> list[Parameter]:
        return Program(self.plan.model, self.plan.limits, Arena(torch.device("meta"))).weights.parameters

    @cached_property
    def _stored(self) -> dict[str, StoredTensor] | None:
        if self._options.load_format == "dummy":
            return None
        model = self.plan.model
        stored = {model.own_name(name): tensor for name, tensor in list_tensors(self.source).items()}
        parameters = self._parameters()
        match(parameters, stored)
        if unused := leftovers(model, parameters, stored):
            warn(f"The model has no use for {len(unused)} of the checkpoint's tensors, such as {unused[0]}.")
        return stored


def agree_on_plan(name: str, model: ModelSpec, options: Options, ranks: Ranks) -> Plan:
    """Each rank plans from its own config and options, for what all their machines have."""
    site = ranks.site
    machine = probe(options, site if site.port else site._replace(local_ranks=1))
    if site.rank == 0 and machine.gpu and not machine.gpu.unified and model.moe:
        machine = replace(machine, speeds=expert_costs(options.typed(model), machine, options).speeds)
    if isinstance(ranks, Followers) and site.port is None:
        alone = plan_memory(name, model, machine, options)
        if (nodes := alone.placement.nodes) > 1:
            raise BadInputError(f"Ranks on {nodes} nodes need torchrun to start them. For this one, give --nnodes 1.")
        alone.require_fit()  # before a process starts
        ranks.join(Start(name, replace(options, api_key=None)))
    machine = least([each.machine for each in ranks.exchange(Probed(machine))])
    if site.rank and machine.gpu:
        ranks.meet()  # Rank 0 compiles, and its node's other ranks find the binaries on disk.
    plan = make_plan(name, model, machine, options)
    if not site.rank and machine.gpu:
        ranks.meet()
    hashes = plan.hashes() | {"prefill_peers": ",".join(options.peers).encode()}  # Each rank has a lane for each.
    first, *others = (each.parts for each in ranks.exchange(Hashed(hashes)))
    for rank, parts in enumerate(others, 1):
        if not site.rank and (differing := [part for part in first if first[part] != parts.get(part)]):
            raise BadInputError(
                f"The plans of ranks 0 and {rank} differ in: {', '.join(differing)}. Give each node the same model, "
                "options, packages and tuned tiles."
            )
    return plan
