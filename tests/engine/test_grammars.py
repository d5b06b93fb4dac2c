"""The threads that make masks: what they compile, what they skip, and whom they keep waiting."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from llguidance import LLTokenizer

from snugllm.engine.grammars import matchers, threads
from snugllm.engine.grammars.masks import Grammars
from snugllm.spec.messages import Job, Update
from snugllm.spec.sampling import Sampling

DIGITS = "start: /[0-9]{3}x/"
ONE = ord("1")


@pytest.fixture
def grammars():
    return Grammars(lambda: LLTokenizer("byte"))


@pytest.fixture
def compiled(monkeypatch):
    """The grammars that have been compiled. One with the comment `slow` first waits for the `gate`."""

    class Compiled(list):
        gate = threading.Event()

    grammars = Compiled()
    compile_grammar = matchers.compile_grammar

    def record(tokenizer, grammar):
        grammars.append(grammar)
        if "slow" in grammar:
            grammars.gate.wait(60)
        return compile_grammar(tokenizer, grammar)

    monkeypatch.setattr(matchers, "compile_grammar", record)
    yield grammars
    grammars.gate.set()


def begin(grammars, requests, grammar):
    for request in requests:
        grammars.add(Job(request, [1], 100, Sampling(masked=True), frozenset(), grammar))
    for request in requests:
        grammars.begin(request)


def masks(grammars, requests):
    deadline = time.monotonic() + 10
    found = grammars.collect(requests, {}, lambda: time.monotonic() < deadline)
    assert found.keys() == set(requests)
    return found


def allowed(mask):
    return bytes(token for token in range(256) if mask.bits[0][token // 8] >> token % 8 & 1)


def large(number):
    return f"{DIGITS}\n// slow {number} {'.' * 100_000}"


def test_a_requests_jobs_compile_their_grammar_once_and_go_their_own_ways(grammars, compiled):
    begin(grammars, range(128), DIGITS)
    masks(grammars, range(128))
    for request in (0, 0, 0, 1):
        grammars.advance([Update(request, ONE, None, 0)])
        found = masks(grammars, [0, 1, 2])
    assert [allowed(found[request]) for request in range(3)] == [b"x", b"0123456789", b"0123456789"]
    assert compiled == [DIGITS]


def test_large_grammars_keep_no_small_one_waiting_and_are_skipped_once_dropped(grammars, compiled):
    for request in range(8):
        begin(grammars, [request], large(request))
    begin(grammars, [8], DIGITS)
    assert allowed(masks(grammars, [8])[8]) == b"0123456789"
    for request in range(1, 7):
        grammars.drop(request)
    compiled.gate.set()
    masks(grammars, [0, 7])
    assert sorted(compiled) == [DIGITS, large(0), large(7)]


def test_a_turn_that_begins_late_still_has_a_task(monkeypatch):
    monkeypatch.setattr(threads, "_TURN", -1)
    with ThreadPoolExecutor(1) as pool:
        assert threads.SerialExecutor(pool).submit(lambda: "done").result(timeout=10) == "done"


def test_the_masks_of_many_jobs_keep_no_other_grammar_waiting(grammars, monkeypatch):
    gate = threading.Event()
    next_mask = matchers._next_mask
    monkeypatch.setattr(
        matchers, "_next_mask", lambda matcher, token: (token != ONE or gate.wait(60)) and next_mask(matcher, token)
    )
    begin(grammars, range(16), DIGITS)
    begin(grammars, [16], "start: /ab/")
    masks(grammars, range(17))
    try:
        for request in range(16):
            grammars.advance([Update(request, ONE, None, 0)])
        grammars.advance([Update(16, ord("a"), None, 0)])
        assert allowed(masks(grammars, [16])[16]) == b"b"
    finally:
        gate.set()


def test_a_job_that_spoils_the_shared_lexer_fails_alone(grammars):
    begin(grammars, [0, 1], f"start: /aa{'.?' * 1500}z|bcd/")
    masks(grammars, [0, 1])
    grammars.advance([Update(1, ord("b"), None, 0)])
    masks(grammars, [1])
    for _ in range(2):
        grammars.advance([Update(0, ord("a"), None, 0)])
        error = masks(grammars, [0])[0].error
    assert "lexer error" in error
    grammars.advance([Update(1, ord("c"), None, 0)])
    mask = masks(grammars, [1])[1]
    assert (mask.error, allowed(mask)) == (None, b"d")
