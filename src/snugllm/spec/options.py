"""The planner, the engine and the text layer have these options. Each is also a flag, and an argument of `LLM`."""

import difflib
import json
import os
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, fields
from numbers import Integral
from typing import Any, Literal

import msgspec

from snugllm.spec.addresses import read_peer, split_list
from snugllm.spec.errors import BadInputError, as_bad_input
from snugllm.spec.sizes import parse_count, parse_size
from snugllm.spec.speculation import Speculation

MACHINE_SIZES = ("gpu_memory", "host_memory", "shared_memory")
SIZES = (*MACHINE_SIZES, "host_cache")
COUNTS = ("max_model_len", "max_num_batched_tokens", "kv_cache_tokens")  # of tokens
BANDWIDTHS = ("ram_bandwidth", "bus_bandwidth")
JSON_OBJECTS = ("hf_overrides", "override_generation_config", "default_chat_template_kwargs", "speculative_config")
DEFAULTS_FOR_SAMPLING = (
    *("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty"),
    *("max_new_tokens", "seed"),
)
ALIASES = {"tensor_parallel_size": ("--tp", "-tp")}
_AT_LEAST_ONE = (
    "max_model_len",
    "max_num_seqs",
    "max_num_batched_tokens",
    "kv_cache_tokens",
    "tensor_parallel_size",
    "nnodes",
    "ranks_per_gpu",
    "cpu_threads",
    "stream_threshold",
    *MACHINE_SIZES,
)
_AT_LEAST_ZERO = ("gpu_experts", "max_snapshots", "host_cache")
_LEAST_HOST_CACHE = 4096
_LEAST_BANDWIDTH = 0.1  # GB/s
_MOST_BANDWIDTH = 10_000


def option(default: Any, description: str, *, secret: bool = False) -> Any:
    """Return a dataclass field that is also a flag."""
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
    quantization: Literal["fp8"] | None = option(None, "Quantise a 16-bit checkpoint's matrices as they load.")
    kv_cache_dtype: Literal["auto", "fp8", "fp8_e4m3"] = option("auto", "fp8 halves the KV cache; auto is --dtype.")
    max_model_len: int | None = option(None, "Longest request in tokens, prompt and answer together, as in 32K.")
    max_num_seqs: int | None = option(None, "Requests that run at once.")
    max_num_batched_tokens: int | None = option(None, "Tokens in one step; longer prompts go in chunks.")
    kv_cache_tokens: int | None = option(None, "Size of the KV pool that all requests share.")
    max_snapshots: int | None = option(
        None, "Saved states (recurrent, or windows), from which a cached prefix can go on."
    )
    enable_prefix_caching: bool = option(True, "Reuse the KV cache of earlier prompts that begin alike.")
    host_cache: int | None = option(None, "RAM for prefixes that the GPU has evicted, as in 32GiB; 0 turns it off.")
    gpu_memory_utilization: float = option(0.95, "Share of the GPU's memory that Snug may use.")
    gpu_memory: int | None = option(None, "Plan as if the GPU had only this much memory, as in 24GiB.")
    host_memory: int | None = option(None, "Plan as if only this much RAM were free.")
    ram_bandwidth: float | None = option(None, "Plan as if RAM read this many GB/s.")
    bus_bandwidth: float | None = option(None, "Plan as if the bus to the GPU copied this many GB/s.")
    shared_memory: int | None = option(None, "Use only tiles within this many bytes of shared memory.")
    tensor_parallel_size: int = option(1, "Ranks that share the model, each on a GPU of its own.")
    nnodes: int | None = option(None, "Machines that the ranks are on; by default as few as hold 8 each.")
    ranks_per_gpu: int = option(1, "Ranks that share each GPU. That is for testing: it is slow.")
    enable_expert_parallel: bool = option(False, "Give each rank whole experts, not a slice of every one.")
    role: Literal["both", "prefill", "decode"] = option("both", "The part of each request that this node does.")
    prefill_peers: str | list[str] | None = option(
        None, "URLs of the nodes that a decode node may pull from, between commas."
    )
    transfer_devices: str | None = option(None, "Network devices for pages, as in mlx5_0:1,eth0; loopback by default.")
    gpu_experts: int | None = option(None, "Routed experts of each layer that stay on the GPU; the rest are in RAM.")
    stream_threshold: int | None = option(None, "From this many tokens a step, experts in RAM are copied to the GPU.")
    cpu_threads: int | None = option(None, "Threads for work on the CPU; by default one for each usable core.")
    attention_backend: Literal["auto", "triton", "flashinfer", "cudnn"] = option(
        "auto", "Attention kernels on a GPU; auto takes a library only where it was measured to be faster, on sm_90."
    )
    speculative_config: dict[str, Any] | None = option(
        None, "JSON object that chooses a drafter: its method (ngram, mtp, eagle3 or dflash), and any model."
    )
    revision: str | None = option(None, "A commit, branch or tag of a model on the Hugging Face Hub; main by default.")
    download_dir: str | None = option(None, "The folder that models are downloaded to; the Hub's cache by default.")
    load_format: Literal["auto", "dummy"] = option("auto", "dummy makes random weights from the config.")
    hf_overrides: dict[str, Any] | None = option(None, "JSON object whose fields replace config.json's.")
    override_generation_config: dict[str, Any] | None = option(
        None, "JSON object of defaults for sampling, such as temperature, in place of generation_config.json's."
    )
    seed: int | None = option(None, "Makes sampling repeatable: the same requests in the same order draw alike.")
    skip_tokenizer_init: bool = option(False, "Load no tokeniser: prompts and answers are token ids.")
    chat_template: str | None = option(None, "A Jinja chat template, or a file that holds one.")
    default_chat_template_kwargs: dict[str, Any] | None = option(
        None, "JSON object of variables for the chat template, unless a request sets them."
    )
    trust_remote_code: bool = option(False, "Let the tokeniser run code that came with the model.")
    tool_call_parser: str = option("auto", "The syntax of tool calls, or none; auto goes by the chat template.")
    reasoning_parser: str = option("auto", "The syntax of reasoning, or none; auto goes by the chat template.")

    def __post_init__(self) -> None:
        for name in _AT_LEAST_ONE:
            require_at_least(1, name=name, value=getattr(self, name))
        for name in _AT_LEAST_ZERO:
            require_at_least(0, name=name, value=getattr(self, name))
        for name in BANDWIDTHS:
            given = getattr(self, name)
            if given is not None and not _LEAST_BANDWIDTH <= given <= _MOST_BANDWIDTH:
                raise BadInputError(
                    f"{flag(name)} counts GB/s, from {_LEAST_BANDWIDTH} to {_MOST_BANDWIDTH:,}, and cannot be {given}."
                )
        _ = self.speculation  # This checks it.
        for name in self.override_generation_config or ():
            if name not in DEFAULTS_FOR_SAMPLING:
                raise BadInputError(
                    f"--override-generation-config cannot set {name:.80}. It takes {', '.join(DEFAULTS_FOR_SAMPLING)}."
                )
        if self.peers and self.role != "decode":
            raise BadInputError("--prefill-peers is for a decode node. Add --role decode, or leave it out.")
        if self.host_cache and self.host_cache < _LEAST_HOST_CACHE:
            raise BadInputError(f"--host-cache {self.host_cache} counts bytes. Add a unit, as in {self.host_cache}GiB.")
        if self.host_cache and self.role == "decode":
            raise BadInputError("A decode node pulls its prefixes, and keeps none in RAM. Leave out --host-cache.")
        if not 0 < self.gpu_memory_utilization <= 1:
            raise BadInputError(
                f"--gpu-memory-utilization must be above 0 and at most 1, not {self.gpu_memory_utilization}."
            )

    @property
    def peers(self) -> list[str]:
        """These are the base URLs of the prefill nodes."""
        return read_list("prefill_peers", given=self.prefill_peers, read_item=read_peer)

    @property
    def speculation(self) -> Speculation | None:
        """This is the drafter that is asked for, if any."""
        if not self.speculative_config:
            return None
        speculation = Speculation.parse(self.speculative_config)
        return None if speculation.method == "none" else speculation

    @classmethod
    def parse(cls, **given: Any) -> "Options":
        """Check options as people give them: sizes may have units, and overrides may be JSON text."""
        types = {each.name: each.type for each in fields(cls)}
        require_known(given, known=types)
        return cls(**convert(given, types=types))


