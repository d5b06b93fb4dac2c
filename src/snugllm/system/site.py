"""Where this process stands among the ranks. torchrun says that in the environment, and so does Snug to its own."""

import os
from typing import NamedTuple

from snugllm.spec.errors import BadInputError, as_bad_input
from snugllm.spec.options import Options
from snugllm.spec.sizes import ceil_div

LOOPBACK = "127.0.0.1"


class Site(NamedTuple):
    rank: int = 0
    ranks: int = 1
    local_rank: int = 0
    local_ranks: int = 1
    nodes: int = 1
    host: str = LOOPBACK  # of the store where the ranks meet
    port: int | None = None  # None if no launcher started this process, which must then start the others

    def environment(self) -> dict[str, str]:
        return dict(zip(_VARIABLES, map(str, self), strict=True))


ALONE = Site()

_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


def find_site(options: Options, *, serving: bool = False) -> Site:
    """Under torchrun, each process of a script may have a model to itself. Servers would clash over their port."""
    ranks = options.tensor_parallel_size
    apart = ranks == 1 and not (serving and "TORCHELASTIC_RUN_ID" in os.environ)
    if apart or "RANK" not in os.environ or os.environ.get("WORLD_SIZE", "1") == "1":
        return Site(ranks=ranks, local_ranks=ranks)
    with as_bad_input("RANK is set, but not all else that torchrun sets", KeyError, ValueError):
        *counts, host, port = (os.environ[name] for name in _VARIABLES)
        rank, size, local_rank, local_ranks, nodes = map(int, counts)
        site = Site(rank, size, local_rank, local_ranks, nodes, host, int(port))
    if size != ranks:
        raise BadInputError(
            f"torchrun started {size} processes, and --tensor-parallel-size is {ranks}. Start one for each rank."
        )
    if options.nnodes not in (None, nodes):
        raise BadInputError(f"--nnodes is {options.nnodes}, and torchrun's is {nodes}. Leave Snug's out.")
    if local_ranks > (most := ceil_div(ranks, nodes)):
        raise BadInputError(
            f"This node has {local_ranks} ranks, and the plan gives none more than {most}. Even them out."
        )
    return site
