"""`snug generate` and `snug chat` talk to a model in the terminal."""

import logging
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress

from snugllm.llm import LLM
from snugllm.spec.errors import BadInputError, as_bad_input
from snugllm.spec.options import Options
from snugllm.spec.sampling import SamplingParams
from snugllm.text.conversation import Chat
from snugllm.text.frontend import Frontend
from snugllm.text.items import AnswerItem, ConversationItem, ModelTurn, PromptItem, ReasoningItem
from snugllm.text.pieces import Answer, Piece

logger = logging.getLogger(__name__)


class _ChattingLLM(LLM):
    """This LLM refuses a chat that the model's template cannot hold, before the weights load for nothing."""

    def __init__(self, model: str, options: Options, *, needs_template: bool) -> None:
        """Unless it `needs_template`, a model may have none at all."""
        self._needs_template = needs_template
        super().__init__(model, **vars(options))

    def _check_frontend(self, frontend: Frontend) -> None:
        assert frontend.dialect
        renderer = frontend.dialect.renderer
        if self._needs_template or renderer.exists:
            renderer.require_usable()

    def stream_pieces(self, items: list[ConversationItem], params: SamplingParams) -> Iterator[Piece]:
        """Yield an answer's reasoning and content as they come, without the markers that part them."""
        (generation,) = self._frontend.start(self._frontend.encode_chat(Chat(items)), params)
        shown = 0
        for _ in self._drive([generation]):
            pieces = generation.pieces[shown:]
            shown += len(pieces)
            yield from pieces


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
            _show_text(llm.stream(prompt, params))
    else:
        with _ChattingLLM(model, options, needs_template=bool(system)) as llm:
            if llm.has_chat_template:
                items = [*_opening(system), PromptItem("user", [prompt])]
                _show_answer(llm.stream_pieces(items, params), shown=[])
            else:
                _show_text(llm.stream(prompt, params))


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
        items = _opening(system)
        while True:
            line = _read_line("> " if interactive else "")
            if line in ("/exit", "/quit"):
                return
            if line == "/clear":
                items = _opening(system)
            elif line:
                items = _take_turn(llm, [*items, PromptItem("user", [line])], params)


def _take_turn(llm: _ChattingLLM, items: list[ConversationItem], params: SamplingParams) -> list[ConversationItem]:
    """Return the conversation with its answer, or without its last message if that was refused."""
    pieces: list[Piece] = []
    try:
        _show_answer(llm.stream_pieces(items, params), shown=pieces)
    except KeyboardInterrupt:
        print()
    except BadInputError as error:
        logger.error("%s /clear starts afresh.", error)
        return items[:-1]
    answer = Answer.of(pieces)
    return [*items, ModelTurn([ReasoningItem(answer.reasoning), AnswerItem(answer.content)])]


def _opening(system: str | None) -> list[ConversationItem]:
    return [PromptItem("system", [system])] if system else []


def _read_line(prompt: str) -> str:
    try:
        return input(prompt).strip()
    except (EOFError, KeyboardInterrupt):
        if prompt:
            print()
        return "/exit"


def _show_text(stream: Iterable[str]) -> None:
    for text in stream:
        print(text, end="", flush=True)
    print()


def _show_answer(stream: Iterable[Piece], shown: list[Piece]) -> None:
    """Print the reasoning to standard error and the rest to standard output. `shown` has both even after Ctrl-C."""
    is_reasoning = False
    for piece in stream:
        shown.append(piece)
        if is_reasoning and piece.kind != "reasoning":
            print("\n", file=sys.stderr, flush=True)
        is_reasoning = piece.kind == "reasoning"
        print(piece.text, end="", file=sys.stderr if is_reasoning else sys.stdout, flush=True)
    print()
