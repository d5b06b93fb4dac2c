"""This says which of a checkpoint's matrices are quantised, and how."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from snugllm.spec.formats import PLAIN, WHOLE, WeightFormat

EVERY_MODULE = re.compile("")


@dataclass(frozen=True)
class Scheme:
    """A scheme is one way of quantising, with the modules that a config gives it to."""

    targets: re.Pattern[str]  # matches at the start of the modules that the config gives it to
    formats: tuple[WeightFormat, ...]  # the config's own, then others that writers store it as


@dataclass(frozen=True)
class Quantisation:
    """Configs list their exceptions loosely or not at all, so a checkpoint's own tensors have the last word."""

    schemes: tuple[Scheme, ...] = ()
    ignored: re.Pattern[str] | None = None
    tensors: frozenset[str] | None = field(default=None, repr=False)  # the checkpoint's names, if they are at hand
    scales_cache: bool = False  # whether the config says that the checkpoint has scales for an fp8 KV cache

    @property
    def block(self) -> int:
        """A run of this many columns holds whole words and whole groups, in every format."""
        widths = [part.block[1] for scheme in self.schemes for each in scheme.formats for part in each.parts]
        return math.lcm(*(width for width in widths if width != WHOLE))

    def format_of(self, weights: Sequence[str], *, usually_quantised: bool = True) -> WeightFormat:
        """Return the format of one matrix. `weights` are the names that it may have, the published one first."""
        module = weights[0].removesuffix(".weight")
        named = [scheme for scheme in self.schemes if scheme.targets.match(module)]
        if self.tensors is None:
            ignored = self.ignored is not None and self.ignored.match(module)
            if named and usually_quantised and not ignored:
                return named[0].formats[0]
            return PLAIN
        candidates = [PLAIN]
        for scheme in (*named, *self.schemes):
            candidates += scheme.formats
        # One that lacks a part is still chosen by the rest, so that the loader names the part.
        return max(candidates, key=lambda each: max(self._parts_held(each, weight) for weight in weights))

    def _parts_held(self, weight_format: WeightFormat, weight: str) -> int:
        """Count the format's parts that the checkpoint has. Without the values, none counts."""
        tensors = self.tensors or ()
        if weight_format.values.name(weight) not in tensors:
            return 0
        return sum(part.name(weight) in tensors for part in weight_format.parts)
