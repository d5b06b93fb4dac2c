import re
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass

import httpx
import openai
from prometheus_client.parser import text_string_to_metric_families

SNUG = [sys.executable, "-m", "snugllm"]
HTTP = httpx.Client(timeout=120)  # Making one loads certificates, which takes longer than most requests.


@dataclass
class Server:
    process: subprocess.Popen
    url: str
    client: openai.OpenAI
    log: Future | None = None  # all that follows the ready message, once the server has ended


@contextmanager
def serving(model, *flags):
    """Run a real `snug serve` on a free loopback port."""
    command = [*SNUG, "serve", str(model), "--port", "0", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process, ThreadPoolExecutor(1) as reader:
        try:
            log = ""
            while not (ready := re.search(r"Serving .* at (http://\S+)/v1", log)):
                line = process.stderr.readline()
                assert line, f"The server ended before it was ready:\n{log}"
                log += line
            with openai.OpenAI(base_url=f"{ready[1]}/v1", api_key="none", max_retries=0, timeout=120) as client:
                yield Server(process, ready[1], client, reader.submit(process.stderr.read))
        finally:
            process.kill()


def unusual_lines(log):
    """Return the lines that are neither the server's status nor about one request."""
    usual = re.compile(r" running, | (GET|POST) \S+ \d{3} id=|was replaced by a note")
    return [line for line in log.splitlines() if not usual.search(line)]


def eventually(check):
    """Wait for what another thread or process is about to do. The bound only keeps a failure from hanging."""
    deadline = time.monotonic() + 60
    while time.monotonic() < deadline:
        result = check()
        if result:
            return result
        time.sleep(0.01)
    raise AssertionError("It never happened.")


def metrics(url):
    """Return the metrics that have vLLM's names, summed over their labels."""
    totals = Counter()
    for family in text_string_to_metric_families(HTTP.get(f"{url}/metrics").text):
        for sample in family.samples:
            if sample.name.startswith("vllm:"):
                assert sample.labels["model_name"]
                totals[sample.name.removeprefix("vllm:")] += sample.value
    return dict(totals)


def idle_metrics(url):
    """Return the metrics once the engine has no request and no page is held."""

    def read():
        totals = metrics(url)
        busy = totals["num_requests_running"] or totals["num_requests_waiting"] or totals["kv_cache_usage_perc"]
        return None if busy else totals

    return eventually(read)
