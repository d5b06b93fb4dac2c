"""Compare the speeds that `snug plan` expects on this machine with those that `snug bench` then measures.

    python benchmarks/predictions.py cpu
    python benchmarks/predictions.py gpu offloaded

Weights are random. None of these cases set the constants of the prediction.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from typing import Any, NamedTuple

from shapes import save_config


class Case(NamedTuple):
    model: str
    layers: int | None = None
    flags: str = ""


CASES = {
    "gpu": [
        Case("GLM-4.7-Flash"),
        Case("Qwen3.5-35B-A3B"),
        Case("gpt-oss-20b"),
        Case("gemma-4-26B-A4B"),
        Case("Qwen3-30B-A3B-NVFP4"),
        Case("GLM-4.7-FP8", 12),
    ],
    "offloaded": [
        Case("gpt-oss-20b", flags="--gpu-experts 0"),
        Case("Qwen3-30B-A3B-Q4_K", flags="--gpu-memory 12GiB"),
        Case("GLM-4.7-Flash", 16, "--gpu-experts 16"),
    ],
    "cpu": [
        Case("Qwen3-30B-A3B", 8, "--device cpu"),
        Case("Qwen3-30B-A3B-FP8", 12, "--device cpu"),
        Case("Qwen3-30B-A3B-Q4_K", 16, "--device cpu"),
        Case("gpt-oss-20b", 8, "--device cpu"),
        Case("Qwen3.5-35B-A3B", 4, "--device cpu"),
        Case("GLM-4.7-Flash", 6, "--device cpu"),
    ],
}


def snug(command: str, folder: str, flags: str) -> Any:
    line = [sys.executable, "-m", "snugllm", command, folder, "--json", "--load-format", "dummy", *flags.split()]
    return json.loads(subprocess.run([*line, "--skip-tokenizer-init"], stdout=subprocess.PIPE, check=True).stdout)


def errors_of(case: Case) -> dict[str, float]:
    """Print a case, and return each phase's error as a share of the measured speed."""
    with tempfile.TemporaryDirectory() as folder:
        save_config(case.model, folder, case.layers)
        expected = snug("plan", folder, case.flags)["speed"]
        report = snug("bench", folder, case.flags)
    measured = {phase: report[phase]["tokens"] / report[phase]["seconds"] for phase in expected}
    errors = {phase: expected[phase] / measured[phase] - 1 for phase in expected}
    cells = [f"{phase} {expected[phase]:,.1f} for {measured[phase]:,.1f} ({errors[phase]:+.0%})" for phase in errors]
    print(f"{case.model}, {case.layers or 'all'} layers {case.flags}: {', '.join(cells)}", flush=True)
    return errors


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kinds", nargs="+", choices=CASES)
    errors = [errors_of(case) for kind in parser.parse_args().kinds for case in CASES[kind]]
    for phase in ("decode", "prefill"):
        sizes = [abs(each[phase]) for each in errors]
        print(f"The error of {phase} has a median of {statistics.median(sizes):.0%}, and is at most {max(sizes):.0%}.")


if __name__ == "__main__":
    main()
