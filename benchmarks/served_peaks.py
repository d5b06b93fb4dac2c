"""The plan against the GPU and host memory of a real `snug serve`, from its start through its longest prompt.

    python benchmarks/served_peaks.py GLM-4.7-FP8 --layers 20 --gpu-memory 32760MiB --from-command '...'

Flags that it does not know go to Snug. It needs a GPU, nvidia-ml-py and openai. Weights are random.
"""

import json
import random
import subprocess

from openai import OpenAI
from peaks import Peaks
from served import SNUG, await_address, dummy_model, shape_parser, started

from snugllm.spec.sizes import MIB

NEW = 40


def measure(arguments: list[str]) -> None:
    plan = json.loads(subprocess.run([*SNUG, "plan", *arguments, "--json"], check=True, stdout=subprocess.PIPE).stdout)
    with started(arguments) as server:
        peaks = Peaks(server.pid)
        client = OpenAI(base_url=await_address(server), api_key="none", max_retries=0)
        name, threshold = client.models.list().data[0].id, plan["stream_threshold"] or 512
        for length in (1, threshold - 1, threshold, plan["max_model_len"] - NEW):
            prompt, more = random.choices(range(1000), k=length), {"ignore_eos": True}
            usage = client.completions.create(model=name, prompt=prompt, max_tokens=NEW, extra_body=more).usage
            print(f"{name} answered {usage.prompt_tokens} tokens with {usage.completion_tokens}", flush=True)
    for memory, peak in (("device", peaks.gpu), ("host", peaks.host)):
        total = sum(plan["memory"][memory]["items"].values())
        print(f"{memory}: peak {peak // MIB} of {total // MIB} MiB planned ({peak / total:.1%})")


def main() -> None:
    args, flags = shape_parser(__doc__).parse_known_args()
    with dummy_model(args) as model:
        measure([*model, *flags])


if __name__ == "__main__":
    main()
