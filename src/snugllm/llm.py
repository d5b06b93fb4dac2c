"""The Python API runs an engine in the caller's process."""

import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn, Self, TypeAlias

import msgspec
import torch

from snugllm.engine.loop import Counters, Engine
from snugllm.engine.startup.sequence import Startup
from snugllm.spec.commands import Ending
from snugllm.spec.errors import BadInputError, EngineDeadError
from snugllm.spec.messages import Abort, Failed, FinishReason
from snugllm.spec.sampling import SamplingParams, StructuredOutputsParams, TokenScore
from snugllm.spec.server_options import ServerOptions
from snugllm.system.console import be_quiet, notices_by_default
from snugllm.system.site import find_site
from snugllm.text.chat import ChatPrompt
from snugllm.text.conversation import Chat
from snugllm.text.dialects.syntaxes import reasoning_syntax, tool_syntax
from snugllm.text.frontend import Frontend, Prompt
from snugllm.text.generation import Generation
from snugllm.text.messages import Message, read_messages
from snugllm.text.pieces import Answer
from snugllm.text.tools import ToolUse

PromptInput: TypeAlias = str | Mapping[str, Any]
"""A prompt is text, `{"prompt": text}` or `{"prompt_token_ids": ids}`. A mapping may have a `cache_salt` too."""

ParamsInput: TypeAlias = SamplingParams | Sequence[SamplingParams] | None

LogitsCallback: TypeAlias = Callable[[int, int, torch.Tensor], None]
"""It takes an answer's `request_id`, a token's position, and the logits that the token was sampled from."""


@dataclass(frozen=True)
class Logprob:
    logprob: float
    rank: int  # 1 for the likeliest


@dataclass(frozen=True)
class CompletionOutput:
    text: str
    token_ids: list[int]  # with the token that stopped it
    finish_reason: FinishReason | None
    logprobs: list[dict[int, Logprob]] | None = None  # for each token: itself, then the likeliest
    message: dict[str, Any] | None = None  # of a chat: the text as content, reasoning and calls, in OpenAI's form
    request_id: int = field(default=0, compare=False)  # under which `LLM.watch_logits` reports this answer


@dataclass(frozen=True)
class RequestOutput:
    prompt: str | None
    prompt_token_ids: list[int]
    outputs: list[CompletionOutput]
    num_cached_tokens: int
    prompt_logprobs: list[dict[int, Logprob] | None] | None = None  # None for the first token


class _LogitsWatch:
    """The watch holds each row of logits until its token joins an answer, and only then tells the callbacks.

    The engine runs a step ahead, so it may sample past an answer's end, and it may sample a position again.
    """

    def __init__(self) -> None:
        self.callbacks: list[LogitsCallback] = []
        self._rows: dict[int, dict[int, torch.Tensor]] = {}  # by request, then by position

    def hold(self, request_id: int, position: int, logits: torch.Tensor) -> None:
        self._rows.setdefault(request_id, {})[position] = logits

    def report(self, generation: Generation) -> None:
        """Tell the callbacks of the answer's latest token."""
        request_id = generation.job.request_id
        position = len(generation.job.prompt) + len(generation.token_ids) - 1
        logits = self._rows.get(request_id, {}).pop(position, None)
        if logits is not None:
            for callback in self.callbacks:
                callback(request_id, position, logits.clone())  # The engine's tensors are read-only outside it.

    def forget(self, request_id: int) -> None:
        self._rows.pop(request_id, None)

    def clear(self) -> None:
        self._rows.clear()


