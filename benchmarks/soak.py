"""Mixed requests against a real `snug serve` on loopback. A third of the clients leave, and some send nonsense.

    python -m benchmarks.soak

The model is small and has random weights, so that requests are many. The exit status is 1 on any fault.
"""

import argparse
import signal
import sys
import tempfile
from collections import Counter
from pathlib import Path

import psutil

from snugllm.spec.sizes import MIB
from tests.support.server import idle_metrics, serving, unusual_lines
from tests.support.tokenisers import save_talker
from tests.support.traffic import FLAGS, SECRET, faults, send_traffic

ROUNDS = 10
FLAT = 4 * MIB  # what a process may grow by over the second half


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()

    endings: Counter[str] = Counter()
    sizes = []
    with (
        tempfile.TemporaryDirectory() as folder,
        serving(save_talker(Path(folder)), *FLAGS, "--device", args.device) as server,
    ):
        http = psutil.Process(server.process.pid)
        for seed in range(ROUNDS):
            endings += send_traffic(server.url, args.requests // ROUNDS, args.clients, seed)
            metrics = idle_metrics(server.url)  # This fails unless every page comes free.
            sizes.append([process.memory_info().rss for process in (http, *http.children())])
            print(f"{endings.total():6} requests: HTTP and engine hold", *(f"{s / MIB:.1f} MiB" for s in sizes[-1]))
        server.process.send_signal(signal.SIGTERM)
        status, log = server.process.wait(60), server.log.result()

    print(dict(sorted(endings.items())))
    print({name: metrics[name] for name in ("generation_tokens_total", "num_preemptions_total", "kv_cache_usage_perc")})
    problems = {
        "bad endings": faults(endings),
        "growth": [
            end - half for half, end in zip(sizes[ROUNDS // 2 - 1], sizes[-1], strict=True) if end - half > FLAT
        ],
        "log": [line for line in log.splitlines() if SECRET in line] + unusual_lines(log),
        "exit status": status,
    }
    sys.exit(str(problems) if any(problems.values()) else 0)


if __name__ == "__main__":
    main()
