"""Ranks as users start them, and how they end: closed, killed or stalled."""

import asyncio
import re
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace

import openai
import psutil
import pytest
import torch

from snugllm import LLM, BadInputError, DoesNotFitError, SamplingParams, SnugError
from snugllm.engine.ranks import groups
from snugllm.engine.ranks import membership as ranks
from snugllm.engine.startup.probe import least
from snugllm.server import engine_process
from snugllm.server.serve import serve
from snugllm.spec.machine import Machine
from snugllm.spec.messages import Planned
from snugllm.spec.server_options import ServerOptions
from snugllm.spec.sizes import GIB
from snugllm.system.site import LOOPBACK, Site
from tests.support.gpus import RTX_4090
from tests.support.parity import generate, random_prompts
from tests.support.server import eventually, serving

OPTIONS = {"device": "cpu", "skip_tokenizer_init": True, "max_num_seqs": 2}
FLAGS = ("--device", "cpu", "--skip-tokenizer-init", "--served-model-name", "m", "--tensor-parallel-size", "2")
GREEDY = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)
PROMPTS = random_prompts([5, 40], 211)
LONG = {"model": "m", "prompt": [1, 2, 3], "max_tokens": 4000, "stream": True, "extra_body": {"ignore_eos": True}}
PROMISED = 30  # seconds


@pytest.fixture(scope="module")
def expected(small_moe):
    with LLM(small_moe, **OPTIONS) as llm:
        return generate(llm, PROMPTS, GREEDY)


def served(client):
    answer = client.completions.create(model="m", prompt=PROMPTS, temperature=0, max_tokens=8)
    return [choice.token_ids for choice in answer.choices]


def listening(processes):
    return {each.laddr.ip for process in processes for each in process.net_connections() if each.status == "LISTEN"}


def assert_all_end(processes):
    def is_alive(process):
        with suppress(psutil.NoSuchProcess):
            return process.status() != psutil.STATUS_ZOMBIE  # Some containers reap no orphans.

    eventually(lambda: not any(map(is_alive, processes)))


def assert_drains(client, processes):
    """Sends SIGTERM to each of them while a stream is open."""
    with client.completions.create(**LONG | {"max_tokens": 60}) as stream:
        next(stream)
        for process in processes:
            process.terminate()
        assert len(list(stream)) == 59


def with_its_rank(folder):
    before = set(psutil.Process().children())
    llm = LLM(folder, tensor_parallel_size=2, **OPTIONS)
    (rank,) = set(psutil.Process().children()) - before
    return llm, rank


def test_an_llm_survives_ctrl_c_and_stops_its_rank_when_dropped(small_moe, expected):
    llm, rank = with_its_rank(small_moe)
    built = llm.engine.runner.program.decoder.blocks[3]
    mlp = built.block
    built.block = lambda *arguments: (
        rank.send_signal(signal.SIGINT) or signal.raise_signal(signal.SIGINT) or mlp(*arguments)
    )
    with pytest.raises(KeyboardInterrupt):
        generate(llm, PROMPTS, GREEDY)
    built.block = mlp
    assert generate(llm, PROMPTS, GREEDY) == expected
    del llm
    assert not rank.is_running()


def test_a_stalled_rank_fails_the_call_and_is_ended(small_moe, monkeypatch):
    monkeypatch.setattr(ranks, "PATIENCE", 3)
    llm, rank = with_its_rank(small_moe)
    with llm:
        rank.suspend()
        for _ in range(2):
            with pytest.raises(SnugError, match="Rank 1 has stalled"):
                generate(llm, PROMPTS, GREEDY)
        assert_all_end([rank])


@pytest.mark.parametrize(
    ("options", "launched", "error", "cause"),
    [
        ({"host_memory": "1GiB"}, None, DoesNotFitError, "does not fit"),
        ({"nnodes": 2}, None, BadInputError, "need torchrun"),
        ({"ranks_per_gpu": 2}, None, BadInputError, "shares a GPU"),
        ({}, Site(ranks=3, port=1), BadInputError, "torchrun started 3 processes"),
        ({"nnodes": 2}, Site(ranks=2, port=1), BadInputError, "torchrun's is 1"),
        ({}, Site(ranks=2, local_ranks=2, nodes=2, port=1), BadInputError, "Even them out"),
    ],
)
def test_mistakes_show_before_a_rank_starts(small_moe, monkeypatch, options, launched, error, cause):
    monkeypatch.setattr("snugllm.engine.ranks.children.Children.start", lambda *_: pytest.fail("A rank was started."))
    for name, value in launched.environment().items() if launched else ():
        monkeypatch.setenv(name, value)
    with pytest.raises(error, match=cause):
        LLM(small_moe, tensor_parallel_size=2, **OPTIONS, **options)