class LLM:
    """An LLM plans and loads `model`, a Hugging Face id or a folder. `options` are the command's flags.

    Under torchrun, only rank 0 returns from here. The others do its steps, and their processes end when it closes.
    """

    _engine: Engine | None = None

    @notices_by_default()
    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        parsed = ServerOptions.parse(**options).engine
        # These refuse an unknown name before anything slow.
        tool_syntax(parsed.tool_call_parser)
        reasoning_syntax(parsed.reasoning_parser)
        if parsed.role != "both":
            raise BadInputError(f"Only `snug serve` runs a {parsed.role} node. Leave out --role.")
        if find_site(parsed).rank:
            be_quiet()
            Startup.checked(model, parsed, _exit).follow()
        startup = Startup.checked(model, parsed)
        self.plan = startup.plan
        with startup.ranks.together():
            self._frontend = Frontend(
                startup.source,
                parsed,
                max_model_len=self.plan.limits.max_model_len,
                vocab_size=self.plan.model.vocab_size,
            )
            self._check_frontend(self._frontend)
        self._watch = _LogitsWatch()
        self._lock = threading.Lock()
        self._open: dict[int, Generation] = {}
        # A dropped stream may be collected in the middle of a step, so the next step aborts its request.
        self._abandoned: list[int] = []
        frontend = self._frontend  # The engine must not hold this object, which closes it when it is dropped.
        self._engine = startup.load(lambda: frontend.grammar_tokenizer)
        self._stop_ranks = weakref.finalize(self, self._engine.close)  # It also runs at exit.

    def _check_frontend(self, frontend: Frontend) -> None:
        """A subclass may refuse the tokeniser or the chat template here, before any weights load."""

    @property
    def engine(self) -> Engine:
        if self._engine is None:
            raise EngineDeadError("This LLM has been closed.")
        return self._engine

    @property
    def counters(self) -> Counters:
        return replace(self.engine.scheduler.counters)

    @property
    def has_chat_template(self) -> bool:
        return self._frontend.dialect is not None and self._frontend.dialect.renderer.exists

    def generate(
        self, prompts: PromptInput | Sequence[PromptInput], sampling_params: ParamsInput = None
    ) -> list[RequestOutput]:
        """Return one result a prompt, in order. `sampling_params` serves all of them, or is a list of one each."""
        given = [prompts] if isinstance(prompts, str | Mapping) else list(prompts)
        inputs = [_unwrap(prompt) for prompt in given]
        choices = [
            self._frontend.start(prompt, params, _cache_salt(original))
            for prompt, params, original in zip(inputs, _one_each(sampling_params, len(inputs)), given, strict=True)
        ]
        for _ in self._drive([generation for answers in choices for generation in answers]):
            pass
        return [_result(prompt, answers) for prompt, answers in zip(inputs, choices, strict=True)]

    def chat(
        self,
        messages: Sequence[Message] | Sequence[Sequence[Message]],
        sampling_params: ParamsInput = None,
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Answer one conversation, or a list of them. `tools` and `tool_choice` are in OpenAI's form."""
        are_several = bool(messages) and isinstance(messages[0], list | tuple)
        conversations: Sequence[Any] = messages if are_several else [messages]
        each_params = _one_each(sampling_params, len(conversations))
        prompts = [
            self.chat_prompt(each, chat_template_kwargs, tools, tool_choice, params.structured_outputs)
            for each, params in zip(conversations, each_params, strict=True)
        ]
        return self.generate(prompts, each_params)

    def chat_prompt(
        self,
        messages: Sequence[Message],
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        structured_outputs: StructuredOutputsParams | None = None,
    ) -> PromptInput:
        """Return a conversation as a prompt for `generate` or `stream`. Some models' prompts state the format."""
        use = ToolUse.parse(tools, tool_choice)
        chat = Chat(read_messages(messages), use, chat_template_kwargs or {}, output=structured_outputs)
        prompt = self._frontend.encode_chat(chat)
        return {"prompt_token_ids": prompt.tokens, "answer_form": prompt.form}

    def stream(self, prompt: PromptInput, sampling_params: SamplingParams | None = None) -> Iterator[str]:
        """Yield the answer's text as it comes. Dropping the iterator ends the request."""
        params = sampling_params or SamplingParams()
        generation, *others = self._frontend.start(_unwrap(prompt), params, _cache_salt(prompt))
        if others:
            raise BadInputError("A stream is one answer. Leave n out, or use generate.")
        shown = 0
        for _ in self._drive([generation]):
            texts = generation.texts[shown:]
            shown += len(texts)
            if any(texts):
                yield "".join(texts)

    @contextmanager
    def watch_logits(self, callback: LogitsCallback) -> Iterator[None]:
        """Within the block, call `callback(request_id, position, logits)` once for each token of each answer, in order.

        `request_id` is the output's, and `position` counts from the prompt's start. `logits` is a float32 row on the
        CPU, before any bias, mask, penalty or temperature. The callback runs between steps, and must not use this LLM.
        """
        with self._lock:
            self.engine.runner.on_logits = self._watch.hold
            self._watch.callbacks.append(callback)
        try:
            yield
        finally:
            with self._lock:
                self._watch.callbacks.remove(callback)
                if self._engine and not self._watch.callbacks:
                    self._engine.runner.on_logits = None
                    self._watch.clear()

    def close(self) -> None:
        """Free the model's memory, and stop its other ranks."""
        if self._engine is None:
            return
        self._engine = None
        self._stop_ranks()
        if self.plan.gpu:
            torch.cuda.synchronize()
            torch.cuda.empty_cache()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __del__(self) -> None:
        if not sys.is_finalizing():
            self.close()

    def _drive(self, generations: Sequence[Generation]) -> Iterator[None]:
        """Step the engine until these are done. Requests of other threads and streams share the steps."""
        unfinished = list(generations)
        try:
            with self._lock:
                for generation in generations:
                    self._open[generation.job.request_id] = generation
                    self.engine.submit(msgspec.structs.replace(generation.job, client=generations[0].job.request_id))
            while unfinished:
                with self._lock:
                    if unfinished[-1].finish_reason is None:
                        self._step(unfinished[-1])
                while unfinished and unfinished[-1].finish_reason:
                    finished = unfinished.pop()
                    if finished.error:
                        raise finished.error
                yield
        finally:
            self._abandoned.extend(generation.job.request_id for generation in unfinished)

    def _step(self, awaited: Generation) -> None:
        if awaited.job.request_id not in self._open:
            raise EngineDeadError("This request was lost when another call was interrupted.")
        try:
            while self._abandoned:
                self._end(self._abandoned.pop())
            for update in self.engine.step():
                generation = self._open.get(update.request_id)
                if generation is None:  # A stop string has ended it, in the step that found no token to follow.
                    continue
                generation.advance(update)
                self._watch.report(generation)
                if generation.finish_reason:
                    self._end(update.request_id)
        except BaseException:  # Ctrl-C in a notebook can land anywhere in a step.
            self._open.clear()
            self._watch.clear()
            self.engine.reset()
            raise

    def _end(self, request_id: int) -> None:
        self._open.pop(request_id, None)
        self._watch.forget(request_id)
        self.engine.submit(Abort(request_id))


def _exit(ending: Ending) -> NoReturn:
    """End the process of a rank other than the first."""
    if isinstance(ending, Failed):
        print(ending.message, file=sys.stderr, flush=True)
    sys.stdout.flush()
    os._exit(int(isinstance(ending, Failed)))


def _one_each(params: ParamsInput, prompts: int) -> Sequence[SamplingParams]:
    if params is None or isinstance(params, SamplingParams):
        return [params or SamplingParams()] * prompts
    if len(params) != prompts:
        raise BadInputError(f"There are {prompts} prompts and {len(params)} SamplingParams.")
    return params


def _unwrap(prompt: PromptInput) -> Prompt:
    if isinstance(prompt, str):
        return prompt
    if isinstance(prompt, Mapping):
        if prompt.get("answer_form"):
            return ChatPrompt(list(prompt["prompt_token_ids"]), prompt["answer_form"])
        for key in ("prompt_token_ids", "prompt"):
            value = prompt.get(key)
            if value is not None:
                return value if isinstance(value, str) else list(value)
    raise BadInputError(f'A prompt is a string or {{"prompt_token_ids": [...]}}, not {prompt!r:.80}.')


def _cache_salt(prompt: PromptInput) -> str:
    salt = None if isinstance(prompt, str) else prompt.get("cache_salt")
    if salt is not None and not (isinstance(salt, str) and salt):
        raise BadInputError(f"cache_salt must be a string that is not empty, not {salt!r:.80}.")
    return salt or ""


def _result(prompt: Prompt, choices: list[Generation]) -> RequestOutput:
    first = choices[0]
    prompt_logprobs = None
    if first.job.sampling.prompt_logprobs is not None:
        prompt_logprobs = [None, *_logprobs(first.job.prompt[1:], first.prompt_scores)]
    outputs = [
        CompletionOutput(
            text="".join(choice.texts),
            token_ids=choice.token_ids,
            finish_reason=choice.finish_reason,
            logprobs=_logprobs(choice.token_ids, choice.scores) if choice.scores else None,
            message=Answer.of(choice.pieces).message() if isinstance(prompt, ChatPrompt) else None,
            request_id=choice.job.request_id,
        )
        for choice in choices
    ]
    return RequestOutput(
        prompt=prompt if isinstance(prompt, str) else None,
        prompt_token_ids=first.job.prompt,
        outputs=outputs,
        num_cached_tokens=first.cached_tokens,
        prompt_logprobs=prompt_logprobs,
    )


def _logprobs(tokens: Sequence[int], scores: Sequence[TokenScore]) -> list[dict[int, Logprob]]:
    return [
        {candidate: Logprob(logprob, rank) for candidate, (logprob, rank) in score.ranked(token).items()}
        for token, score in zip(tokens, scores, strict=False)
    ]
