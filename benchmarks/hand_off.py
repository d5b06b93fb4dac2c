"""Time decoding with all experts in RAM, against another installation of Snug.

    python benchmarks/hand_off.py Qwen3-30B-A3B Qwen3-30B-A3B-FP8 --layers 16 --other-python /path/to/python

Both are loaded at once, with random weights, and are timed in turns.
"""

import argparse
import random
import statistics
import sys
import tempfile

from engine import Engine, Setup, started
from ram import best_bandwidth
from shapes import MODELS, save_config, vocab_size

PROMPT = 16
STEPS = 48
ROUNDS = 7


def decode_rate(engine: Engine, vocabulary: range) -> float:
    with_decode, alone = (
        engine.timed([random.choices(vocabulary, k=PROMPT)], tokens, {})[0] for tokens in (1 + STEPS, 1)
    )
    return STEPS / (with_decode - alone)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+", choices=MODELS)
    parser.add_argument("--layers", type=int)
    parser.add_argument("--other-python", default=sys.executable, metavar="PATH")
    args = parser.parse_args()
    for model in args.models:
        vocabulary = range(vocab_size(model))
        with tempfile.TemporaryDirectory() as folder:
            save_config(model, folder, args.layers)
            setup = Setup(folder, [1], [PROMPT], False, 1024, {})
            with started("hosted_engine", setup) as ours, started("hosted_engine", setup, args.other_python) as other:
                print(ours.describe(), other.describe(), sep="\n")  # So both have started.
                rounds = [[decode_rate(engine, vocabulary) for engine in (ours, other)] for _ in range(ROUNDS)]
                ceiling = best_bandwidth(ours.probed_bandwidth()) / ours.token_bytes()
        our_rate, other_rate = map(statistics.median, zip(*rounds, strict=True))
        print(f"{model}: {our_rate:.1f} tokens/s over {other_rate:.1f} is {our_rate / other_rate:.3f}")
        print(f"  That is {our_rate / ceiling:.0%} of the {ceiling:.1f} that RAM allows.", flush=True)


if __name__ == "__main__":
    main()
