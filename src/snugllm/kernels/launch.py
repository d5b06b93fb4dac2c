"""A launch is a call of a Triton kernel that still lacks its tile.

A kernel's model sizes are constants, its varying integers are unspecialised or always multiples of 16, and its tensors
may be of any size. They are aligned, or else views whose alignment follows from the constants. So a launch's key
decides its binary, and a model has few keys.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, Protocol, TypeAlias

import torch
from torch import Tensor

from snugllm.spec.machine import Gpu

Tile: TypeAlias = Mapping[str, int]
"""A tile is a launch's block sizes, with its `num_warps` and `num_stages`."""

FEWEST_TOKENS = 2
"""Up to this many tokens, even the largest matrices are read for each token on its own."""

FEW_TOKENS = 4
"""Up to this many tokens, each is multiplied on its own."""

SOME_TOKENS = 128
"""Up to this many tokens, Triton takes some dense matmuls from cuBLAS, and needs other memory for them."""

SIZE_CLASSES = (FEW_TOKENS, 8, 16, 32, 64, SOME_TOKENS, 256, 512)
"""A matmul's tiles may differ between steps of up to this many tokens, and larger ones."""

_COARSE_CLASSES = (FEW_TOKENS, 64, 512)

_LARGE_STEP = 4096

Choices: TypeAlias = Mapping[str, Sequence[int]]
"""`snug tune` may try these values, which ascend, for some of a tile's entries. Any mix of them must be right."""

PIPELINES: Choices = {"num_warps": (2, 4, 8), "num_stages": (2, 3, 4, 5)}


def size_class(tokens: int) -> int:
    """Return the token count that the tiles of a matmul, or of grouping pairs for one, are chosen for."""
    return next((bound for bound in SIZE_CLASSES if tokens <= bound), _LARGE_STEP)


def coarse_class(tokens: int) -> int:
    """Return the token count that the tiles of any other kernel are chosen for."""
    return next((bound for bound in _COARSE_CLASSES if tokens <= bound), _LARGE_STEP)


@dataclass(frozen=True)
class Launch:
    kernel: Any  # a triton.jit function
    grid: Callable[[Tile], tuple[int, ...]]
    args: Mapping[str, Any]  # by name, without the optional ones that it does not use
    constants: Mapping[str, Any]
    tiles: Iterable[Tile]  # best first; only the planner reads them
    size_class: int | None = None
    choices: Choices = field(default_factory=dict)

    @property
    def name(self) -> str:
        return str(self.kernel.__name__).removeprefix("_")

    @property
    def size_label(self) -> str:
        if self.size_class is None:
            return "any"
        return f"<= {self.size_class}" if self.size_class in SIZE_CLASSES else f"> {SIZE_CLASSES[-1]}"

    @property
    def key(self) -> str:
        """The key names the binary. It has the types of the tensors, in the order of the kernel's parameters.

        Tables of int32 are left out, so that a kernel can take another and keep the tiles that users have tuned.
        """
        given = [self.args[name] for name in self.kernel.arg_names if name in self.args]
        dtypes = tuple(getattr(arg, "dtype", None) for arg in given if not isinstance(arg, int | float))
        return _key(self.name, self.size_label, tuple(self.constants.items()), dtypes)

    def keywords(self, tile: Tile) -> dict[str, Any]:
        """Return all that Triton is given, to compile or to run the kernel with this tile."""
        # On AMD, Triton compiles another binary, with 32-bit offsets, for each tensor whose storage is under 2 GiB.
        # One launch meets both kinds. Triton takes the size from an argument's `ptr_range`, where it has one.
        for arg in self.args.values():
            if isinstance(arg, Tensor):
                arg.ptr_range = _any_size  # type: ignore[attr-defined]
        return {**self.args, **self.constants, **tile}

    def start(self, tile: Tile) -> Any:
        """Run the kernel, and return the binary that ran."""
        return self.kernel[self.grid(tile)](**self.keywords(tile))


def _any_size() -> int:
    return 2**63


@cache
def _key(name: str, size: str, constants: tuple[tuple[str, Any], ...], dtypes: tuple[Any, ...]) -> str:
    types = [str(dtype).removeprefix("torch.") for dtype in dtypes if dtype != torch.int32]
    settings = [f"{constant}={value}" for constant, value in constants]
    return f"{name}[{size}]({', '.join(types + settings)})"


class Launcher(Protocol):
    @property
    def gpu(self) -> Gpu: ...

    def __call__(self, launch: Launch, /) -> None: ...


def shrinking(best: Tile, **least: int) -> Iterator[Tile]:
    """Yield `best`, then ever smaller tiles, down to the `least` of each block and no pipelining.

    Stages go first, since a third buys less than a wide block does. Then the largest block is halved.
    """
    tile = dict(best)
    while True:
        yield dict(tile)
        reducible = [block for block in least if tile[block] > least[block]]
        if tile["num_stages"] > 2:
            tile["num_stages"] -= 1
        elif reducible:
            tile[max(reducible, key=lambda block: tile[block])] //= 2
        elif tile["num_stages"] > 1:
            tile["num_stages"] = 1
        else:
            return


def switches(**constants: bool) -> dict[str, bool]:
    """Return those of a kernel's optional constants that are on. The others then stay out of its key."""
    return {name: True for name, is_on in constants.items() if is_on}


def present(**tensors: Tensor | None) -> dict[str, Tensor]:
    """Return those of a kernel's optional tensors that are given. The others then stay out of its key."""
    return {name: tensor for name, tensor in tensors.items() if tensor is not None}


def doublings(least: int, most: int) -> tuple[int, ...]:
    return tuple(least << shift for shift in range((most // least).bit_length()))


def power_of_two(size: int, least: int = 1, most: int = 2**30) -> int:
    """Return the block that covers `size`, within bounds."""
    return max(least, min(most, 1 << max(size - 1, 0).bit_length()))
