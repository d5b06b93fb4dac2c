"""A short form of benchmarks/soak.py, and a check that finished requests leave nothing behind."""

import gc
import json
import random
import signal

import pytest

from snugllm.server.exchange import Exchange
from tests.support.server import eventually, idle_metrics, serving, unusual_lines
from tests.support.tokenisers import save_talker
from tests.support.traffic import FLAGS, SECRET, faults, random_request, send_traffic, spoilt


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_mixed_traffic_gets_no_5xx_and_leaves_every_page_free(tmp_path, device):
    with serving(save_talker(tmp_path), *FLAGS, "--device", device) as server:
        endings = send_traffic(server.url, requests=100, clients=32, seed=0)
        assert faults(endings) == {}
        assert min(endings["good 200"], endings["malformed 400"], endings["left reading"]) > 3
        assert idle_metrics(server.url)["request_success_total"] > 50
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(60) == 0
        log = server.log.result()
    assert SECRET not in log
    assert unusual_lines(log) == []


def test_a_wrong_value_anywhere_gets_no_5xx_and_no_request_is_kept(scripted):
    rng = random.Random(0)
    for _ in range(400):
        route, fields = random_request(rng)
        fields = {name: value for name, value in fields.items() if "logprobs" not in name}  # The script has none.
        body = json.dumps(spoilt(fields, rng))
        assert scripted.http.post(route, content=body).status_code in (200, 400, 404), body

    def kept():
        gc.collect()
        return [each for each in gc.get_objects() if type(each) is Exchange]

    eventually(lambda: not kept())
