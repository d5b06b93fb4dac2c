"""Kimi-K3 speaks XTML, which is like XML with tokens for brackets. All of a conversation stands in its elements.

With `[tag]` for `<|open|>tag<|sep|>` and `[/tag]` for `<|close|>tag<|sep|>`, and no line breaks, a turn is:

    [message role="assistant"][think]Reasoning[/think][response]Content[/response]
    [tools][call tool="find" index="1"][argument key="to" type="string"]Oslo[/argument][/call][/tools]
    [/message]<|end_of_msg|>

The prompt ends in `[think]`. Without thinking, that element is left out and the prompt ends in `[response]`.
"""

import re

from snugllm.text.dialects.elements import ElementSyntax

OPEN = "<|open|>"
CLOSE = "<|close|>"
SEP = "<|sep|>"
END_OF_MESSAGE = "<|end_of_msg|>"

MESSAGE = "message"
THINK = "think"
RESPONSE = "response"

XTML = ElementSyntax(
    sign=re.escape(END_OF_MESSAGE),
    markers=(OPEN, CLOSE, SEP),
    start=OPEN,
    end=CLOSE,
    finish=SEP,
    gap="",
    section="tools",
    call="call",
    argument="argument",
    name_attribute="tool",
    key_attribute="key",
    type_attribute="type",
    index_attribute="index",
    names_types=True,
    has_entities=True,
)


def opened_by(prompt: str) -> str | None:
    """Return the element of the answer that a prompt's last tag opens, if it opens one."""
    return next((name for name in (THINK, RESPONSE) if prompt.rstrip().endswith(XTML.opening(name))), None)


def split(answer: str) -> tuple[str, str]:
    """Return the reasoning and the content of an unparsed answer."""
    thoughts, between, content = answer.partition(XTML.closing(THINK) + XTML.opening(RESPONSE))
    if not between:
        thoughts = ""
        content = answer
    content = content.removesuffix(XTML.closing(MESSAGE)).removesuffix(XTML.closing(RESPONSE))
    return thoughts.removeprefix(XTML.opening(THINK)), content
