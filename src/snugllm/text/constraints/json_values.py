"""These rules are for the JSON that fits a schema.

llguidance has a compiler of its own for this, but it fixes the order of properties. A model that writes one out of
turn then cannot go back to those that it passed over, and they are lost.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from snugllm.text import schemas
from snugllm.text.constraints import limits
from snugllm.text.constraints.branches import Branch, Brancher
from snugllm.text.constraints.keywords import Part, values_of
from snugllm.text.constraints.limits import CannotFollowError
from snugllm.text.constraints.members import Member, Members, Punctuation, repeated, write_object
from snugllm.text.constraints.objects import Properties, PropertyFinder
from snugllm.text.constraints.rules import NOTHING, Rules
from snugllm.text.constraints.scalars import Lexeme, Scalars, has_conditions
from snugllm.text.constraints.strings import Strings
from snugllm.text.tools import to_json

_KINDS = sorted(schemas.TYPES)
_MOST_UNIQUE = 50  # Each needs a bit of a rule's parameter.


@dataclass(frozen=True)
class JsonStyle:
    """A style says how JSON is laid out. Its texts are regular expressions."""

    space: str  # inside brackets
    comma: str
    colon: str
    keep_order: bool  # of the required properties


# With no bound on white space, a model that is denied its favourite token may write it until the context ends.
_SPACE = r"[ \n\r\t]{0,40}"
# The model is not shown a format, so its author may rely on the order: reasons, say, before a verdict.
FORMAT_STYLE = JsonStyle(space=_SPACE, comma=f"{_SPACE},{_SPACE}", colon=f"{_SPACE}:{_SPACE}", keep_order=True)
CALL_STYLE = JsonStyle(space="", comma=", ", colon=": ", keep_order=False)
MARKED_STYLE = JsonStyle(space="", comma=",", colon=":", keep_order=False)
CHANNEL_STYLE = replace(FORMAT_STYLE, keep_order=False)  # gpt-oss writes its calls both tight and indented.


class JsonRules:
    """These are the rules that all the schemas of one style share within a grammar."""

    def __init__(self, rules: Rules, scalars: Scalars, style: JsonStyle, strings: Strings) -> None:
        self.rules = rules
        self.scalars = scalars
        self.strings = strings
        self.keep_order = style.keep_order
        self.comma = rules.terminal(f"/{style.comma}/")
        self.colon = rules.terminal(f"/{style.colon}/")
        self.braces = self._brackets(r"\{", r"\}", style)
        self.brackets = self._brackets(r"\[", r"\]", style)

    def _brackets(self, opener: str, closer: str, style: JsonStyle) -> Punctuation:
        opening = self.rules.terminal(f"/{opener}{style.space}/")
        closing = self.rules.terminal(f"/{style.space}{closer}/")
        return Punctuation(opening=opening, separator=self.comma, closing=closing, empty=f"{opening} {closing}")


class JsonWriter:
    """This writes the rules of one schema. Its methods return an expression, or None if no value fits.

    Clients write tools' schemas for models to read. So unless it is `strict`, what cannot be followed is left out.
    """

    def __init__(self, shared: JsonRules, root: Mapping[str, Any], *, strict: bool) -> None:
        self._shared = shared
        self._rules = shared.rules
        self._scalars = shared.scalars
        self._budget = shared.rules.budget
        self._strict = strict
        self.brancher = Brancher(root, self._budget, strict=strict)
        self._written: dict[tuple[Branch, str], str | None] = {}
        self._constants: dict[Branch, dict[str, list[Any]]] = {}
        self._values: dict[tuple[object, ...], str | None] = {}
        self._depth = 0

    def value(self, conjunction: Iterable[Any]) -> str | None:
        """Write the values that fit all of these schemas."""
        return self.value_of(self.brancher.of(conjunction), _KINDS)

    def value_of(self, branches: Sequence[Branch], kinds: Sequence[str]) -> str | None:
        """Write the values of these JSON types that fit any of the branches."""
        key = (*branches, *kinds)
        if key not in self._values:
            self._values[key] = self._write_value(branches, kinds)
        return self._values[key]

    def _write_value(self, branches: Sequence[Branch], kinds: Sequence[str]) -> str | None:
        forms: list[str | None] = []
        texts = []
        literals = []
        for branch in branches:
            if branch.constants is None:
                for kind in kinds:  # A comprehension would add a frame to each level of a deep schema.
                    if kind in branch.types:
                        forms.append(self._of_kind(branch, kind))
                continue
            for constant in self.constants(branch, kinds):
                if isinstance(constant, dict | list):
                    exact = branch.with_part(_spelt_out(constant))
                    forms.append(self._container(exact, schemas.type_name(constant)))
                elif isinstance(constant, str):
                    texts.append(constant)
                else:
                    literals.append(_spelling(constant))
                    if isinstance(constant, float) and not branch.is_whole:
                        literals.append(to_json(constant))
        if texts:
            forms.append(self._shared.strings.one_of(texts))
        if literals:
            forms.append(self._rules.terminal(self._rules.choice(literals)))
        possible = [form for form in forms if form]
        return self._rules.either(possible) if possible else None

    def _of_kind(self, branch: Branch, kind: str) -> str | None:
        if kind in ("array", "object"):
            return self._container(branch, kind)
        return self._scalar(branch, kind)

    def listed_strings(self, branches: Sequence[Branch]) -> list[str] | None:
        """Return the strings that a value may be, or None if they are not from a list."""
        if any("string" in branch.types and branch.constants is None for branch in branches):
            return None
        return [text for branch in branches for text in self.constants(branch, ["string"])]

    def constants(self, branch: Branch, kinds: Sequence[str]) -> list[Any]:
        """Return those of a branch's constants that fit its other keywords too."""
        if branch not in self._constants:
            by_kind = defaultdict(list)
            for (kind, _), constant in (branch.constants or {}).items():
                by_kind[kind].append(constant)
            self._constants[branch] = {kind: self._fitting(each, branch, kind) for kind, each in by_kind.items()}
        constants = [constant for kind in kinds for constant in self._constants[branch].get(kind, ())]
        self._budget.spend(limits.CONSTANTS, len(constants))
        return constants

    def objects_of(self, branch: Branch) -> list[Branch]:
        """Return branches for the objects that fit a branch, with each constant spelt out as properties."""
        if branch.constants is None:
            return [branch] if "object" in branch.types else []
        return [branch.with_part(_spelt_out(constant)) for constant in self.constants(branch, ["object"])]

    def properties(self, branch: Branch, *, bare_key: str | None = None, closed: bool = False) -> Properties:
        """`bare_key` overrules the strings' own regular expression for keys without quotes."""
        bare_key = bare_key or self._shared.strings.bare_key
        finder = PropertyFinder(self.brancher, self._scalars, self._rules, bare_key=bare_key)
        with self._if_possible():
            return finder.find(branch, closed=closed)
        parts = tuple(_without_key_patterns(part) for part in branch.parts)
        return finder.find(Branch(parts, self._budget), closed=closed)

    def object(self, members: Members | None) -> str | None:
        shared = self._shared
        return members and write_object(self._rules, members, shared.braces, keep_order=shared.keep_order)

    def members(
        self, branch: Branch, properties: Properties, pair: Callable[[str | Lexeme, Sequence[Branch]], Member | None]
    ) -> Members | None:
        """Write each property as a `pair`. Return None if one that is required can have no value."""
        named = []
        for key, conjunction in properties.named.items():
            member = pair(key, self.brancher.of(conjunction))
            if member:
                named.append(member._replace(required=key in branch.required))
            elif key in branch.required:
                return None
        others = []
        for keys, conjunction in (*properties.matching, *properties.rest):
            member = pair(keys, self.brancher.of(conjunction))
            if member:
                others.append(member)
        least, most = branch.bounds("Properties")
        return Members(named=named, others=others, least=least, most=most)

    def pair(self, key: str | Lexeme, branches: Sequence[Branch]) -> Member | None:
        """Write a key and its value as JSON has them."""
        value = self.value_of(branches, _KINDS)
        if not value:
            return None
        after_key = f"{self._shared.colon} {value}"
        if isinstance(key, str):
            return self._shared.strings.member(key, after_key)
        return Member(key=key.named(self._rules), value=after_key)

    def _container(self, branch: Branch, kind: str) -> str | None:
        if (branch, kind) not in self._written:
            name = self._rules.reserve()
            self._written[branch, kind] = name  # Its members may lead back to it.
            self._depth += 1
            limits.CHAIN.require(self._depth)
            if kind == "array":
                expression = self._array(branch)
            else:
                expression = self.object(self.members(branch, self.properties(branch), self.pair))
            self._depth -= 1
            self._rules.define(name, expression or self._rules.terminal(NOTHING))
            if not expression:
                self._written[branch, kind] = None
        return self._written[branch, kind]

    def _array(self, branch: Branch) -> str | None:
        least, most = branch.bounds("Items")
        leading = max((len(prefix) for prefix in values_of(branch.parts, "prefixItems")), default=0)
        limits.PROPERTIES.require(leading)
        self._budget.spend(limits.SUBSCHEMAS, leading * len(branch.parts) // 4)
        items = []  # The last stands for all further ones.
        for place in range(leading + 1):
            if place == most:
                break
            item = self.value_of(self.brancher.of(_item_schemas(branch, place)), _KINDS)
            if not item:
                most = place
                break
            items.append(item)
        if most is not None and most < least:
            return None

        marks = self._shared.brackets
        forms = [] if least else [marks.empty]
        if items:
            is_unique = any(values_of(branch.parts, "uniqueItems")) and most != 1
            sequence = None
            if is_unique:
                sequence = self._unique_items(branch, least=least, most=most)
            if sequence is None:
                sequence = self._sequence(items, least=least, most=most)
            if sequence:
                forms.append(f"{marks.opening} {sequence} {marks.closing}")
        return " | ".join(forms)

    def _sequence(self, items: list[str], *, least: int, most: int | None) -> str:
        """Write one item or more."""
        comma = self._shared.comma
        rest = repeated(f"({comma} {items[-1]})", least=least, most=most, written=len(items))
        for place in reversed(range(1, len(items))):
            rest = f"{comma} {items[place]} {rest}"
            if place >= least:
                rest = f"{self._rules.rule(rest)}?"
        return f"{items[0]} {rest}"

    def _unique_items(self, branch: Branch, *, least: int, most: int | None) -> str | None:
        """Write one item or more, all different. A grammar can do that only for a short list of constants."""
        item_branches = self.brancher.of(values_of(branch.parts, "items"))
        is_listed = all(each.constants is not None for each in item_branches)
        constants = [each for item in item_branches for each in self.constants(item, _KINDS)]
        is_simple = is_listed and not any(isinstance(each, dict | list) for each in constants)
        if not is_simple or len(constants) > _MOST_UNIQUE or values_of(branch.parts, "prefixItems"):
            if self._strict:
                raise CannotFollowError(
                    f"uniqueItems can be kept only among an enum of up to {_MOST_UNIQUE} values. Use a plain list."
                )
            return None
        distinct = {(schemas.type_name(each), each): each for each in constants}
        named = [self._unique_item(each) for each in distinct.values()]
        members = Members(named=named, others=[], least=max(1, least), most=most)
        marks = Punctuation(opening="", separator=self._shared.comma, closing='""', empty="")
        return write_object(self._rules, members, marks) or ""

    def _unique_item(self, constant: Any) -> Member:
        if isinstance(constant, str):
            return self._shared.strings.item(constant)
        return Member(key=to_json(constant), value='""')

    def _scalar(self, branch: Branch, kind: str) -> str | None:
        if (branch, kind) not in self._written:
            self._written[branch, kind] = self._write_scalar(branch, kind)
        return self._written[branch, kind]

    def _write_scalar(self, branch: Branch, kind: str) -> str | None:
        if has_conditions(branch, kind):
            with self._if_possible():
                if kind == "string":
                    return self._shared.strings.fitting(branch)
                lexeme = self._scalars.number(branch)
                return lexeme.named(self._rules) if lexeme else None
        if kind == "string":
            return self._shared.strings.any
        if kind == "null":
            return self._rules.terminal('"null"')
        if kind == "boolean":
            return self._rules.terminal("/true|false/")
        number = schemas.INTEGER if branch.is_whole else schemas.NUMBER
        return self._rules.terminal(f"/{number}/")

    def _fitting(self, constants: list[Any], branch: Branch, kind: str) -> list[Any]:
        if has_conditions(branch, kind):
            with self._if_possible():
                lexeme = self._lexeme(branch, kind)
                return [each for each in constants if lexeme and self._scalars.accepts(lexeme, _spelling(each))]
        return constants

    def _lexeme(self, branch: Branch, kind: str) -> Lexeme | None:
        return self._scalars.string(branch) if kind == "string" else self._scalars.number(branch)

    def _if_possible(self) -> suppress:
        """Give up a block that meets what cannot be followed, unless the schema is strict."""
        forgiven = () if self._strict else (CannotFollowError,)
        return suppress(*forgiven)


def _spelling(constant: Any) -> str:
    """Return a constant as JSON. A whole number is written without a fraction, which an integer must not have."""
    if isinstance(constant, float) and constant.is_integer():
        return to_json(int(constant))
    return to_json(constant)


def _item_schemas(branch: Branch, place: int) -> list[Any]:
    """Return the schemas that an array's item at this place must fit."""
    conjunction = []
    for part in branch.parts:
        if place < len(part.get("prefixItems", ())):
            conjunction.append(part["prefixItems"][place])
        elif "items" in part:
            conjunction.append(part["items"])
    return conjunction


def _spelt_out(constant: dict[str, Any] | list[Any]) -> Part:
    """Return keywords that only this value fits."""
    limits.PROPERTIES.require(len(constant))
    if isinstance(constant, list):
        return {"prefixItems": [{"const": each} for each in constant], "items": False, "minItems": len(constant)}
    properties = {key: {"const": each} for key, each in constant.items()}
    return {"properties": properties, "required": list(constant), "additionalProperties": False}


def _without_key_patterns(part: Part) -> Part:
    dropped = {"propertyNames", "patternProperties"}
    if "patternProperties" in part:
        dropped.add("additionalProperties")
    return {keyword: value for keyword, value in part.items() if keyword not in dropped}
