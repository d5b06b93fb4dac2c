"""`snug generate` and `snug chat`."""

import re
import sys
from collections.abc import Iterable
from contextlib import suppress

from snugllm.checkpoint.source import find_model
from snugllm.llm import LLM
from snugllm.spec.errors import BadInputError, as_bad_input
from snugllm.spec.options import Options
from snugllm.spec.sampling import SamplingParams
from snugllm.system.console import notice
from snugllm.text.tokenizer import Tokenizer


def answer_once(
    model: str, options: Options, params: SamplingParams, prompt: str, system: str | None, *, raw: bool
) -> None:
    if not prompt:
        raise BadInputError("--prompt is empty.")
    if system and (raw or options.skip_tokenizer_init):
        raise BadInputError("--system needs the chat template, which --raw and --skip-tokenizer-init turn off.")
    if options.skip_tokenizer_init:
        with as_bad_input("With --skip-tokenizer-init, --prompt takes token ids, as in '1 2 3'", ValueError):
            tokens = [int(word) for word in re.split(r"[\s,]+", prompt.strip("[] \n"))]
        with LLM(model, **vars(options)) as llm:
            print(*llm.generate({"prompt_token_ids": tokens}, params)[0].outputs[0].token_ids)
        return
    if not raw:
        _check_template(model, options, required=bool(system))
    with LLM(model, **vars(options)) as llm:
        as_chat = system or (llm.has_chat_template and not raw)
        messages = [*_opening(system), {"role": "user", "content": prompt}]
        _show(llm.stream(llm.chat_prompt(messages) if as_chat else prompt, params), [])


def converse(model: str, options: Options, params: SamplingParams, system: str | None) -> None:
    if options.skip_tokenizer_init:
        raise BadInputError("snug chat needs the tokeniser. Leave out --skip-tokenizer-init.")
    interactive = sys.stdin.isatty()
    if interactive:
        with suppress(ImportError):
            import readline  # noqa: F401  (It gives `input` line editing and history.)
    _check_template(model, options, required=True)
    with LLM(model, **vars(options)) as llm:
        if interactive:
            notice("Ctrl-C stops an answer, /clear starts afresh, and /exit or Ctrl-D leaves.")
        messages = _opening(system)
        while (line := _read_line("> " if interactive else "")) not in ("/exit", "/quit"):
            if line == "/clear":
                messages = _opening(system)
            elif line:
                messages = _take_turn(llm, [*messages, {"role": "user", "content": line}], params)


def _check_template(model: str, options: Options, *, required: bool) -> None:
    """Refuse a chat that the model's template cannot hold, before the weights load for nothing."""
    try:
        template = Tokenizer(find_model(model, options.revision), options).template
    except BadInputError:  # `LLM` reports that, unless it first finds a fault in the model itself.
        return
    if required or template.exists:
        template.require_usable()


def _take_turn(llm: LLM, messages: list[dict[str, str]], params: SamplingParams) -> list[dict[str, str]]:
    """The conversation with its answer, or without its last message if that was refused."""
    pieces: list[str] = []
    try:
        _show(llm.stream(llm.chat_prompt(messages), params), pieces)
    except KeyboardInterrupt:
        print()
    except BadInputError as error:
        notice(f"{error} /clear starts afresh.")
        return messages[:-1]
    return [*messages, {"role": "assistant", "content": "".join(pieces)}]


def _opening(system: str | None) -> list[dict[str, str]]:
    return [{"role": "system", "content": system}] if system else []


def _read_line(prompt: str) -> str:
    try:
        return input(prompt).strip()
    except (EOFError, KeyboardInterrupt):
        print(end="\n" if prompt else "")
        return "/exit"


def _show(stream: Iterable[str], shown: list[str]) -> None:
    for piece in stream:
        shown.append(piece)
        print(piece, end="", flush=True)
    print()
