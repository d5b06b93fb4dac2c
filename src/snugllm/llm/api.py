"""An `LLM` plans and loads a model, and steps its engine while a caller waits for answers."""

import logging
import os
import sys
import threading
import weakref
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any, NoReturn, Self

import msgspec
import torch

from snugllm.checkpoint.downloads import downloading_to
from snugllm.compat.adoption import adopt_keywords
from snugllm.compat.engine_args import EngineArgs
from snugllm.engine.loop import Counters, Engine
from snugllm.engine.startup.sequence import Startup
from snugllm.llm.logits import LogitsCallback, LogitsWatch
from snugllm.llm.outputs import RequestOutput, result_of
from snugllm.llm.progress import take_steps
from snugllm.llm.prompts import ParamsInput, PromptInput, as_list, cache_salt, one_each, unwrap
from snugllm.spec.commands import Ending
from snugllm.spec.errors import BadInputError, EngineDeadError
from snugllm.spec.messages import Abort, Failed, ResetPrefixCache
from snugllm.spec.neutral import Neutral, without_neutral
from snugllm.spec.options import Options, require_known
from snugllm.spec.sampling import SamplingParams, StructuredOutputsParams
from snugllm.spec.server_options import ServerOptions
from snugllm.system.console import be_quiet, notices_by_default
from snugllm.system.site import find_site
from snugllm.text.conversation import Chat
from snugllm.text.dialects.syntaxes import require_known_parsers
from snugllm.text.frontend import Frontend
from snugllm.text.generation import Generation
from snugllm.text.messages import Message, read_messages
from snugllm.text.tokenising.loading import load_backend, read_settings
from snugllm.text.tools import ToolUse

logger = logging.getLogger(__name__)

_NEUTRAL_IN_CALLS: Neutral = {
    "lora_request": ([],),
    "tokenization_kwargs": ({},),
    "chat_template_content_format": ("auto", "string"),
    "priority": ...,
    "mm_processor_kwargs": ...,
}


