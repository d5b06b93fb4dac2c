"""Clients take turns at a real engine."""

from tests.support.server import HTTP, metrics, serving

FLAGS = ("--device", "cpu", "--skip-tokenizer-init", "--served-model-name", "m", "--max-num-seqs", "2")
FLAGS += ("--max-model-len", "60000", "--hf-overrides", '{"max_position_embeddings": 60000}')


def test_a_later_client_does_not_wait_for_a_request_with_many_long_answers(small_moe):
    endless = {"model": "m", "prompt": [1], "max_tokens": 50000, "extra_body": {"ignore_eos": True}, "stream": True}
    with serving(small_moe, *FLAGS, "--no-enable-prefix-caching") as server:
        with server.client.completions.create(**endless, n=128) as many:
            next(many)
            for _ in range(2):
                body = {"prompt": [2] * 40, "max_tokens": 4, "ignore_eos": True}
                usage = HTTP.post(f"{server.url}/v1/completions", json=body, timeout=30).json()["usage"]
                assert usage["completion_tokens"] == 4
                assert usage["prompt_tokens_details"]["cached_tokens"] == 0
            assert metrics(server.url)["request_success_total"] == 2
        assert 'enable_prefix_caching="False"' in HTTP.get(f"{server.url}/metrics").text
