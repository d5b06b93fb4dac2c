"""This module writes a chat as the encoding_dsv32.py that comes with DeepSeek-V3.2 does. Its fixed texts are those."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby, takewhile
from typing import Any, TypeAlias

from snugllm.spec.errors import as_bad_input
from snugllm.text import variables
from snugllm.text.conversation import Chat
from snugllm.text.dialects.markup import THINK_TAGS
from snugllm.text.dialects.renderer import RenderedChat
from snugllm.text.dialects.syntaxes import DSML
from snugllm.text.items import ConversationItem, ModelTurn, PromptItem, ResultItem
from snugllm.text.renderers.history import as_users, require_continuable, role_of
from snugllm.text.tokenizer import Tokenizer
from snugllm.text.tools import to_json

_BEGIN = "<｜begin▁of▁sentence｜>"
_END = "<｜end▁of▁sentence｜>"
_USER = "<｜User｜>"
_ASSISTANT = "<｜Assistant｜>"

_TOOLS = """## Tools

You have access to a set of tools you can use to answer the user's question.
You can invoke functions by writing a "<｜DSML｜function_calls>" block like the following as part of your reply to the \
user:
<｜DSML｜function_calls>
<｜DSML｜invoke name="$FUNCTION_NAME">
<｜DSML｜parameter name="$PARAMETER_NAME" string="true|false">$PARAMETER_VALUE</｜DSML｜parameter>
...
</｜DSML｜invoke>
<｜DSML｜invoke name="$FUNCTION_NAME2">
...
</｜DSML｜invoke>
</｜DSML｜function_calls>

String and scalar parameters should be specified as is without any escaping or quotes, while lists and objects should \
use JSON format. The "string" attribute should be set to "true" for string type parameters and "false" for other types \
(numbers, booleans, arrays, objects).

If the thinking_mode is enabled, then after function results you should strongly consider outputting a thinking block. \
Here is an example:

<｜DSML｜function_calls>
...
</｜DSML｜function_calls>

<function_results>
...
</function_results>

<think>...thinking about results</think>

Here are the functions available in JSONSchema format:
<functions>
{}
</functions>
"""

_Step: TypeAlias = PromptItem | ModelTurn | list[ResultItem]
"""A step is a user's message, a turn of the model's, or all the results of that turn's calls."""


class DeepSeekV32Renderer:
    """The model thinks only if it is told to, and is then shown its reasoning since the user's last message."""

    exists = True

    def __init__(self, tokenizer: Tokenizer, defaults: Mapping[str, Any]) -> None:
        self._tokenizer = tokenizer
        self._defaults = defaults
        self._escape = tokenizer.escape

    def require_usable(self) -> None:
        """Do nothing, since the format is Snug's own code."""

    def render(self, chat: Chat, *, most: int | None) -> RenderedChat:
        require_continuable(chat)
        given = variables.with_defaults(chat.variables, self._defaults, thinking=chat.thinking)
        with as_bad_input("The messages or tools are not JSON", ValueError, TypeError, RecursionError):
            text = "".join([_BEGIN, self._system(chat), *self._dialogue(chat, thinking=bool(given.get("thinking")))])
        return RenderedChat(text, self._tokenizer.encode_escaped(text, most=most))

    def _system(self, chat: Chat) -> str:
        """Join the leading system messages, which have no marker, and add the tools."""
        text: str = self._escape("\n\n".join(item.text for item in _leading(chat.items)))
        tools = [to_json(self._escape(tool.for_template()["function"])) for tool in chat.tools.offered]
        if tools:
            text += "\n\n" + _TOOLS.format("\n".join(tools))
        return text

    def _dialogue(self, chat: Chat, *, thinking: bool) -> Iterator[str]:
        """Write each step behind the cue for an answer to the one before it, whether or not an answer followed."""
        steps = _steps(chat.items[len(_leading(chat.items)) :])
        questions = (place for place, step in enumerate(steps) if isinstance(step, PromptItem) and not _is_system(step))
        last_question = max(questions, default=-1)
        previous: _Step | None = None
        for place, step in enumerate(steps):
            if isinstance(step, PromptItem) and _is_system(step) and not isinstance(previous, ModelTurn):
                yield "\n\n" + self._escape(step.text)  # In its place, an agent's reminder leaves the prefix cached.
                continue
            thinks = thinking and place > last_question
            if isinstance(step, ModelTurn) or isinstance(previous, PromptItem | list):
                yield _cue(previous, thinks=thinks)
            if isinstance(step, PromptItem):
                yield _USER + self._escape(step.text)
            elif isinstance(step, ModelTurn):
                is_continued = chat.continue_final_message and place == len(steps) - 1
                yield self._turn(step, thinks=thinks) + ("" if is_continued else _END)
            else:
                results = "".join(f"\n<result>{self._escape(result.text)}</result>" for result in step)
                yield f"\n\n<function_results>{results}\n</function_results>"
            previous = step
        if chat.add_generation_prompt and not chat.continue_final_message:
            yield _cue(previous, thinks=thinking)

    def _turn(self, turn: ModelTurn, *, thinks: bool) -> str:
        text: str = self._escape(turn.text)
        if thinks:
            text = self._escape(turn.reasoning) + THINK_TAGS.closer + text
        calls = [(self._escape(call.name), self._escape(call.arguments)) for call in turn.calls]
        return f"{text}\n\n{DSML.write(calls)}" if calls else text


def _is_system(item: ConversationItem) -> bool:
    return isinstance(item, PromptItem) and role_of(item) == "system"


def _leading(items: Sequence[ConversationItem]) -> list[PromptItem]:
    return [item for item in takewhile(_is_system, items) if isinstance(item, PromptItem)]


def _steps(items: Sequence[ConversationItem]) -> list[_Step]:
    steps: list[_Step] = []
    for _, group in groupby(items, key=lambda item: isinstance(item, ResultItem)):
        neighbours = list(group)
        results = [item for item in neighbours if isinstance(item, ResultItem)]
        if results and steps and isinstance(steps[-1], ModelTurn) and steps[-1].calls:
            steps.append(results)
        else:
            steps += [as_users(item) if isinstance(item, ResultItem) else item for item in neighbours]
    return steps


def _cue(previous: _Step | None, *, thinks: bool) -> str:
    """Return what gives the model the floor. Results belong to its own turn, which just goes on."""
    lead = "\n\n" if isinstance(previous, list) else _ASSISTANT
    return lead + (THINK_TAGS.opener if thinks else THINK_TAGS.closer)
