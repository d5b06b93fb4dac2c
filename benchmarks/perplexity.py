"""Perplexity of checkpoints on the same text, and each one's answer to a question.

    python benchmarks/perplexity.py MODEL...

The text is Python's language reference, as it ships in `pydoc_data`. docs/accuracy.md has the method.
"""

import argparse
import math
import statistics
from pydoc_data.topics import topics
from typing import Any

from transformers import AutoTokenizer

from snugllm import LLM, SamplingParams

WINDOW = 512
QUESTION = [{"role": "user", "content": "In one sentence, why is the sky blue?"}]


def measure(model: str, tokenizer: str, windows: int, **options: Any) -> tuple[float, str]:
    text = "\n".join(dict.fromkeys(topics[name] for name in sorted(topics)))
    tokens = AutoTokenizer.from_pretrained(tokenizer).encode(text, verbose=False)
    starts = range(0, len(tokens) - WINDOW, len(tokens) // windows)[:windows]
    with LLM(model, max_num_seqs=1, max_num_batched_tokens=WINDOW, max_model_len=2 * WINDOW, **options) as llm:
        answer = llm.chat(QUESTION, SamplingParams(temperature=0, max_tokens=60))[0].outputs[0].text
        prompts = [{"prompt_token_ids": tokens[start : start + WINDOW]} for start in starts]
        results = llm.generate(prompts, SamplingParams(max_tokens=1, prompt_logprobs=0))
    scored = (pair for result in results for pair in zip(result.prompt_token_ids, result.prompt_logprobs, strict=True))
    return math.exp(-statistics.fmean(scores[token].logprob for token, scores in scored if scores)), answer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--windows", type=int, default=8)
    parser.add_argument("--kv-cache-dtype", default="auto")
    parser.add_argument("--dtype", default="auto", help="float32 keeps the CPU's activations unquantised")
    parser.add_argument("--tokenizer", help="the original checkpoint, where a model is a GGUF file")
    args = parser.parse_args()
    for model in args.models:
        options = {"dtype": args.dtype, "kv_cache_dtype": args.kv_cache_dtype}
        perplexity, answer = measure(model, args.tokenizer or model, args.windows, **options)
        print(f"{perplexity:8.3f}  {model}\n          {answer}", flush=True)


if __name__ == "__main__":
    main()
