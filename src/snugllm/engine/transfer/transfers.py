"""What a rank of a prefill or decode node has besides its runner."""

import torch

from snugllm.engine.ranks.membership import Ranks
from snugllm.engine.transfer.agent import Agent
from snugllm.engine.transfer.layout import LayerCache
from snugllm.engine.transfer.puller import Puller
from snugllm.model.program import Program
from snugllm.planner.plan import Plan
from snugllm.spec.handover import Pool
from snugllm.spec.model import AttentionSpec
from snugllm.spec.options import Options


class Transfers:
    """It is made before the weights load, so that a wrong network device shows at once."""

    def __init__(self, options: Options) -> None:
        self.pools: list[Pool] = []  # every rank's, on a prefill node
        self.lanes: list[Puller] = []  # on a decode node: one for each peer, so that one that stalls holds up no other
        self._peers, role = len(options.peers), options.role
        self._agent = None if role == "both" else Agent(options.transfer_devices, serves=role == "prefill")

    def open(self, program: Program, plan: Plan, ranks: Ranks) -> None:
        if (agent := self._agent) is None:
            return
        caches, rank = _layer_caches(program, plan), ranks.site.rank
        if plan.role == "prefill":
            self.pools = ranks.exchange(agent.share(caches))
        elif self._peers:
            buffer = program.weights.arena.take("kv_transfer", (plan.devices[rank].items["kv_transfer"],), torch.uint8)
            agent.register(buffer.untyped_storage())
            self.lanes = [Puller(agent, caches, part, rank) for part in buffer.chunk(self._peers)]
        ranks.meet()


def _layer_caches(program: Program, plan: Plan) -> list[LayerCache | None]:
    """None where the rank has no heads."""
    caches: list[LayerCache | None] = []
    for layer, spec in zip(program.decoder.layers, (each.attention for each in plan.model.layers), strict=True):
        heads = program.weights.shard.heads(spec).kv.own if isinstance(spec, AttentionSpec) else range(1)
        caches.append(LayerCache.of(layer.attention.cache, heads) if layer.attention else None)
    return caches
