"""Time decoding with a drafter of EAGLE-3's shape whose drafts are all rejected, against plain decoding.

    python benchmarks/rejected_drafts.py

The two differ by less than a GPU's speed drifts. So both are loaded at once, which needs 130 GiB, and take turns.
"""

import argparse
import statistics
import tempfile

from drafts import DRAFTS, rates_for, speed, with_drafter
from engine import Setup, started
from generations import Trial
from shapes import MODELS, save_config, vocab_size

OPTIONS = {"max_num_seqs": 64, "kv_cache_tokens": 32768, "max_num_batched_tokens": 8192, "host_cache": "4GiB"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", choices=MODELS, default="Qwen3-30B-A3B")
    parser.add_argument("--layers", type=int)
    parser.add_argument("--rounds", type=int, default=2)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        save_config(args.model, folder, args.layers)
        setup = Setup(folder, [], [], False, 4608, OPTIONS)
        drafting = with_drafter(setup, "eagle3", args, num_speculative_tokens=DRAFTS)
        with started("snug_engine", setup) as plain, started("forced_engine", drafting) as forced:
            print(plain.describe(), forced.describe(), sep="\n", flush=True)  # So both have started.
            trials = [Trial(engine, vocab_size(args.model), repeats=1) for engine in (plain, forced)]
            for batch in (1, 16, 64):
                forced.force(rates_for(1), None)
                rounds = [[speed(trial, batch) for trial in trials] for _ in range(args.rounds)]
                without, rejected = map(statistics.median, zip(*rounds, strict=True))
                print(f"At {batch}: {rejected:,.1f} tokens/s over {without:,.1f} is {rejected / without:.3f}")


if __name__ == "__main__":
    main()
