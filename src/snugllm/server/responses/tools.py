"""These are the tools of the Responses API. Each gives its form in chat, which the text layer checks."""

import logging
from collections.abc import Iterator
from functools import cache
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from snugllm.server.requests.fields import Fields
from snugllm.text.tools import MOST_TOOLS

logger = logging.getLogger(__name__)


def full_name(namespace: str | None, name: str) -> str:
    """Return the name that the model sees, since chat templates know no namespaces."""
    return f"{namespace}__{name}" if namespace else name


def _refuse_hosted(tool: Any) -> Any:
    if isinstance(tool, dict) and tool.get("type") not in ("function", "custom", "namespace", "web_search"):
        raise ValueError(
            f"Snug runs no tools itself, and does not support the type {tool.get('type')!r:.80}. "
            "Give tools of type function, custom or namespace."
        )
    return tool


class NamedTool(Fields):
    """This is a tool's definition, or only its name where a choice points to it."""

    type: Literal["function", "custom"]
    name: str
    namespace: str | None = None
    description: str = ""
    parameters: dict[str, Any] | None = None
    strict: bool = False
    format: dict[str, Any] = Field({"type": "text"})

    def for_chat(self) -> dict[str, Any]:
        about = {"name": full_name(self.namespace, self.name), "description": self.description}
        if self.type == "function":
            return {"type": "function", "function": {**about, "parameters": self.parameters, "strict": self.strict}}
        # Chat has a grammar's syntax and definition one level further down.
        return {"type": "custom", "custom": {**about, "format": {**self.format, "grammar": self.format}}}

    def members(self) -> Iterator["NamedTool"]:
        yield self


class ToolNamespace(Fields):
    type: Literal["namespace"]
    name: str = Field(max_length=256)
    description: str = ""
    tools: list[NamedTool] = Field(fail_fast=True, max_length=MOST_TOOLS)

    def members(self) -> Iterator[NamedTool]:
        """The namespace's own description is shown once, before that of its first tool."""
        for place, tool in enumerate(self.tools):
            descriptions = [tool.description] if place else [self.description, tool.description]
            description = "\n\n".join(filter(None, descriptions))
            yield tool.model_copy(update={"namespace": self.name, "description": description})


class WebSearch(Fields):
    """Codex offers this tool unasked, and works without it. So it is left out, and not refused."""

    type: Literal["web_search"]

    def members(self) -> Iterator[NamedTool]:
        _warn_of_web_search()
        yield from ()


@cache
def _warn_of_web_search() -> None:
    logger.warning("A request offers the tool web_search. Snug cannot search, so the model is never shown that tool.")


OfferedTool = Annotated[
    NamedTool | ToolNamespace | WebSearch, Field(discriminator="type"), BeforeValidator(_refuse_hosted)
]


class AllowedTools(Fields):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: list[NamedTool] = Field(fail_fast=True, max_length=MOST_TOOLS)

    def for_chat(self) -> dict[str, Any]:
        tools = [tool.for_chat() for tool in self.tools]
        return {"type": "allowed_tools", "allowed_tools": {"mode": self.mode, "tools": tools}}
