"""The real engine and scheduler run here on a pretend device, whose tokens depend on everything that it reads."""

import math
import random
from collections import Counter, defaultdict
from functools import reduce
from types import SimpleNamespace
from typing import NamedTuple

from msgspec.structs import replace

from snugllm.engine.loop import Engine
from snugllm.engine.ranks.membership import LeadingRank
from snugllm.scheduler.scheduler import Scheduler
from snugllm.spec.copies import InPages, InRamPages, InRamSnapshot, InSlot, InSnapshot
from snugllm.spec.limits import Limits
from snugllm.spec.messages import Abort, Job
from snugllm.spec.sampling import Sampling, TokenScore
from snugllm.spec.step import NO_TOKEN, PAGE_SIZE, PENDING, StepResult
from snugllm.system.site import ALONE
from tests.support.drafters import draft_in_turn

VOCAB = 40
POISON = VOCAB  # a token whose embedding is NaN


class State(NamedTuple):
    """A state is a true recurrence. It knows no positions, and a token that it has taken in cannot be taken out."""

    digest: int = 0
    is_nan: bool = False

    def after(self, tokens):
        digest = reduce(lambda digest, token: hash((digest, token)), tokens, self.digest)
        return State(digest, is_nan=self.is_nan or POISON in tokens)


def token_after(tokens):
    return State().after(tokens).digest % VOCAB


def answer_alone(job):
    answer = []
    while len(answer) < job.max_tokens and not (answer and answer[-1] in job.stop_token_ids):
        answer.append(token_after(job.prompt + answer))
    return answer


def limits_of(context, seqs, budget, pages, snapshots=None, drafts=0, ram_pages=0, ram_snapshots=0):
    """Return the limits of a model with states, or of one without if `snapshots` is None."""
    return Limits(
        max_model_len=context,
        max_num_seqs=seqs,
        max_num_batched_tokens=budget,
        kv_cache_tokens=pages * PAGE_SIZE,
        has_states=snapshots is not None,
        snapshots=snapshots or 0,
        drafts=drafts,
        ram_pages=ram_pages,
        ram_snapshots=ram_snapshots,
    )


