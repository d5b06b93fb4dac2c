"""Seconds from the command `snug serve` to its first token, with empty caches and then with what that run left.

    python benchmarks/start_up.py Qwen3-30B-A3B

Flags that it does not know go to Snug. Weights are random, so no disk is timed.
"""

import os
import tempfile
import time

import httpx
from served import await_address, dummy_model, shape_parser, started

CACHES = ("TRITON_CACHE_DIR", "CUDA_CACHE_PATH", "SNUG_CACHE_DIR")


def main() -> None:
    args, flags = shape_parser(__doc__).parse_known_args()
    request = {"model": args.model, "prompt": list(range(128)), "max_tokens": 1}
    with dummy_model(args) as model, tempfile.TemporaryDirectory() as folder, httpx.Client(timeout=600) as client:
        environment = os.environ | {name: f"{folder}/{name}" for name in CACHES}
        for caches in ("Empty", "Warm"):
            start = time.perf_counter()
            with started([*model, *flags], environment) as server:
                url, ready = await_address(server), time.perf_counter() - start
                client.post(f"{url}/completions", json=request).raise_for_status()
                print(f"{caches} caches: ready in {ready:.1f} s, first token at {time.perf_counter() - start:.1f} s")


if __name__ == "__main__":
    main()