class LLM:
    """An LLM plans and loads `model`, a Hugging Face id or a folder. `options` are the command's flags, or vLLM's.

    Under torchrun, only rank 0 returns from here. The others do its steps, and their processes end when it closes.
    """

    _engine: Engine | None = None

    @notices_by_default()
    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        options, warnings = adopt_keywords(os.fspath(model), options)
        parsed = ServerOptions.parse(**options).engine
        require_known_parsers(parsed)
        if parsed.role != "both":
            raise BadInputError(f"Only `snug serve` runs a {parsed.role} node. Leave out --role.")
        if find_site(parsed).rank:
            be_quiet()
        for warning in warnings:
            logger.warning(warning)
        self._options = parsed
        with downloading_to(parsed.download_dir):
            self._start(model)

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs) -> Self:
        return cls(**vars(engine_args))

    def _start(self, model: str | os.PathLike[str]) -> None:
        if find_site(self._options).rank:
            Startup.checked(model, self._options, _exit).follow()
        startup = Startup.checked(model, self._options)
        self.plan = startup.plan
        self._source = startup.source
        with startup.ranks.together():
            self._frontend = self._make_frontend(self._options)
            self._check_frontend(self._frontend)
        self._other_template: tuple[str | None, Frontend] = (None, self._frontend)  # the last that a call gave
        self._watch = LogitsWatch()
        self._lock = threading.Lock()
        self._open: dict[int, Generation] = {}
        # A dropped stream may be collected in the middle of a step, so the next step aborts its request.
        self._abandoned: list[int] = []
        frontend = self._frontend  # The engine must not hold this object, which closes it when it is dropped.
        self._engine = startup.load(lambda: frontend.grammar_tokenizer)
        self._stop_ranks = weakref.finalize(self, self._engine.close)  # It also runs at exit.

    def _make_frontend(self, options: Options) -> Frontend:
        with downloading_to(options.download_dir):
            return Frontend(self._source, options, self.plan.limits.max_model_len, self.plan.model.vocab_size)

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

    def get_tokenizer(self) -> Any:
        """Return the model's tokeniser as transformers has it. It is a copy, so changes to it affect no answer."""
        return self._callers_tokenizer

    @cached_property
    def _callers_tokenizer(self) -> Any:
        if self._options.skip_tokenizer_init:
            raise BadInputError("There is no tokeniser, since skip_tokenizer_init is set.")
        with downloading_to(self._options.download_dir):
            settings = read_settings(self._source)
            return load_backend(self._source, settings, trusted=self._options.trust_remote_code)

    def get_default_sampling_params(self) -> SamplingParams:
        """Return settings to change. Each that is left as None is the model's own."""
        return SamplingParams()

    def reset_prefix_cache(self) -> bool:
        """Have later requests compute their prompts afresh."""
        with self._lock:
            self.engine.submit(ResetPrefixCache())
        return True

    def generate(
        self,
        prompts: PromptInput | Iterable[PromptInput],
        sampling_params: ParamsInput = None,
        *,
        use_tqdm: object = True,
        **others: Any,
    ) -> list[RequestOutput]:
        """Return one result a prompt, in order. `sampling_params` serves all of them, or is a list of one each."""
        require_known(without_neutral(others, _NEUTRAL_IN_CALLS), known=())
        given = as_list(prompts)
        each_params = one_each(sampling_params, len(given))
        choices = [self._begin(prompt, params) for prompt, params in zip(given, each_params, strict=True)]
        generations = [generation for answers in choices for generation in answers]
        with closing(self._drive(generations)) as steps:
            take_steps(steps, generations, may_show=bool(use_tqdm))
        return [
            result_of(unwrap(prompt), params, answers, self._frontend)
            for prompt, params, answers in zip(given, each_params, choices, strict=True)
        ]

    def chat(
        self,
        messages: Sequence[Message] | Sequence[Sequence[Message]],
        sampling_params: ParamsInput = None,
        use_tqdm: object = True,
        *,
        chat_template: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        **others: Any,
    ) -> list[RequestOutput]:
        """Answer one conversation, or a list of them. `tools` and `tool_choice` are in OpenAI's form."""
        are_several = bool(messages) and isinstance(messages[0], list | tuple)
        conversations: Sequence[Any] = messages if are_several else [messages]
        each_params = one_each(sampling_params, len(conversations))
        prompts = [
            self.chat_prompt(
                each,
                chat_template_kwargs,
                tools,
                tool_choice,
                params.structured_outputs,
                chat_template=chat_template,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
            )
            for each, params in zip(conversations, each_params, strict=True)
        ]
        return self.generate(prompts, each_params, use_tqdm=use_tqdm, **others)

    def chat_prompt(
        self,
        messages: Sequence[Message],
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        structured_outputs: StructuredOutputsParams | None = None,
        *,
        chat_template: str | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
    ) -> PromptInput:
        """Return a conversation as a prompt for `generate` or `stream`. Some models' prompts state the format."""
        chat = Chat(
            items=read_messages(messages),
            tools=ToolUse.parse(tools, tool_choice),
            variables=chat_template_kwargs or {},
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            output=structured_outputs,
        )
        prompt = self._frontend_with(chat_template).encode_chat(chat)
        return {"prompt_token_ids": prompt.tokens, "answer_form": prompt.form}

    def _frontend_with(self, chat_template: str | None) -> Frontend:
        if chat_template is None:
            return self._frontend
        template, frontend = self._other_template
        if template != chat_template:
            frontend = self._make_frontend(replace(self._options, chat_template=chat_template))
            self._other_template = (chat_template, frontend)
        return frontend

    def stream(self, prompt: PromptInput, sampling_params: SamplingParams | None = None) -> Iterator[str]:
        """Yield the answer's text as it comes. Dropping the iterator ends the request."""
        (params,) = one_each(sampling_params, 1)
        if not params.detokenize:
            raise BadInputError("A stream is text. Leave detokenize out, or use generate.")
        generation, *others = self._begin(prompt, params)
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

    def _begin(self, prompt: PromptInput, params: SamplingParams) -> list[Generation]:
        return self._frontend.start(unwrap(prompt), params, cache_salt(prompt))

    def _drive(self, generations: Sequence[Generation]) -> Generator[None, None, None]:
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
