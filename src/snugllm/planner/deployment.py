"""A plan is a function of three things, and of nothing else: the model, the machine and the options."""

from dataclasses import dataclass, replace
from functools import cached_property

from snugllm.kernels.backend import Target
from snugllm.model.spec import ModelSpec
from snugllm.planner.expert_costs import supposed_speeds
from snugllm.planner.ranks import place_ranks
from snugllm.spec.machine import Machine, Speeds
from snugllm.spec.options import Options
from snugllm.spec.placement import Placement
from snugllm.spec.sizes import ceil_div


@dataclass(frozen=True)
class Deployment:
    published: ModelSpec  # in the checkpoint's types
    machine: Machine
    options: Options
    tables_in_ram: bool = False  # The search tries both.

    @cached_property
    def model(self) -> ModelSpec:
        """This is the model in the types that the options ask for."""
        options = self.options
        dtype = self.published.dtype if options.dtype == "auto" else options.dtype
        cache_dtype = dtype if options.kv_cache_dtype == "auto" else "float8_e4m3fn"
        quantisation = self.published.quantisation.in_fp8() if options.quantization else self.published.quantisation
        drafter = self.published.drafter
        if drafter and options.quantization and not drafter.quantisation.formats:
            drafter = replace(drafter, quantisation=drafter.quantisation.in_fp8())
        return replace(self.published, dtype=dtype, cache_dtype=cache_dtype, quantisation=quantisation, drafter=drafter)

    @cached_property
    def placement(self) -> Placement:
        """This is the layout of the ranks, with all experts on their devices."""
        return replace(place_ranks(self.model, self.machine, self.options), tables_in_ram=self.tables_in_ram)

    @property
    def gpus_per_node(self) -> int:
        return ceil_div(len(self.placement.ranks_on(0)), self.placement.ranks_per_gpu)

    @property
    def ram_for_others(self) -> int:
        """No cache takes this much of a node's RAM by default, since it is the share of the GPUs that are left."""
        machine = self.machine
        left = max(0, machine.gpus_sharing_ram - self.gpus_per_node)
        return machine.host_memory * left // machine.gpus_sharing_ram

    @cached_property
    def target(self) -> Target:
        machine = self.machine
        fewest_ranks = len(self.placement.ranks_on(self.placement.nodes - 1))  # which share a node's cores
        threads = max(1, (self.options.cpu_threads or machine.cores) // fewest_ranks)
        return Target(
            gpu=machine.gpu,
            has_native=machine.has_native,
            torch_threads=threads,
            attention_backend=self.options.attention_backend,
            unusable_libraries=machine.absent_libraries + machine.faults,
        )

    @cached_property
    def speeds(self) -> Speeds:
        """These are the host's: as the options give them, or else as measured, or else as supposed."""
        options = self.options
        speeds = self.machine.speeds or supposed_speeds(self.model)
        if options.ram_bandwidth:
            speeds = replace(speeds, ram=options.ram_bandwidth * 1e9, beside_bus=0, measured=False)
        if options.bus_bandwidth:
            speeds = replace(speeds, bus=options.bus_bandwidth * 1e9)
        return speeds
