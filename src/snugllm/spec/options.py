"""The options that every command and `LLM` share. The command line is generated from this class."""

import difflib
import json
import math
from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal

import msgspec

from snugllm.spec.addresses import read_host, read_origin, read_peer, split_list
from snugllm.spec.errors import BadInputError, as_bad_input
from snugllm.spec.sizes import parse_size

_COUNTS = (
    *("max_model_len", "max_num_seqs", "max_num_batched_tokens", "kv_cache_tokens"),
    *("tensor_parallel_size", "nnodes", "ranks_per_gpu", "cpu_threads", "stream_threshold"),
)
SIZES = ("gpu_memory", "host_memory", "shared_memory")
# The options that list addresses, and what reads each of their items.
LISTS: dict[str, Callable[[str], str]] = {
    "prefill_peers": read_peer,
    "allowed_origins": read_origin,
    "allowed_hosts": read_host,
}


def option(default: Any, description: str, *, secret: bool = False) -> Any:
    """A dataclass field that is also a flag."""
    return field(default=default, repr=not secret, metadata={"help": description})


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


@dataclass(frozen=True)
class Options:
    """An option left as None is chosen so that the model fits. One that is given is obeyed or refused."""

    device: Literal["auto", "cpu", "cuda"] = option("auto", "Where to run; auto takes a GPU if there is one.")
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = option(
        "auto", "Type of activations and unquantised weights; auto takes the checkpoint's."
    )
    kv_cache_dtype: Literal["auto", "fp8", "fp8_e4m3"] = option("auto", "fp8 halves the KV cache; auto is --dtype.")
    max_model_len: int | None = option(None, "Longest request in tokens, prompt and answer together.")
    max_num_seqs: int | None = option(None, "Requests that run at once.")
    max_num_batched_tokens: int | None = option(None, "Tokens in one step; longer prompts go in chunks.")
    kv_cache_tokens: int | None = option(None, "Size of the KV pool that all requests share.")
    max_snapshots: int | None = option(None, "Saved states of sliding windows, from which a cached prefix can go on.")
    enable_prefix_caching: bool = option(True, "Reuse the KV cache of earlier prompts that begin alike.")
    gpu_memory_utilization: float = option(0.95, "Share of the GPU's memory that Snug may use.")
    gpu_memory: int | None = option(None, "Plan as if the GPU had only this much memory, as in 24GiB.")
    host_memory: int | None = option(None, "Plan as if only this much RAM were free.")
    shared_memory: int | None = option(None, "Use only tiles within this many bytes of shared memory.")
    tensor_parallel_size: int = option(1, "Ranks that share the model, each on a GPU of its own.")
    nnodes: int | None = option(None, "Machines that the ranks are on; by default as few as hold 8 each.")
    ranks_per_gpu: int = option(1, "Ranks that share each GPU. That is for testing: it is slow.")
    enable_expert_parallel: bool = option(False, "Give each rank whole experts, not a slice of every one.")
    role: Literal["both", "prefill", "decode"] = option("both", "The part of each request that this node does.")
    prefill_peers: str | list[str] | None = option(
        None, "URLs of the nodes that a decode node may pull from, between commas."
    )
    lease_timeout: float = option(30.0, "Seconds for which a prefill node keeps pages that no decode node claims.")
    transfer_devices: str | None = option(None, "Network devices for pages, as in mlx5_0:1,eth0; loopback by default.")
    gpu_experts: int | None = option(None, "Routed experts of each layer that stay on the GPU; the rest are in RAM.")
    stream_threshold: int | None = option(None, "From this many tokens a step, experts in RAM are copied to the GPU.")
    cpu_threads: int | None = option(None, "Threads for work on the CPU; by default one for each usable core.")
    attention_backend: Literal["auto", "triton", "flashinfer", "cudnn"] = option(
        "auto", "Attention kernels on a GPU; auto takes the fastest that covers each case."
    )
    revision: str | None = option(None, "A commit, branch or tag of a model on the Hugging Face Hub; main by default.")
    load_format: Literal["auto", "dummy"] = option("auto", "dummy makes random weights from the config.")
    hf_overrides: dict[str, Any] | None = option(None, "JSON object whose fields replace config.json's.")
    skip_tokenizer_init: bool = option(False, "Load no tokeniser: prompts and answers are token ids.")
    chat_template: str | None = option(None, "A Jinja chat template, or a file that holds one.")
    trust_remote_code: bool = option(False, "Let the tokeniser run code that came with the model.")
    served_model_name: str | None = option(None, "The model's name in the API; MODEL by default.")
    tool_call_parser: str = option("auto", "The syntax of tool calls, or none; auto goes by the chat template.")
    reasoning_parser: str = option("auto", "The syntax of reasoning, or none; auto goes by the chat template.")
    api_key: str | None = option(None, "The key that the server asks for; SNUG_API_KEY by default.", secret=True)
    allowed_origins: str | list[str] | None = option(
        None, "Web pages that may call the server, between commas; * for all."
    )
    allowed_hosts: str | list[str] | None = option(None, "Names that the server answers to, between commas; * for all.")
    max_queued_requests: int = option(4096, "Requests that the server holds beyond --max-num-seqs; more get 429.")
    shutdown_timeout: float = option(25.0, "Seconds that open requests get to finish when the server stops.")

    def __post_init__(self) -> None:
        for name in _COUNTS + SIZES:
            if (value := getattr(self, name)) is not None and value < 1:
                raise BadInputError(f"{flag(name)} must be at least 1, not {value}.")
        for name in ("gpu_experts", "max_snapshots", "max_queued_requests", "shutdown_timeout"):
            if (value := getattr(self, name)) is not None and not value >= 0:
                raise BadInputError(f"{flag(name)} must be at least 0, not {value}.")
        if self.api_key is not None and not self.api_key.strip():
            raise BadInputError("The API key is empty. Give one, or leave out --api-key and SNUG_API_KEY.")
        for name in LISTS:
            self._listed(name)
        self._check_role()
        if not 0 < self.gpu_memory_utilization <= 1:
            raise BadInputError(
                f"--gpu-memory-utilization must be above 0 and at most 1, not {self.gpu_memory_utilization}."
            )

    def _check_role(self) -> None:
        if not 0 < self.lease_timeout < math.inf:
            raise BadInputError(f"--lease-timeout must be a number of seconds above 0, not {self.lease_timeout}.")
        if self.peers and self.role != "decode":
            raise BadInputError("--prefill-peers is for a decode node. Add --role decode, or leave it out.")

    @property
    def peers(self) -> list[str]:
        """The base URLs of the prefill nodes."""
        return self._listed("prefill_peers")

    @property
    def origins(self) -> list[str]:
        """The allowed origins, as browsers spell them."""
        return self._listed("allowed_origins")

    @property
    def hosts(self) -> list[str]:
        """The allowed hosts' names, without ports."""
        return self._listed("allowed_hosts")

    def _listed(self, name: str) -> list[str]:
        given = getattr(self, name) or []
        with as_bad_input(f"{flag(name)} cannot be {given!r}", ValueError):
            texts = split_list(given)
        items = []
        for text in texts:
            with as_bad_input(f"{flag(name)} cannot hold {text!r}", ValueError):
                items.append(LISTS[name](text))
        return list(dict.fromkeys(items))

    def for_engine(self) -> "Options":
        """Leave out what only the HTTP process may know."""
        return replace(self, api_key=None)

    @classmethod
    def parse(cls, **given: Any) -> "Options":
        """Check options as people give them: sizes may have units, and overrides may be JSON text."""
        known = {each.name: each.type for each in fields(cls)}
        values = {}
        for name, value in given.items():
            if name not in known:
                nearest = "".join(f" Did you mean {n}?" for n in difflib.get_close_matches(name, known, 1))
                raise BadInputError(f"Snug has no option {name}.{nearest}")
            if value is not None:
                with as_bad_input(f"{flag(name)} cannot be {value!r}", ValueError, msgspec.ValidationError):
                    values[name] = msgspec.convert(_read(name, value), known[name])
        return cls(**values)


def _read(name: str, value: Any) -> Any:
    if name in SIZES:
        return parse_size(value)
    if name == "hf_overrides" and isinstance(value, str):
        return json.loads(value)
    if name == "dtype":
        return str(value).removeprefix("torch.")
    return value
