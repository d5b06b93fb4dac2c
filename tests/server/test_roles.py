"""A prefill and a decode node, with real NIXL between them and the real vllm-router in front."""

import json
import random
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import anthropic
import psutil
import pytest
import torch

from snugllm import LLM, SamplingParams
from tests.support.checkpoints import SMALL, save_random
from tests.support.parity import reference_logits
from tests.support.roles import FOR_PREFILL, post, prefilled, router, two_nodes
from tests.support.server import HTTP, eventually, idle_metrics, metrics
from tests.support.tokenisers import save_talker

LEASE = 3
FLAGS = ("--served-model-name", "m", "--device", "cpu", "--dtype", "float32", "--max-model-len", "100000")
FLAGS += ("--kv-cache-tokens", "100000", "--hf-overrides", '{"max_position_embeddings": 100000}')
GREEDY = {"model": "m", "temperature": 0, "max_tokens": 12, "ignore_eos": True, "return_token_ids": True}
ENDLESS = {"model": "m", "prompt": [1], "max_tokens": 90000, "extra_body": {"ignore_eos": True}, "stream": True}
CHAT = [{"role": "user", "content": "Is the answer true, or null? " * 4}]

rng = random.Random(0)


def prompt_of(length):
    return rng.choices(range(200), k=length)


def tokens(response):
    return [choice["token_ids"] for choice in response.raise_for_status().json()["choices"]]


def alone(llm, *prompts):
    params = SamplingParams(temperature=0, max_tokens=GREEDY["max_tokens"], ignore_eos=True)
    return [each.outputs[0].token_ids for each in llm.generate([{"prompt_token_ids": p} for p in prompts], params)]


@contextmanager
def counting(decode):
    """What decode's counters gain. No page may be held at the end."""
    before, gained = idle_metrics(decode.url), Counter()
    yield gained
    gained.update({name: value - before[name] for name, value in idle_metrics(decode.url).items()})
    gained["pulled"], gained["failed"] = (
        gained["external_prefix_cache_hits_total"],
        gained["nixl_num_failed_transfers_total"],
    )
    gained["computed"] = gained["prompt_tokens_total"] - gained["prefix_cache_hits_total"] - gained["pulled"]


