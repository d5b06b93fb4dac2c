"""This module writes a chat as the encoding_dsv32.py that comes with DeepSeek-V3.2 does. Its fixed texts are those."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any, TypeAlias

from snugllm.text.conversation import Chat
from snugllm.text.dialects.syntaxes import DSML
from snugllm.text.items import ConversationItem, ModelTurn, PromptItem, ResultItem
from snugllm.text.renderers.deepseek import ASSISTANT, USER, DeepSeekRenderer, first_tag, is_system, leading
from snugllm.text.renderers.history import as_users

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


class DeepSeekV32Renderer(DeepSeekRenderer):
    """The model thinks only if it is told to, and is then shown its reasoning since the user's last message."""

    syntax = DSML
    tools_section = _TOOLS

    def _write(self, chat: Chat, given: Mapping[str, Any]) -> Iterator[str]:
        yield self._escape("\n\n".join(item.text for item in leading(chat.items)))
        yield self._tools(chat)
        yield from self._dialogue(chat, thinking=bool(given.get("thinking")))

    def _dialogue(self, chat: Chat, *, thinking: bool) -> Iterator[str]:
        """Write each step behind the cue for an answer to the one before it, whether or not an answer followed."""
        steps = _steps(chat.items[len(leading(chat.items)) :])
        questions = (place for place, step in enumerate(steps) if isinstance(step, PromptItem) and not is_system(step))
        last_question = max(questions, default=-1)
        previous: _Step | None = None
        for place, step in enumerate(steps):
            if isinstance(step, PromptItem) and is_system(step) and not isinstance(previous, ModelTurn):
                yield "\n\n" + self._escape(step.text)  # In its place, an agent's reminder leaves the prefix cached.
                continue
            thinks = thinking and place > last_question
            if isinstance(step, ModelTurn) or isinstance(previous, PromptItem | list):
                yield _cue(previous, thinks=thinks)
            if isinstance(step, PromptItem):
                yield USER + self._escape(step.text)
            elif isinstance(step, ModelTurn):
                yield self._turn(step, thinks=thinks)
            else:
                results = "".join(f"\n<result>{self._escape(result.text)}</result>" for result in step)
                yield f"\n\n<function_results>{results}\n</function_results>"
            previous = step
        if chat.opens_turn:
            yield _cue(previous, thinks=thinking)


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
    lead = "\n\n" if isinstance(previous, list) else ASSISTANT
    return lead + first_tag(thinks=thinks)
