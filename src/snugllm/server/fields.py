"""What the requests of both APIs have in common."""

from typing import Annotated, Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from snugllm.server.limits import LONGEST_STOP, MOST_STOPS

Stop = Annotated[str, Field(max_length=LONGEST_STOP)]
Stops = Annotated[list[Stop], Field(max_length=MOST_STOPS)]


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
    def _refuse_unsupported(self) -> Self:
        for name, value in (self.model_extra or {}).items():
            if name in self.unsupported and value not in self.unsupported[name]:
                raise ValueError(f"Snug does not support {name}. Leave it out.")
        return self


class Body(Fields):
    model: str | None = None
