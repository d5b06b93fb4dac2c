"""Time the real granite as it edits files that its prompt holds, with prompt lookup and without.

    python benchmarks/file_edits.py
    python benchmarks/file_edits.py --device cpu --tokens 200

The files come from Python's own library. A last task has nothing to copy. Nothing is forced.
"""

import argparse
import inspect
import json
import shlex
import string
import textwrap
import time

from snugllm import LLM, SamplingParams

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"


def _edit(code: object, change: str) -> str:
    return f"```python\n{inspect.getsource(code)}```\n\n{change} Reply with the whole updated file, and nothing else."


TASKS = {
    "Rename a variable": _edit(textwrap.dedent, "Rename the variable `margin` to `common`."),
    "Add annotations": _edit(string.capwords, "Add type annotations to the function."),
    "Change a function": _edit(shlex.split, "Make the default of `comments` True."),
    "Rename a class": _edit(json.JSONDecodeError, "Rename the class to `ParseError`."),
    "Nothing to copy": "Write a short story about a lighthouse keeper.",
}


def decode_speeds(llm: LLM, tokens: int) -> dict[str, float]:
    """Return each task's tokens a second, from its first token to its last."""
    llm.chat([{"role": "user", "content": "Say hello."}], SamplingParams(temperature=0, max_tokens=16))
    speeds = {}
    for name, task in TASKS.items():
        before = llm.counters
        prompt = llm.chat_prompt([{"role": "user", "content": task}])
        stream = llm.stream(prompt, SamplingParams(temperature=0, max_tokens=tokens))
        next(stream)
        first = llm.counters.generated_tokens
        start = time.perf_counter()
        text = "".join(stream)
        seconds = time.perf_counter() - start
        after = llm.counters
        speeds[name] = (after.generated_tokens - first) / seconds
        drafts = f"{after.accepted_tokens - before.accepted_tokens} of {after.draft_tokens - before.draft_tokens}"
        print(f"  {name}: {speeds[name]:,.1f} tokens/s, {len(text)} characters, {drafts} drafts accepted", flush=True)
    return speeds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default=MODEL)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--tokens", type=int, default=512, help="the most of each answer")
    args = parser.parse_args()
    speeds = {}
    for method in ("none", "ngram"):
        limits = {"max_model_len": 4096, "max_num_seqs": 4, "kv_cache_tokens": 8192}
        with LLM(args.model, device=args.device, speculative_config={"method": method}, **limits) as llm:
            print(f"With the drafter {method}")
            speeds[method] = decode_speeds(llm, args.tokens)
    for name in TASKS:
        print(f"{name}: {speeds['ngram'][name] / speeds['none'][name]:.2f} x")


if __name__ == "__main__":
    main()
