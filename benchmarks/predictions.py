"""Compare the speeds that `snug plan` expects on this machine with those that are then measured, as by `snug bench`.

    python benchmarks/predictions.py cpu
    python benchmarks/predictions.py gpu offloaded

Weights are random. None of these cases set the constants of the prediction.
"""

import argparse
import statistics
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from shapes import save_config

from snugllm import LLM
from snugllm.cli.bench.stopwatch import Stopwatch, generator
from snugllm.engine.startup.forecast import Forecast
from snugllm.engine.startup.sequence import Startup
from snugllm.planner.deployment import Deployment
from snugllm.spec.options import Options

ONE_USER = {"load_format": "dummy", "skip_tokenizer_init": True, "max_num_seqs": 1, "kv_cache_tokens": 8192}
CONTEXT = 16
STEPS = 48
ROUNDS = 3


class Case(NamedTuple):
    model: str
    layers: int | None = None
    options: Mapping[str, Any] = {}


_CPU = {"device": "cpu"}
CASES = {
    "gpu": [
        Case("Qwen3-30B-A3B-NVFP4"),
        Case("GLM-4.7-FP8", 12),
        Case("gpt-oss-120b", 18),
        Case("Qwen3.5-35B-A3B", options={"quantization": "fp8"}),
        Case("gemma-4-26B-A4B", options={"quantization": "fp8"}),
        Case("GLM-4.7-Flash", 24),
    ],
    "offloaded": [
        Case("gpt-oss-20b", options={"gpu_experts": 0}),
        Case("Qwen3-30B-A3B-Q4_K", options={"gpu_memory": "12GiB"}),
        Case("GLM-4.7-Flash", 16, {"gpu_experts": 16}),
        Case("gemma-4-26B-A4B", 18, {"gpu_memory": "16GiB"}),
        Case("Qwen3-30B-A3B-MXFP4", options={"gpu_memory": "10GiB"}),
        Case("Qwen3.5-35B-A3B", 16, {"gpu_memory": "12GiB"}),
    ],
    "cpu": [
        Case("Qwen3-30B-A3B-int4", 16, _CPU),
        Case("Qwen3-30B-A3B-NVFP4", 12, _CPU),
        Case("gemma-4-26B-A4B", 6, _CPU),
        Case("GLM-4.7-FP8", 4, _CPU),
        Case("gpt-oss-120b", 4, _CPU),
        Case("GLM-4.7-Flash", 12, _CPU | {"quantization": "fp8"}),
        Case("Qwen3.5-35B-A3B", 4, _CPU),
        Case("Qwen3-30B-A3B-MXFP4", 10, _CPU),
        Case("gpt-oss-20b", 8, _CPU),
    ],
}


def predict_and_measure(deployment: Deployment, stopwatch: Stopwatch) -> tuple[dict[str, float], dict[str, float]]:
    """Do both within seconds, since the RAM of a shared host varies in speed from one minute to the next."""
    speed = Forecast.of_memory("model", deployment).speed
    expected = {phase: rate.tokens for phase, rate in speed.of_role("both").items()}
    decode = 1 / stopwatch.step_seconds(1, CONTEXT, STEPS)
    return expected, {"decode": decode, "prefill": speed.prompt / stopwatch.seconds(1, speed.prompt)}


def errors_of(case: Case) -> dict[str, float]:
    """Print a case, and return each phase's error as a share of the measured speed."""
    options = {**ONE_USER, **case.options}
    with tempfile.TemporaryDirectory() as folder:
        save_config(case.model, folder, case.layers)
        deployment = Startup(folder, Options.parse(**options)).deployment
        unmeasured = replace(deployment, machine=replace(deployment.machine, speeds=None))
        with LLM(folder, **options) as llm:
            stopwatch = Stopwatch(generator(llm, temperature=1), llm.plan.model.vocab_size)
            stopwatch.generate(stopwatch.prompts(1, CONTEXT), 2)
            rounds = [predict_and_measure(unmeasured, stopwatch) for _ in range(ROUNDS)]
    expected, measured = (
        {phase: statistics.median(rates[phase] for rates in side) for phase in side[0]}
        for side in zip(*rounds, strict=True)
    )
    errors = {phase: expected[phase] / measured[phase] - 1 for phase in expected}
    cells = [f"{phase} {expected[phase]:,.1f} for {measured[phase]:,.1f} ({errors[phase]:+.0%})" for phase in errors]
    print(f"{case.model}, {case.layers or 'all'} layers, {case.options}: {', '.join(cells)}", flush=True)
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
