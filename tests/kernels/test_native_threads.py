"""The pool, and the worker that serves a GPU. Here a Python thread plays the GPU."""

import ctypes
import multiprocessing
import os
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from threading import Event

import psutil
import pytest
import torch

from snugllm.kernels import native
from snugllm.kernels.backend import NATIVE, Target
from snugllm.kernels.experts.cpu_worker import Stacks, Worker
from snugllm.kernels.experts.fused import FusedExperts
from snugllm.kernels.experts.handoff import DONE, GUESSES, POSTED, SIGNALS, TOKENS, Mailbox
from snugllm.kernels.experts.route import Routing
from snugllm.kernels.matmul.linear import Linear
from snugllm.spec.activation import GELU_TANH, SILU
from snugllm.spec.errors import OffPlanError
from tests.support.matrices import matrix
from tests.support.operations import experts, linear
from tests.support.parity import relative_error

HIDDEN, WIDTH, SLOTS, TOP_K, MAX_TOKENS = 150, 70, 5, 3, 24
ACQUIRE, RELEASE = 2, 3


@pytest.fixture(autouse=True)
def three_threads():
    native.set_threads(3)
    yield
    native.set_threads()


def result(operation):
    operation.native(out := operation.output())
    return out


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.0005)


def threads_now():
    return {thread.id for thread in psutil.Process().threads()}


def asleep(thread):
    try:
        return psutil.Process(thread).status() == psutil.STATUS_SLEEPING
    except psutil.NoSuchProcess:  # An earlier pool's helper may start late, and it leaves at once.
        return True


def test_results_do_not_depend_on_the_threads_or_on_who_else_calls():
    operations = [experts(torch.bfloat16, tokens, 6, 2, HIDDEN, WIDTH) for tokens in (1, 5, 70)]
    operations.append(linear(torch.bfloat16, 2, 300, HIDDEN, "int4"))
    operations.append(linear(torch.float32, 3, 300, 512, "q6_k"))
    operations += [experts(torch.bfloat16, tokens, 6, 2, HIDDEN, WIDTH, kind="int4-zeros") for tokens in (1, 70)]
    native.set_threads(1)
    expected = [result(operation) for operation in operations]

    def repeat(index):
        for turn in range(20):
            if index == 0:
                native.set_threads(1 + turn % 5)
            assert torch.equal(result(operations[index]), expected[index])

    with ThreadPoolExecutor(len(operations)) as callers:
        list(callers.map(repeat, range(len(operations))))


def test_an_idle_pool_sleeps_and_a_smaller_one_ends_its_threads():
    native.set_threads(1)
    before = threads_now()
    native.set_threads(4)
    wait_until(lambda: len(threads_now() - before) >= 3)
    result(linear(torch.float32, 1, 300, HIDDEN, "plain"))
    helpers = threads_now() - before
    wait_until(lambda: all(map(asleep, helpers)))
    native.set_threads(1)
    wait_until(lambda: not helpers & threads_now())


def test_placing_a_stack_keeps_its_contents():
    stack = matrix("plain", torch.bfloat16, 2 * WIDTH, HIDDEN, stack=(SLOTS,))
    before = stack.values.clone()
    native.place(stack, parts=2)
    assert torch.equal(stack.values, before)


def test_without_the_library_no_operation_is_covered(monkeypatch):
    operation = Linear(torch.ones(1, 8), matrix("plain", torch.float32, 8, 8))
    assert not NATIVE.refusal(operation, Target(None, has_native=native.available()))
    monkeypatch.setattr(native, "available", lambda: False)
    assert NATIVE.refusal(operation, Target(None, has_native=native.available()))
    assert native.paths() == []


@pytest.mark.skipif("tsan" in os.environ.get("LD_PRELOAD", ""), reason="the sanitiser bars threads in a forked child")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_forked_during_a_job_has_a_pool_of_its_own():
    operation, stop = linear(torch.float32, 64, 2000, 512, "plain"), Event()
    expected = result(operation)

    def keep_busy():
        while not stop.is_set():
            result(operation)

    def check():
        assert (result(operation).numpy() == expected.numpy()).all()  # torch's own threads do not survive a fork.
        wait_until(lambda: len(threads_now()) >= 3)  # A job does not wait for its helpers to start.

    child = multiprocessing.get_context("fork").Process(target=check)
    with ThreadPoolExecutor(1) as other:
        other.submit(keep_busy)
        child.start()
        stop.set()
    child.join(60)
    child.kill()
    assert child.exitcode == 0


