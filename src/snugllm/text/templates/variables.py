"""A request's switch for thinking and its effort become the variables that one chat template reads."""

import re
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from snugllm.text.templates.rendering import ChatTemplate
from snugllm.text.variables import EFFORT, EFFORTS, SWITCHES, known_effort, nearest_effort, with_defaults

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
        variables = with_defaults(given, self._defaults, thinking=thinking)
        is_off = variables.get(SWITCHES[0]) is False
        if is_off and self._instead_of_off:
            variables.setdefault(EFFORT, self._instead_of_off)
        elif is_off and variables.get(EFFORT) == "none" and "none" not in self._accepted:
            del variables[EFFORT]  # The nearest would contradict the switch.
        if EFFORT in variables and self._known:
            variables[EFFORT] = known_effort(variables[EFFORT], self._known)
        elif variables.get(EFFORT) in EFFORTS:
            variables[EFFORT] = nearest_effort(variables[EFFORT], self._told_apart or self._accepted)
        return variables

    @cached_property
    def _instead_of_off(self) -> str | None:
        """Return the least effort of a model that has efforts and no switch, as gpt-oss and GLM-5.3 do."""
        if self._known:
            return self._known[0]
        has_switch = self._try(dict.fromkeys(SWITCHES, False)) != self._try(dict.fromkeys(SWITCHES, True))
        return self._told_apart[0] if not has_switch and self._told_apart else None

    @cached_property
    def _accepted(self) -> tuple[str, ...]:
        """Return the efforts that the template does not refuse."""
        return tuple(each for each in EFFORTS if self._try({EFFORT: each}))

    @cached_property
    def _told_apart(self) -> tuple[str, ...]:
        """Return the efforts of a template that states its default for any word that it does not know, as GLM's do."""
        unknown = self._try({EFFORT: "probe"})
        alike = [each for each in EFFORTS if self._try({EFFORT: each}) == unknown]
        stated = [each for each in alike if re.search(rf"(?i)effort\W+{each}\b", unknown)]
        if len(stated) != 1 or len(alike) == len(EFFORTS):
            return ()
        return tuple(each for each in self._accepted if each in stated or each not in alike)

    def _try(self, variables: Mapping[str, Any]) -> str:
        return self._template.try_out([_QUESTION], None, variables)
