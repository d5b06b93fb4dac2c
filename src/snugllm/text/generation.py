"""One request as a front sees it: a job goes out, tokens come back, and text comes of them."""

from functools import partial

from snugllm.spec.messages import FinishReason, Job, Update
from snugllm.spec.sampling import SamplingParams, TokenScore
from snugllm.text.detokenizer import Detokenizer
from snugllm.text.parser import AnswerForm, Parser
from snugllm.text.pieces import Piece
from snugllm.text.stops import StopFilter
from snugllm.text.tokenizer import Tokenizer


class Generation:
    def __init__(self, job: Job, params: SamplingParams, tokenizer: Tokenizer | None, form: AnswerForm) -> None:
        self.job = job
        self.token_ids: list[int] = []
        self.finish_reason: FinishReason | None = None
        self.error: str | None = None
        self.cached_tokens = 0
        self.scores: list[TokenScore] = []
        self.prompt_scores: list[TokenScore] = []
        self.texts: list[str] = []  # one a token, before parsing
        self.pieces: list[Piece] = []
        self._stops = StopFilter(params.stop_strings)
        self._parser = Parser(form, verbatim=params.structured_outputs is not None) if form.markers else None
        self._detokenizer = None
        if tokenizer:
            hidden = tokenizer.special_ids if params.skip_special_tokens else frozenset()
            if markers := hidden.intersection(map(tokenizer.added_tokens.get, form.markers)):
                hidden -= markers
            self._detokenizer = Detokenizer(partial(tokenizer.decode, hidden=hidden), job.prompt)

    @property
    def stop_string(self) -> str | None:
        """The one that ended the answer."""
        return self._stops.found

    @property
    def ends_in_calls(self) -> bool:
        """Not if it was cut off, since the last call may then be incomplete."""
        return bool(self._parser and self._parser.has_calls and self.finish_reason == "stop" and not self.stop_string)

    def advance(self, update: Update) -> list[Piece]:
        """What is new. The engine knows nothing of text: abort the job once `finish_reason` is set."""
        self.finish_reason, self.error = update.finish_reason, update.error
        if self.error:
            return []
        self.token_ids.append(update.token)
        self.cached_tokens = update.cached_tokens
        self.scores += [update.score] if update.score else []
        self.prompt_scores += update.prompt_scores or []
        self.texts.append(self._text_of(update))
        pieces = self._parse(self.texts[-1])
        self.pieces += pieces
        return pieces

    def _text_of(self, update: Update) -> str:
        if self._detokenizer is None:
            return ""
        text = "" if update.finish_reason == "stop" else self._detokenizer.push(update.token)
        if update.finish_reason:
            text = self._stops.push(text + self._detokenizer.flush()) + self._stops.flush()
        else:
            text = self._stops.push(text)
        if self.stop_string:
            self.finish_reason = "stop"
        return text

    def _parse(self, text: str) -> list[Piece]:
        if self._parser is None:
            return [Piece("content", text)] if text else []
        pieces = self._parser.push(text)
        if self._parser.is_full:
            self.finish_reason = "stop"
        if self.finish_reason:
            pieces += self._parser.finish(cut_off=self.finish_reason == "length" or bool(self.stop_string))
        return pieces