@contextmanager
def impostor():
    """A server that says it is `node`, and notes what it is asked."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.asked.append(self.path)
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(server.node).encode())

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url, server.asked = f"http://127.0.0.1:{server.server_port}", []
        server.node = {"engine_id": "", "model": "", "fingerprint": "", "cache_dtype": "", "layout": "", "memories": []}
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def grouped(tmp_path_factory):
    """Three KV heads, which prefill splits over two ranks and decode holds on one. Decode has one slot."""
    folder = save_talker(tmp_path_factory.mktemp("talker"))
    small_pool = ("--max-model-len", "1024", "--kv-cache-tokens", "1024")
    sides = {"prefill": ("--tp", "2", "--lease-timeout", str(LEASE), *small_pool), "decode": ("--max-num-seqs", "1")}
    with (
        impostor() as listed,
        two_nodes(folder, *FLAGS, **sides, other_peers=[listed.url]) as (prefill, decode),
        router(prefill, decode) as front,
    ):
        llm = LLM(folder, device="cpu", dtype="float32", max_model_len=1024)
        yield SimpleNamespace(llm=llm, prefill=prefill, decode=decode, front=front, listed=listed)


@pytest.fixture
def nodes(grouped):
    yield grouped
    idle_metrics(grouped.prefill.url)


@pytest.mark.parametrize("stream", [False, True])
def test_completions_are_a_single_nodes_and_decode_runs_one_token_of_each_prompt(nodes, stream):
    prompts = [prompt_of(length) for length in (1, 2, 16, 17, 18, 700)]
    extra = {"ignore_eos": True, "return_token_ids": True}
    with counting(nodes.decode) as gained:
        reply = nodes.front.client.completions.create(
            model="m", prompt=prompts, temperature=0, max_tokens=12, stream=stream, extra_body=extra
        )
        answers = [[] for _ in prompts]
        for choice in (choice for chunk in (reply if stream else [reply]) for choice in chunk.choices):
            answers[choice.index] += choice.token_ids
    assert answers == alone(nodes.llm, *prompts)
    assert (gained["computed"], gained["pulled"]) == (len(prompts), sum(map(len, prompts)) - len(prompts))


@pytest.mark.parametrize("stream", [False, True])
def test_chat_is_a_single_nodes_in_both_apis(nodes, stream):
    params = SamplingParams(temperature=0.8, seed=5, max_tokens=20, presence_penalty=1)
    settings = {"model": "m", "messages": CHAT, "max_tokens": 20, "stream": stream}
    post(nodes.decode, {}, "/reset_prefix_cache")
    with counting(nodes.decode) as gained, anthropic.Anthropic(base_url=nodes.front.url, api_key="none") as claude:
        reply = nodes.front.client.chat.completions.create(**settings, temperature=0.8, seed=5, presence_penalty=1)
        parts = [chunk.choices[0].delta for chunk in reply] if stream else [reply.choices[0].message]
        assert "".join(part.content or "" for part in parts) == nodes.llm.chat(CHAT, params)[0].outputs[0].text
        reply = claude.messages.create(**settings | {"system": "Other tokens."})
        assert list(reply)[-1].type == "message_stop" if stream else reply.stop_reason
    assert gained["computed"] == 2


def test_only_what_the_prefix_cache_lacks_is_pulled(nodes):
    first = prompt_of(64)
    post(nodes.front, GREEDY | {"prompt": first})
    longer = first + prompt_of(37)
    with counting(nodes.decode) as gained:
        assert tokens(post(nodes.front, GREEDY | {"prompt": longer, "n": 2})) == 2 * alone(nodes.llm, longer)
    assert (gained["pulled"], gained["prefix_cache_hits_total"]) == (36, 64 + 96)
    page_bytes = sum(held.store.row_bytes for held in nodes.llm.engine.runner.program.stores.values())
    assert gained["nixl_bytes_transferred_sum"] == 3 * page_bytes


def test_both_nodes_truncate_a_prompt_alike_or_it_is_refused(nodes):
    body = GREEDY | {"prompt": prompt_of(1500)}
    with counting(nodes.decode) as gained:
        refusal = post(nodes.front, body | {"truncate_prompt_tokens": -1})
        answers = tokens(post(nodes.front, body | {"truncate_prompt_tokens": 100}))
    assert (refusal.status_code, "number of tokens to keep" in refusal.text) == (400, True)
    assert answers == alone(nodes.llm, body["prompt"][-100:])
    assert (gained["computed"], gained["pulled"]) == (1, 99)


def test_a_prompt_that_is_scored_is_computed_by_decode(nodes):
    body = GREEDY | {"prompt": prompt_of(40), "echo": True, "logprobs": 1}
    with counting(nodes.decode) as gained:
        routed = post(nodes.front, body).json()["choices"][0]["logprobs"]["token_logprobs"]
    assert routed == pytest.approx(post(nodes.decode, body).json()["choices"][0]["logprobs"]["token_logprobs"])
    assert (gained["computed"], gained["failed"]) == (40, 0)

    leased = prefilled(nodes.prefill, GREEDY | {"prompt": prompt_of(40)}) | {"echo": True, "logprobs": 1}
    assert len(post(nodes.decode, leased).json()["choices"][0]["logprobs"]["token_logprobs"]) == 40 + 12


@pytest.mark.parametrize("fields", [{"logprobs": 1}, {"logprobs": 1, "echo": True}])
def test_log_probabilities_come_once_through_the_router(nodes, fields):
    body = GREEDY | {"prompt": prompt_of(40), "prompt_logprobs": 1} | fields
    routed, direct = (post(server, body).json()["choices"][0] for server in (nodes.front, nodes.decode))
    assert routed["logprobs"]["token_logprobs"] == pytest.approx(direct["logprobs"]["token_logprobs"])
    assert routed["logprobs"]["text_offset"] == direct["logprobs"]["text_offset"]
    assert len(routed["prompt_logprobs"]) == 40


@pytest.mark.parametrize("route", ["/v1/completions", "/v1/chat/completions", "/v1/messages", "/v1/responses"])
def test_a_salt_keeps_both_nodes_caches_apart(nodes, route):
    def cached(salt):
        prompt = {"/v1/completions": {"prompt": [5] * 70}, "/v1/responses": {"input": CHAT}}.get(
            route, {"messages": CHAT}
        )
        body = {"model": "m", "max_tokens": 2, "cache_salt": route + salt} | prompt
        usage = post(nodes.front, body, route).raise_for_status().json()["usage"]
        details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details")
        return details["cached_tokens"] if details else usage["cache_read_input_tokens"]

    with counting(nodes.prefill) as at_prefill, counting(nodes.decode) as at_decode:
        assert (cached("ours"), cached("theirs")) == (0, 0)
    assert (at_prefill["prefix_cache_hits_total"], at_decode["prefix_cache_hits_total"]) == (0, 0)
    assert at_decode["computed"] == 2
    assert cached("ours") > 0


def test_a_response_carries_its_lease_to_decode(nodes):
    body = {"input": "Is it null, or true? " * 5, "max_output_tokens": 2}
    lease = post(nodes.prefill, body | FOR_PREFILL, "/v1/responses").json()["kv_transfer_params"]
    with counting(nodes.decode) as gained:
        post(nodes.decode, body | {"kv_transfer_params": lease}, "/v1/responses").raise_for_status()
    assert (gained["computed"], gained["failed"]) == (1, 0)


def test_a_lease_from_before_a_restart_means_that_the_prompt_is_computed_again(nodes):
    """The listed node answers as one that started after the lease was given, under an id that decode never saw."""
    body = prefilled(nodes.prefill, GREEDY | {"prompt": prompt_of(50)})
    (lease,) = body["kv_transfer_params"]["leases"]
    HTTP.delete(f"{nodes.prefill.url}/kv_transfer/leases/{lease}")
    body["kv_transfer_params"]["remote_engine_id"] = "before"
    restarted = {"engine_id": "after", "started_at": time.time()}
    nodes.listed.node = HTTP.get(f"{nodes.prefill.url}/kv_transfer").json() | restarted
    with counting(nodes.decode) as gained:
        assert tokens(post(nodes.decode, body)) == alone(nodes.llm, body["prompt"])
    assert (gained["computed"], gained["failed"]) == (50, 1)

    nodes.listed.node["started_at"] -= 3600
    assert "--prefill-peers" in post(nodes.decode, body).json()["error"]["message"]


@pytest.mark.parametrize("fault", [{"best_of": 5}, {"max_tokens": 0}, {"model": "other"}, {"seed": "a"}])
def test_a_lease_ends_at_once_if_decode_refuses_the_requests_fields(nodes, fault):
    with counting(nodes.prefill) as gained:
        body = prefilled(nodes.prefill, GREEDY | {"prompt": prompt_of(50)})
        assert post(nodes.decode, body | fault).is_client_error
    assert gained["nixl_num_kv_expired_reqs_total"] == 0


def test_a_lease_outlasts_the_other_prompts_of_its_request(nodes):
    """The second prompt waits for pages that an unclaimed lease holds, which is renewed for longer than one lasts."""
    with counting(nodes.decode) as gained, ThreadPoolExecutor(1) as pool:
        blocker = prefilled(nodes.prefill, GREEDY | {"prompt": prompt_of(700)})["kv_transfer_params"]["leases"]
        waiting = pool.submit(post, nodes.front, GREEDY | {"prompt": [prompt_of(20), prompt_of(700)]})
        for _ in range(2 * LEASE + 2):
            assert HTTP.put(f"{nodes.prefill.url}/kv_transfer/leases", json={"leases": blocker}).json()["prefixes"]
            time.sleep(0.5)
        assert not waiting.done()
        HTTP.delete(f"{nodes.prefill.url}/kv_transfer/leases/{blocker[0]}")
        assert len(tokens(waiting.result())) == 2
    assert (gained["computed"], gained["failed"]) == (2, 0)


def test_a_lease_gives_way_if_its_own_reply_waits_for_its_pages(nodes):
    """The first prompt's lease holds pages that an older request needs, and the second prompt queues behind that."""
    growing = ENDLESS | {"prompt": prompt_of(260), "max_tokens": 270}
    with counting(nodes.prefill) as gained, nodes.prefill.client.completions.create(**growing) as older:
        next(older)
        prompts = [prompt_of(500), prompt_of(450)]
        assert tokens(post(nodes.front, GREEDY | {"prompt": prompts})) == alone(nodes.llm, *prompts)
        assert list(older)[-1].choices[0].finish_reason == "length"
    assert gained["nixl_num_kv_expired_reqs_total"] == 1