def require_known(names: Collection[str], *, known: Collection[str]) -> None:
    for name in names:
        if name not in known:
            raise BadInputError(f"Snug has no option {name}.{hint_at_nearest(name, known)}")


def hint_at_nearest(name: str, known: Collection[str]) -> str:
    return "".join(f" Did you mean {nearest}?" for nearest in difflib.get_close_matches(name, known, n=1))


def require_at_least(least: int, *, name: str, value: float | None) -> None:
    if value is not None and not value >= least:  # This refuses NaN too.
        raise BadInputError(f"{flag(name)} must be at least {least}, not {value}.")


def convert(given: Mapping[str, Any], *, types: Mapping[str, Any]) -> dict[str, Any]:
    """Return the values in their options' types. None stands for an option's default, and is left out."""
    values = {}
    for name, value in given.items():
        if value is not None:
            with as_bad_input(f"{flag(name)} cannot be {value!r}", ValueError, msgspec.ValidationError):
                values[name] = msgspec.convert(_read(name, value), types[name])
    return values


def read_list(name: str, *, given: str | list[str] | None, read_item: Callable[[str], str]) -> list[str]:
    """Return the distinct items of an option that lists addresses."""
    with as_bad_input(f"{flag(name)} cannot be {given!r}", ValueError):
        texts = split_list(given or [])
    items = []
    for text in texts:
        with as_bad_input(f"{flag(name)} cannot hold {text!r}", ValueError):
            items.append(read_item(text))
    return list(dict.fromkeys(items))


def _read(name: str, value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if name == "seed" and isinstance(value, Integral):  # numpy's too
        return int(value)
    if name == "max_model_len" and value in (-1, "-1", "auto"):  # These are vLLM's words for the longest that fits.
        return None
    if name == "served_model_name" and isinstance(value, list | tuple) and len(value) == 1:
        return value[0]
    if name in COUNTS and isinstance(value, str):
        return parse_count(value)
    if name in SIZES:
        return parse_size(value)
    if name in JSON_OBJECTS and isinstance(value, str):
        return json.loads(value)
    if name == "dtype":
        return str(value).removeprefix("torch.")
    return value
