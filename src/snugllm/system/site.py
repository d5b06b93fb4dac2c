"""A site says where this process stands among the ranks.

torchrun says that in the environment, and Snug says it in the same way to the ranks that it starts.
"""

import os
from typing import NamedTuple, Self

from snugllm.spec.errors import BadInputError, as_bad_input
from snugllm.spec.options import Options
from snugllm.spec.sizes import ceil_div

LOOPBACK = "127.0.0.1"


class Site(NamedTuple):
    """A site is a process's rank among all and on its own node, with the address where the ranks meet."""

    rank: int = 0
    ranks: int = 1
    local_rank: int = 0
    local_ranks: int = 1
    nodes: int = 1
    host: str = LOOPBACK  # of the store where the ranks meet
    port: int | None = None  # None if no launcher started this process, which must then start the others

    @classmethod
    def from_environment(cls) -> Self:
        return cls(
            rank=int(os.environ["RANK"]),
            ranks=int(os.environ["WORLD_SIZE"]),
            local_rank=int(os.environ["LOCAL_RANK"]),
            local_ranks=int(os.environ["LOCAL_WORLD_SIZE"]),
            nodes=int(os.environ["GROUP_WORLD_SIZE"]),
            host=os.environ["MASTER_ADDR"],
            port=int(os.environ["MASTER_PORT"]),
        )

    def environment(self) -> dict[str, str]:
        """Return the variables that torchrun would set for a process at this site."""
        return {
            "RANK": str(self.rank),
            "WORLD_SIZE": str(self.ranks),
            "LOCAL_RANK": str(self.local_rank),
            "LOCAL_WORLD_SIZE": str(self.local_ranks),
            "GROUP_WORLD_SIZE": str(self.nodes),
            "MASTER_ADDR": self.host,
            "MASTER_PORT": str(self.port),
        }


ALONE = Site()


def find_site(options: Options, *, serving: bool = False) -> Site:
    """Return the site that a launcher gave this process, checked against the options, or else that of rank 0."""
    ranks = options.tensor_parallel_size
    if not _is_launched_rank(ranks, serving=serving):
        return Site(ranks=ranks, local_ranks=ranks)

    with as_bad_input("RANK is set, but not all else that torchrun sets", KeyError, ValueError):
        site = Site.from_environment()
    if site.ranks != ranks:
        raise BadInputError(
            f"torchrun started {site.ranks} processes, and --tensor-parallel-size is {ranks}. Start one for each rank."
        )
    if options.nnodes not in (None, site.nodes):
        raise BadInputError(f"--nnodes is {options.nnodes}, and torchrun's is {site.nodes}. Leave Snug's out.")
    most = ceil_div(ranks, site.nodes)
    if site.local_ranks > most:
        raise BadInputError(
            f"This node has {site.local_ranks} ranks, and the plan gives none more than {most}. Even them out."
        )
    return site


def _is_launched_rank(ranks: int, *, serving: bool) -> bool:
    """Tell whether a launcher started this process as one of a model's ranks."""
    if "RANK" not in os.environ or os.environ.get("WORLD_SIZE", "1") == "1":
        return False
    if ranks > 1:
        return True
    # Under torchrun, each process of a script may have a model to itself. Servers would clash over their port.
    return serving and "TORCHELASTIC_RUN_ID" in os.environ
