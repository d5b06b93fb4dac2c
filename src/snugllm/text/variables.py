"""A request's switch for thinking and its effort are variables of a renderer, for which the operator gives defaults."""

from collections.abc import Mapping, Sequence
from typing import Any

from snugllm.spec.errors import BadInputError

SWITCHES = ("enable_thinking", "thinking")  # Families differ in the name.
EFFORT = "reasoning_effort"
EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")  # as clients name them, from the least


def with_defaults(given: Mapping[str, Any], defaults: Mapping[str, Any], *, thinking: bool | None) -> dict[str, Any]:
    """Return all the variables, with the switch under both of its names. `thinking` counts unless `given` has one.

    A request's switch, in any spelling, replaces the operator's.
    """
    replaced: list[str] = []
    if thinking is not None or any(name in given for name in SWITCHES):
        replaced += SWITCHES
    if thinking is False:
        replaced.append(EFFORT)
    variables = {name: value for name, value in defaults.items() if name not in replaced} | dict(given)
    switches = [variables[name] for name in SWITCHES if name in variables]
    thinking = switches[0] if switches else thinking
    return variables if thinking is None else dict.fromkeys(SWITCHES, thinking) | variables


def nearest_effort(effort: str, known: Sequence[str]) -> str:
    """Of two that are as near, take the greater."""
    wanted = EFFORTS.index(effort)
    return min(reversed(known), key=lambda each: abs(EFFORTS.index(each) - wanted), default=effort)


def known_effort(effort: Any, known: Sequence[str]) -> str:
    """Return the nearest effort for a model that knows only these, and refuse a word that is no effort."""
    if effort not in EFFORTS:
        raise BadInputError(f"{EFFORT} cannot be {effort!r:.80}. Choose {', '.join(known)}.")
    return nearest_effort(effort, known)
