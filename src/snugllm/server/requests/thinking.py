"""These fields turn a chat's reasoning on or off, in the spellings that clients use."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, StrictBool, StrictInt

from snugllm.server.requests.fields import Fields
from snugllm.spec.errors import BadInputError


class Thinking(Fields):
    """This is Anthropic's switch, which DeepSeek, Kimi and GLM also take in OpenAI's API."""

    unsupported: ClassVar = {"keep": ()}

    type: Literal["enabled", "adaptive", "between_tools", "disabled"] | None = None
    clear_thinking: StrictBool | None = None  # GLM's templates read it.
    budget_tokens: Annotated[StrictInt, Field(ge=0)] | None = None

    def budget(self, thinking_token_budget: int | None) -> int | None:
        """Return the request's budget, which it may also give under vLLM's name."""
        if self.budget_tokens is None:
            return thinking_token_budget
        if thinking_token_budget not in (None, self.budget_tokens):
            raise BadInputError("thinking.budget_tokens and thinking_token_budget differ. Give only one.")
        return self.budget_tokens


class Reasoning(Fields):
    """This is OpenRouter's switch."""

    unsupported: ClassVar = {"max_tokens": (), "exclude": (False,)}

    enabled: StrictBool | None = None
    effort: str | None = None


class ThinkingFields(Fields):
    thinking: Thinking = Thinking()
    enable_thinking: StrictBool | None = None
    reasoning: Reasoning = Reasoning()
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)

    def thinks(self) -> bool | None:
        """Return whether the model should reason, or None if the request does not say."""
        effort = self._effort()
        switches = {self.enable_thinking, self.reasoning.enabled}
        if self.thinking.type:
            switches.add(self.thinking.type != "disabled")
        if effort == "none":
            switches.add(False)
        switches.discard(None)
        if len(switches) > 1:
            raise BadInputError(
                "The request turns thinking both on and off. "
                "Give only one of thinking, enable_thinking, reasoning and reasoning_effort."
            )
        if switches:
            return switches.pop()
        return True if effort else None

    def template_variables(self) -> dict[str, Any]:
        variables = {"reasoning_effort": self._effort(), "clear_thinking": self.thinking.clear_thinking}
        return {name: value for name, value in variables.items() if value is not None} | self.chat_template_kwargs

    def _effort(self) -> str | None:
        efforts = {effort for effort in (self.reasoning_effort, self.reasoning.effort) if effort}
        if len(efforts) > 1:
            raise BadInputError("reasoning_effort and reasoning.effort differ. Give only one.")
        return efforts.pop() if efforts else None
