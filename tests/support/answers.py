"""These helpers take a model's answer through a `Generation`, cut into tokens in any way."""

import json
import re
import sys
from itertools import pairwise
from typing import NamedTuple

from snugllm import SamplingParams
from snugllm.spec.messages import Job, Update
from snugllm.spec.sampling import Sampling
from snugllm.text.dialects.form import AnswerForm, TagForm
from snugllm.text.dialects.syntaxes import TOOL_SYNTAXES
from snugllm.text.generation import Generation
from snugllm.text.pieces import Answer
from snugllm.text.tools import ToolUse
from tests.support.tokenisers import MARKERS
from tests.support.tools import TOOLS, tool

TEXT = {"type": "string"}
SAVE = tool("save", ["path", "text"], path=TEXT, text=TEXT, tags={"type": "array"}, mode={"type": "integer"})
USE = ToolUse.parse([*TOOLS, SAVE])

_PLAIN = "\ue000"


def plainly(text):
    """Have the markers in a text written in plain tokens, though the vocabulary has tokens for them."""
    return text.replace("<", "<" + _PLAIN)


def encode(frontend, text):
    """Tokenise a text, in which markers may be written `plainly`."""
    return [token for part in text.split(_PLAIN) for token in frontend.encode(part, add_special_tokens=False)]


class StandInTokenizer:
    """This stands for a tokeniser. Besides its markers, it has a token for any text that it is asked for."""

    def __init__(self, markers):
        self.spellings = ["", *markers]
        self.added_tokens = {marker: token for token, marker in enumerate(markers, 1)}
        self.special_ids = frozenset(range(0, len(self.spellings), 2))
        self._marker = re.compile(f"({'|'.join(map(re.escape, markers)) or '(?!)'})")

    def encode(self, text, cut):
        tokens = []
        for part in self._marker.split(text):
            if part in self.added_tokens:
                tokens.append(self.added_tokens[part])
                continue
            for piece in filter(None, cut(part.replace(_PLAIN, ""))):
                tokens.append(len(self.spellings))
                self.spellings.append(piece)
        return tokens

    def decode(self, tokens, *, hidden=()):
        return "".join(self.spellings[token] for token in tokens if token not in hidden)


def whole(text):
    return [text]


def at_random(random):
    def cut(text):
        places = sorted(random.choices(range(len(text) + 1), k=random.randint(0, len(text) // 3 + 1)))
        return [text[start:end] for start, end in pairwise([0, *places, len(text)])]

    return cut


def generate(name, text, *, cut=list, markers=MARKERS, reasoning="possible", use=USE, ending="stop", **params):
    """Return the generation of a text. The model ends its turn, meets its `length`, or goes on if `ending` is None.

    `name` is that of a tool syntax, or else the whole form.
    """
    vocabulary = StandInTokenizer(markers)
    tokens = vocabulary.encode(text, cut)
    form = name if isinstance(name, AnswerForm) else TagForm(reasoning, TOOL_SYNTAXES.get(name), use)
    job = Job(0, [0], len(tokens) + 1, Sampling(), frozenset({0}), None)
    generation = Generation(job, SamplingParams(**params), vocabulary, form)
    for update in [*(Update(0, token, None, 0) for token in tokens), Update(0, 0, ending, 0)]:
        if not generation.finish_reason:
            generation.advance(update)
    return generation


class Result(NamedTuple):
    reasoning: str
    content: str
    calls: list  # of names and arguments, which stay text if they are no JSON


def result_of(generation):
    answer = Answer.of(generation.pieces)
    calls = []
    for call in answer.calls:
        try:
            calls.append((call.name, json.loads(call.arguments)))
        except ValueError:
            assert not generation.ends_in_calls
            calls.append((call.name, call.arguments))
    return Result(answer.reasoning, answer.content, calls)


def read(name, text, **options):
    """Read an answer with and without tokens for its markers, whole and by characters. All four must agree."""
    vocabularies = [options.pop("markers")] if "markers" in options else [MARKERS, []]
    first, *others = (
        result_of(generate(name, text, cut=cut, markers=markers, **options))
        for markers in vocabularies
        for cut in (whole, list)
    )
    assert others == [first] * len(others)
    return first


def calls_made_by(work):
    """Count calls of functions, built-in ones too. Unlike time, that is the same on every machine."""
    events = []
    sys.setprofile(lambda frame, event, argument: events.append(event))
    try:
        work()
    finally:
        sys.setprofile(None)
    return events.count("call") + events.count("c_call")
