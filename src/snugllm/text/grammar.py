"""Writing what an answer must look like as one grammar, in llguidance's dialect of Lark."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, regex_to_lark

from snugllm.spec.errors import BadInputError, as_bad_input
from snugllm.spec.messages import Vocabulary
from snugllm.spec.sampling import StructuredOutputsParams
from snugllm.spec.syntaxes import TAG, THINK, THINK_END, Frame, ToolSyntax, words
from snugllm.text import schemas
from snugllm.text.parser import AnswerForm
from snugllm.text.tools import Tool, to_json

# With no bound on white space, a model that is denied its favourite token may write it until the context ends.
_LOOSE_JSON = {"whitespace_pattern": r"[\x20\x0A\x0D\x09]{1,40}"}
_CALL_JSON = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def grammar_tokenizer(vocabulary: Vocabulary) -> LLTokenizer:
    """This takes about a second, and holds the interpreter's lock."""
    shared: dict[str, Any] = {"n_vocab": vocabulary.size, "eos_token": vocabulary.eos}
    if vocabulary.ranks is None:
        return LLTokenizer(vocabulary.source, **shared)
    tokenizer: LLTokenizer = LLTokenizer.from_tiktoken(  # type: ignore[attr-defined]
        encoder=vocabulary.ranks, special_tokens=vocabulary.special, pattern=vocabulary.source, **shared
    )
    return tokenizer


def compile_grammar(tokenizer: LLTokenizer, grammar: str) -> LLMatcher:
    """Other threads run meanwhile. A fault leaves the matcher in its error state."""
    return LLMatcher(tokenizer, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))


def explain(matcher: LLMatcher) -> str:
    lines = matcher.get_error().strip().splitlines()
    return " ".join(line.strip() for line in lines if " | " not in line[:8] and line.strip(" ^"))[:400]


def needs_grammar(form: AnswerForm, output: StructuredOutputsParams | None) -> bool:
    return bool(output or form.tools.required or any(tool.strict for tool in form.tools.allowed))


