"""This module writes a chat as the encoding_dsv4.py that comes with DeepSeek-V4 does. Its fixed texts are those."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from snugllm.checkpoint.config import Config
from snugllm.checkpoint.source import ModelSource
from snugllm.spec.errors import as_bad_input
from snugllm.text import variables
from snugllm.text.conversation import Chat
from snugllm.text.dialects.syntaxes import DSML_V4
from snugllm.text.items import ConversationItem, ModelTurn, PromptItem, ResultItem, text_of
from snugllm.text.renderers.deepseek import ASSISTANT, USER, DeepSeekRenderer, first_tag, leading
from snugllm.text.renderers.history import require_known_role
from snugllm.text.tokenizer import Tokenizer

_ENCODER = "encoding/encoding_dsv4.py"
_RELEASE = "dsv4_reasoning_effort_profile"  # as SGLang names this field of a config
_GAP = "\n\n"  # between messages that share a turn, and between the parts of one

_ABSOLUTE = """Reasoning Effort: Absolute maximum with no shortcuts permitted.
You MUST be very thorough in your thinking and comprehensively decompose the problem to resolve the root cause, \
rigorously stress-testing your logic against all potential paths, edge cases, and adversarial scenarios.
Explicitly write out your entire deliberation process, documenting every intermediate step, considered alternative, \
and rejected hypothesis to ensure absolutely no assumption is left unchecked.

"""
_BEYOND = """Reasoning Effort: Beyond maximum — exhaustive, relentless, and uncompromising.
You MUST reason with the utmost depth and rigor, leaving absolutely nothing to chance: exhaustively decompose the \
problem into its most fundamental components, trace every causal chain to its root, and resolve the underlying cause \
rather than any surface symptom.
Do not stop reasoning until you have independently verified the solution from multiple angles and are certain that no \
assumption remains unchecked and no error remains undiscovered.

"""
_EFFORTS_BY_RELEASE = {
    "preview": {"high": "", "max": _ABSOLUTE},
    "official": {"low": "", "high": _ABSOLUTE, "max": _BEYOND},
}
_SIGN_OF_OFFICIAL = "Beyond maximum"

_TOOLS = """## Tools

You have access to a set of tools to help answer the user's question. You can invoke tools by writing a \
"<｜DSML｜tool_calls>" block like the following:

<｜DSML｜tool_calls>
<｜DSML｜invoke name="$TOOL_NAME">
<｜DSML｜parameter name="$PARAMETER_NAME" string="true|false">$PARAMETER_VALUE</｜DSML｜parameter>
...
</｜DSML｜invoke>
<｜DSML｜invoke name="$TOOL_NAME2">
...
</｜DSML｜invoke>
</｜DSML｜tool_calls>

String parameters should be specified as is and set `string="true"`. For all other types (numbers, booleans, arrays, \
objects), pass the value in JSON format and set `string="false"`.

If thinking_mode is enabled (triggered by <think>), you MUST output your complete reasoning inside <think>...</think> \
BEFORE any tool calls or final response.

Otherwise, output directly after </think> with tool calls or final response.

### Available Tool Schemas

{}

You MUST strictly follow the above defined tool name and parameter schemas to invoke tool calls.
"""


class DeepSeekV4Renderer(DeepSeekRenderer):
    """The model thinks unless it is told not to. It is shown its earlier reasoning if it has tools."""

    syntax = DSML_V4
    tools_section = _TOOLS

    def __init__(self, tokenizer: Tokenizer, defaults: Mapping[str, Any], source: ModelSource, config: Config) -> None:
        super().__init__(tokenizer, defaults)
        self._efforts = _EFFORTS_BY_RELEASE[_release(source, config, port=tokenizer.template.own_source)]

    def _write(self, chat: Chat, given: Mapping[str, Any]) -> Iterator[str]:
        effort = given.get(variables.EFFORT) or "high"
        thinking = effort != "none" if given.get("thinking") is None else bool(given["thinking"])
        if thinking:
            yield self._efforts[variables.known_effort(effort, list(self._efforts))]
        system = leading(chat.items)
        yield _GAP.join(map(self._said, system))
        yield self._tools(chat)
        keeps_reasoning = bool(chat.tools.offered) or given.get("drop_thinking") is False
        yield from self._dialogue(chat.items[len(system) :], thinking=thinking, keeps_reasoning=keeps_reasoning)
        if chat.opens_turn:
            yield ASSISTANT + first_tag(thinks=thinking)

    def _dialogue(self, items: Sequence[ConversationItem], *, thinking: bool, keeps_reasoning: bool) -> Iterator[str]:
        """Write the turns. All that stands between two of the model's is one of the user's."""
        last_of_user = max((place for place, item in enumerate(items) if not isinstance(item, ModelTurn)), default=-1)
        follows_user = False
        for place, item in enumerate(items):
            if isinstance(item, ModelTurn):
                thinks = thinking and (keeps_reasoning or place > last_of_user)
                yield ASSISTANT + first_tag(thinks=thinks) + self._turn(item, thinks=thinks)
            else:
                yield (_GAP if follows_user else USER) + self._said(item)
            follows_user = not isinstance(item, ModelTurn)

    def _said(self, item: PromptItem | ResultItem) -> str:
        text: str = self._escape(text_of(item.parts, gap=_GAP))
        if isinstance(item, ResultItem):
            return f"<tool_result>{text}</tool_result>"
        require_known_role(item)
        return text


def _release(source: ModelSource, config: Config, *, port: str) -> str:
    """Tell the previews from the later releases. Their configs are alike, so the text of an effort must show it."""
    stated = config.get(_RELEASE, str, "")
    if stated and stated not in _EFFORTS_BY_RELEASE:
        raise config.error(f"{_RELEASE} must be {' or '.join(_EFFORTS_BY_RELEASE)}, not {stated!r:.80}")
    if stated:
        return stated
    encoder = source.file(_ENCODER)
    with as_bad_input(f"Cannot read {_ENCODER} of {source.name}", OSError):
        code = encoder.read_text(encoding="utf-8", errors="replace") if encoder else port
    return "official" if _SIGN_OF_OFFICIAL in code else "preview"
