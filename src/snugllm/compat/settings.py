"""A line's flags are paired with their rules, so that each rule has one value."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any

from snugllm.compat.launches.words import Word
from snugllm.compat.line import Flag, Line, value_of
from snugllm.compat.table import ARGPARSE_TABLE, Rule, affirmed, find_rule, is_negated
from snugllm.compat.values import SWITCH_VALUE, json_object, switch

_UNKNOWN = Rule((), no_effect="unknown to Snug")
_SURPLUS = Rule((), no_effect="no flag takes it")
_EMPTY = Rule((), no_effect="not set")
_UNNEEDED = Rule((), no_effect="Snug cannot resolve it, and takes it for the value of a flag that is not used")
_VARIABLE = Rule((), no_effect="Snug reads only its own environment")
_PROGRAM = Rule((), no_effect="Snug runs nothing in the line")
_FURTHER_KEYS = Rule((), no_effect="Snug has one key")


@dataclass(frozen=True)
class Setting:
    name: str  # as it was typed
    rule: Rule
    flags: tuple[Flag, ...] = ()  # the last use, then the dotted keys that add to it

    @property
    def negated(self) -> bool:
        return is_negated(self.name)

    @property
    def written(self) -> str:
        """This is the value as it stands in the line, for comparing."""
        return self.flags[0].values[0].text if self.flags and self.flags[0].values else ""

    @property
    def is_default(self) -> bool:
        """Tell whether the value asks for nothing. A number is the same with zeros after its point."""
        plainly = re.sub(r"(?<=\d)\.0*$", "", self.written.lower())
        return plainly in self.rule.defaults and not self.flags[0].values[0].gap

    def values(self) -> list[str]:
        """Return the values of a flag that was given several."""
        last = self.flags[-1]
        return [value_of(replace(last, values=[word])) for word in last.values]

    def value(self) -> str:
        if _is_switch(self.name, self.rule) and (self.negated or not self.flags[0].values):
            is_on = not self.flags[0].values or switch(value_of(self.flags[0]))
            return str(is_on != self.negated)
        if self.rule.repeats:
            return ",".join(map(value_of, self.flags))
        if not self.flags[-1].key:
            return value_of(self.flags[-1])
        merged: dict[str, Any] = {}
        for flag in self.flags:
            addition = _nested(flag) if flag.key else json_object(value_of(flag))
            merged = _merged(old=merged, new=addition)
        return json.dumps(merged)


def settings(line: Line) -> list[Setting]:
    """Return the line's settings. Of flags that repeat, under any spelling, the last counts."""
    found: dict[Rule | str, tuple[Rule, list[Flag]]] = {}
    loose = [("the program", word) for word in line.positional]  # each with what it follows
    unused = []
    for flag in line.flags:
        rule = find_rule(flag.name, line.table) or _UNKNOWN
        key = rule if rule.maps_to else affirmed(flag.name)
        taken = _taken(flag, rule)
        rest = flag.values[taken:]
        if not rule.maps_to:  # Its value does not matter, but what is not known may stand for more flags.
            loose += [(flag.name, word) for word in flag.values[1:] if word.gap and not word.text]
            unused += [_unknown_word(word, _UNNEEDED) for word in flag.values[:1] if word.gap and not word.text]
        elif rule.maps_to == "api_key" and any(word.text for word in rest):
            unused.append(Setting(f"all but the first {flag.name}", _FURTHER_KEYS))
            rest = [word for word in rest if not word.text]
        loose += [(flag.name, word) for word in rest]
        if key not in found or not (flag.key or rule.repeats):
            found[key] = (rule, [])
        found[key][1].append(replace(flag, values=flag.values[:taken]))
    unused += [Setting(name, _VARIABLE) for name in line.variables]
    unused += [Setting(name, _PROGRAM) for name in (line.launch.programs if line.launch else ())]
    flagged = [Setting(flags[-1].name, rule, tuple(flags)) for rule, flags in found.values()]
    model = find_rule("model") if line.table == ARGPARSE_TABLE else None
    if model in found and any(word.text for word in line.positional):  # vLLM lets this one win over --config's.
        flagged = [setting for setting in flagged if setting.rule is not model or not setting.flags[0].is_from_file]
    return [*_positional(loose, None if any(each.rule is model for each in flagged) else model), *flagged, *unused]


def _positional(loose: list[tuple[str, Word]], model: Rule | None) -> Iterator[Setting]:
    """Take the model from the words that no flag takes. The others are not quoted, since they may be secret."""
    if loose and model:
        first = min(loose, key=lambda each: each[1].is_unset)
        loose.remove(first)
        yield Setting("MODEL", model, (Flag("MODEL", None, [first[1]]),))
    for before, word in loose:
        if word.is_unset:
            yield _unknown_word(word, _EMPTY)
        elif word.gap:
            cause = f"Snug cannot resolve {word.gap}, and that may hold flags. Write them out."
            yield Setting(f"the word after {before}", Rule((), refused=cause))
        elif word.text:
            yield Setting(f"a word after {before}", _SURPLUS)


def _unknown_word(word: Word, rule: Rule) -> Setting:
    return Setting(word.gap.removesuffix(", which is not set"), _EMPTY if word.is_unset else rule)


def _taken(flag: Flag, rule: Rule) -> int:
    """Count the words after a flag that are its own. Unmapped flags take all, so that no secret is left over."""
    if not rule.maps_to:
        return len(flag.values)
    if _is_switch(flag.name, rule) and flag.values:
        first = flag.values[0].text
        return int(bool(SWITCH_VALUE.fullmatch(first)) or first in rule.defaults)
    if rule.maps_to == "served_model_name":
        return max(1, len(list(takewhile(lambda word: word.text, flag.values))))
    return 1


def _is_switch(name: str, rule: Rule) -> bool:
    """vLLM's -ep is a switch, and SGLang's --ep a number."""
    return rule.read in ("switch", "off_switch") or (rule.read == "several" and ("enable" in name or name == "-ep"))


def _nested(flag: Flag) -> Any:
    value: Any = value_of(flag)
    with suppress(ValueError, RecursionError):  # What is not JSON is a string.
        value = json.loads(value)
    for key in reversed((flag.key or "").split(".")):
        value = {key: value}
    return value


def _merged(*, old: Any, new: Any) -> Any:
    if isinstance(old, dict) and isinstance(new, dict):
        return old | {key: _merged(old=old.get(key), new=value) for key, value in new.items()}
    return new