class GrammarWriter:
    """Good for one grammar. Its methods give expressions."""

    def __init__(self, tokenizer: LLTokenizer, added_tokens: Mapping[str, int]) -> None:
        self._tokenizer, self._added = tokenizer, added_tokens
        self._rules: dict[str, str] = {}  # names, by what follows them

    def write(self, form: AnswerForm, output: StructuredOutputsParams | None) -> str:
        with as_bad_input("Snug cannot follow the requested format", ValueError, TypeError, RecursionError):
            start = self._start(form, output)
            rules = (name + rest for rest, name in self._rules.items())
            lark = "\n".join([f"start: {start}", "TEXT: /(?s:.*)/", *rules])
            # llguidance would force text that spells a control token as that token, and then refuse it.
            spells_token = any(map(self._token, TAG.findall(lark.replace("\\", ""))))
            grammar = LLMatcher.grammar_from_lark(f"%llguidance {to_json({'no_forcing': spells_token})}\n{lark}")
            matcher = compile_grammar(self._tokenizer, grammar)
            matcher.compute_bitmask()
        if matcher.is_error():
            raise BadInputError(f"Snug cannot follow the requested format: {explain(matcher)}")
        return grammar

    def _start(self, form: AnswerForm, output: StructuredOutputsParams | None) -> str:
        syntax, tools = form.syntax, form.tools
        answers = [] if tools.required else [self._output(output) if output else "TEXT"]
        interrupted = []
        if syntax and tools.allowed:
            opener = syntax.openers[0]
            calls = self._after_opener(syntax, tools.allowed, several=tools.most_calls is None)
            answers.append(f"{self._literal(opener) if output or tools.required else self._up_to(opener)} {calls}")
            if self._token(opener):  # A call may also end the reasoning.
                interrupted = [f"{self._up_to(opener)} {calls}"]
        answer = self._rule(_either(answers))
        if form.reasoning not in ("open", "possible"):
            return answer
        reasoned = _either([rf"{self._up_to(THINK_END)} /\n{{1,2}}/? {answer}", *interrupted])
        opening = rf'"\n"? {self._literal(THINK)}'
        if form.reasoning == "possible":
            return f"{opening} {reasoned} | {answer}"
        return f"({opening})? {reasoned}" if self._token(THINK) else reasoned

    def _output(self, output: StructuredOutputsParams) -> str:
        if output.regex is not None:
            return f"/{regex_to_lark(output.regex, 'dw')}/" if output.regex else '""'
        if output.choice is not None:
            return self._one_of(output.choice)
        schema = json.loads(output.json) if isinstance(output.json, str) else output.json
        if not isinstance(schema, Mapping | None):
            raise BadInputError("A JSON schema must be an object.")
        schemas.require_depth(schema, schemas.DEEPEST_SCHEMA, "The schema")
        return self._json({"type": "object"} if schema is None else schema, _LOOSE_JSON)

    def _after_opener(self, syntax: ToolSyntax, tools: Iterable[Tool], *, several: bool) -> str:
        head, middle, tail = syntax.call
        number = '":" /[0-9]{1,6}/' if syntax.numbered else ""
        named = (
            f"{to_json(tool.name)} {number} {self._literal(middle)} {self._arguments(tool, syntax.argument)}"
            for tool in tools
        )
        call = self._rule(f"{_either(named)} {self._literal(tail)}")
        first = self._literal((syntax.section[0] + head).removeprefix(syntax.openers[0]))
        more = f"({self._literal(syntax.between + head)} {call})*" if several else ""
        return self._rule(f"{first} {call} {more} {self._literal(syntax.section[1])}")

    def _arguments(self, tool: Tool, frame: Frame | None) -> str:
        # Clients write tools' schemas for models to read, so only a strict one must be followed in every keyword.
        options = _CALL_JSON | {"lenient": not tool.strict, "coerce_one_of": not tool.strict}
        root = tool.parameters
        if frame is None:
            # Arguments that the tool does not list are of no use to it, unless it says so.
            lists_all = "properties" in root and len(list(schemas.alternatives(root, root))) == 1
            closed = {"additionalProperties": False} if lists_all else {}
            return self._json({"type": "object", **closed, **root}, options)
        required = schemas.listed(root.get("required"))
        pairs = []
        for key, schema in tool.properties.items():
            pair = f"{self._literal(frame.head + key + frame.middle)} {self._value(schema, root, frame.tail, options)}"
            pairs.append(pair if key in required else f"({pair})?")
        if not tool.properties and root.get("additionalProperties", "properties" not in root):
            key = rf"{self._literal(frame.head)} /[\w.-]{{1,64}}/ {self._literal(frame.middle)}"
            pairs.append(f"({key} {self._value({}, root, frame.tail, options)})*")
        return " ".join(pairs)

    def _value(self, schema: Any, root: Mapping[str, Any], tail: str, options: Mapping[str, Any]) -> str:
        """A bare value, and the text that closes it."""
        if (types := schemas.types(schema, root)) and "string" not in types:
            definitions = {name: root[name] for name in ("$defs", "definitions") if name in root}
            return f"{self._json({**definitions, **schema}, options)} {self._literal(tail)}"
        stated = [each for each in schemas.alternatives(schema, root) if {"type", "enum", "const"} & each.keys()]
        values = [[None] if each.get("type") == "null" else schemas.constants(each) for each in stated]
        if values and all(values):
            texts = (value if isinstance(value, str) else to_json(value) for each in values for value in each)
            return self._one_of(text + tail.partition("<")[0] for text in texts) + self._literal(tail.lstrip())
        closer = words(tail)[0]
        return f"{self._up_to(closer)} {self._literal(tail.partition(closer)[2])}"

    def _json(self, schema: Mapping[str, Any], options: Mapping[str, Any]) -> str:
        return self._rule(f"%json {to_json({**schema, 'x-guidance': options})}")

    def _one_of(self, texts: Iterable[str]) -> str:
        """As one lexeme, which may have far more alternatives than a rule."""
        return self._rules.setdefault(": " + _either(map(to_json, texts)), f"CHOICE_{len(self._rules)}") + " "

    def _up_to(self, marker: str) -> str:
        """Any text, and then the marker."""
        if token := self._token(marker):
            return f"TEXT {token}"
        return self._rules.setdefault(f"[lazy]: TEXT {to_json(marker)}", f"rule_{len(self._rules)}")

    def _literal(self, text: str) -> str:
        parts, start = [], 0
        for tag in TAG.finditer(text):
            if token := self._token(tag[0]):
                parts += [to_json(text[start : tag.start()]), token]
                start = tag.end()
        return " ".join(part for part in (*parts, to_json(text[start:])) if part != '""')

    def _token(self, marker: str) -> str | None:
        """llguidance never takes a control token for the text that it spells."""
        token = self._added.get(marker)
        return f"<[{token}]>" if token is not None and self._tokenizer.is_special_token(token) else None

    def _rule(self, expression: str) -> str:
        return self._rules.setdefault(f": {expression}", f"rule_{len(self._rules)}")


def _either(expressions: Iterable[str]) -> str:
    return "(" + " | ".join(expressions) + ")"
