"""This process records cases with one side's Snug. It uses only what the docs promise, so any commit can be a side.

Its arguments are that side's tree and the folder for recordings. It reads the cases from standard input.
"""

import io
import json
import random
import sys
import traceback
from contextlib import ExitStack, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any
from unittest import mock

import msgspec
from rich.progress import track

import snugllm
from snugllm import LLM, SamplingParams, SnugError, fit
from snugllm.cli.app import app
from tools.comparison.case import Case

_VOCABULARY = 200  # Every small checkpoint has at least this many tokens.
_LIKELIEST = 20  # The API lists no more.
_SHARED_PREFIX = 64


def record(case: Case) -> dict[str, Any]:
    """Return the case's recording, which may be that Snug refused it or crashed."""
    try:
        with redirect_stderr(io.StringIO()):
            if case.kind == "logits":
                return _record_logits(case)
            return _record_plan(case)
    except SnugError as error:
        return {"refused": str(error)}
    except Exception as error:
        traceback.print_exc()
        return {"crashed": f"{type(error).__name__}: {error}"}


def _record_plan(case: Case) -> dict[str, Any]:
    arguments = ["plan", case.model, "--json"]
    for name, value in case.options.items():
        arguments.append("--" + name.replace("_", "-"))
        if value is not True:
            arguments.append(str(value))

    printed = io.StringIO()
    with ExitStack() as stack:
        stack.enter_context(redirect_stdout(printed))
        if case.kind == "plans":
            always_fits = fit.Footprint(shared_memory=0, spills=0, refusal=None)
            stack.enter_context(mock.patch.object(fit, "measure", return_value=always_fits))
        app(arguments, standalone_mode=False)
    plan: dict[str, Any] = json.loads(printed.getvalue())
    return plan


def _record_logits(case: Case) -> dict[str, Any]:
    """Score fresh prompts, of which the longest goes in chunks, and then prompts that go on from its cached pages."""
    tokens = random.Random(0).choices(range(_VOCABULARY), k=200)
    fresh = [tokens[100:101], tokens[110:127], tokens[:75]]
    cached = [tokens[:_SHARED_PREFIX] + tail for tail in (tokens[130:131], tokens[140:170])]
    with LLM(case.model, **case.options) as llm:
        return {
            "answers": _score(llm, fresh),
            "answers from the prefix cache": _score(llm, cached),
            "prompts": _score(llm, fresh, prompt_logprobs=_LIKELIEST),
        }


def _score(llm: LLM, prompts: list[list[int]], prompt_logprobs: int | None = None) -> dict[str, Any]:
    params = SamplingParams(seed=0, max_tokens=6, ignore_eos=True, logprobs=_LIKELIEST, prompt_logprobs=prompt_logprobs)
    results = llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], params)
    rows = []
    for result in results:
        for row in (result.prompt_logprobs or []) + (result.outputs[0].logprobs or []):
            if row is not None:
                rows.append({token: score.logprob for token, score in row.items()})
    return {
        "tokens": [result.outputs[0].token_ids for result in results],
        "cached_tokens": [result.num_cached_tokens for result in results],
        "logprobs": rows,
    }


def main() -> None:
    tree = Path(sys.argv[1])
    recordings = Path(sys.argv[2])
    if not Path(snugllm.__file__).is_relative_to(tree):
        sys.exit(f"Python imported {snugllm.__file__}, and not the Snug in {tree}.")
    cases = msgspec.json.decode(sys.stdin.read(), type=list[Case])
    for case in track(cases, description="Recording", auto_refresh=False, disable=not sys.stdout.isatty()):
        recording = record(case)
        file = case.file_in(recordings)
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(recording))


if __name__ == "__main__":
    main()
