"""Harmony, which gpt-oss speaks, has no tags. An answer is a series of messages, each on a channel.

    <|channel|>analysis<|message|>Reasoning<|end|>
    <|start|>assistant<|channel|>commentary<|message|>A preamble<|end|>
    <|start|>assistant<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>{...}<|call|>

The prompt holds the first `<|start|>assistant`. An answer without a call ends on the channel `final`.
"""

import re
from dataclasses import dataclass

START = "<|start|>"
CHANNEL = "<|channel|>"
CONSTRAIN = "<|constrain|>"
MESSAGE = "<|message|>"
END = "<|end|>"
MARKERS = (START, CHANNEL, CONSTRAIN, MESSAGE, END)

ROLE = "assistant"
RECIPIENT = "to="
NAMESPACE = "functions."  # of the client's tools

ANALYSIS = "analysis"
COMMENTARY = "commentary"
FINAL = "final"

EFFORTS = ("low", "medium", "high")
BETWEEN_MESSAGES = "\n\n"  # where several make up one text

_HEADER = re.compile(rf"{re.escape(CHANNEL)}(\w+)\b[^<]*(?:{re.escape(CONSTRAIN)}\w+)?{re.escape(MESSAGE)}")


@dataclass(frozen=True)
class Channels:
    """This stands for Harmony in the tables of syntaxes. It is both that of calls and that of reasoning."""

    sign: str  # a regular expression that its chat templates match


HARMONY = Channels(sign=re.escape(f"{CHANNEL}{FINAL}{MESSAGE}"))


def split(answer: str) -> tuple[str, str]:
    """Return the reasoning and the content of an unparsed answer."""
    if not answer.startswith(CHANNEL):
        return "", answer
    thoughts: list[str] = []
    content: list[str] = []
    for message in answer.removesuffix(END).split(END + START + ROLE):
        header = _HEADER.search(message)
        texts = thoughts if header and header[1] == ANALYSIS else content
        texts.append(message[header.end() :] if header else message)
    return BETWEEN_MESSAGES.join(thoughts), BETWEEN_MESSAGES.join(content)
