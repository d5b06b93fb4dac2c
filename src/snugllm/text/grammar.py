"""This module writes what an answer must look like as one grammar, in llguidance's dialect of Lark."""

import json
from collections.abc import Callable, Mapping, Set
from typing import Any

from llguidance import LLTokenizer, regex_to_lark

from snugllm.spec.errors import BadInputError, as_bad_input
from snugllm.spec.messages import GrammarVocabulary
from snugllm.spec.sampling import StructuredOutputsParams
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
from snugllm.text.dialects.form import AnswerForm
from snugllm.text.dialects.markup import THINK, THINK_END

__all__ = ["GrammarWriter", "compile_grammar", "explain", "grammar_tokenizer", "needs_grammar"]


def grammar_tokenizer(vocabulary: GrammarVocabulary) -> LLTokenizer:
    """Make llguidance's tokeniser. This takes about a second, and holds the interpreter's lock."""
    if vocabulary.ranks is None:
        return LLTokenizer(vocabulary.source, n_vocab=vocabulary.size, eos_token=vocabulary.eos)
    tokenizer: LLTokenizer = LLTokenizer.from_tiktoken(  # type: ignore[attr-defined]
        encoder=vocabulary.ranks,
        special_tokens=vocabulary.special,
        pattern=vocabulary.source,
        n_vocab=vocabulary.size,
        eos_token=vocabulary.eos,
    )
    return tokenizer


def needs_grammar(form: AnswerForm, output: StructuredOutputsParams | None) -> bool:
    return bool(output) or form.forces_calls


class GrammarWriter:
    """A writer is good for one grammar. Its private methods return expressions."""

    def __init__(
        self, tokenizer: LLTokenizer, added_tokens: Mapping[str, int], *, favoured: Set[int] = frozenset()
    ) -> None:
        """The `favoured` tokens are those to which the request gives a positive bias."""
        self._tokenizer = tokenizer
        self._budget = limits.Budget()
        self._rules = Rules(self._budget)
        self._markers = Markers(self._rules, tokenizer, added_tokens, favoured)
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
        markers = self._markers
        syntax = form.syntax
        tools = form.tools
        if not syntax or not tools.allowed:
            answer = self._rules.rule(self._output(output, form)) if output else markers.without([])
            thoughts = markers.then(markers.without([THINK_END]), THINK_END)
            return self._after_reasoning(form, answer, reasoning=lambda then: f"{thoughts} {then}")

        writer = CallWriter(self._rules, markers, self._scalars, syntax, form.markers)
        calls = writer.after_opener(tools.allowed, several=tools.most_calls is None)
        prose = ProseWriter(self._rules, markers, syntax, tools.offered, form.markers)
        only_calls = f"{markers.literal(syntax.openers[0])} {calls}"
        if tools.required:
            answer = self._rules.rule(only_calls)
        elif output:
            answer = self._rules.rule(f"{self._output(output, form)} | {only_calls}")
        else:
            not_first = [THINK] if form.reasoning == "possible" else []
            answer = prose.write(calls, not_first=not_first)

        def reasoning(then: str) -> str:
            """Write thoughts, which a call may end as well as their closer."""
            return prose.write(calls, Ending(marker=THINK_END, then=then))

        return self._after_reasoning(form, answer, reasoning=reasoning)

    def _after_reasoning(self, form: AnswerForm, answer: str, reasoning: Callable[[str], str]) -> str:
        """Put any reasoning before the answer. `reasoning` writes thoughts, their closer and then its argument."""
        if form.reasoning not in ("open", "possible"):
            return answer
        line_breaks = self._rules.terminal(r"/\n{1,3}/")  # MiniMax writes three before a call.
        reasoned = reasoning(self._rules.rule(f"{line_breaks}? {answer}"))
        opening = rf'"\n"? {self._markers.literal(THINK)}'
        if form.reasoning == "possible":
            return f"{opening} {reasoned} | {answer}"
        if self._markers.token(THINK):  # The model may repeat the opener that ends its prompt.
            return f"({opening})? {reasoned}"
        return reasoned

    def _output(self, output: StructuredOutputsParams, form: AnswerForm) -> str:
        if output.regex is not None:
            require_cheap(output.regex, self._budget)
            if not output.regex:
                return '""'
            return self._rules.terminal(f"/{regex_to_lark(output.regex, 'dw')}/")
        if output.choice is not None:
            self._budget.spend(limits.CHOICES, len(output.choice))
            return self._rules.terminal(self._rules.choice(output.choice))
        schema = _schema_of(output)
        reasoning_markers = [THINK, THINK_END] if form.reasoning else []
        reasoning_tokens = self._markers.tokens(self._markers.unfavoured(reasoning_markers))
        json_rules = JsonRules(self._rules, self._scalars, FORMAT_STYLE, marker_tokens=reasoning_tokens)
        writer = JsonWriter(json_rules, schema, strict=True)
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
