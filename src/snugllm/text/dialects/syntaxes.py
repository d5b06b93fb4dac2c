"""These tables hold each family's syntaxes of tool calls and of reasoning, under the names that other engines use."""

import re
from collections.abc import Mapping
from dataclasses import replace

from snugllm.spec.errors import BadInputError
from snugllm.spec.options import Options
from snugllm.text.dialects.elements import ElementSyntax, dsml
from snugllm.text.dialects.harmony import HARMONY, Channels
from snugllm.text.dialects.markup import THINK_TAGS, CallSyntax, Frame, ReasoningSyntax, ToolSyntax
from snugllm.text.dialects.xtml import XTML

# A template gets the first syntax whose sign it matches.
TOOL_SYNTAXES = {
    "glm45": ToolSyntax(
        sign=r"</arg_key>(\n|\\n)",
        call=Frame(head="<tool_call>", middle="\n", tail="</tool_call>"),
        argument=Frame(head="<arg_key>", middle="</arg_key>\n<arg_value>", tail="</arg_value>\n"),
        between="\n",
    ),
    "glm47": ToolSyntax(
        sign="<arg_key>",
        call=Frame(head="<tool_call>", middle="", tail="</tool_call>"),
        argument=Frame(head="<arg_key>", middle="</arg_key><arg_value>", tail="</arg_value>"),
    ),
    "deepseekv3": ToolSyntax(
        sign="(?s)<｜tool▁sep｜>.*```json",
        section_head="<｜tool▁calls▁begin｜>",
        call=Frame(
            head="<｜tool▁call▁begin｜>function<｜tool▁sep｜>", middle="\n```json\n", tail="\n```<｜tool▁call▁end｜>"
        ),
        between="\n",
        section_tail="<｜tool▁calls▁end｜>",
    ),
    "deepseekv31": ToolSyntax(
        sign="<｜tool▁sep｜>",
        section_head="<｜tool▁calls▁begin｜>",
        call=Frame(head="<｜tool▁call▁begin｜>", middle="<｜tool▁sep｜>", tail="<｜tool▁call▁end｜>"),
        section_tail="<｜tool▁calls▁end｜>",
    ),
    "kimi_k2": ToolSyntax(
        sign="tool_calls_section_begin|tool_declare",
        section_head="<|tool_calls_section_begin|>",
        call=Frame(
            head="<|tool_call_begin|>functions.", middle="<|tool_call_argument_begin|>", tail="<|tool_call_end|>"
        ),
        section_tail="<|tool_calls_section_end|>",
        numbered=True,
    ),
    "qwen3_coder": ToolSyntax(
        sign="<function=",
        call=Frame(head="<tool_call>\n<function=", middle=">\n", tail="</function>\n</tool_call>"),
        argument=Frame(head="<parameter=", middle=">\n", tail="\n</parameter>\n"),
        between="\n",
    ),
    "granite": ToolSyntax(
        sign=r"<\|tool_call\|>",
        section_head="<tool_call>[",
        call=Frame(head='{"name": "', middle='", "arguments": ', tail="}"),
        between=", ",
        section_tail="]",
        other_openers=("<|tool_call|>",),
    ),
    "hermes": ToolSyntax(
        sign="<tool_call>",
        call=Frame(head='<tool_call>\n{"name": "', middle='", "arguments": ', tail="}\n</tool_call>"),
        between="\n",
    ),
    "minimax_m2": ToolSyntax(
        sign="<minimax:tool_call>",
        section_head="<minimax:tool_call>\n",
        call=Frame(head='<invoke name="', middle='">\n', tail="</invoke>"),
        argument=Frame(head='<parameter name="', middle='">', tail="</parameter>\n"),
        between="\n",
        section_tail="\n</minimax:tool_call>",
    ),
    "gemma4": ToolSyntax(
        sign=r"<\|tool_call>",
        call=Frame(head="<|tool_call>call:", middle="", tail="<tool_call|>"),
        quote='<|"|>',
    ),
}

