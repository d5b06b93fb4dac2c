"""A generation is one answer as the frontend sees it: a job goes out, tokens come back, and text is made of them."""

from collections.abc import Container
from functools import partial

from snugllm.spec.errors import SnugError
from snugllm.spec.messages import FinishReason, Job, Update
from snugllm.spec.sampling import SamplingParams, TokenScore
from snugllm.text.dialects.form import AnswerForm, ChannelForm, XtmlForm
from snugllm.text.parsing.channels import ChannelParser
from snugllm.text.parsing.parser import Parser
from snugllm.text.parsing.scanner import as_token
from snugllm.text.parsing.stops import StopFilter
from snugllm.text.parsing.tags import TagParser
from snugllm.text.parsing.xtml import XtmlParser
from snugllm.text.pieces import Piece
from snugllm.text.tokenising.detokenizer import Detokenizer
from snugllm.text.tokenizer import Tokenizer


class Generation:
    """A generation detokenises and parses the tokens of one job, and keeps all that has come of them."""

    def __init__(
        self,
        job: Job,
        params: SamplingParams,
        tokenizer: Tokenizer | None,
        form: AnswerForm,
        *,
        eos: Container[int] = (),
    ) -> None:
        """The request's own stop tokens cut the answer off, unless they are among the model's `eos` tokens."""
        self.job = job
        self.token_ids: list[int] = []
        self.finish_reason: FinishReason | None = None
        self.error: SnugError | None = None
        self.cached_tokens = 0
        self.reasoning_tokens = 0
        self.scores: list[TokenScore] = []
        self.prompt_scores: list[TokenScore] = []
        self.texts: list[str] = []  # one for each token, which join to the unparsed answer
        self.pieces: list[Piece] = []

        self._own_stops = params.stop_token_ids or ()
        self._eos = eos
        self._tokens_shown = 0  # up to the last that gave a piece
        added = tokenizer.added_tokens if tokenizer else {}
        self._markers = {added[marker]: marker for marker in form.markers if marker in added}
        self._parser = _parser_for(form, params, tokens=frozenset(self._markers.values()))
        self._stops = self._parser.stops if self._parser else StopFilter(params.stop_strings)
        self._stops.shows_stop = params.include_stop_str_in_output
        self._min_tokens = params.min_tokens or 0
        self._thinking = job.restrictions.thinking if job.restrictions else None
        self._detokenizer = None
        if tokenizer:
            hidden = tokenizer.special_ids if params.skip_special_tokens else frozenset()
            if not hidden.isdisjoint(self._markers):
                hidden = hidden.difference(self._markers)
            self._detokenizer = Detokenizer(partial(tokenizer.decode, hidden=hidden), job.prompt)

    @property
    def stop_string(self) -> str | None:
        """Return the stop string that ended the answer, if one did."""
        return self._stops.found

    @property
    def ends_in_calls(self) -> bool:
        """Say whether the answer has calls, and none of them was cut off or broken beyond repair."""
        is_ended_by_token = self.finish_reason == "stop" and not self.stop_string
        return is_ended_by_token and self._parser is not None and self._parser.has_whole_calls

    def advance(self, update: Update) -> list[Piece]:
        """Take the job's next token, and return the new pieces.

        The engine knows nothing of text, so the caller must abort the job once `finish_reason` is set.
        """
        self.finish_reason = update.finish_reason
        if update.error:
            self.error = update.exception()
            return []
        self.token_ids.append(update.token)
        self.cached_tokens = update.cached_tokens
        if update.score:
            self.scores.append(update.score)
        if update.prompt_scores:
            self.prompt_scores += update.prompt_scores
        self._stops.may_stop = len(self.token_ids) > self._min_tokens
        if self._parser and self._thinking and len(self.token_ids) > self._thinking.tokens:
            self._parser.expect_closer()
        text = self._text_of(update)
        pieces = self._parse(self._parser, text) if self._parser else self._pass_on(text)
        if self.stop_string:
            self.finish_reason = "stop"
        if pieces:
            self._keep(pieces)
        return pieces

    def _keep(self, pieces: list[Piece]) -> None:
        """A token that gives no piece, such as a marker, counts with the next that does."""
        self.pieces += pieces
        if pieces[0].kind == "reasoning":
            self.reasoning_tokens += len(self.token_ids) - self._tokens_shown
        self._tokens_shown = len(self.token_ids)

    def _text_of(self, update: Update) -> str:
        if self._detokenizer is None:
            return ""
        text = "" if self._is_hidden_stop(update) else self._detokenizer.push(update.token)
        marker = self._markers.get(update.token)
        if marker and marker in text:
            before, _, after = text.rpartition(marker)
            text = before + as_token(marker) + after
        if update.finish_reason:
            text += self._detokenizer.flush()
        return text

    def _is_hidden_stop(self, update: Update) -> bool:
        """Say whether the token is a stop token that is no part of the text. A parser never gets the model's own."""
        if update.finish_reason != "stop":
            return False
        return not self._stops.shows_stop or (self._parser is not None and update.token in self._eos)

    def _pass_on(self, text: str) -> list[Piece]:
        """Return text as content, for an answer that can have neither reasoning nor calls."""
        text = self._stops.push(text)
        if self.finish_reason:
            text += self._stops.flush()
        self.texts.append(text)
        return [Piece("content", text)] if text else []

    def _parse(self, parser: Parser, text: str) -> list[Piece]:
        pieces = parser.push(text)
        if self.finish_reason or parser.is_full:
            pieces += parser.finish(cut_off=self._is_cut_off())
        if parser.is_full:
            self.finish_reason = "stop"
        self.texts.append(parser.take_text())
        return pieces

    def _is_cut_off(self) -> bool:
        """Say whether it was the request that ended the answer, with its length or with a stop token of its own."""
        last = self.token_ids[-1]
        return self.finish_reason == "length" or (last in self._own_stops and last not in self._eos)


def _parser_for(form: AnswerForm, params: SamplingParams, *, tokens: frozenset[str]) -> Parser | None:
    """Return the answer's parser, or None if it is plain text. The markers among `tokens` each have a token."""
    verbatim = params.structured_outputs is not None
    if isinstance(form, ChannelForm):
        return ChannelParser(form, verbatim=verbatim, tokens=tokens, stops=params.stop_strings)
    if isinstance(form, XtmlForm):
        return XtmlParser(form, verbatim=verbatim, tokens=tokens, stops=params.stop_strings)
    if form.markers:
        return TagParser(form, verbatim=verbatim, tokens=tokens, stops=params.stop_strings)
    return None
