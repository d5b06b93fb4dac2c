"""The frontend checks each request and fills in its defaults, so that the engine only ever sees valid jobs."""

import itertools
import logging
import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from numbers import Integral
from typing import Any, TypeAlias

import msgspec
from llguidance import LLTokenizer

from snugllm.checkpoint.config import Config
from snugllm.checkpoint.source import ModelSource
from snugllm.spec.errors import BadInputError, TooLongError
from snugllm.spec.messages import GrammarVocabulary, Job
from snugllm.spec.options import Options
from snugllm.spec.restrictions import Restrictions, ThinkingBudget
from snugllm.spec.sampling import Sampling, SamplingParams
from snugllm.text.chat import ChatPrompt, encode_chat
from snugllm.text.conversation import Chat
from snugllm.text.dialects.dialect import Dialect, choose_dialect
from snugllm.text.dialects.form import AnswerForm, TagForm
from snugllm.text.dialects.turn_ends import turn_ends
from snugllm.text.generation import Generation
from snugllm.text.grammar import GrammarWriter, grammar_tokenizer, needs_grammar
from snugllm.text.restrictions import restrictions_of, spell_bad_words, thinking_budget
from snugllm.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

Prompt: TypeAlias = str | Sequence[int] | ChatPrompt

_MODEL_DEFAULTS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
_SEED_STRIDE = 0x9E3779B97F4A7C15  # so that the choices of neighbouring seeds differ
_ENDING = 16  # tokens of a prompt that show whether it opens the reasoning


