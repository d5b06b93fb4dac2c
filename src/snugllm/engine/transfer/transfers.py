"""A rank of a prefill node shares its memory with peers, and a rank of a decode node has pullers."""

import torch

from snugllm.engine.ranks.membership import Ranks
from snugllm.engine.transfer.agent import Agent
from snugllm.engine.transfer.layout import source_rows, target_rows
from snugllm.engine.transfer.puller import Puller
from snugllm.model.program import Program
from snugllm.planner.plan import Plan
from snugllm.spec.handover import RankMemory
from snugllm.spec.options import Options


class Transfers:
    """This is made before the weights load, so that a wrong network device shows at once."""

    def __init__(self, options: Options) -> None:
        self.memories: list[RankMemory] = []  # every rank's, on a prefill node
        self.pullers: list[Puller] = []  # on a decode node: one a peer, so that one that stalls holds up no other
        self._peers = len(options.peers)
        self._agent = None
        if options.role != "both":
            self._agent = Agent(options.transfer_devices, serves=options.role == "prefill")

    def open(self, program: Program, plan: Plan, ranks: Ranks) -> None:
        agent = self._agent
        if agent is None:
            return
        if plan.role == "prefill":
            self.memories = ranks.exchange(agent.share(source_rows(program.stores)))
        elif self._peers:
            rank = ranks.site.rank
            size = plan.devices[rank].items["kv_transfer"]
            buffer = program.weights.arena.take("kv_transfer", (size,), torch.uint8)
            agent.register(buffer.untyped_storage())
            targets = target_rows(program.stores)
            self.pullers = [Puller(agent, targets, part, rank) for part in buffer.chunk(self._peers)]
        ranks.meet()
