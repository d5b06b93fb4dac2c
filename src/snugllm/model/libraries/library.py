"""A library's kernel is a backend that has lasting memory, and may plan each step on the host."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from snugllm.kernels.backend import Backend, Phase, Target
from snugllm.model.inputs import Inputs
from snugllm.model.memory.arena import Arena
from snugllm.spec.errors import BadInputError
from snugllm.spec.limits import Limits
from snugllm.spec.machine import Gpu
from snugllm.spec.step import Bucket, StepShape


class HeadSizes(NamedTuple):
    """These are the sizes of one rank's attention. Latent attention gives its keys and values as they are expanded."""

    heads: int
    kv_heads: int
    key_dim: int
    value_dim: int
    scale: float
    latent: tuple[int, int] | None = None  # the widths of a latent and of its rotary key
    window: int | None = None
    has_sinks: bool = False

    def __str__(self) -> str:
        if self.latent:
            rank, rope = self.latent
            return f"{self.heads} heads of {self.key_dim} and {self.value_dim}, on latents of {rank} and {rope}"
        window = f", in a window of {self.window}" if self.window else ""
        sinks = " and sinks" if self.has_sinks else ""
        return f"{self.heads} heads of {self.key_dim}, on {self.kv_heads} KV heads{sinks}{window}"


@dataclass(frozen=True)
class LibrarySetting:
    """A library's kernel is built for this."""

    arena: Arena
    gpu: Gpu
    limits: Limits
    sizes: HeadSizes
    dtype: torch.dtype
    cache_dtype: torch.dtype
    pages: Tensor  # the device's list of every span's pages, which holds zeros until the kernels are built

    def zeros(self, *shape: int) -> Tensor:
        return torch.zeros(shape, dtype=self.dtype, device=self.arena.device)

    def workspace(self, size: int) -> Tensor:
        return self.arena.take("attention_workspace", (size,), torch.uint8).zero_()


class Library(Backend):
    """Making one costs nothing. If it is chosen, it is reserved and built, and all the blocks of its sizes share it."""

    takes_short_steps: ClassVar[bool] = False  # if the user names it

    def __init__(self, setting: LibrarySetting) -> None:
        self.setting = setting
        self.sizes = setting.sizes

    def refusal(self, work: Any, target: Target) -> str | None:
        """A library that the user has named must take the work, so there a refusal is an error."""
        named = target.attention_backend
        if named not in ("auto", self.name):
            return f"--attention-backend is {named}"
        if work is Phase.DECODE and self.setting.limits.drafts:
            return "it plans on the host, and with a drafter only the device knows the lengths"
        if work is Phase.SHORT_PREFILL and not (named == self.name and self.takes_short_steps):
            return "a step this short is faster in a graph"
        reason = self._why_not(target)
        if reason and named == self.name:
            raise BadInputError(f"--attention-backend {named} cannot take this model's {work}: {reason}. Use auto.")
        return reason

    def _why_not(self, target: Target) -> str | None:
        gpu = self.setting.gpu
        if not gpu.is_nvidia:
            return "it needs an NVIDIA GPU"
        if self.setting.dtype == torch.float32:
            return "it takes no float32"
        if self.sizes.has_sinks:
            return "Snug gives it no attention with sinks"
        reason = self.obstacle()
        if reason is None and target.attention_backend == "auto":
            unmeasured = "it is known to be faster only on sm_90, with all of its shared memory"
            reason = self.drawback() if gpu.is_whole_hopper else unmeasured
        return reason or dict(target.unusable_libraries).get(self.name)

    @abstractmethod
    def obstacle(self) -> str | None:
        """Say why it cannot take this attention, in 16 bits on an NVIDIA GPU."""

    def drawback(self) -> str | None:
        """Say why Triton is the better choice, as measured on Hopper."""
        return None

    @property
    def step_bytes(self) -> int:
        """It allocates up to this much by itself as it plans a step, and holds that until the next."""
        return 0

    def reserve(self) -> None:
        """Take its lasting memory, which works on meta tensors and without the library."""

    @abstractmethod
    def build(self) -> None:
        """Compile, load and run all that a step may need."""

    def for_step(self, bucket: Bucket, shape: StepShape) -> "Library":
        """Return itself, or another that it has built because that is faster for such a step."""
        return self

    def prepare(self, inputs: Inputs[Tensor], shape: StepShape) -> None:
        """Queue the step's plan. The last step's must have reached the device, since they share pinned memory."""

    def scratch(self, operation: Any, target: Target) -> int:
        return 0


class RaggedLibrary(Library):
    """It reads no pages, and so runs `RaggedAttention`."""

    multiple: int  # It takes only lengths that are multiples of this.
