"""The requests of all the APIs have these fields and rules in common."""

from typing import Annotated, Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from snugllm.server.limits import MOST_ANSWERS

Lease = Annotated[str, Field(pattern="^[0-9a-f]{64}$")]


class Fields(BaseModel):
    """Null means the same as absent. Unknown fields are ignored, unless they are known to change the answer."""

    model_config = ConfigDict(extra="allow")

    # Fields that Snug lacks, each with the values that ask for nothing.
    unsupported: ClassVar[dict[str, tuple[Any, ...]]] = {}

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            raise ValueError("Input should be a JSON object")
        return {name: value for name, value in given.items() if value is not None}

    @model_validator(mode="after")
    def _check(self) -> Self:
        self._refuse_unsupported()
        return self

    def _refuse_unsupported(self) -> None:
        extra = self.model_extra or {}
        for name, idle_values in self.unsupported.items():
            if name in extra and extra[name] not in idle_values:
                raise ValueError(f"Snug does not support {name}. Leave it out.")


class Body(Fields):
    model: str | None = None


class KvTransferParams(Fields):
    """A router sets the first field for a prefill node, which answers with the rest for the decode node."""

    do_remote_decode: bool = False
    do_remote_prefill: bool = False
    remote_engine_id: str | None = None
    leased_at: float | None = None  # by the prefill node's clock
    leases: list[Lease | None] = Field([], fail_fast=True, max_length=MOST_ANSWERS)  # one for each prompt
