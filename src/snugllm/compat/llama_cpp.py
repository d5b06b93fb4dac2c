"""Some flags of llama.cpp mean something only together, or with the model. Here they become options."""

import math
import re
from dataclasses import dataclass
from time import monotonic
from typing import TYPE_CHECKING, Any

import regex

from snugllm.spec.errors import BadInputError, SnugError

if TYPE_CHECKING:
    from snugllm.model.spec import ModelSpec

SECTION = "llama_cpp"  # what their rules map to
PLACING_KEYS = ("gpu_layers", "all_experts_in_ram", "layers_in_ram", "overrides")

_USUAL_QUANTISATION = "Q4_K_M"
_MATCHING_SECONDS = 1
_MOST_REPEATS = 256  # A pattern is compiled with its repeats written out, which no timeout stops.


@dataclass(frozen=True)
class LlamaCpp:
    """The fields are the keys of the rules in `llama_cpp.toml`."""

    repository: str = ""
    file: str = ""
    context: int = 0
    shares_context: bool = False
    gpu_layers: int | None = None
    all_experts_in_ram: bool = False
    layers_in_ram: int = 0
    overrides: str = ""

    def model_on_hub(self, revision: str | None) -> str:
        """Return the model that `-hf` names. Of a repository with several, llama.cpp takes Q4_K_M."""
        from snugllm.checkpoint.gguf.naming import stem_of
        from snugllm.checkpoint.source import quantisations_of

        repository, has_quantisation, _ = self.repository.partition(":")
        if self.file:
            return f"{repository}:{stem_of(self.file)}"
        try:
            names = [] if has_quantisation else quantisations_of(repository, revision)
        except SnugError:  # The command meets the same error next.
            names = []
        usual = f"{repository}:{_USUAL_QUANTISATION}"
        return usual if any(name.upper().endswith(_USUAL_QUANTISATION) for name in names) else self.repository

    def context_options(self, slots: int | None, model: "ModelSpec | None") -> dict[str, Any]:
        """`-c` is the pool of all slots. Where their number is given, each has its own share unless `-kvu` says not."""
        if not self.context:
            return {}
        if self.context < (slots or 1):
            raise BadInputError(f"Cannot take --ctx-size from the line: {self.context} tokens are too few.")
        longest = self.context if self.shares_context else self.context // (slots or 1)
        if model:
            longest = min(longest, model.max_positions)
        options = {"max_model_len": longest}
        return options | ({"kv_cache_tokens": self.context} if slots and slots > 1 else {})

    def share_in_ram(self, model: "ModelSpec") -> float:
        """Return the share of the routed experts' matrices that llama.cpp would keep in RAM."""
        routed = [at for at, layer in enumerate(model.layers) if any(each.block.moe for each in layer.sublayers)]
        # The head counts as one of the GPU's layers, which are the last ones.
        first_on_gpu = 0 if self.gpu_layers is None else len(model.layers) + 1 - self.gpu_layers
        deadline = monotonic() + _MATCHING_SECONDS
        in_ram = []
        for layer in routed:
            for matrix in ("gate", "up", "down"):
                place = self._override(f"blk.{layer}.ffn_{matrix}_exps.weight", deadline)
                by_layer = self.all_experts_in_ram or layer < max(self.layers_in_ram, first_on_gpu)
                in_ram.append(by_layer if place is None else place.upper().startswith("CPU") or "_Host" in place)
        return sum(in_ram) / len(in_ram) if in_ram else 0

    def _override(self, tensor: str, deadline: float) -> str | None:
        """Return the place that the first matching pattern of `-ot` gives a tensor."""
        for override in filter(None, self.overrides.split(",")):
            pattern, has_place, place = override.partition("=")
            if not has_place:
                raise _bad_override("each of its parts must be PATTERN=PLACE, as in exps=CPU")
            if math.prod(int(times) or 1 for times in re.findall(r"\{0*([0-9]{1,9})", pattern)) > _MOST_REPEATS:
                raise _bad_override(f"the counts in a pattern's braces multiply to more than {_MOST_REPEATS}")
            try:
                if monotonic() > deadline:
                    raise TimeoutError
                if regex.search(pattern, tensor, timeout=_MATCHING_SECONDS):
                    return place
            except (regex.error, RecursionError):
                raise _bad_override("a pattern is not a regular expression") from None
            except TimeoutError:
                raise _bad_override(f"its patterns take more than {_MATCHING_SECONDS} s to match") from None
        return None


def _bad_override(problem: str) -> BadInputError:
    return BadInputError(f"Cannot take --override-tensor from the line: {problem}.")
