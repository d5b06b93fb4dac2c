"""`snug generate` and `snug chat` talk to a model in the terminal."""

import logging
import re
import sys
from collections.abc import Iterable
from contextlib import suppress

from snugllm.llm import LLM
from snugllm.spec.errors import BadInputError, as_bad_input
from snugllm.spec.options import Options
from snugllm.spec.sampling import SamplingParams
from snugllm.text.frontend import Frontend

logger = logging.getLogger(__name__)


class _ChattingLLM(LLM):
    """This LLM refuses a chat that the model's template cannot hold, before the weights load for nothing."""

    def __init__(self, model: str, options: Options, *, needs_template: bool) -> None:
        """Unless it `needs_template`, a model may have none at all."""
        self._needs_template = needs_template
        super().__init__(model, **vars(options))

    def _check_frontend(self, frontend: Frontend) -> None:
        assert frontend.tokenizer
        template = frontend.tokenizer.template
        if self._needs_template or template.exists:
            template.require_usable()


def answer_once(
    model: str, options: Options, params: SamplingParams, *, prompt: str, system: str | None, raw: bool
) -> None:
    if not prompt:
        raise BadInputError("--prompt is empty.")
    if system and (raw or options.skip_tokenizer_init):
        raise BadInputError("--system needs the chat template, which --raw and --skip-tokenizer-init turn off.")
    if options.skip_tokenizer_init:
        _continue_tokens(model, options, params, prompt=prompt)
    elif raw:
        with LLM(model, **vars(options)) as llm:
            _show(llm.stream(prompt, params), shown=[])
    else:
        with _ChattingLLM(model, options, needs_template=bool(system)) as llm:
            messages = [*_opening(system), {"role": "user", "content": prompt}]
            asked = llm.chat_prompt(messages) if llm.has_chat_template else prompt
            _show(llm.stream(asked, params), shown=[])


def _continue_tokens(model: str, options: Options, params: SamplingParams, *, prompt: str) -> None:
    with as_bad_input("With --skip-tokenizer-init, --prompt takes token ids, as in '1 2 3'", ValueError):
        tokens = [int(word) for word in re.split(r"[\s,]+", prompt.strip("[] \n"))]
    with LLM(model, **vars(options)) as llm:
        (result,) = llm.generate({"prompt_token_ids": tokens}, params)
        print(*result.outputs[0].token_ids)


def converse(model: str, options: Options, params: SamplingParams, *, system: str | None) -> None:
    if options.skip_tokenizer_init:
        raise BadInputError("snug chat needs the tokeniser. Leave out --skip-tokenizer-init.")
    interactive = sys.stdin.isatty()
    if interactive:
        with suppress(ImportError):
            import readline  # noqa: F401  (It gives `input` line editing and history.)
    with _ChattingLLM(model, options, needs_template=True) as llm:
        if interactive:
            logger.info("Ctrl-C stops an answer, /clear starts afresh, and /exit or Ctrl-D leaves.")
        messages = _opening(system)
        while True:
            line = _read_line("> " if interactive else "")
            if line in ("/exit", "/quit"):
                return
            if line == "/clear":
                messages = _opening(system)
            elif line:
                messages = _take_turn(llm, [*messages, {"role": "user", "content": line}], params)


def _take_turn(llm: LLM, messages: list[dict[str, str]], params: SamplingParams) -> list[dict[str, str]]:
    """Return the conversation with its answer, or without its last message if that was refused."""
    pieces: list[str] = []
    try:
        _show(llm.stream(llm.chat_prompt(messages), params), shown=pieces)
    except KeyboardInterrupt:
        print()
    except BadInputError as error:
        logger.error("%s /clear starts afresh.", error)
        return messages[:-1]
    return [*messages, {"role": "assistant", "content": "".join(pieces)}]


def _opening(system: str | None) -> list[dict[str, str]]:
    return [{"role": "system", "content": system}] if system else []


def _read_line(prompt: str) -> str:
    try:
        return input(prompt).strip()
    except (EOFError, KeyboardInterrupt):
        if prompt:
            print()
        return "/exit"


def _show(stream: Iterable[str], shown: list[str]) -> None:
    """Print a stream, and add its pieces to `shown`, which so has them even after Ctrl-C."""
    for piece in stream:
        shown.append(piece)
        print(piece, end="", flush=True)
    print()
