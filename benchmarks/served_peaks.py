"""The plan against the GPU and host memory of a real `snug serve`, from its start through its longest prompt.

    python benchmarks/served_peaks.py GLM-4.7-FP8 --layers 20 --gpu-memory 32760MiB --from-command '...'

Flags that it does not know go to Snug. It needs a GPU, nvidia-ml-py and openai. Weights are random.
"""

import argparse
import json
import random
import re
import subprocess
import sys
import tempfile

from openai import OpenAI
from peaks import Peaks
from shapes import MODELS, save_config

from snugllm.spec.sizes import MIB

SNUG = [sys.executable, "-m", "snugllm"]
NEW = 40


def await_address(server: subprocess.Popen[str]) -> str:
    for line in server.stderr:
        print(line, end="", file=sys.stderr)
        if ready := re.search(r"Serving .* at (http://\S+)", line):
            return ready[1]
    raise SystemExit("The server ended before it was ready.")


def measure(arguments: list[str]) -> None:
    plan = json.loads(subprocess.run([*SNUG, "plan", *arguments, "--json"], check=True, stdout=subprocess.PIPE).stdout)
    command = [*SNUG, "serve", *arguments, "--host", "127.0.0.1", "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        peaks = Peaks(server.pid)
        try:
            client = OpenAI(base_url=await_address(server), api_key="none", max_retries=0)
            name, threshold = client.models.list().data[0].id, plan["stream_threshold"] or 512
            for length in (1, threshold - 1, threshold, plan["max_model_len"] - NEW):
                prompt, more = random.choices(range(1000), k=length), {"ignore_eos": True}
                usage = client.completions.create(model=name, prompt=prompt, max_tokens=NEW, extra_body=more).usage
                print(f"{name} answered {usage.prompt_tokens} tokens with {usage.completion_tokens}", flush=True)
        finally:
            server.terminate()
    for memory, peak in (("device", peaks.gpu), ("host", peaks.host)):
        total = sum(plan["memory"][memory]["items"].values())
        print(f"{memory}: peak {peak // MIB} of {total // MIB} MiB planned ({peak / total:.1%})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("--layers", type=int)
    args, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder:
        save_config(args.model, folder, args.layers)
        measure([folder, "--load-format", "dummy", "--skip-tokenizer-init", *flags])


if __name__ == "__main__":
    main()
