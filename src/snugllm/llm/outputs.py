"""Finished generations become results, whose fields have vLLM's names."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from snugllm.spec.messages import FinishReason
from snugllm.spec.sampling import SamplingParams, TokenScore
from snugllm.text.chat import ChatPrompt
from snugllm.text.frontend import Frontend, Prompt
from snugllm.text.generation import Generation
from snugllm.text.pieces import Answer
from snugllm.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Logprob:
    logprob: float
    rank: int  # 1 for the likeliest
    decoded_token: str | None = None  # None if no text is made


@dataclass
class CompletionOutput:
    text: str
    token_ids: list[int]  # with the token that stopped it
    finish_reason: FinishReason | None
    logprobs: list[dict[int, Logprob]] | None = None  # for each token: itself, then the likeliest
    message: dict[str, Any] | None = None  # of a chat: the text as content, reasoning and calls, in OpenAI's form
    request_id: int = field(default=0, compare=False)  # under which `LLM.watch_logits` reports this answer
    index: int = 0  # among its prompt's answers
    cumulative_logprob: float | None = None  # if `logprobs` were asked for
    stop_reason: str | int | None = None  # the one of `stop` or of `stop_token_ids` that ended it

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass
class RequestOutput:
    prompt: str | None  # None if it was token ids
    prompt_token_ids: list[int]
    outputs: list[CompletionOutput]
    num_cached_tokens: int
    prompt_logprobs: list[dict[int, Logprob] | None] | None = None  # None for the first token
    request_id: str = field(default="", compare=False)
    finished: bool = True
    metrics: None = None  # vLLM has none either, unless it logs statistics.


def result_of(prompt: Prompt, params: SamplingParams, choices: list[Generation], frontend: Frontend) -> RequestOutput:
    first = choices[0]
    tokenizer = frontend.tokenizer if params.detokenize else None
    prompt_logprobs = None
    if first.job.sampling.prompt_logprobs is not None:
        prompt_logprobs = [None, *_logprobs(first.job.prompt[1:], first.prompt_scores, tokenizer)]
    is_chat = isinstance(prompt, ChatPrompt)
    outputs = [
        CompletionOutput(
            text="".join(choice.texts) if tokenizer else "",
            token_ids=choice.token_ids,
            finish_reason=choice.finish_reason,
            logprobs=_logprobs(choice.token_ids, choice.scores, tokenizer) if choice.scores else None,
            message=Answer.of(choice.pieces).message() if is_chat and tokenizer else None,
            request_id=choice.job.request_id,
            index=index,
            cumulative_logprob=sum(score.logprob for score in choice.scores) if choice.scores else None,
            stop_reason=_stop_reason(choice, params),
        )
        for index, choice in enumerate(choices)
    ]
    return RequestOutput(
        prompt=_text_of(prompt, frontend),
        prompt_token_ids=first.job.prompt,
        outputs=outputs,
        num_cached_tokens=first.cached_tokens,
        prompt_logprobs=prompt_logprobs,
        request_id=str(first.job.request_id),
    )


def _text_of(prompt: Prompt, frontend: Frontend) -> str | None:
    if isinstance(prompt, ChatPrompt):
        return frontend.decode(prompt.tokens)
    return prompt if isinstance(prompt, str) else None


def _stop_reason(choice: Generation, params: SamplingParams) -> str | int | None:
    if choice.stop_string or choice.finish_reason != "stop":
        return choice.stop_string
    last = choice.token_ids[-1]
    return last if last in (params.stop_token_ids or ()) else None


def _logprobs(
    tokens: Sequence[int], scores: Sequence[TokenScore], tokenizer: Tokenizer | None
) -> list[dict[int, Logprob]]:
    def text_of(token: int) -> str | None:
        return tokenizer.token_text(token) if tokenizer else None

    return [
        {each: Logprob(logprob, rank, text_of(each)) for each, (logprob, rank) in score.ranked(token).items()}
        for token, score in zip(tokens, scores, strict=False)
    ]
