"""This module writes what an answer must look like as one grammar, in llguidance's dialect of Lark."""

import json
from collections.abc import Mapping, Set
from typing import Any

from llguidance import LLTokenizer, regex_to_lark

from snugllm.spec.errors import BadInputError, as_bad_input
from snugllm.spec.messages import GrammarVocabulary
from snugllm.spec.sampling import StructuredOutputsParams
from snugllm.text import schemas
from snugllm.text.constraints import limits
from snugllm.text.constraints.channels import ChannelWriter
from snugllm.text.constraints.gbnf import GbnfWriter
from snugllm.text.constraints.json_values import FORMAT_STYLE, JsonRules, JsonWriter
from snugllm.text.constraints.limits import CannotFollowError
from snugllm.text.constraints.markers import Markers
from snugllm.text.constraints.patterns import require_cheap
from snugllm.text.constraints.rules import Rules, compile_grammar, explain
from snugllm.text.constraints.scalars import Scalars
from snugllm.text.constraints.strings import QuotedStrings
from snugllm.text.constraints.tags import TagWriter
from snugllm.text.constraints.xtml import XtmlWriter
from snugllm.text.dialects.form import AnswerForm, ChannelForm, XtmlForm
from snugllm.text.references import DEEPEST_SCHEMA

__all__ = ["GrammarWriter", "compile_grammar", "explain", "grammar_tokenizer", "needs_grammar", "schema_of"]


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
    return bool(output) or form.tools.needs_grammar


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
        content = self._output(output, form) if output else None
        if isinstance(form, ChannelForm):
            return ChannelWriter(self._rules, self._markers, self._scalars).write(form, content)
        if isinstance(form, XtmlForm):
            return XtmlWriter(self._rules, self._markers, self._scalars).write(form, content)
        return TagWriter(self._rules, self._markers, self._scalars).write(form, content)

    def _output(self, output: StructuredOutputsParams, form: AnswerForm) -> str:
        if output.regex is not None:
            require_cheap(output.regex, self._budget)
            if not output.regex:
                return '""'
            return self._rules.terminal(f"/{regex_to_lark(output.regex, 'dw')}/")
        if output.grammar is not None:
            return GbnfWriter(self._rules, output.grammar).write()
        if output.choice is not None:
            self._budget.spend(limits.CHOICES, len(output.choice))
            return self._rules.terminal(self._rules.choice(output.choice))
        schema = schema_of(output)
        strings = QuotedStrings(self._rules, self._markers, self._scalars, self._markers.unfavoured(form.inner_markers))
        json_rules = JsonRules(self._rules, self._scalars, FORMAT_STYLE, strings)
        writer = JsonWriter(json_rules, schema, strict=True)
        value = writer.value([schema])
        writer.brancher.require_exclusive()
        if value is None:
            raise CannotFollowError("Unsatisfiable schema: no value fits it. Correct it.")
        return value


def schema_of(output: StructuredOutputsParams) -> Mapping[str, Any]:
    schema: Any = output.json
    if isinstance(schema, str):
        limits.SCHEMA_TEXT.require(len(schema))
        schema = json.loads(schema)
    if schema is None:
        return {"type": "object"}
    if not isinstance(schema, Mapping):
        raise BadInputError("A JSON schema must be an object.")
    schemas.require_depth(schema, DEEPEST_SCHEMA, "The schema")
    return schema
