"""A request's switch for thinking and its effort become the variables that one chat template reads."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

from snugllm.spec.errors import BadInputError
from snugllm.text.templates.rendering import ChatTemplate

_SWITCHES = ("enable_thinking", "thinking")  # Families differ in the name.
_EFFORT = "reasoning_effort"
_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")  # as clients name them, from the least
_QUESTION = {"role": "user", "content": "Question"}


class TemplateVariables:
    """Each family knows a few of the efforts that clients send. A request gets the nearest."""

    def __init__(self, template: ChatTemplate, efforts: tuple[str, ...] | None, defaults: Mapping[str, Any]) -> None:
        """A model whose `efforts` are given always reasons, and its template would show it any word."""
        self._template = template
        self._known = efforts
        self._defaults = defaults

    def __call__(self, given: Mapping[str, Any], *, thinking: bool | None) -> dict[str, Any]:
        """Return the variables, with the switch under both of its names. `thinking` counts unless they have one."""
        given = self._defaults_beside(given, thinking=thinking) | dict(given)
        switches = [given[name] for name in _SWITCHES if name in given]
        thinking = switches[0] if switches else thinking
        variables = dict(given)
        if thinking is not None:
            variables = dict.fromkeys(_SWITCHES, thinking) | variables
        if self._known and thinking is False:
            variables.setdefault(_EFFORT, self._known[0])
        if _EFFORT in variables:
            variables[_EFFORT] = self._nearest(variables[_EFFORT])
        return variables

    def _defaults_beside(self, given: Mapping[str, Any], *, thinking: bool | None) -> dict[str, Any]:
        """Return the operator's variables. A request's switch, in any spelling, replaces the operator's."""
        replaced: list[str] = []
        if thinking is not None or any(name in given for name in _SWITCHES):
            replaced += _SWITCHES
        if thinking is False:
            replaced.append(_EFFORT)
        return {name: value for name, value in self._defaults.items() if name not in replaced}

    def _nearest(self, effort: Any) -> Any:
        """Of two that are as near, take the greater."""
        if effort not in _EFFORTS and self._known:
            raise BadInputError(f"{_EFFORT} cannot be {effort!r:.80}. Choose {', '.join(self._known)}.")
        if effort not in _EFFORTS:
            return effort
        wanted = _EFFORTS.index(effort)
        greatest_first = reversed(self._known or self._accepted)
        return min(greatest_first, key=lambda each: abs(_EFFORTS.index(each) - wanted), default=effort)

    @cached_property
    def _accepted(self) -> tuple[str, ...]:
        """Return the efforts that the template does not refuse."""
        return tuple(each for each in _EFFORTS if self._template.try_out([_QUESTION], None, {_EFFORT: each}))
