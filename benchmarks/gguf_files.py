"""GGUF files against the model that they were made from, and against llama.cpp on the same files.

    python benchmarks/gguf_files.py ORIGINAL FILE... --llama-cpp BUILD/bin [--calls-tool]

For each file, this compares its tokens with the original tokeniser's, and its perplexity with llama-perplexity's.
docs/accuracy.md has the method.
"""

import argparse
import json
import math
import random
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import openai
import tokenizers

from snugllm import LLM, SamplingParams
from snugllm.checkpoint.source import find_model
from snugllm.spec.options import Options
from snugllm.text.tokenizer import Tokenizer

CHUNK = 512
REFERENCE = [text for _, text in sorted(topics.items())]
ODD_PIECES = [
    *["a", "Hello", "WORLD", "it's", "I'LL", "camelCase", "snake_case", "...", "!?", "//", "${x}", "<", "|>"],
    *[" ", "  ", "    ", "\t", "\n", "\n\n", "\r\n", "\N{NO-BREAK SPACE}", "\N{ZERO WIDTH JOINER}"],
    *["1", "42", "1234567", "3.14", "½", "٣", "é", "e\N{COMBINING ACUTE ACCENT}", "漢字", "かな", "한글", "Ёж", "🦙"],
]
WEATHER = {
    "name": "get_weather",
    "description": "Get the current weather in a city.",
    "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
}


def compare_tokens(original: str, file: str) -> str:
    """Tokenise prose, code, and random runs of awkward pieces and special tokens. The reference is tokenizer.json."""
    theirs = tokenizers.Tokenizer.from_file(str(find_model(original).file("tokenizer.json")))
    ours = Tokenizer(find_model(file), Options())
    pieces = [*ODD_PIECES * 3, *(token.content for token in theirs.get_added_tokens_decoder().values())]
    draw = random.Random(0)
    mixtures = ["".join(draw.choices(pieces, k=30)) for _ in range(2000)]
    texts = [*REFERENCE, Path(argparse.__file__).read_text(encoding="utf-8"), *mixtures]
    equal = 0
    total = 0
    for text in texts:
        tokens = theirs.encode(text).ids
        equal += ours.encode(text) == tokens and ours.decode(tokens) == theirs.decode(tokens, skip_special_tokens=False)
        total += len(tokens)
    return f"{equal} of {len(texts)} texts equal, with {total} tokens"


def compare_perplexity(file: str, tools: Path, chunks: int, threads: int) -> str:
    """Both score llama.cpp's tokens of the text, so that any difference is the model's."""
    with tempfile.NamedTemporaryFile("w", encoding="utf-8") as text:
        text.write("\n".join(REFERENCE)[: 10 * CHUNK * max(chunks, 2)].strip())
        text.flush()
        given = ["--model", file, "--file", text.name, "--no-escape"]
        tokens = json.loads(_run(tools / "llama-tokenize", *given, "--ids").stdout.splitlines()[-1])
        sizes = ["--ctx-size", CHUNK, "--batch-size", CHUNK, "--chunks", chunks, "--threads", threads]
        done = _run(tools / "llama-perplexity", *given, *sizes)
    theirs = float(re.findall(r"Final estimate: PPL = ([\d.]+)", done.stdout + done.stderr)[0])
    ours = _perplexity(file, [tokens[index * CHUNK : (index + 1) * CHUNK] for index in range(chunks)], threads)
    return f"Snug {ours:.4f}, llama.cpp {theirs:.4f}, {ours / theirs - 1:+.2%}"


def call_tool(file: str, threads: int) -> str:
    """Ask a server a question that needs a tool, give it the tool's result, and return the call and the answer."""
    flags = ["--port", "0", "--device", "cpu", "--max-model-len", "2048", "--cpu-threads", str(threads)]
    with subprocess.Popen([sys.executable, "-m", "snugllm", "serve", file, *flags], stderr=subprocess.PIPE) as server:
        try:
            url = next(found[1] for line in server.stderr if (found := re.search(r"at (http\S+/v1)", line.decode())))
            create = openai.OpenAI(base_url=url, api_key="none").chat.completions.create
            request = {"model": file, "tools": [{"type": "function", "function": WEATHER}], "temperature": 0}
            messages = [{"role": "user", "content": "What is the weather in Oslo right now?"}]
            first = create(messages=messages, max_tokens=100, **request).choices[0].message
            if not first.tool_calls:
                return f"no call, but {first.content!r}"
            call = first.tool_calls[0]
            result = {"role": "tool", "tool_call_id": call.id, "content": '{"temperature_celsius": 17}'}
            second = create(messages=[*messages, first, result], max_tokens=100, **request).choices[0].message
            return f"{call.function.name}({call.function.arguments}), then {second.content!r}"
        finally:
            server.terminate()


def _perplexity(file: str, chunks: list[list[int]], threads: int) -> float:
    """Score as llama-perplexity does: a chunk opens with any BOS token, and only its second half counts."""
    opening = Tokenizer(find_model(file), Options()).encode("")
    prompts = [{"prompt_token_ids": opening + chunk[len(opening) :]} for chunk in chunks]
    limits = {"max_num_seqs": 1, "max_num_batched_tokens": CHUNK, "max_model_len": 2 * CHUNK}
    with LLM(file, device="cpu", cpu_threads=threads, **limits) as llm:
        results = llm.generate(prompts, SamplingParams(max_tokens=1, prompt_logprobs=0))
    logprobs = [
        result.prompt_logprobs[position][result.prompt_token_ids[position]].logprob
        for result in results
        for position in range(CHUNK // 2 + 1, CHUNK)
    ]
    return math.exp(-statistics.fmean(logprobs))


def _run(*command: object) -> subprocess.CompletedProcess[str]:
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace", check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("original")
    parser.add_argument("files", nargs="+")
    parser.add_argument("--llama-cpp", type=Path, help="the folder of llama-tokenize and llama-perplexity")
    parser.add_argument("--chunks", type=int, default=16)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--calls-tool", action="store_true")
    args = parser.parse_args()
    for file in args.files:
        print(f"{file}\n  tokens: {compare_tokens(args.original, file)}", flush=True)
        if args.llama_cpp:
            print(f"  perplexity: {compare_perplexity(file, args.llama_cpp, args.chunks, args.threads)}", flush=True)
        if args.calls_tool:
            print(f"  tool: {call_tool(file, args.threads)}", flush=True)


if __name__ == "__main__":
    main()