class Gpu:
    """Its signals are atomic, so that the thread sanitiser sees the order that a GPU's fences give."""

    atomics = ctypes.CDLL("libatomic.so.1")

    def __init__(self, scratch_shortfall=0, activation=SILU):
        self.activation = activation
        self.signals = torch.zeros(SIGNALS, dtype=torch.int32)
        self.x, self.out = torch.empty(MAX_TOKENS, HIDDEN, dtype=torch.bfloat16), torch.empty(MAX_TOKENS, HIDDEN)
        self.slots, self.weights = torch.empty(MAX_TOKENS, TOP_K, dtype=torch.int32), torch.empty(MAX_TOKENS, TOP_K)
        shapes = ((2 * WIDTH, HIDDEN), (HIDDEN, WIDTH))
        self.layers = [
            Stacks(*(matrix(kind, torch.bfloat16, *shape, stack=(SLOTS,)) for shape in shapes))
            for kind in ("plain", "fp8-channel", "int4-zeros")
        ]
        self.guesses = torch.randint(-1, SLOTS, (len(self.layers), GUESSES), dtype=torch.int32)
        mailbox = Mailbox(self.signals, self.x, self.slots, self.weights, self.out, self.guesses)
        scratch = torch.empty(Worker.scratch_bytes(mailbox, self.layers) - scratch_shortfall, dtype=torch.uint8)
        self.worker = Worker(mailbox, self.layers, scratch, activation)

    def request(self, layer, tokens):
        self.x.normal_()
        self.weights.uniform_()
        self.slots.random_(-1, SLOTS)[1] = -1
        self.out.fill_(torch.nan)
        self.signals[TOKENS] = tokens
        self.store(POSTED, layer + 1)

    def check_answer(self, layer, tokens):
        wait_until(lambda: self.load(DONE) == 1)
        self.store(DONE, 0)
        assert self.load(POSTED) == 0
        slot_of = torch.tensor([*range(SLOTS), -1])
        operation = FusedExperts(self.x, Routing(self.slots, self.weights), slot_of, **self.layers[layer]._asdict())
        replace(operation, x=self.x.float(), activation=self.activation).reference(
            expected := torch.empty_like(self.out)
        )
        tolerance = 2e-2 if operation.down.layout.kind == "int4" else 1e-2  # It takes int8 activations.
        assert torch.dist(self.out[:tokens], expected[:tokens]) <= tolerance * expected[:tokens].norm()
        assert not self.out[1:tokens][:1].any()
        assert self.out[tokens:].isnan().all()

    def store(self, signal, value):
        self._atomic("store")(ctypes.c_void_p(self.signals[signal].data_ptr()), value, RELEASE)

    def load(self, signal):
        return self._atomic("load")(ctypes.c_void_p(self.signals[signal].data_ptr()), ACQUIRE)

    def _atomic(self, verb):
        return getattr(ctypes.CDLL(None), f"__tsan_atomic32_{verb}", None) or self.atomics[f"__atomic_{verb}_4"]


@pytest.fixture(params=["native", "python"])
def gpu(request, monkeypatch):
    torch.manual_seed(0)
    with monkeypatch.context() as patch:
        patch.setattr(native, "available", lambda: request.param == "native")
        gpu = Gpu()
    yield gpu
    gpu.worker.close()


def test_the_worker_answers_each_layer(gpu):
    for tokens in (1, 2, MAX_TOKENS, 7):
        gpu.worker.expect(len(gpu.layers))
        for layer in range(len(gpu.layers)):
            gpu.request(layer, tokens)
            gpu.check_answer(layer, tokens)


@pytest.mark.parametrize("has_native", [True, False], ids=["native", "python"])
def test_the_worker_applies_its_activation(has_native, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(native, "available", lambda: has_native)
        gpu = Gpu(activation=GELU_TANH)
    gpu.worker.expect(1)
    gpu.request(0, 3)
    gpu.check_answer(0, 3)
    gpu.worker.close()


def test_no_guess_changes_a_bit_of_the_result():
    results = []
    for guess in range(-1, SLOTS):
        torch.manual_seed(0)
        gpu = Gpu()
        gpu.guesses[:, 0] = guess
        gpu.worker.expect(2)
        for layer in range(2):
            gpu.request(layer, 4)
            gpu.check_answer(layer, 4)
        gpu.worker.close()
        results.append(gpu.out[:4])
    assert all(torch.equal(each, results[0]) for each in results)


def test_the_worker_looks_only_for_expected_jobs(gpu):
    gpu.request(1, 3)
    time.sleep(0.02)
    assert (gpu.load(POSTED), gpu.load(DONE)) == (2, 0)
    gpu.worker.expect(1)
    gpu.check_answer(1, 3)


def test_the_worker_answers_a_late_job_and_closes_with_another_outstanding(gpu):
    gpu.worker.expect(2)
    time.sleep(0.02)
    gpu.request(0, 2)
    gpu.check_answer(0, 2)
    gpu.worker.close()
    with pytest.raises(AssertionError, match="closed"):
        gpu.worker.expect(1)


@pytest.mark.parametrize(("layer", "tokens"), [(3, 1), (0, MAX_TOKENS + 1)])
def test_a_job_out_of_range_gets_no_answer(layer, tokens):
    gpu = Gpu()
    gpu.worker.expect(1)
    gpu.request(layer, tokens)
    wait_until(lambda: gpu.load(POSTED) == 0)
    gpu.worker.close()
    assert gpu.load(DONE) == 0
    assert gpu.out.isnan().all()


def test_the_worker_shares_the_pool_with_other_callers():
    gpu, operation = Gpu(), linear(torch.float32, 20, 300, HIDDEN, "plain")
    operation.reference(expected := operation.output())
    gpu.worker.expect(10)
    for _ in range(10):
        gpu.request(0, MAX_TOKENS)
        assert relative_error(result(operation), expected) < 1e-5
        gpu.check_answer(0, MAX_TOKENS)


def test_the_worker_refuses_too_little_scratch():
    with pytest.raises(OffPlanError, match="scratch"):
        Gpu(scratch_shortfall=1)