class PretendRunner:
    """A page holds its tokens, and a state is a hash of all that it has taken in. So any mix-up shows."""

    def __init__(self, limits, is_busy):
        self.limits = limits
        self.is_busy = is_busy
        self.pages = defaultdict(lambda: [None] * PAGE_SIZE)
        self.states = {}  # by their place
        self.ram_pages = {}
        self.saving = []  # each save in flight, with what its source held as it began
        self.copied = Counter()  # pages and states, by the type of their source and whether a step waited for them
        self.in_flight = []  # each step, with the pages that it reads by request
        self.computed = 0  # tokens
        self.recalled = 0  # rows of logits that it had kept
        self.histories = 0  # that it has been sent
        self._tables = {}  # by slot: the request, and its pages
        self._last_sampled = {}  # by slot
        self._lengths = {}  # by slot
        self.wrong_rate = 0.3  # of its drafts
        self._rows = []  # of the newest step: each span at its true start, and its drafts
        self.unheeded = set  # the requests whose tokens the scheduler will throw away
        self._random = random.Random(0)
        self._counted = {}  # by slot: the request whose penalties it counts
        self._kept = {}  # by slot: the request whose mask was late, and the context that stands for its logits
        self._contexts = []  # that each span of the newest step has read

    def launch(self, step):
        assert not any(span.has_mask_or_bias or span.slack for span in step.spans)
        self.start(step)
        return self.sample(step, {})

    def start(self, step):
        tables = {span.request_id: self._update_table(span) for span in step.spans}
        self._check(step, tables)
        self.in_flight.append((step, tables))
        self._rows = [(self._located(span), []) for span in step.spans]
        step = replace(step, spans=[span for span, _ in self._rows])
        self._finish_saves()
        if step.only_samples:
            assert not step.copies
            assert not step.saves
            assert not step.drafts
            self._contexts = [self._recall(span) for span in step.spans]
            return
        for copy in step.copies:
            self._fill(copy.target, self._contents(copy.source))
            self.copied[type(copy.source), True] += len(self._contents(copy.source))
        self.saving = [(copy, self._contents(copy.source)) for copy in step.saves]
        for span in step.spans:  # As in a layer, all writes come before any read.
            tokens = [self._last_sampled[span.slot] if token == PENDING else token for token in span.tokens]
            self._write(span, tokens)
            if self.limits.has_states:
                before = self.states[InSlot(span.slot)] if span.start else State()
                self.states[InSlot(span.slot)] = before.after(tokens)
                if span.snapshot:
                    assert span.start < span.snapshot.length < span.end
                    passed = tokens[: span.snapshot.length - span.start]
                    self.states[InSnapshot(span.snapshot.index)] = before.after(passed)
            self.computed += len(tokens)
        # At worst, a NaN among the values reaches earlier tokens of its span, and the step's other prompts.
        spoilt = [span for span in step.spans if POISON in self._read(span)]
        if any(len(span.tokens) > 1 for span in spoilt):
            spoilt += [span for span in step.spans if len(span.tokens) > 1]
        for span in spoilt:
            self._write(span, [POISON] * len(span.tokens))
            self.states[InSlot(span.slot)] = State(is_nan=True)
            if span.snapshot:
                self.states[InSnapshot(span.snapshot.index)] = State(is_nan=True)
        self._contexts = [self._read(span) for span in step.spans]
        for (span, drafts), context in zip(self._rows, self._contexts, strict=True):
            for _ in range(min(step.drafts, span.draft_limit - span.end)):
                drafts.append((token_after(context + drafts) + (self._random.random() < self.wrong_rate)) % VOCAB)
            self._write(span, context[span.start :] + drafts if drafts else [])

    def drafts(self, step):
        return {span.request_id: drafts for span, drafts in self._rows}

    def sample(self, step, masks):
        sampled = []
        scores = {}
        started = self.in_flight[-1]
        for span, (true, _) in zip(step.spans, self._rows, strict=True):
            assert span.start == true.start or span.request_id in self.unheeded(), (
                "a random number has another position"
            )
        drafted = [len(drafts) for _, drafts in self._rows]
        for (span, drafts), context in zip(self._rows, self._contexts, strict=True):
            if span.history:
                self.histories += 1
                assert len(span.history.prompt) + len(span.history.output) == span.end
                self._counted[span.slot] = span.request_id
            if span.samples and span.sampling.penalised:
                assert self._counted[span.slot] == span.request_id
            most = len(masks.get(span.request_id, ())) if span.samples and span.sampling.masked else step.width
            tokens = [NO_TOKEN if POISON in context else token_after(context)]
            while len(tokens) < most and drafts[: len(tokens)] == tokens:
                tokens.append(token_after(context + tokens))
            if not most:
                self._kept[span.slot] = (span.request_id, context)
            sampled.append(tokens[:most])
            self._last_sampled[span.slot] = max(tokens[-1], 0) if most else 0
            self._lengths[span.slot] = span.end + len(tokens) - 1
            if self.limits.has_states and len(tokens) > 1:
                self.states[InSlot(span.slot)] = self.states[InSlot(span.slot)].after(tokens[:-1])
            scores[span.request_id] = [score_after(context[: span.start + 1 + i]) for i in range(len(span.following))]

        def wait():
            assert self.in_flight.pop(0) is started
            return StepResult(sampled, scores, drafted, seconds=1.0)

        return wait

    def reset(self):
        self.in_flight.clear()

    def _finish_saves(self):
        """They take as long as they may, so nothing may have changed what they read."""
        for copy, contents in self.saving:
            assert self._contents(copy.source) == contents, "a step wrote what was being saved"
            self._fill(copy.target, contents)
            self.copied[type(copy.source), False] += len(contents)
        self.saving = []

    def _contents(self, place):
        if isinstance(place, InPages | InRamPages):
            pages = self.pages if isinstance(place, InPages) else self.ram_pages
            return [list(pages[index]) for index in place.indices]
        return [self.states[place]]

    def _fill(self, place, contents):
        if isinstance(place, InPages | InRamPages):
            assert len(set(place.indices)) == len(contents), "a copy writes a page twice"
            assert max(place.indices) < (self.limits.pages if isinstance(place, InPages) else self.limits.ram_pages)
            pages = self.pages if isinstance(place, InPages) else self.ram_pages
            pages.update(zip(place.indices, contents, strict=True))
        else:
            assert not isinstance(place, InRamSnapshot) or place.index < self.limits.ram_snapshots
            [self.states[place]] = contents

    def _located(self, span):
        if span.tokens[0] != PENDING or self.in_flight[-1][0].only_samples:
            assert not span.slack
            return span
        assert span.start <= self._lengths[span.slot] <= span.start + span.slack
        return replace(span, start=self._lengths[span.slot])

    def _update_table(self, span):
        assert span.first_page <= span.start // PAGE_SIZE
        kept = []
        if span.first_page:
            owner, earlier = self._tables[span.slot]
            assert owner == span.request_id
            kept = earlier[: span.first_page]
        pages = [*kept, *span.pages]
        assert len(pages) == span.page_count
        self._tables[span.slot] = (span.request_id, pages)
        return pages

    def _recall(self, span):
        self.recalled += 1
        owner, context = self._kept.pop(span.slot)
        assert (owner, len(context)) == (span.request_id, span.end), "a span samples from another's logits"
        return context

    def _write(self, span, tokens):
        _, pages = self._tables[span.slot]
        for position, token in enumerate(tokens, span.start):
            self.pages[pages[position // PAGE_SIZE]][position % PAGE_SIZE] = token

    def _read(self, span):
        _, pages = self._tables[span.slot]
        context = [token for page in pages for token in self.pages[page]][: span.end]
        if not self.limits.has_states or POISON in context:
            return context
        state = self.states[InSlot(span.slot)]
        if state.is_nan:
            return [POISON] * span.end
        assert state == State().after(context), "a state has taken in a token twice, lacks one, or is another's"
        return context

    def _check(self, step, tables):
        assert len(self.in_flight) <= 1
        assert step.shape.tokens <= self.limits.max_num_batched_tokens
        assert all(len(span.tokens) == 1 for span in step.spans[: step.shape.decodes])
        slots = {InSlot(span.slot) for span in step.spans}
        assert len(slots) == len(step.spans)
        places = [place for copy in step.copies for place in (copy.source, copy.target)]
        assert all(place in slots for place in places if isinstance(place, InSlot)), "a copy's request is not in flight"
        filled = [span.snapshot.index for span in step.spans if span.snapshot]
        assert len(set(filled)) == len(filled), "two spans fill one snapshot"
        assert all(index < self.limits.snapshots for index in filled)
        writers = {}
        slot_holders = {}
        for each, its_tables in [*self.in_flight, (step, tables)]:
            for span in each.spans:
                assert 0 <= span.slot < self.limits.max_num_seqs
                assert slot_holders.setdefault(span.slot, span.request_id) == span.request_id
                assert span.start < span.end <= self.limits.max_model_len
                for page in _written_pages(each, span, its_tables):
                    assert writers.setdefault(page, span.request_id) == span.request_id, "a page has two writers"
        for span in step.spans:
            written = set(_written_pages(step, span, tables))
            for _, earlier in self.in_flight:
                for reader, pages in earlier.items():
                    assert reader == span.request_id or written.isdisjoint(pages), "another step reads a written page"


def _written_pages(step, span, tables):
    return [] if step.only_samples else tables[span.request_id][span.start // PAGE_SIZE :]


def score_after(tokens):
    return TokenScore(math.nan if POISON in tokens else -1.0, token_after(tokens), {})


class PretendGrammars:
    """Each mask that is asked for stays late for as long as `is_late` says so."""

    def __init__(self, is_late):
        self._is_late = is_late
        self.clear()

    def add(self, job):
        if job.sampling.masked:
            self._added.add(job.request_id)

    def begin(self, request_id):
        if request_id in self._added:
            self._is_ready.setdefault(request_id, False)

    def advance(self, updates):
        for update in updates:
            if update.finish_reason:
                self.drop(update.request_id)
            elif update.request_id in self._is_ready:
                self._is_ready[update.request_id] = False

    def drop(self, request_id):
        self._added.discard(request_id)
        self._is_ready.pop(request_id, None)

    def clear(self):
        self._added = set()
        self._is_ready = {}

    def late(self):
        self._is_ready = {request_id: ready or not self._is_late() for request_id, ready in self._is_ready.items()}
        return {request_id for request_id, ready in self._is_ready.items() if not ready}

    def collect(self, requests, drafts, device_is_busy):
        ready = (self._is_ready.keys() - self.late()) & requests
        counts = {each: 1 if self._is_late() else 1 + len(drafts[each]) for each in sorted(ready)}
        return {request_id: SimpleNamespace(bits=[b""] * count, error=None) for request_id, count in counts.items()}

    def linger(self, late):
        pass


class Simulation:
    """This steps an engine as a worker does, checks its cache after every step, and collects the answers."""

    def __init__(self, limits, is_late=lambda: False, is_busy=lambda: True, headroom=0):
        self.scheduler = Scheduler(limits, headroom)
        if limits.drafts:
            draft_in_turn(self.scheduler, limits)
        self.counters = self.scheduler.counters
        self.device = PretendRunner(limits, is_busy)
        self.device.unheeded = self._unheeded
        self.handed_over = []
        grammars = PretendGrammars(is_late)
        self.engine = Engine(self.scheduler, self.device, LeadingRank(ALONE), grammars, self.handed_over.append)
        self.is_waiting = lambda: False  # for another node
        self.jobs = {}
        self.answers = defaultdict(list)
        self.prompt_scores = {}
        self.finished = {}  # each request's reason

    def _unheeded(self):
        return {number for number, each in self.scheduler._requests.items() if each.ended or each.is_spoilt}

    def add(self, *jobs):
        for job in jobs:
            self.jobs[job.request_id] = job
            self.engine.submit(job)

    def abort(self, request_id):
        self.engine.submit(Abort(request_id))
        self.finished.setdefault(request_id, "abort")

    def reset(self):
        """Reset the engine, and return the requests that are lost."""
        self.engine.reset()
        lost = [request_id for request_id in self.jobs if request_id not in self.finished]
        self.finished.update(dict.fromkeys(lost, "abort"))
        return lost

    def tick(self, times=1):
        for _ in range(times):
            if self.engine.idle:
                assert self.scheduler.idle or self.is_waiting(), "stuck"
                return
            for update in self.engine.step():
                assert update.request_id not in self.finished
                self.answers[update.request_id].append(update.token)
                if update.prompt_scores is not None:
                    self.prompt_scores[update.request_id] = update.prompt_scores
                if update.finish_reason:
                    self.finished[update.request_id] = update.finish_reason
            self.scheduler.cache.check()

    def run(self, *jobs):
        self.add(*jobs)
        for _ in range(100_000):
            if self.scheduler.idle:
                self.assert_all_free()
                return
            self.tick()
        raise AssertionError("a request never ended")

    def assert_all_free(self):
        cache = self.scheduler.cache
        assert cache.held_pages == 0, "a page leaked"
        assert cache._slots.available == cache._slots.size, "a slot leaked"
        assert cache._snapshots.available == cache._snapshots.size, "a snapshot leaked"

    def hits(self, prompt, max_tokens=1, **fields):
        """Run a new job to its end, check its answer, and return its count of cached tokens."""
        before = self.counters.cached_tokens
        job = Job(len(self.jobs), prompt, max_tokens, **fields)
        self.run(job)
        self.assert_right(job)
        return self.counters.cached_tokens - before

    def assert_right(self, job):
        answer = self.answers[job.request_id]
        reason = self.finished[job.request_id]
        expected = answer_alone(job)
        if POISON in job.prompt:
            assert reason in ("error", "abort")
        elif reason == "abort":
            assert answer == expected[: len(answer)]
        else:
            assert answer == expected
            assert reason == ("stop" if answer[-1] in job.stop_token_ids else "length")
            if job.sampling.prompt_logprobs is not None:
                scores = [score_after(job.prompt[:end]) for end in range(1, len(job.prompt))]
                assert self.prompt_scores[job.request_id] == scores


def random_job(rng, request_id, context, earlier, scored_rate=0):
    length = rng.randint(1, context - 1)
    prefix = []
    if earlier and rng.random() < 0.6:
        shared = rng.choice(earlier)
        prefix = (shared.prompt + answer_alone(shared))[: rng.choice([length, rng.randint(0, length)])]
    sampling = Sampling(
        presence_penalty=rng.choice([0.0, 1.0]),
        masked=rng.random() < 0.5,
        prompt_logprobs=0 if rng.random() < scored_rate else None,
    )
    return Job(
        request_id,
        prompt=prefix + [rng.randrange(VOCAB) for _ in range(length - len(prefix))],
        max_tokens=rng.randint(1, context - length),
        sampling=sampling,
        stop_token_ids=frozenset(rng.sample(range(VOCAB), rng.choice([0, 0, 2]))),
        client=rng.choice([0, 0, 1, request_id]),
        prefix_caching=rng.random() < 0.95,
        in_tool_loop=request_id % 3 > 0,
        cache_salt="salt" if rng.random() < 0.1 else "",
    )
