"""The host's work for a step does not grow with the context. `benchmarks/host_work.py` times it."""

import itertools

import pytest

from snugllm.scheduler.request import Request
from snugllm.scheduler.scheduler import Scheduler
from snugllm.spec.commands import RunStep
from snugllm.spec.messages import Job, frame
from snugllm.spec.sampling import Sampling
from snugllm.spec.step import PAGE_SIZE, StepResult
from tests.support.simulation import Simulation, limits_of


def advance(scheduler):
    step = scheduler.schedule()
    scheduler.complete(step, StepResult([[1]] * len(step.spans), {}))
    return step


def decode_steps(context):
    """Return the decode steps of four requests, over a page's worth of tokens."""
    scheduler = Scheduler(limits_of(2 * context, seqs=4, budget=4 * context, pages=context))
    for request_id in range(4):
        scheduler.add(Job(request_id, [request_id] * context, max_tokens=100))
    advance(scheduler)
    return [advance(scheduler) for _ in range(PAGE_SIZE + 1)]


def test_a_decode_sends_one_page_however_long_its_context():
    short = decode_steps(256)
    long = decode_steps(32768)
    assert {len(span.pages) for step in long for span in step.spans} == {1}
    for ours, theirs in zip(long, short, strict=True):
        assert len(frame(RunStep(ours))) <= len(frame(RunStep(theirs))) + 4 * 4  # Larger numbers take more bytes.


@pytest.mark.parametrize("snapshots", [None, 4])
def test_a_request_that_waits_for_room_is_not_matched_again_at_each_step(snapshots, monkeypatch):
    scheduler = Scheduler(limits_of(8192, seqs=4, budget=8192, pages=300, snapshots=snapshots))
    scheduler.add(Job(0, [1] * 4001, max_tokens=100))
    scheduler.add(Job(1, [1] * 4001 + [2] * 2000, max_tokens=1))
    for _ in range(3):
        advance(scheduler)
    digest = Request.digest
    asked = []

    def record(request, page):
        asked.append(request.job.request_id)
        return digest(request, page)

    monkeypatch.setattr(Request, "digest", record)
    for _ in range(40):
        advance(scheduler)
    assert scheduler.load.waiting == 1
    assert asked == [0, 0]  # for the two pages that the running request has filled


def test_a_late_mask_does_not_send_the_history_again():
    is_late = itertools.cycle([True, True, False])
    simulation = Simulation(limits_of(128, seqs=1, budget=128, pages=8), is_late=lambda: next(is_late))
    simulation.hits([1] * 50, max_tokens=20, sampling=Sampling(masked=True, presence_penalty=1.0))
    assert simulation.device.recalled > 0
    assert simulation.device.computed == 50 + 19
    assert simulation.device.histories == 1