def test_a_prompt_that_fills_the_pool_is_answered_twice(nodes):
    with counting(nodes.prefill) as gained:
        assert len(tokens(post(nodes.front, GREEDY | {"prompt": prompt_of(1020), "n": 2, "max_tokens": 1}))) == 2
    assert gained["nixl_num_kv_expired_reqs_total"] == 0


def test_a_lease_runs_out_if_the_client_leaves_between_the_phases_but_not_while_decode_queues(nodes):
    left, queued = (GREEDY | {"prompt": prompt_of(50)} for _ in range(2))
    with counting(nodes.decode) as gained, ThreadPoolExecutor(1) as pool:
        with nodes.decode.client.completions.create(**ENDLESS) as busy:
            next(busy)
            waiting = pool.submit(post, nodes.front, queued)
            eventually(lambda: metrics(nodes.decode.url)["num_requests_waiting"])
            expired = metrics(nodes.prefill.url)["nixl_num_kv_expired_reqs_total"]
            late = prefilled(nodes.prefill, left)
            eventually(lambda: metrics(nodes.prefill.url)["nixl_num_kv_expired_reqs_total"] > expired)
        assert tokens(waiting.result()) + tokens(post(nodes.decode, late)) == alone(
            nodes.llm, queued["prompt"], left["prompt"]
        )
    assert (gained["pulled"], gained["failed"]) == (49, 1)


