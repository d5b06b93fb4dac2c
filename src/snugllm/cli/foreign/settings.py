"""A line's flags are paired with their rules, so that each rule has one value."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from snugllm.cli.foreign.line import Flag, Line
from snugllm.cli.foreign.shell import Word
from snugllm.cli.foreign.table import Rule, find_rule, plain
from snugllm.cli.foreign.values import SWITCH_VALUE, json_object

_UNKNOWN = Rule((), no_effect="unknown to Snug")
_SURPLUS = Rule((), no_effect="no flag takes it")
_VARIABLE = Rule((), no_effect="Snug reads only its own environment")
_PROGRAM = Rule((), no_effect="Snug runs nothing in the line")
_ONLY_ONE = {
    "served_model_name": Rule((), no_effect="Snug serves a model under one name"),
    "api_key": Rule((), no_effect="Snug has one key"),
}


@dataclass(frozen=True)
class Setting:
    name: str  # as it was typed
    rule: Rule
    flags: tuple[Flag, ...] = ()  # the last use, then the dotted keys that add to it

    @property
    def negated(self) -> bool:
        return plain(self.name).startswith("no-")

    @property
    def written(self) -> str:
        """This is the value as it stands in the line, for comparing."""
        return self.flags[0].values[0].text if self.flags and self.flags[0].values else ""

    def value(self) -> str:
        if _is_switch(self.name, self.rule) and not self.flags[0].values:
            return str(not self.negated)
        if not self.flags[-1].key:
            return _value(self.flags[-1])
        merged: dict[str, Any] = {}
        for flag in self.flags:
            addition = _nested(flag) if flag.key else json_object(_value(flag))
            merged = _merged(old=merged, new=addition)
        return json.dumps(merged)


def settings(line: Line) -> list[Setting]:
    """Return the line's settings. Of flags that repeat, under any spelling, the last counts."""
    found: dict[Rule | str, Setting] = {}
    loose = list(line.positional)
    unused = []
    for flag in line.flags:
        rule = find_rule(flag.name) or _UNKNOWN
        key = rule if rule.maps_to else plain(flag.name).removeprefix("no-")
        taken = _taken(flag, rule)
        if rule.maps_to in _ONLY_ONE and flag.values[taken:]:
            unused.append(Setting(f"all but the first {flag.name}", _ONLY_ONE[rule.maps_to]))
        else:
            loose += flag.values[taken:]
        earlier = found[key].flags if flag.key and key in found else ()
        found[key] = Setting(flag.name, rule, (*earlier, Flag(flag.name, flag.key, flag.values[:taken])))
    unused += [Setting(name, _variable_rule(name)) for name in line.variables]
    unused += [Setting(name, _PROGRAM) for name in line.programs]
    return [*_positional(loose, found), *found.values(), *unused]


def _variable_rule(name: str) -> Rule:
    rule = find_rule(name) if name == "VLLM_API_KEY" else None
    return rule or _VARIABLE


def _positional(words: list[Word], found: dict[Rule | str, Setting]) -> Iterator[Setting]:
    rule = find_rule("model")
    if words and rule and rule not in found:
        yield Setting("MODEL", rule, (Flag("MODEL", None, [words.pop(0)]),))
    for word in words:  # What follows = or : may be a secret.
        yield Setting(repr(re.split("[=:]", word.text)[0]), _SURPLUS)


def _taken(flag: Flag, rule: Rule) -> int:
    """Count the words after a flag that are its own. Unmapped flags take all, so that no secret is left over."""
    if not rule.maps_to:
        return len(flag.values)
    if _is_switch(flag.name, rule) and flag.values:
        return int(bool(SWITCH_VALUE.fullmatch(flag.values[0].text)))
    return 1


def _is_switch(name: str, rule: Rule) -> bool:
    """vLLM's -ep is a switch, and SGLang's --ep a number."""
    return rule.read in ("switch", "off_switch") or (rule.read == "several" and ("enable" in name or name == "-ep"))


def _value(flag: Flag) -> str:
    if not flag.values or not flag.values[0].text:
        raise ValueError("it has no value.")
    if not flag.values[0].known:
        shown = "a key" if plain(flag.name).startswith("api") else flag.values[0].text  # Part of it may be secret.
        raise ValueError(f"Snug does not expand {shown}. Write the value in its place.")
    return flag.values[0].text


def _nested(flag: Flag) -> Any:
    value: Any = _value(flag)
    with suppress(ValueError):  # What is not JSON is a string.
        value = json.loads(value)
    for key in reversed((flag.key or "").split(".")):
        value = {key: value}
    return value


def _merged(*, old: Any, new: Any) -> Any:
    if isinstance(old, dict) and isinstance(new, dict):
        return old | {key: _merged(old=old.get(key), new=value) for key, value in new.items()}
    return new
