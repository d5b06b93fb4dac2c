"""These helpers ask a request's grammar what it allows, and what the parser makes of that."""

import random

import numpy as np

from snugllm import SamplingParams, StructuredOutputsParams
from snugllm.spec.messages import Update
from snugllm.text.chat import ChatPrompt
from snugllm.text.dialects.form import TagForm
from snugllm.text.dialects.syntaxes import TOOL_SYNTAXES
from snugllm.text.grammar import compile_grammar
from snugllm.text.pieces import Answer
from snugllm.text.tools import ToolUse
from tests.support.tokenisers import END

CLOSERS = [
    "</think>",
    '"',
    "}",
    "]",
    END,
    "</arg_value>",
    "</arg_value><arg_key>",
    "</arg_value></tool_call>",
    "</arg_value>\n<arg_key>",
    "</arg_value>\n</tool_call>",
    "\n</parameter>",
    "\n</parameter>\n<parameter=",
    "\n</parameter>\n</function>\n</tool_call>",
    '</parameter>\n<parameter name="',
    "</parameter>\n</invoke>",
    '<|"|>',
    "\n</minimax:tool_call>",
]


def form_of(syntax, parameters, choice="required", *, strict=False, reasoning=None):
    """Return the form of an answer with one tool, whose name is `act`."""
    function = {"name": "act", "parameters": parameters, "strict": strict}
    return TagForm(reasoning, TOOL_SYNTAXES[syntax], ToolUse.parse([{"function": function}], choice))


def start(frontend, form, logit_bias=None, **output):
    structured_outputs = StructuredOutputsParams(**output) if output else None
    params = SamplingParams(structured_outputs=structured_outputs, logit_bias=logit_bias)
    (generation,) = frontend.start(ChatPrompt([1], form), params)
    return generation, compile_grammar(frontend.grammar_tokenizer, generation.job.grammar)


def accepts(frontend, matcher, text):
    matcher = matcher.deep_copy()
    return matcher.consume_tokens(frontend.encode(text)) and matcher.is_accepting()


def allows(frontend, form, text, **output):
    return accepts(frontend, start(frontend, form, **output)[1], text)


def allowed_tokens(matcher):
    return np.flatnonzero(np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little"))


def answer_to(frontend, form, tokens, **output):
    """Return the parsed answer of a model that writes these tokens and then ends. Its mask must allow each."""
    generation, matcher = start(frontend, form, **output)
    for place, token in enumerate([*tokens, min(generation.job.stop_token_ids)]):
        assert token in allowed_tokens(matcher), f"The grammar stops after {frontend.decode(tokens[:place])!r}."
        _write(generation, matcher, token)
    return Answer.of(generation.pieces)


def wander(frontend, form, seed, phrases=CLOSERS, **output):
    """Return a random answer from a writer who likes the `phrases`, which by default close what is open."""
    generation, matcher = start(frontend, form, **output)
    rng = random.Random(seed)
    favourites = [frontend.encode(phrase) for phrase in phrases]
    while not generation.finish_reason:
        assert len(generation.token_ids) < 20_000
        tokens = rng.choice(favourites)
        if matcher.validate_tokens(tokens) < len(tokens):
            tokens = [int(rng.choice(allowed_tokens(matcher)))]
        for token in tokens:
            _write(generation, matcher, token)
    return Answer.of(generation.pieces)


def _write(generation, matcher, token):
    assert matcher.consume_token(token), matcher.get_error()
    generation.advance(Update(0, token, "stop" if token in generation.job.stop_token_ids else None, 0))