class Frontend:
    """A frontend turns one model's prompts into jobs, each with the `Generation` that will read its tokens."""

    def __init__(self, source: ModelSource, options: Options, max_model_len: int, vocab_size: int) -> None:
        self.max_model_len = max_model_len
        self._vocab_size = vocab_size
        self._ids = itertools.count()
        self._random = random.SystemRandom() if options.seed is None else random.Random(options.seed)
        self._prefix_caching = options.enable_prefix_caching
        self.tokenizer: Tokenizer | None = None
        self.dialect: Dialect | None = None
        config = source.config(options.hf_overrides)
        if not options.skip_tokenizer_init:
            self.tokenizer = Tokenizer(source, options)
            self.dialect = choose_dialect(options, self.tokenizer, source, config)

        generation_config = source.generation_config()
        self._defaults = _overridden(_default_params(generation_config), options.override_generation_config or {})
        self._eos = {*generation_config.token_ids("eos_token_id"), *config.token_ids("eos_token_id")}
        if self.tokenizer and self.tokenizer.eos_token_id is not None:
            self._eos.add(self.tokenizer.eos_token_id)
        if self.tokenizer:
            self._eos = turn_ends(self._eos, self.tokenizer.added_tokens)

    def vocabulary(self) -> GrammarVocabulary | None:
        """Return what grammars need to know of the tokeniser, or None if this model's answers cannot be held to one."""
        if self.tokenizer is None or not self._eos:
            return None
        return self.tokenizer.vocabulary(self._vocab_size, self._eos)

    @cached_property
    def grammar_tokenizer(self) -> LLTokenizer | None:
        """Return llguidance's tokeniser. A server makes it before it listens, and `LLM` when a request needs it."""
        try:
            vocabulary = self.vocabulary()
            return grammar_tokenizer(vocabulary) if vocabulary else None
        except ValueError as error:
            logger.warning(
                "Requests for constrained output will be refused, since llguidance cannot use the tokeniser: %s", error
            )
            return None

    def token_bytes(self, token: int) -> bytes:
        """Return a token's bytes, which may be only part of a character."""
        if self.grammar_tokenizer:
            return self.grammar_tokenizer.decode_bytes([token])
        if self.tokenizer:
            return self.tokenizer.token_text(token).encode()
        return f"token_id:{token}".encode()

    def encode(self, text: str, *, add_special_tokens: bool = True, most: int | None = None) -> list[int]:
        """Tokenise a text, unless it has clearly more than `most` tokens."""
        return self._require_tokenizer("A text prompt").encode(text, add_special_tokens=add_special_tokens, most=most)

    def decode(self, tokens: Iterable[Any]) -> str:
        return self._require_tokenizer("Text").decode(self._checked(tokens, "tokens"))

    def token_texts(self, tokens: Iterable[int]) -> list[str]:
        return list(map(self._require_tokenizer("Text").token_text, tokens))

    def encode_chat(self, chat: Chat, *, most: int | None = None) -> ChatPrompt:
        self._require_tokenizer("Chat")
        assert self.dialect
        return encode_chat(chat, self.dialect, most=most)

    def start(self, prompt: Prompt, params: SamplingParams, cache_salt: str = "") -> list[Generation]:
        """Make a prompt's `n` answers. Each ends at the end of the context, if `max_tokens` does not end it sooner."""
        return next(self.start_all([prompt], params, cache_salt))

    def start_all(
        self, prompts: Iterable[Prompt], params: SamplingParams, cache_salt: str = ""
    ) -> Iterator[list[Generation]]:
        """Make the answers of each of one request's prompts. They share their settings and their grammar."""
        if params.stop_strings:
            self._require_tokenizer("A stop string")
        given = {name: value for name, value in vars(params).items() if value is not None}
        if params.min_tokens and self._defaults.max_tokens:
            given.setdefault("max_tokens", max(params.min_tokens, self._defaults.max_tokens))
        kept = self._kept_tokens(params)
        params = replace(self._defaults, **given)
        own_stops = frozenset(self._checked(params.stop_token_ids or (), "stop_token_ids"))
        all_stops = own_stops | self._eos
        self._checked(params.logit_bias or (), "logit_bias")
        sampling = Sampling.of(params, self._vocab_size)
        grammars: list[tuple[AnswerForm, str]] = []
        restrictions = None
        for index, prompt in enumerate(prompts):
            tokens = self._prompt_tokens(prompt, kept)
            form = _form_of(prompt)
            if index == 0:  # Only a chat's form matters, and a request has one chat at most.
                restrictions = self._restrictions(prompt, params, all_stops)
            grammar = None
            if is_constrained(prompt, params):
                grammar = self._grammar(tokens, form, params, written=grammars)
            # A grammar that is complete allows nothing but the end.
            ignores_eos = params.ignore_eos and not grammar
            room = self.max_model_len - len(tokens)
            generations = []
            for seed in _seeds(params, self._random):
                job = Job(
                    request_id=next(self._ids),
                    prompt=tokens,
                    max_tokens=min(int(params.max_tokens or room), room),
                    sampling=msgspec.structs.replace(sampling, seed=seed, masked=grammar is not None),
                    stop_token_ids=own_stops if ignores_eos else all_stops,
                    grammar=grammar,
                    restrictions=restrictions,
                    prefix_caching=self._prefix_caching,
                    cache_salt=cache_salt,
                    in_tool_loop=form.in_tool_loop,
                )
                generations.append(Generation(job, params, self.tokenizer, form, eos=self._eos))
            yield generations

    def _kept_tokens(self, params: SamplingParams) -> int | None:
        """Return how many of a prompt's last tokens are kept, or None for all."""
        if params.truncate_prompt_tokens != -1:
            return params.truncate_prompt_tokens
        room = self.max_model_len - (params.max_tokens or 1)
        if room < 1:
            raise BadInputError("With truncate_prompt_tokens -1, max_tokens leaves no room for the prompt. Lower it.")
        return room

    def _restrictions(self, prompt: Prompt, params: SamplingParams, stops: frozenset[int]) -> Restrictions | None:
        self._checked(params.allowed_token_ids or (), "allowed_token_ids")
        bad_words = []
        if params.bad_words:
            spellings = spell_bad_words(params.bad_words, self._require_tokenizer("bad_words"))
            bad_words = [self._checked(tokens, "bad_words") for tokens in spellings]
        return restrictions_of(
            params,
            vocab_size=self._vocab_size,
            stops=[token for token in stops if token < self._vocab_size],
            bad_words=bad_words,
            thinking=self._thinking_budget(prompt, params.thinking_token_budget),
        )

    def _thinking_budget(self, prompt: Prompt, tokens: int | None) -> ThinkingBudget | None:
        if tokens is None or tokens < 0:
            return None
        if not isinstance(prompt, ChatPrompt):
            raise BadInputError("thinking_token_budget is for chats, whose reasoning Snug can find. Leave it out.")
        budget = thinking_budget(int(tokens), prompt.form, self._require_tokenizer("Chat"))
        if budget and self.grammar_tokenizer is None:
            raise BadInputError("A thinking budget needs a tokeniser that llguidance reads, which this model lacks.")
        return budget

    def _prompt_tokens(self, prompt: Prompt, kept: int | None) -> list[int]:
        if isinstance(prompt, ChatPrompt):
            prompt = prompt.tokens
        elif isinstance(prompt, str):
            prompt = self.encode(prompt, most=None if kept else self.max_model_len)
        if kept:
            prompt = prompt[-kept:]
        if len(prompt) == 0:
            raise BadInputError("The prompt is empty.")
        if len(prompt) >= self.max_model_len:
            raise TooLongError.of(len(prompt), self.max_model_len)
        return self._checked(prompt, "The prompt")

    def _grammar(
        self, prompt: list[int], form: AnswerForm, params: SamplingParams, written: list[tuple[AnswerForm, str]]
    ) -> str:
        """Write a prompt's grammar, unless it is among those `written` for the request's other prompts."""
        tokenizer = self._require_tokenizer("Constrained output")
        if self.grammar_tokenizer is None:
            raise BadInputError(
                "Constrained output needs an end-of-sequence token and a tokeniser that llguidance reads, "
                "which this model lacks."
            )
        assert self.dialect
        form = self.dialect.form_for_grammar(form, ending=tokenizer.decode(prompt[-_ENDING:]))
        for other_form, grammar in written:
            if other_form == form:
                return grammar
        favoured = {int(token) for token, bias in (params.logit_bias or {}).items() if bias > 0}
        writer = GrammarWriter(self.grammar_tokenizer, tokenizer.added_tokens, favoured=favoured)
        grammar = writer.write(form, params.structured_outputs)
        written.append((form, grammar))
        return grammar

    def _checked(self, tokens: Iterable[Any], what: str) -> list[int]:
        checked = []
        for token in tokens:
            if not isinstance(token, int | Integral) or not 0 <= int(token) < self._vocab_size:
                raise BadInputError(f"{what} holds {token!r:.40}, and token ids run from 0 to {self._vocab_size - 1}.")
            checked.append(int(token))
        return checked

    def _require_tokenizer(self, what: str) -> Tokenizer:
        if self.tokenizer is None:
            raise BadInputError(f"{what} needs the tokeniser, which --skip-tokenizer-init turned off.")
        return self.tokenizer