def test_a_server_under_torchrun_needs_its_ranks_named(small_moe, monkeypatch):
    for name, value in (Site(ranks=2, port=1).environment() | {"TORCHELASTIC_RUN_ID": "none"}).items():
        monkeypatch.setenv(name, value)
    with pytest.raises(BadInputError, match="started 2 processes, and --tensor-parallel-size is 1"):
        serve(str(small_moe), ServerOptions(), LOOPBACK, 0)


def test_a_collective_that_a_living_rank_never_joins_fails(monkeypatch):
    monkeypatch.setattr(groups, "_PATIENCE", 2)
    store = torch.distributed.HashStore()
    with ThreadPoolExecutor(2) as pool:
        ours, _theirs = pool.map(lambda rank: groups.GlooGroup(store, Site(rank, 2), LOOPBACK), range(2))
    ours.abort()  # It would wait to hear which rank has ended.
    with pytest.raises(SnugError, match="stalled or is cut off"):
        ours.sum(torch.ones(4))


def test_when_a_rank_is_killed_requests_fail_and_all_exit(small_moe, expected):
    with serving(small_moe, *FLAGS) as server:
        first, second = psutil.Process(server.process.pid).children(recursive=True)
        assert listening([first, second]) == {"127.0.0.1"}
        assert served(server.client) == expected
        stream = server.client.completions.create(**LONG)
        next(stream)
        second.kill()
        with pytest.raises(openai.APIError, match="Rank 1 was killed"):
            list(stream)
        assert server.process.wait(PROMISED) == 1
        assert_all_end([first, second])
        assert "Traceback" not in server.log.result()


def test_sigterm_to_the_server_and_all_its_ranks_drains(small_moe):
    with serving(small_moe, *FLAGS) as server:
        workers = psutil.Process(server.process.pid).children(recursive=True)
        assert_drains(server.client, [*workers, server.process])
        assert server.process.wait(PROMISED) == 0
        assert_all_end(workers)


@pytest.mark.parametrize(
    ("among_ranks", "patience", "cause"), [(True, "STARTING_PATIENCE", "silent"), (False, "PATIENCE", "stopped")]
)
def test_the_server_ends_a_first_rank_that_stalls(monkeypatch, among_ranks, patience, cause):
    async def stall():
        before = set(psutil.Process().children())
        async with engine_process.engine_process(among_ranks=among_ranks) as process:
            (rank,) = set(psutil.Process().children()) - before
            rank.suspend()
            with pytest.raises(SnugError, match=f"stalled.*{cause}"):
                await process.expect(Planned)
        assert not rank.is_running()

    monkeypatch.setattr(engine_process, patience, 0)
    asyncio.run(stall())


def test_ranks_plan_for_the_least_of_their_machines():
    small = replace(RTX_4090, free_memory=GIB)
    assert least([Machine(RTX_4090, GIB, 2), Machine(small, 2 * GIB, 2)]) == Machine(small, GIB, 2)
    with pytest.raises(BadInputError, match="sm_89, and rank 1 on the CPU"):
        least([Machine(RTX_4090, GIB, 1), Machine(None, GIB)])


@contextmanager
def two_nodes(model):
    """Gives each node's torchrun, and a client."""
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--master-addr=127.0.0.1"]
    command = [f"--master-port={port}", "-m", "snugllm", "serve", str(model), "--port", "0", *FLAGS]
    with ExitStack() as stack:
        nodes = []
        for node in range(2):
            process = subprocess.Popen([*torchrun, f"--node-rank={node}", *command], stderr=subprocess.PIPE, text=True)
            nodes.append(stack.enter_context(process))
            stack.callback(process.terminate)
        url = next(found[1] for line in nodes[0].stderr if (found := re.search(r"Serving .* at (\S+)", line)))
        yield nodes, stack.enter_context(openai.OpenAI(base_url=url, api_key="none", max_retries=0, timeout=120))


def test_two_torchrun_nodes_serve_one_model_and_drain_together(small_moe, expected):
    with two_nodes(small_moe) as (nodes, client):
        ours = [each for node in nodes for each in psutil.Process(node.pid).children(recursive=True)]
        assert listening(ours) == {"127.0.0.1"}
        assert served(client) == expected
        assert_drains(client, ours[1:])  # The other node passes the signal on to the server, which is the first.
        assert [node.wait(PROMISED) for node in nodes] == [0, 0]
        assert_all_end(ours)


def test_when_one_torchrun_nodes_rank_is_killed_both_nodes_fail(small_moe):
    with two_nodes(small_moe) as (nodes, client):
        ours = [each for node in nodes for each in psutil.Process(node.pid).children(recursive=True)]
        stream = client.completions.create(**LONG)
        next(stream)
        ours[-1].kill()
        with pytest.raises(openai.APIError, match="Rank 1"):
            list(stream)
        assert [node.wait(PROMISED) for node in nodes] == [1, 1]
        assert_all_end(ours)
