"""All the generating routes share these fields, which say how to generate. SamplingParams checks their ranges."""

import json
from abc import abstractmethod
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from snugllm.server.limits import LONGEST_SALT, MOST_STOPS, MOST_TOKENISED
from snugllm.server.requests.fields import Body, Fields, KvTransferParams
from snugllm.server.requests.sampling import SamplingFields, Stops
from snugllm.server.requests.thinking import ThinkingFields
from snugllm.server.requests.unsupported import UNSUPPORTED
from snugllm.spec.errors import BadInputError
from snugllm.spec.sampling import SamplingParams, StructuredOutputsParams
from snugllm.text.frontend import Frontend, Prompt

_Choices = Annotated[list[str], Field(fail_fast=True)]
_Schema = dict[str, Any]


class JsonSchema(Fields):
    schema_: _Schema = Field({}, alias="schema")


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    def constraint(self) -> dict[str, Any]:
        if self.type == "text":
            return {}
        if self.type == "json_object":
            return {"json_object": True}
        if self.json_schema is None or "schema_" not in self.json_schema.model_fields_set:
            raise BadInputError("A response_format of type json_schema needs json_schema.schema.")
        return {"json": self.json_schema.schema_}


class StructuredOutputs(Fields):
    unsupported: ClassVar = {
        "structural_tag": (),
        "whitespace_pattern": (),
        "disable_any_whitespace": (False,),
        "disable_additional_properties": (False,),
    }

    json_: _Schema | str | None = Field(None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: _Choices | None = None
    grammar: str | None = None

    def constraint(self) -> dict[str, Any]:
        return {name.removesuffix("_"): getattr(self, name) for name in StructuredOutputs.model_fields}


class GeneratingBody(Body, SamplingFields):
    unsupported: ClassVar = UNSUPPORTED

    stream: bool = False
    kv_transfer_params: KvTransferParams | None = None
    cache_salt: str | None = Field(None, min_length=1, max_length=LONGEST_SALT)
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None

    # Other servers' names for the same things.
    max_completion_tokens: int | None = None
    max_output_tokens: int | None = None
    max_new_tokens: int | None = None
    n_predict: int = -1
    stop_sequences: Stops = Field(default_factory=list)
    extra_key: str = Field("", max_length=LONGEST_SALT)
    guided_json: _Schema | str | None = None
    guided_regex: str | None = None
    guided_grammar: str | None = None
    guided_choice: _Choices | None = None
    json_schema: _Schema | str | None = None
    regex: str | None = None

    @abstractmethod
    def encode_prompts(self, frontend: Frontend) -> Iterator[Prompt]:
        """Give the request's prompts as tokens. A text that is far too long is refused before it is tokenised."""

    def sampling_params(self) -> SamplingParams:
        return self._params()

    def most_tokens(self, frontend: Frontend) -> int:
        """Return the length beyond which a prompt need not be tokenised, since it will be refused."""
        return frontend.max_model_len + (MOST_TOKENISED if self.truncate_prompt_tokens else 0)

    @property
    def is_for_prefill(self) -> bool:
        """Say whether a router asks only for the prompt's pages, and will throw the answer away."""
        return self.kv_transfer_params is not None and self.kv_transfer_params.do_remote_decode

    @property
    def salt(self) -> str:
        """Requests share pages only if they agree in both `cache_salt` and SGLang's `extra_key`."""
        if self.extra_key:
            return json.dumps([self.cache_salt, self.extra_key])
        return self.cache_salt or ""

    @model_validator(mode="after")
    def _merge_other_names(self) -> Self:
        if self.max_completion_tokens is not None:
            self.max_tokens = self.max_completion_tokens
        n_predict = self.n_predict if self.n_predict >= 0 else None
        caps = [self.max_tokens, self.max_output_tokens, self.max_new_tokens, n_predict]
        self.max_tokens = min((cap for cap in caps if cap is not None), default=None)
        self.stop = list(dict.fromkeys([*self.stop, *self.stop_sequences]))
        if len(self.stop) > MOST_STOPS:
            raise ValueError(f"stop and stop_sequences may have {MOST_STOPS} items between them.")
        return self

    def _refuse_unsupported(self) -> None:
        if self.is_for_prefill:
            if self.stream:
                raise ValueError("A stream has no place for kv_transfer_params. Leave stream out.")
            if self.truncate_prompt_tokens == -1:  # The nodes would cut the prompt at different places.
                raise ValueError(
                    "truncate_prompt_tokens -1 depends on max_tokens, which a router hides from the prefill node. "
                    "Give the number of tokens to keep."
                )
            self.min_tokens = None  # The router asks for one token, and may have left the client's minimum.
        super()._refuse_unsupported()

    def _output(self) -> StructuredOutputsParams | None:
        constraints = list(self._constraints())
        if len(constraints) > 1:
            raise BadInputError("Give only one of response_format, structured_outputs and their other names.")
        return StructuredOutputsParams(**constraints[0]) if constraints else None

    def _params(self, **changes: Any) -> SamplingParams:
        output = self._output()
        given = {name: getattr(self, name) for name in SamplingFields.model_fields}
        if isinstance(self, ThinkingFields):
            given["thinking_token_budget"] = self.thinking.budget(self.thinking_token_budget)
        return SamplingParams(**given | changes, structured_outputs=output)

    def _constraints(self) -> Iterator[dict[str, Any]]:
        """Give each format that the request asks for, as arguments of StructuredOutputsParams."""
        for kind, value in (
            ("json", self.guided_json),
            ("json", self.json_schema),
            ("regex", self.guided_regex),
            ("regex", self.regex),
            ("choice", self.guided_choice),
            ("grammar", self.guided_grammar),
        ):
            if value is not None:
                yield {kind: value}
        if self.response_format and self.response_format.type != "text":
            yield self.response_format.constraint()
        if self.structured_outputs:
            yield self.structured_outputs.constraint()
