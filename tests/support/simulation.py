"""A scheduler and a pretend device, whose tokens depend on everything that it reads from the pages."""

from collections import defaultdict

from snugllm.scheduler.scheduler import Scheduler
from snugllm.spec.messages import Job
from snugllm.spec.sampling import Sampling
from snugllm.spec.step import NO_TOKEN, PAGE_SIZE, PENDING

VOCAB = 40
POISON = VOCAB  # a token whose embedding is NaN


def state_after(tokens, state=0):
    for token in tokens:
        state = hash((state, token))
    return state


def answer_alone(job):
    answer = []
    while len(answer) < job.max_tokens and not (answer and answer[-1] in job.stop_token_ids):
        answer.append(state_after(job.prompt + answer) % VOCAB)
    return answer


class Device:
    def __init__(self):
        self.cache = {}  # (page, offset): token
        self.last_sampled = {}
        self.counted = {}  # slot: the request whose penalties it counts

    def run(self, step):
        for span in step.spans:  # As in a layer, all writes come before any read.
            for position, token in enumerate(span.tokens, span.start):
                self.cache[_place(span, position)] = self.last_sampled[span.slot] if token == PENDING else token
        # At worst, a NaN among the values reaches earlier tokens of its span, and the step's other prompts.
        spoilt = [span for span in step.spans if any(self.cache[_place(span, i)] == POISON for i in range(span.end))]
        if any(len(span.tokens) > 1 for span in spoilt):
            spoilt += [span for span in step.spans if len(span.tokens) > 1]
        for span in spoilt:
            self.cache.update({_place(span, i): POISON for i in range(span.start, span.end)})
        sampled = []
        for span in step.spans:
            if span.history:
                assert len(span.history.prompt) + len(span.history.output) == span.end
                self.counted[span.slot] = span.request_id
            if span.samples and span.sampling.penalised:
                assert self.counted[span.slot] == span.request_id
            read = [self.cache[_place(span, i)] for i in range(span.end)]
            sampled.append(NO_TOKEN if POISON in read else state_after(read) % VOCAB)
            self.last_sampled[span.slot] = max(sampled[-1], 0)
        return sampled


def _place(span, position):
    return span.pages[position // PAGE_SIZE], position % PAGE_SIZE


class Simulation:
    """Drives the scheduler as the engine does, one step ahead, and checks every step."""

    def __init__(self, limits, is_late=lambda: False, kind=Scheduler):
        self.limits, self.scheduler, self.device = limits, kind(limits), Device()
        self.is_late, self.late = is_late, set()  # with their masks
        self.is_waiting = lambda: False  # for another node
        self.in_flight = None
        self.answers, self.finished = defaultdict(list), {}

    def tick(self):
        previous, step = self.in_flight, self.scheduler.schedule(held=self.late)
        assert step or previous or self.late or self.scheduler.idle or self.is_waiting(), "stuck"
        if step:
            self._check(step, previous[0].spans if previous else [])
        self.in_flight = step and (step, self.device.run(step))
        for update in self.scheduler.complete(*previous, {}) if previous else []:
            assert update.request_id not in self.finished
            self.answers[update.request_id].append(update.token)
            if update.finish_reason:
                self.finished[update.request_id] = update.finish_reason
        self.late = {request_id for request_id in self.late if self.is_late()}
        if step and (late := {span.request_id for span in step.spans if span.samples and self.is_late()}):
            self.in_flight = self.scheduler.withdraw(step, late), self.in_flight[1]
            self.device.counted = {slot: each for slot, each in self.device.counted.items() if each not in late}
            self.late |= late

    def run(self, *jobs):
        for job in jobs:
            self.scheduler.add(job)
        for _ in range(100_000):
            if self.scheduler.idle:
                assert self.scheduler.pool.available == self.limits.pages, "a page leaked"
                return
            self.tick()
        raise AssertionError("a request never ended")

    def _check(self, step, earlier):
        assert step.shape.tokens <= self.limits.max_num_batched_tokens
        assert all(len(span.tokens) == 1 for span in step.spans[: step.shape.decodes])
        assert len({span.slot for span in step.spans}) == len(step.spans)
        writer, slot_holder = {}, {}
        for span in (*earlier, *step.spans):
            assert 0 <= span.slot < self.limits.max_num_seqs
            assert slot_holder.setdefault(span.slot, span.request_id) == span.request_id
            assert span.start < span.end <= self.limits.max_model_len
            for page in _written(span):
                assert writer.setdefault(page, span.request_id) == span.request_id, "a page has two writers"
        for span in step.spans:
            for other in earlier:
                assert other.request_id == span.request_id or not set(_written(span)) & set(other.pages)


def _written(span):
    return span.pages[span.start // PAGE_SIZE :]


def random_job(rng, request_id, context, earlier):
    length = rng.randint(1, context - 1)
    shared = rng.choice(earlier) if earlier and rng.random() < 0.6 else None
    prefix = (shared.prompt + answer_alone(shared))[: rng.randint(0, length)] if shared else []
    prompt = prefix + [rng.randrange(VOCAB) for _ in range(length - len(prefix))]
    sampling = Sampling(presence_penalty=rng.choice([0.0, 1.0]))
    stops = frozenset(rng.sample(range(VOCAB), rng.choice([0, 0, 2])))
    client = rng.choice([0, 0, 1, request_id])
    return Job(request_id, prompt, rng.randint(1, context - length), sampling, stops, client=client)
