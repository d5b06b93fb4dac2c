"""Writing what an answer must look like as one grammar, in llguidance's dialect of Lark."""

import json
from collections.abc import Mapping
from typing import Any

from llguidance import LLTokenizer, regex_to_lark

from snugllm.spec.errors import BadInputError, as_bad_input
from snugllm.spec.messages import Vocabulary
from snugllm.spec.sampling import StructuredOutputsParams
from snugllm.spec.syntaxes import THINK, THINK_END
from snugllm.text import schemas
from snugllm.text.constraints import limits
from snugllm.text.constraints.calls import CallWriter
from snugllm.text.constraints.json_values import FORMAT_STYLE, JsonRules, JsonWriter
from snugllm.text.constraints.limits import CannotFollowError
from snugllm.text.constraints.markers import Markers
from snugllm.text.constraints.patterns import require_cheap
from snugllm.text.constraints.prose import Ending, ProseWriter
from snugllm.text.constraints.rules import Rules, compile_grammar, explain
from snugllm.text.constraints.scalars import Scalars
from snugllm.text.parser import AnswerForm

__all__ = ["GrammarWriter", "compile_grammar", "explain", "grammar_tokenizer", "needs_grammar"]


def grammar_tokenizer(vocabulary: Vocabulary) -> LLTokenizer:
    """This takes about a second, and holds the interpreter's lock."""
    shared: dict[str, Any] = {"n_vocab": vocabulary.size, "eos_token": vocabulary.eos}
    if vocabulary.ranks is None:
        return LLTokenizer(vocabulary.source, **shared)
    tokenizer: LLTokenizer = LLTokenizer.from_tiktoken(  # type: ignore[attr-defined]
        encoder=vocabulary.ranks, special_tokens=vocabulary.special, pattern=vocabulary.source, **shared
    )
    return tokenizer


def needs_grammar(form: AnswerForm, output: StructuredOutputsParams | None) -> bool:
    return bool(output or form.tools.required or any(tool.strict for tool in form.tools.allowed))


class GrammarWriter:
    """It is good for one grammar. Its private methods give expressions."""

    def __init__(self, tokenizer: LLTokenizer, added_tokens: Mapping[str, int]) -> None:
        self._tokenizer = tokenizer
        self._budget = limits.Budget()
        self._rules = Rules(self._budget)
        self._markers = Markers(self._rules, tokenizer, added_tokens)
        self._scalars = Scalars(self._budget)

    def write(self, form: AnswerForm, output: StructuredOutputsParams | None) -> str:
        """Return a grammar that is known to compile, or refuse the request."""
        with as_bad_input(
            "Snug cannot follow the requested format", ValueError, TypeError, OverflowError, RecursionError
        ):
            grammar = self._rules.grammar(self._start(form, output))
            matcher = compile_grammar(self._tokenizer, grammar)
            matcher.compute_bitmask()
        if matcher.is_error():
            raise CannotFollowError(explain(matcher))
        return grammar

    def _start(self, form: AnswerForm, output: StructuredOutputsParams | None) -> str:
        rules = self._rules
        markers = self._markers
        syntax = form.syntax
        tools = form.tools
        if syntax and tools.allowed:
            writer = CallWriter(rules, markers, self._scalars, syntax, form.markers)
            calls = writer.after_opener(tools.allowed, several=tools.most_calls is None)
            prose = ProseWriter(rules, markers, syntax, tools.offered, form.markers)
            only_calls = f"{markers.literal(syntax.openers[0])} {calls}"
            if tools.required:
                answer = rules.rule(only_calls)
            else:
                answer = rules.rule(f"{self._output(output, form)} | {only_calls}") if output else prose.write(calls)
        else:
            prose = None
            answer = rules.rule(self._output(output, form)) if output else markers.without([])
        if form.reasoning not in ("open", "possible"):
            return answer

        line_breaks = rules.terminal(r"/\n{1,2}/")
        after_reasoning = rules.rule(f"{line_breaks}? {answer}")
        if prose:  # A call may also end the reasoning.
            reasoned = prose.write(calls, Ending(THINK_END, after_reasoning))
        else:
            reasoned = f"{markers.then(markers.without([THINK_END]), THINK_END)} {after_reasoning}"
        opening = rf'"\n"? {markers.literal(THINK)}'
        if form.reasoning == "possible":
            return f"{opening} {reasoned} | {answer}"
        return f"({opening})? {reasoned}" if markers.token(THINK) else reasoned

    def _output(self, output: StructuredOutputsParams, form: AnswerForm) -> str:
        if output.regex is not None:
            require_cheap(output.regex, self._budget)
            return self._rules.terminal(f"/{regex_to_lark(output.regex, 'dw')}/") if output.regex else '""'
        if output.choice is not None:
            self._budget.spend(limits.CHOICES, len(output.choice))
            return self._rules.terminal(self._rules.choice(output.choice))
        schema = _schema_of(output)
        reasoning_tokens = self._markers.tokens([THINK, THINK_END] if form.reasoning else [])
        writer = JsonWriter(JsonRules(self._rules, self._scalars, FORMAT_STYLE, reasoning_tokens), schema, strict=True)
        value = writer.value([schema])
        writer.brancher.require_exclusive()
        if value is None:
            raise CannotFollowError("Unsatisfiable schema: no value fits it. Correct it.")
        return value


def _schema_of(output: StructuredOutputsParams) -> Mapping[str, Any]:
    schema: Any = output.json
    if isinstance(schema, str):
        limits.SCHEMA_TEXT.require(len(schema))
        schema = json.loads(schema)
    if schema is None:
        return {"type": "object"}
    if not isinstance(schema, Mapping):
        raise BadInputError("A JSON schema must be an object.")
    schemas.require_depth(schema, schemas.DEEPEST_SCHEMA, "The schema")
    return schema
