"""The HTTP server's options stay in its process, and only their `engine` goes to any other."""

import math
from dataclasses import Field, dataclass, field, fields
from typing import Any

from snugllm.spec.addresses import read_host, read_origin
from snugllm.spec.errors import BadInputError
from snugllm.spec.options import Options, convert, option, read_list, require_at_least, require_known

KEY_VARIABLE = "SNUG_API_KEY"


@dataclass(frozen=True)
class ServerOptions:
    """These say whom a server answers and how, and with which options it starts its engine."""

    engine: Options = field(default_factory=Options)
    served_model_name: str | list[str] | None = option(
        None, "The model's names in the API, of which replies have the first; MODEL by default."
    )
    api_key: str | None = option(None, f"The key that the server asks for; {KEY_VARIABLE} by default.", secret=True)
    allowed_origins: str | list[str] | None = option(
        None, "Web pages that may call the server, between commas; * for all."
    )
    allowed_hosts: str | list[str] | None = option(None, "Names that the server answers to, between commas; * for all.")
    max_queued_requests: int = option(4096, "Requests that the server holds beyond --max-num-seqs; more get 429.")
    shutdown_timeout: float = option(25.0, "Seconds that open requests get to finish when the server stops.")
    lease_timeout: float = option(30.0, "Seconds for which a prefill node keeps pages that no decode node claims.")

    def __post_init__(self) -> None:
        require_at_least(0, name="max_queued_requests", value=self.max_queued_requests)
        require_at_least(0, name="shutdown_timeout", value=self.shutdown_timeout)
        if not 0 < self.lease_timeout < math.inf:
            raise BadInputError(f"--lease-timeout must be a number of seconds above 0, not {self.lease_timeout}.")
        if self.api_key is not None and not self.api_key.strip():
            raise BadInputError(f"The API key is empty. Give one, or leave out --api-key and {KEY_VARIABLE}.")
        # Reading the lists refuses a bad item.
        _ = self.origins
        _ = self.hosts

    @property
    def origins(self) -> list[str]:
        """These are the allowed origins, as browsers spell them."""
        return read_list("allowed_origins", given=self.allowed_origins, read_item=read_origin)

    @property
    def hosts(self) -> list[str]:
        """These are the allowed hosts' names, without ports."""
        return read_list("allowed_hosts", given=self.allowed_hosts, read_item=read_host)

    def served_names(self, model: str) -> list[str]:
        """Return the names under which a request may ask for `model`."""
        given = self.served_model_name or []
        names = [given] if isinstance(given, str) else given
        return list(dict.fromkeys(name for name in names if name)) or [model]

    def flag_values(self) -> dict[Field[Any], Any]:
        """Return the value of each of `FLAGS`."""
        values = {each: getattr(self.engine, each.name) for each in fields(Options)}
        return values | {each: getattr(self, each.name) for each in _OWN_FLAGS}

    @classmethod
    def parse(cls, **given: Any) -> "ServerOptions":
        """Check options as people give them, with the engine's and the server's side by side."""
        require_known(given, known=[each.name for each in FLAGS])
        types = {each.name: each.type for each in _OWN_FLAGS}
        own = {name: value for name, value in given.items() if name in types}
        others = {name: value for name, value in given.items() if name not in types}
        return cls(engine=Options.parse(**others), **convert(own, types=types))


_OWN_FLAGS = [each for each in fields(ServerOptions) if each.name != "engine"]

FLAGS = [*fields(Options), *_OWN_FLAGS]
"""Every command with a model takes all of these, so that one line of flags serves them all."""
