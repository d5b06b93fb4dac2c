"""Tests write their conversations as OpenAI's messages."""

from snugllm.text.conversation import Chat
from snugllm.text.messages import read_messages
from snugllm.text.tools import ToolUse


def chat_of(messages, tools=None, **settings):
    return Chat(read_messages(messages), tools or ToolUse(), **settings)
