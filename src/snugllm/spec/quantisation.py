"""This says which of a checkpoint's matrices are quantised, and how."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Literal

from snugllm.spec.errors import BadInputError
from snugllm.spec.formats import FLOATS, FP8_ON_LOADING, GGUF_FORMATS, PLAIN, WeightFormat

EVERY_MODULE = re.compile("")

_CACHE_SCALES = ("{0}_scale", "{0}_proj.{0}_scale", "attn.{0}_scale", "{0}_proj.output_scale", "kv_scale")


def cache_scale_names(attention: str, side: Literal["k", "v"]) -> list[str]:
    """Return the names that writers give to the scale of an attention module's keys, or of its values."""
    return [f"{attention}.{name.format(side)}" for name in _CACHE_SCALES]


@dataclass(frozen=True)
class Scheme:
    """A scheme is one way of quantising, with the modules that a config gives it to.

    `targets` matches at the start of their names. Or it lists them, and a name then stands for all that is inside it.
    """

    targets: re.Pattern[str] | frozenset[str] = field(repr=False)
    formats: tuple[WeightFormat, ...]  # the config's own, then others that writers store it as

    def covers(self, module: str) -> bool:
        if isinstance(self.targets, re.Pattern):
            return bool(self.targets.match(module))
        return not self.targets.isdisjoint(accumulate(module.split("."), "{}.{}".format))

    def lists(self, module: str) -> bool:
        """Tell whether it has this very module by name."""
        return isinstance(self.targets, frozenset) and module in self.targets


@dataclass(frozen=True)
class Quantisation:
    """Configs list their exceptions loosely or not at all, so a checkpoint's own tensors have the last word."""

    schemes: tuple[Scheme, ...] = ()  # The first that covers a module applies.
    ignored: re.Pattern[str] | None = None
    tensors: frozenset[str] | None = field(default=None, repr=False)  # the checkpoint's names, if they are at hand
    is_exact: bool = False  # whether the schemes are known to be right, so that the tensors' names have no say
    cache_scheme: Literal["fp8", "other"] | None = None  # the KV cache that the config says its scales are for
    renamed: tuple[tuple[str, str], ...] = ()  # starts of the config's names, and what the layers call them

    @classmethod
    def of_types(cls, types: Mapping[str, str]) -> "Quantisation":
        """Describe a GGUF file, given the type of each tensor. Opening the file has refused any other types."""
        modules = defaultdict(set)
        for name, dtype in types.items():
            if dtype == "I32":  # A table of integers is no matrix.
                continue
            modules[PLAIN if dtype in FLOATS else GGUF_FORMATS[dtype]].add(name.removesuffix(".weight"))
        in_order = sorted(modules, key=lambda each: each.name)
        schemes = tuple(Scheme(frozenset(modules[each]), (each,)) for each in in_order)
        return cls(schemes, tensors=frozenset(types), is_exact=True)

    @property
    def formats(self) -> list[WeightFormat]:
        """These are the quantised formats that a matrix may have."""
        return [each for scheme in self.schemes for each in scheme.formats if each != PLAIN]

    @property
    def block(self) -> int:
        """A run of this many columns holds whole words and whole groups, in every format."""
        return math.lcm(*(each.grain for each in self.formats))

    def in_fp8(self) -> "Quantisation":
        """Return what `--quantization fp8` makes of it. A checkpoint that is in fp8 already stays as it is."""
        if not self.formats:
            return replace(self, schemes=(Scheme(EVERY_MODULE, (FP8_ON_LOADING,)),), ignored=None, is_exact=True)
        others = [each.name for each in self.formats if each.kind not in ("fp8", "mxfp8")]
        if others:
            raise BadInputError(
                f"--quantization fp8 takes an unquantised checkpoint, and this one has {others[0]} weights. "
                "Leave it out."
            )
        return self

    def ignoring(self, pattern: str) -> "Quantisation":
        """Return it with more exceptions, which a family's configs are known to leave out."""
        listed = [self.ignored.pattern] if self.ignored else []
        return replace(self, ignored=re.compile("|".join([*listed, pattern])))

    def format_of(self, weights: Sequence[str], *, usually_quantised: bool = True) -> WeightFormat:
        """Return the format of one matrix. `weights` are the names that it may have, the published one first."""
        if self.tensors is None or self.is_exact:
            return self._configured(weights, usually_quantised=usually_quantised)
        # Formats may share their tensors' names. Among equals, the config's choice wins, and then the simplest.
        modules = self._spellings(weights)
        named = [scheme for scheme in self.schemes if any(map(scheme.covers, modules))]
        candidates = [PLAIN, *(each for scheme in named for each in scheme.formats)]
        candidates += sorted(self.formats, key=lambda each: len(each.parts))
        # One that lacks a part is still chosen by the rest, so that the loader names the part.
        return max(candidates, key=lambda each: max(self._parts_held(each, weight) for weight in weights))

    def scales_cache(self, attention: str, side: Literal["k", "v"]) -> bool:
        """Tell whether this module's keys or values have a calibrated scale for an fp8 cache."""
        if self.tensors is None or self.cache_scheme == "other":
            return self.cache_scheme == "fp8"
        return not self.tensors.isdisjoint(cache_scale_names(attention, side))

    def _configured(self, weights: Sequence[str], *, usually_quantised: bool) -> WeightFormat:
        """Go by the config alone. A matrix that is seldom quantised is so only if a scheme lists it."""
        if self._ignores(weights[0]):
            return PLAIN
        modules = self._spellings([weight for weight in weights if not self._ignores(weight)])
        for module in modules:
            for scheme in self.schemes:
                if scheme.lists(module):
                    return scheme.formats[0]
        for scheme in self.schemes if usually_quantised else ():
            if any(map(scheme.covers, modules)):
                return scheme.formats[0]
        return PLAIN

    def _ignores(self, weight: str) -> bool:
        return self.ignored is not None and any(map(self.ignored.match, self._spellings([weight])))

    def _spellings(self, weights: Sequence[str]) -> list[str]:
        """Return the names by which a config may know the modules of these weights."""
        spellings = []
        for weight in weights:
            module = weight.removesuffix(".weight")
            spellings.append(module)
            spellings += [start + module.removeprefix(own) for start, own in self.renamed if module.startswith(own)]
        return spellings

    def _parts_held(self, weight_format: WeightFormat, weight: str) -> int:
        """Count the format's parts that the checkpoint has. Without the values, none counts."""
        tensors = self.tensors or ()
        if weight_format.values.name(weight) not in tensors:
            return 0
        return sum(part.name(weight) in tensors for part in weight_format.parts)


def own_name(stored: str, renamed: Sequence[tuple[str, str]]) -> str:
    """Return what the layers call a checkpoint's tensor. The first start in `renamed` that it has is replaced."""
    for start, own_start in renamed:
        if stored.startswith(start):
            return own_start + stored.removeprefix(start)
    return stored