def test_a_lease_ends_at_once_if_decode_refuses_the_request_or_its_client_leaves_the_queue(nodes):
    with counting(nodes.prefill) as gained, nodes.decode.client.completions.create(**ENDLESS) as busy:
        next(busy)
        with nodes.front.client.completions.create(**ENDLESS | {"prompt": prompt_of(50)}):
            assert metrics(nodes.prefill.url)["kv_cache_usage_perc"] > 0
        assert "max_tokens" in post(nodes.front, GREEDY | {"prompt": prompt_of(50), "max_tokens": -1}).text
        idle_metrics(nodes.prefill.url)
    assert gained["nixl_num_kv_expired_reqs_total"] == 0


def test_another_prompts_pages_are_not_taken(nodes):
    body = prefilled(nodes.prefill, GREEDY | {"prompt": prompt_of(50)}) | {"prompt": prompt_of(50)}
    with counting(nodes.decode) as gained:
        assert tokens(post(nodes.decode, body)) == alone(nodes.llm, body["prompt"])
    assert (gained["pulled"], gained["failed"]) == (0, 1)


def test_peers_and_requests_that_do_not_belong_are_refused_by_name(nodes):
    def refusal(server, **params):
        response = post(server, GREEDY | {"prompt": [1, 2], "kv_transfer_params": params})
        assert response.status_code == 400
        return response.json()["error"]["message"]

    handed = {"do_remote_prefill": True, "leases": ["0" * 64]}
    alike = HTTP.get(f"{nodes.prefill.url}/kv_transfer").json()
    nodes.listed.node = alike | {"engine_id": "a", "fingerprint": "0", "model": "org/tuned"}
    assert f"{nodes.listed.url} has another model: it runs org/tuned" in refusal(
        nodes.decode, **handed, remote_engine_id="a"
    )
    nodes.listed.node = alike | {"engine_id": "b", "cache_dtype": "float8_e4m3fn"}
    assert "float8_e4m3fn, and this node's float32" in refusal(nodes.decode, **handed, remote_engine_id="b")
    nodes.listed.node = alike | {"engine_id": "d", "layout": "0"}
    assert "the same --max-model-len" in refusal(nodes.decode, **handed, remote_engine_id="d")
    with impostor() as unlisted:
        unlisted.node = alike | {"engine_id": "c"}
        address = {"remote_host": "127.0.0.1", "remote_port": unlisted.server_port, "remote_engine_id": "c"}
        assert "--prefill-peers" in refusal(nodes.decode, **handed, **address)
    assert unlisted.asked == []
    assert "--role prefill" in refusal(nodes.decode, do_remote_decode=True)
    assert "--role decode" in refusal(nodes.prefill, **handed)
    assert "what a Snug prefill node gave" in refusal(nodes.decode, do_remote_prefill=True, remote_block_ids=[1])
    assert "leases" in refusal(nodes.decode, do_remote_prefill=True, leases=["../../metrics"])
    assert "stream" in post(nodes.prefill, GREEDY | FOR_PREFILL | {"prompt": [1], "stream": True}).text


