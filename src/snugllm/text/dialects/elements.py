"""Some families write calls as nested elements, whose tags are built around tokens and give each value's type.

This is DeepSeek's DSML, in which `｜DSML｜` is a token:

    <｜DSML｜function_calls>
    <｜DSML｜invoke name="find">
    <｜DSML｜parameter name="to" string="true">Oslo</｜DSML｜parameter>
    </｜DSML｜invoke>
    </｜DSML｜function_calls>
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from snugllm.text.schemas import type_name
from snugllm.text.tools import to_json

DSML_TOKEN = "｜DSML｜"


@dataclass(frozen=True)
class ElementSyntax:
    """A section holds a turn's calls, and a call holds its arguments. A string is bare, and any other value JSON."""

    sign: str  # a regular expression that the family's chat templates match
    markers: tuple[str, ...]  # the parts of tags for which the vocabulary has tokens
    start: str  # before the name in an opening tag
    end: str  # before the name in a closing tag
    finish: str  # at the end of either
    gap: str  # between tags

    section: str
    call: str
    argument: str

    name_attribute: str
    key_attribute: str
    type_attribute: str
    index_attribute: str = ""  # If there is one, it counts a turn's calls from 1.
    names_types: bool = False  # Otherwise the type's attribute says only whether the value is a string.
    has_entities: bool = False  # An attribute's ampersands and quotes are escaped as in XML.
    misspelt_sections: tuple[str, ...] = ()  # as models are known to write them

    @property
    def sections(self) -> tuple[str, ...]:
        """Return the names that are read as the section's."""
        return self.section, *self.misspelt_sections

    def opening(self, name: str, attributes: Mapping[str, str] | None = None) -> str:
        written = "".join(f' {key}="{self.escape(value)}"' for key, value in (attributes or {}).items())
        return self.start + name + written + self.finish

    def closing(self, name: str) -> str:
        return self.end + name + self.finish

    def escape(self, value: str) -> str:
        return value.replace("&", "&amp;").replace('"', "&quot;") if self.has_entities else value

    def unescape(self, value: str) -> str:
        return value.replace("&quot;", '"').replace("&amp;", "&") if self.has_entities else value

    def type_label(self, kind: str) -> str:
        """Return what the type's attribute says of a value of this JSON type."""
        if not self.names_types:
            return "true" if kind == "string" else "false"
        return "number" if kind == "integer" else kind

    def call_attributes(self, name: str, index: int) -> dict[str, str]:
        counted = {self.index_attribute: str(index)} if self.index_attribute else {}
        return {self.name_attribute: name, **counted}

    def argument_attributes(self, key: str, value: Any) -> dict[str, str]:
        return {self.key_attribute: key, self.type_attribute: self.type_label(type_name(value))}

    def parts(self, text: str) -> list[str]:
        """Cut a text before and after each marker."""
        pattern = "|".join(map(re.escape, self.markers))
        return [part for part in re.split(f"({pattern})", text) if part]

    def write(self, calls: Sequence[tuple[str, Mapping[str, Any]]], first_number: int = 0) -> str:
        """Return calls, each a name and its arguments, as the model would have written them. Each turn counts anew."""
        written = []
        for index, (name, arguments) in enumerate(calls, 1):
            pairs = [self._write_argument(key, value) for key, value in arguments.items()]
            written.append(self._around(self.call, self.call_attributes(name, index), pairs))
        return self._around(self.section, {}, written)

    def _write_argument(self, key: str, value: Any) -> str:
        opening = self.opening(self.argument, self.argument_attributes(key, value))
        return opening + bare(value) + self.closing(self.argument)

    def _around(self, name: str, attributes: Mapping[str, str], children: list[str]) -> str:
        return self.gap.join([self.opening(name, attributes), self.gap.join(children), self.closing(name)])


def bare(value: Any) -> str:
    """Return a value as it stands in an argument's element."""
    return value if isinstance(value, str) else to_json(value)


def dsml(section: str) -> ElementSyntax:
    """Return DSML with this name for the element around a turn's calls, in which DeepSeek's models differ."""
    return ElementSyntax(
        sign=f"(?s){DSML_TOKEN}.*{section}>",
        markers=(DSML_TOKEN,),
        start=f"<{DSML_TOKEN}",
        end=f"</{DSML_TOKEN}",
        finish=">",
        gap="\n",
        section=section,
        call="invoke",
        argument="parameter",
        name_attribute="name",
        key_attribute="name",
        type_attribute="string",
    )
