"""Perplexity of checkpoints on the same text, and each one's answer to a question.

    python benchmarks/perplexity.py MODEL...

The text is Python's language reference, as it ships in `pydoc_data`. docs/performance.md has the method.
"""

import argparse
import math
from pydoc_data.topics import topics
from typing import Any

import torch
from transformers import AutoTokenizer

from snugllm import LLM, SamplingParams
from snugllm.layers.batch import Batch
from snugllm.models.decoder import Decoder

WINDOW = 512
QUESTION = [{"role": "user", "content": "In one sentence, why is the sky blue?"}]


class Scorer:
    """Stands in for the decoder, and scores every token of the step against the one after it."""

    def __init__(self, decoder: Decoder) -> None:
        self.losses: list[torch.Tensor] = []
        self.logits = decoder.logits
        self._decoder = decoder

    def __call__(self, batch: Batch, tokens: torch.Tensor) -> torch.Tensor:
        hidden = self._decoder(batch, tokens)
        logits = hidden.new_empty(len(tokens), len(self._decoder.embedding), dtype=torch.float32)
        self.logits(batch.run, hidden, logits)
        self.losses.append(torch.nn.functional.cross_entropy(logits[:-1], tokens[1:].long(), reduction="none"))
        return hidden


def measure(model: str, windows: int, **options: Any) -> tuple[float, str]:
    text = "\n".join(dict.fromkeys(topics[name] for name in sorted(topics)))
    tokens = AutoTokenizer.from_pretrained(model).encode(text, verbose=False)
    starts = range(0, len(tokens) - WINDOW, len(tokens) // windows)[:windows]
    with LLM(model, max_num_seqs=1, max_num_batched_tokens=WINDOW, max_model_len=2 * WINDOW, **options) as llm:
        answer = llm.chat(QUESTION, SamplingParams(temperature=0, max_tokens=60))[0].outputs[0].text
        program: Any = llm.engine.runner.program
        program.decoder = scorer = Scorer(program.decoder)
        for start in starts:
            llm.generate({"prompt_token_ids": tokens[start : start + WINDOW]}, SamplingParams(max_tokens=1))
    return math.exp(torch.cat(scorer.losses).mean()), answer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--windows", type=int, default=8)
    parser.add_argument("--kv-cache-dtype", default="auto")
    args = parser.parse_args()
    for model in args.models:
        perplexity, answer = measure(model, args.windows, kv_cache_dtype=args.kv_cache_dtype)
        print(f"{perplexity:8.3f}  {model}\n          {answer}", flush=True)


if __name__ == "__main__":
    main()