def is_constrained(prompt: Prompt, params: SamplingParams) -> bool:
    """Say whether the prompt's answers need a grammar."""
    return needs_grammar(_form_of(prompt), params.structured_outputs)


def _default_params(generation_config: Config) -> SamplingParams:
    """Return the settings that the model's publishers recommend."""
    defaults = generation_config.only(*_MODEL_DEFAULTS)
    if not generation_config.get("do_sample", bool, True):
        defaults["temperature"] = 0
    try:
        max_tokens = generation_config.get("max_new_tokens", int, 0) or None
        return SamplingParams(**defaults, max_tokens=max_tokens)
    except BadInputError as error:
        raise BadInputError(f"In {generation_config.origin}, {error}") from error


def _overridden(defaults: SamplingParams, overrides: Mapping[str, Any]) -> SamplingParams:
    changes = {"max_tokens" if name == "max_new_tokens" else name: value for name, value in overrides.items()}
    try:
        return replace(defaults, **changes)
    except BadInputError as error:
        raise BadInputError(f"In --override-generation-config, {error}") from error


def _form_of(prompt: Prompt) -> AnswerForm:
    return prompt.form if isinstance(prompt, ChatPrompt) else TagForm()


def _seeds(params: SamplingParams, source: random.Random) -> list[int]:
    """Give a seed to each of a prompt's answers."""
    first = source.getrandbits(63) if params.seed is None else int(params.seed)
    others = [(first + choice * _SEED_STRIDE) % 2**64 for choice in range(1, params.n)]
    return [first, *others]
