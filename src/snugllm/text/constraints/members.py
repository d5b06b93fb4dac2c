"""These rules are for an object's members, which may come in any order.

Listing the orders would take a rule for each subset of the members. But llguidance's rules may carry a parameter of
64 bits, and this one records which members have come. Where the bits run out, required members are counted off in
the schema's order, and optional ones are not recorded, so that none of either kind is ever ruled out.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from snugllm.text.constraints import limits
from snugllm.text.constraints.rules import Rules

_BITS = 64
_LARGEST_COUNT = 2**24  # No answer is long enough to tell larger counts from those that llguidance takes.


class Member(NamedTuple):
    key: str  # the very text of a named member's key, and for others an expression
    value: str
    required: bool = False
    doubtful_value: str | None = None  # a form of the value that `Punctuation` may let go on
    lead: str = ""  # an expression for what comes before a named member's key


class Overruns(NamedTuple):
    """These expressions are the ways in which a doubtful value may go on."""

    like_closing: str  # It may come only where the closing may.
    like_separator: str  # It may come only where a separator may.


class Punctuation(NamedTuple):
    opening: str  # before the first member
    separator: str
    closing: str
    empty: str  # a whole object without members
    overruns: Overruns | None = None


class Members(NamedTuple):
    """These are the members that an object may have, with bounds on their number."""

    named: Sequence[Member]
    others: Sequence[Member]  # Each may come any number of times, once the required ones have come.
    least: int = 0
    most: int | None = None


def write_object(rules: Rules, members: Members, marks: Punctuation, *, keep_order: bool = False) -> str | None:
    """Return an expression, or None if no object has such members. `keep_order` holds only the required ones."""
    required = [member for member in members.named if member.required]
    optional = [member for member in members.named if not member.required]
    # From here on, only the members that are not required are counted.
    least = max(0, members.least - len(required))
    most = None if members.most is None else members.most - len(required)
    if not members.others:
        most = len(optional) if most is None else min(most, len(optional))
    if most is not None and most < least:
        return None
    others = members.others
    if most == 0:
        optional = []
        others = []

    forms = []
    if not required and not least:
        forms.append(marks.empty)
    if required or optional or (others and marks.overruns):
        is_bounded = most is not None and (bool(others) or most < len(optional))
        record = _Record(
            rules,
            required=required,
            optional=optional,
            others=others,
            least=least,
            most=most if is_bounded else None,
            keep_order=keep_order,
        )
        forms.append(f"{marks.opening} {record.write(marks)}::0")
    elif others:
        member = rules.rule(" | ".join(f"{each.key} {each.value}" for each in others))
        more = repeated(f"({marks.separator} {member})", least=least, most=most, written=1)
        forms.append(f"{marks.opening} {member} {more} {marks.closing}")
    return " | ".join(forms)


def repeated(expression: str, *, least: int, most: int | None, written: int) -> str:
    """Repeat an expression, so that there are from `least` to `most` along with those already `written`."""
    fewest = min(max(0, least - written), _LARGEST_COUNT)
    if most is None or most - written >= _LARGEST_COUNT:
        return f"{expression}{{{fewest},}}"
    if most == written:
        return ""
    return f"{expression}{{{fewest},{most - written}}}"


class _Record:
    """A record shares out the parameter's bits: a flag for each member, then a place in the order, then a count."""

    def __init__(
        self,
        rules: Rules,
        *,
        required: list[Member],
        optional: list[Member],
        others: Sequence[Member],
        least: int,
        most: int | None,
        keep_order: bool,
    ) -> None:
        limits.PROPERTIES.require(least)
        self._rules = rules
        self._least = least
        self._most = None if most is None else min(most, limits.PROPERTIES.most)
        count_start = _BITS - max(self._least, self._most or 0).bit_length()
        self._count = f"[{count_start}:{_BITS}]" if count_start < _BITS else None

        needs_order = keep_order or len(required) > count_start
        place_bits = len(required).bit_length() if needs_order else 0
        flags = count_start - place_bits
        self._place = f"[{flags}:{count_start}]"
        required = [member._replace(key=rules.literal(member.key)) for member in required]
        self._flagged_required = [] if keep_order else required[:flags]
        self._ordered = required[len(self._flagged_required) :]
        flagged = optional[: flags - len(self._flagged_required)]
        self._flagged_optional = [member._replace(key=rules.literal(member.key)) for member in flagged]
        self._unrecorded = _grouped(rules, optional[len(self._flagged_optional) :])
        self._others = others

    def write(self, marks: Punctuation) -> str:
        """Define the rule for a member and all that follows it, and return its name."""
        rules = self._rules
        member = rules.reserve()
        after = rules.reserve()
        after_doubt = rules.reserve()

        def alternatives(each: Member, *, change: str, condition: str) -> list[str]:
            """Write a member that may come under the `condition`, and makes this `change` to the parameter."""
            forms = [f"{each.lead} {each.key} {rules.rule(each.value)} {after}::{change}"]
            if each.doubtful_value:
                forms.append(f"{each.key} {rules.rule(each.doubtful_value)} {after_doubt}::{change}")
            return [_when(form, condition) for form in forms]

        required: list[str] = []
        optional: list[str] = []
        for bit, each in enumerate(self._flagged_required):
            required += alternatives(each, change=f"set_bit({bit})", condition=f"bit_clear({bit})")
        for bit, each in enumerate(self._flagged_optional, len(self._flagged_required)):
            optional += alternatives(each, change=f"set_bit({bit})", condition=f"bit_clear({bit})")
        for place, each in enumerate(self._ordered):
            required += alternatives(each, change=f"incr({self._place})", condition=f"eq({self._place}, {place})")
        for each in self._unrecorded:
            optional += alternatives(each, change="_", condition="")
        # A model that may write any key, and may not close, might never hit on the keys that are missing.
        for each in self._others:
            optional += alternatives(each, change="_", condition=self._has_required())
        if self._count:
            counted = rules.reserve()
            rules.define(counted, " | ".join(optional), parametric=True)
            optional = [_when(f"{counted}::incr({self._count})", self._has_room())]
        rules.define(member, " | ".join([*required, *optional]), parametric=True)

        has_enough = f"ge({self._count}, {self._least})" if self._least else ""
        may_close = _all(self._has_required(), has_enough)
        may_go_on = self._may_go_on()
        ways = [_when(marks.closing, may_close), _when(f"{marks.separator} {member}::_", may_go_on)]
        rules.define(after, " | ".join(ways), parametric=True)
        if marks.overruns:
            like_closing, like_separator = marks.overruns
            ways = [_when(f"{like_closing} {after}::_", may_close), _when(f"{like_separator} {after}::_", may_go_on)]
            rules.define(after_doubt, " | ".join([f"{after}::_", *ways]), parametric=True)
        return member

    def _has_required(self) -> str:
        flagged = f"is_ones([0:{len(self._flagged_required)}])" if self._flagged_required else ""
        ordered = f"eq({self._place}, {len(self._ordered)})" if self._ordered else ""
        return _all(flagged, ordered)

    def _has_room(self) -> str:
        return "" if self._most is None else f"lt({self._count}, {self._most})"

    def _may_go_on(self) -> str:
        """Return the condition for a separator, which must not come unless some member may follow it."""
        ways = [f"not({self._has_required()})"] if self._has_required() else []
        if self._unrecorded or self._others:
            ways.append(self._has_room())
        elif self._flagged_optional:
            start = len(self._flagged_required)
            ways.append(_all(f"not(is_ones([{start}:{start + len(self._flagged_optional)}]))", self._has_room()))
        if not all(ways):
            return ""
        return ways[0] if len(ways) == 1 else f"or({ways[0]}, {ways[1]})"


def _grouped(rules: Rules, members: list[Member]) -> list[Member]:
    """Join the keys of members whose values are alike, since a lexeme costs less than a rule."""
    keys = defaultdict(list)
    for member in members:
        keys[member._replace(key="")].append(member.key)
    return [member._replace(key=rules.terminal(rules.choice(alike))) for member, alike in keys.items()]


def _all(first: str, second: str) -> str:
    """Join two conditions. An empty one always holds."""
    if first and second:
        return f"and({first}, {second})"
    return first or second


def _when(expression: str, condition: str) -> str:
    return f"{expression} %if {condition}" if condition else expression
