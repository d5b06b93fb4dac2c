"""Processes that are the other ranks of one model after another, which spares each test their imports."""

import json
import os
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path
from unittest import mock

from snugllm import LLM, SnugError
from snugllm.engine.ranks.rendezvous import open_store
from snugllm.engine.startup.sequence import Startup
from snugllm.spec.options import Options
from snugllm.spec.placement import Offload
from snugllm.system.console import be_quiet
from snugllm.system.site import ALONE, LOOPBACK, Site
from tests.support.offload import planning_with


@contextmanager
def launcher(most_ranks):
    """Gives a function like `LLM`. It sets the environment as torchrun does, with rank 0 in this process."""
    _store, port = open_store(ALONE, LOOPBACK)
    launches = count()

    def load(folder, ranks, theirs=None, offload=None, **options):
        """The other ranks' options are changed by `theirs`, which may give them another `folder` too."""
        theirs = {"folder": str(folder)} | (theirs or {})
        their_folder = theirs.pop("folder")
        options["tensor_parallel_size"] = ranks
        launch = {"TORCHELASTIC_USE_AGENT_STORE": "True", "TORCHELASTIC_RESTART_COUNT": str(next(launches))}
        ours, *others = (launch | Site(n, ranks, n, ranks, port=port).environment() for n in range(ranks))
        for process, environment in zip(processes, others, strict=False):
            print(
                json.dumps([their_folder, options | theirs, environment, offload and vars(offload)]),
                file=process.stdin,
                flush=True,
            )
        with mock.patch.dict(os.environ, ours), planning_with(offload):
            return LLM(folder, **options)

    with ExitStack() as stack:
        command, root = [sys.executable, "-m", "tests.support.ranks"], Path(__file__).parents[2]
        processes = [
            subprocess.Popen(command, stdin=subprocess.PIPE, text=True, cwd=root) for _ in range(1, most_ranks)
        ]
        for process in processes:
            stack.enter_context(process)
            stack.callback(process.kill)
        yield load


if __name__ == "__main__":
    be_quiet()
    for folder, options, environment, offload in map(json.loads, sys.stdin):
        os.environ.update(environment)
        # An error means that rank 0 has closed, or raises the same.
        with suppress(SnugError), planning_with(offload and Offload(**offload)):
            Startup.checked(folder, Options.parse(**options)).follow()
