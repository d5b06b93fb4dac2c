"""One request as a front sees it: a job goes out, tokens come back, and text comes of them."""

from functools import partial

from snugllm.spec.messages import FinishReason, Job, Update
from snugllm.spec.sampling import SamplingParams, TokenScore
from snugllm.text.detokenizer import Detokenizer
from snugllm.text.stops import StopFilter
from snugllm.text.tokenizer import Tokenizer


class Generation:
    def __init__(self, job: Job, params: SamplingParams, tokenizer: Tokenizer | None) -> None:
        self.job = job
        self.token_ids: list[int] = []
        self.finish_reason: FinishReason | None = None
        self.cached_tokens = 0
        self.scores: list[TokenScore] = []
        self.prompt_scores: list[TokenScore] = []
        self._pieces: list[str] = []
        self._stops = StopFilter(params.stop_strings)
        decode = partial(tokenizer.decode, skip_special_tokens=params.skip_special_tokens) if tokenizer else None
        self._detokenizer = Detokenizer(decode, job.prompt) if decode else None

    @property
    def text(self) -> str:
        return "".join(self._pieces)

    def advance(self, update: Update) -> str:
        """The new text. The engine knows nothing of stop strings: abort the job once `finish_reason` is set."""
        self.token_ids.append(update.token)
        self.cached_tokens = update.cached_tokens
        self.finish_reason = update.finish_reason
        self.scores += [update.score] if update.score else []
        self.prompt_scores += update.prompt_scores or []
        if self._detokenizer is None:
            return ""
        text = "" if update.finish_reason == "stop" else self._detokenizer.push(update.token)
        if update.finish_reason:
            text = self._stops.push(text + self._detokenizer.flush()) + self._stops.flush()
        else:
            text = self._stops.push(text)
        if self._stops.stopped:
            self.finish_reason = "stop"
        self._pieces.append(text)
        return text