def test_every_socket_listens_on_loopback(nodes):
    for node in (nodes.prefill, nodes.decode):
        workers = psutil.Process(node.process.pid).children(recursive=True)
        hosts = {each.laddr.ip for worker in workers for each in worker.net_connections() if each.status == "LISTEN"}
        assert hosts == {"127.0.0.1"}


def test_latents_in_fp8_go_to_two_ranks_and_are_recomputed_when_prefill_dies_mid_transfer(tmp_path, monkeypatch):
    monkeypatch.setenv("UCX_TLS", "tcp")  # Through shared memory, a process can be read while it is stopped.
    folder = save_random(SMALL["deepseek_v3"], tmp_path)
    llm = LLM(folder, device="cpu", dtype="float32", kv_cache_dtype="fp8", skip_tokenizer_init=True)
    flags = (*FLAGS, "--kv-cache-dtype", "fp8", "--skip-tokenizer-init")
    whole, cut, orphan, bystander = prompts = [prompt_of(length) for length in (300, 200, 100, 10)]
    expected = [[answer] for answer in alone(llm, *prompts)]
    with two_nodes(folder, *flags, decode=("--tp", "2")) as (prefill, decode), ThreadPoolExecutor(1) as pool:
        with router(prefill, decode) as front, counting(decode) as gained:
            assert tokens(post(front, GREEDY | {"prompt": whole})) == expected[0]
        assert gained["computed"] == 1

        with counting(decode) as gained:
            cut, orphan = (prefilled(prefill, GREEDY | {"prompt": prompt}) for prompt in (cut, orphan))
            (engine,) = psutil.Process(prefill.process.pid).children()
            engine.suspend()
            try:
                pulling = pool.submit(post, decode, cut)
                eventually(lambda: metrics(decode.url)["num_requests_running"])
                assert tokens(post(decode, GREEDY | {"prompt": bystander})) == expected[3]
                assert not pulling.done()
            finally:
                prefill.process.kill()
                engine.kill()
            assert tokens(pulling.result()) == expected[1]
            assert tokens(post(decode, orphan)) == expected[2]
        assert (gained["pulled"], gained["failed"]) == (0, 2)
        decode.process.terminate()
        assert "REMOTE_DISCONNECT" in decode.log.result()


def test_windows_go_from_two_ranks_to_one_and_a_prompt_that_gets_no_snapshot_is_computed_by_decode(tmp_path):
    folder = save_random(SMALL["qwen3_window"], tmp_path)
    flags = ("--served-model-name", "m", "--device", "cpu", "--dtype", "float32", "--skip-tokenizer-init")
    prompts = [prompt_of(150), prompt_of(150)]
    with two_nodes(folder, *flags, prefill=("--tp", "2", "--max-snapshots", "1")) as (prefill, decode):
        with counting(decode) as gained:
            reply = post(decode, prefilled(prefill, GREEDY | {"prompt": prompts, "logprobs": 0}))
        idle_metrics(prefill.url)
    assert gained["failed"] == 1
    assert gained["pulled"] == 144

    answers = tokens(reply)
    chosen = torch.tensor(answers).view(-1, 1)
    expected = reference_logits(folder, torch.float32, prompts, answers).log_softmax(-1).gather(1, chosen)
    scores = [score for choice in reply.json()["choices"] for score in choice["logprobs"]["token_logprobs"]]
    assert scores == pytest.approx(expected.flatten().tolist(), abs=1e-4)


def test_restrictions_hold_through_both_nodes(nodes):
    fields = {"prompt": prompt_of(50), "max_tokens": 9, "min_tokens": 6, "allowed_token_ids": [7, 8]}
    fields |= {"stop_token_ids": [7], "logit_bias": {7: 100}, "ignore_eos": False, "return_token_ids": True}
    with counting(nodes.decode) as gained:
        reply = post(nodes.decode, prefilled(nodes.prefill, GREEDY | fields))
    assert reply.json()["choices"][0]["token_ids"] == [8] * 6 + [7]
    assert gained["nixl_bytes_transferred_count"] == 1