DSML = dsml("function_calls")
DSML_V4 = replace(dsml("tool_calls"), misspelt_sections=("toolcalls", "tool"))

THOUGHT_CHANNEL = ReasoningSyntax(opener="<|channel>", closer="<channel|>", label="thought")
_OPEN_THINK_TAGS = replace(THINK_TAGS, starts_open=True)

_TOOL_PARSERS: dict[str, CallSyntax | Channels] = {
    "gpt_oss": HARMONY,
    "openai": HARMONY,
    "kimi_k3": XTML,
    "deepseekv32": DSML,
    "deepseekv4": DSML_V4,
    **TOOL_SYNTAXES,
    "glm": TOOL_SYNTAXES["glm45"],
    "qwen": TOOL_SYNTAXES["hermes"],
    "qwen25": TOOL_SYNTAXES["hermes"],
    "qwen3": TOOL_SYNTAXES["hermes"],
    "qwen3_xml": TOOL_SYNTAXES["qwen3_coder"],
    "qwen4": TOOL_SYNTAXES["qwen3_coder"],
}

_REASONING_PARSERS: dict[str, ReasoningSyntax | Channels | ElementSyntax | None] = {
    "glm45": THINK_TAGS,
    "glm47": THINK_TAGS,
    "deepseekv3": THINK_TAGS,
    "deepseekv31": THINK_TAGS,
    "deepseekv32": THINK_TAGS,
    "deepseekv4": THINK_TAGS,
    "kimi_k2": THINK_TAGS,
    "kimi_k3": XTML,
    "hermes": THINK_TAGS,
    "qwen3": THINK_TAGS,
    "qwen4": THINK_TAGS,
    "deepseek_r1": _OPEN_THINK_TAGS,
    "qwen3_thinking": _OPEN_THINK_TAGS,
    "minimax_m2": _OPEN_THINK_TAGS,
    "minimax_m2_append_think": _OPEN_THINK_TAGS,
    "minimax": _OPEN_THINK_TAGS,
    "minimax_append_think": _OPEN_THINK_TAGS,
    "gemma4": THOUGHT_CHANNEL,
    "gpt_oss": HARMONY,
    "openai_gptoss": HARMONY,
    "granite": None,  # Granite 3.1 does not reason.
}


def tool_syntax(parser: str, template: str = "") -> CallSyntax | Channels | None:
    """Return the syntax that --tool-call-parser names. For `auto`, that is the one which the chat template shows."""
    if parser != "auto":
        return _TOOL_PARSERS.get(_known_name(parser, _TOOL_PARSERS, flag="--tool-call-parser"))
    for syntax in _TOOL_PARSERS.values():
        if re.search(syntax.sign, template):
            return syntax
    return None


def reasoning_syntax(parser: str, template: str = "") -> ReasoningSyntax | Channels | ElementSyntax | None:
    """Return the syntax that --reasoning-parser names. For `auto`, that is the one which the chat template shows."""
    if parser != "auto":
        return _REASONING_PARSERS.get(_known_name(parser, _REASONING_PARSERS, flag="--reasoning-parser"))
    for whole in (HARMONY, XTML):
        if re.search(whole.sign, template):
            return whole
    for syntax in (THINK_TAGS, THOUGHT_CHANNEL):
        if any(marker in template for marker in syntax.markers):
            return syntax
    return None


def require_known_parsers(options: Options) -> None:
    """Refuse an unknown parser's name, which needs nothing of the model."""
    tool_syntax(options.tool_call_parser)
    reasoning_syntax(options.reasoning_parser)


def _known_name(parser: str, known: Mapping[str, object], *, flag: str) -> str:
    """Return a parser's name as Snug spells it. Engines differ in their dashes and underscores."""
    letters = re.sub("[-_]", "", parser.lower())
    for name in ("none", *known):
        if name.replace("_", "") == letters:
            return name
    raise BadInputError(f"{flag} cannot be {parser!r}. Choose auto, none, {', '.join(known)}.")
