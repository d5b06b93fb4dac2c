"""The threads that make masks: what they compile, what they skip, and whom they keep waiting."""

import threading
import time

import pytest
from llguidance import LLTokenizer

from snugllm.runtime import guides as module
from snugllm.runtime.guides import Guides
from snugllm.spec.messages import Job, Update
from snugllm.spec.sampling import Sampling

DIGITS = "start: /[0-9]{3}x/"
ONE = ord("1")


@pytest.fixture
def guides():
    made = Guides()
    made.tokenizer = LLTokenizer("byte")
    return made


@pytest.fixture
def compiled(monkeypatch):
    """The grammars that have been compiled. One with the comment `slow` first waits for the `gate`."""

    class Grammars(list):
        gate = threading.Event()

    grammars, compile_grammar = Grammars(), module.compile_grammar

    def record(tokenizer, grammar):
        grammars.append(grammar)
        if "slow" in grammar:
            grammars.gate.wait(60)
        return compile_grammar(tokenizer, grammar)

    monkeypatch.setattr(module, "compile_grammar", record)
    yield grammars
    grammars.gate.set()


def begin(guides, requests, grammar):
    for request in requests:
        guides.add(Job(request, [1], 100, Sampling(masked=True), frozenset(), grammar))
    for request in requests:
        guides.begin(request)


def masks(guides, requests):
    deadline = time.monotonic() + 10
    found = guides.collect(requests, lambda: time.monotonic() < deadline)
    assert found.keys() == set(requests)
    return found


def allowed(mask):
    return bytes(token for token in range(256) if mask.bits[token // 8] >> token % 8 & 1)


def large(number):
    return f"{DIGITS}\n// slow {number} {'.' * 100_000}"


def test_a_requests_jobs_compile_their_grammar_once_and_go_their_own_ways(guides, compiled):
    begin(guides, range(128), DIGITS)
    masks(guides, range(128))
    for request in (0, 0, 0, 1):
        guides.advance(Update(request, ONE, None, 0))
        found = masks(guides, [0, 1, 2])
    assert [allowed(found[request]) for request in range(3)] == [b"x", b"0123456789", b"0123456789"]
    assert compiled == [DIGITS]


def test_large_grammars_keep_no_small_one_waiting_and_are_skipped_once_dropped(guides, compiled):
    for request in range(8):
        begin(guides, [request], large(request))
    begin(guides, [8], DIGITS)
    assert allowed(masks(guides, [8])[8]) == b"0123456789"
    for request in range(1, 7):
        guides.drop(request)
    compiled.gate.set()
    masks(guides, [0, 7])
    assert sorted(compiled) == [DIGITS, large(0), large(7)]


def test_the_masks_of_many_jobs_keep_no_other_grammar_waiting(guides, monkeypatch):
    gate, next_mask = threading.Event(), module._next_mask
    monkeypatch.setattr(
        module, "_next_mask", lambda matcher, token: (token != ONE or gate.wait(60)) and next_mask(matcher, token)
    )
    begin(guides, range(16), DIGITS)
    begin(guides, [16], "start: /ab/")
    masks(guides, range(17))
    try:
        for request in range(16):
            guides.advance(Update(request, ONE, None, 0))
        guides.advance(Update(16, ord("a"), None, 0))
        assert allowed(masks(guides, [16])[16]) == b"b"
    finally:
        gate.set()


def test_a_job_that_spoils_the_shared_lexer_fails_alone(guides):
    begin(guides, [0, 1], f"start: /aa{'.?' * 1500}z|bcd/")
    masks(guides, [0, 1])
    guides.advance(Update(1, ord("b"), None, 0))
    masks(guides, [1])
    for _ in range(2):
        guides.advance(Update(0, ord("a"), None, 0))
        error = masks(guides, [0])[0].error
    assert "lexer error" in error
    guides.advance(Update(1, ord("c"), None, 0))
    mask = masks(guides, [1])[1]
    assert (mask.error, allowed(mask)) == (None, b"d")
