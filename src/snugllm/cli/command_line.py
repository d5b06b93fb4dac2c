"""A command's words are read as vLLM reads them, and joined by those of its `--config`, before typer parses them."""

import re
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from typer.core import TyperCommand, TyperOption

from snugllm.compat.adoption import is_foreign_value
from snugllm.compat.arguments import Argument
from snugllm.compat.config_file import read_config_file
from snugllm.spec.errors import BadInputError
from snugllm.spec.options import JSON_OBJECTS, hint_at_nearest

FOREIGN = "snugllm.foreign"
"""Under this key, a context's `meta` has the arguments that are vLLM's and not the command's own."""

_FLAG = re.compile(r"--?[A-Za-z][\w.+-]*(=.*)?", re.DOTALL)
_SWITCH = re.compile(r"(no|enable|disable|enforce|skip|async|use)-.*|.*-only|headless|ep|O\d")
_TAKES_SEVERAL = ("served-model-name", "api-key")


class FlexibleCommand(TyperCommand):
    """This command takes `--config`, vLLM's flags, and flags that are spelt with underscores."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        options = [each for each in self.get_params(ctx) if isinstance(each, TyperOption)]
        line = CommandLine(options, args, has_one_model=any(each.name == "model" for each in self.params))
        own, ctx.meta[FOREIGN] = line.sorted()
        return super().parse_args(ctx, own)


class CommandLine:
    """A command line holds the models and the arguments of a command, whether they were typed or in its file."""

    def __init__(self, options: Sequence[TyperOption], words: Sequence[str], *, has_one_model: bool) -> None:
        self._options = {name: option for option in options for name in (*option.opts, *option.secondary_opts)}
        self._has_one_model = has_one_model
        self._models: list[str] = []
        self._arguments: list[Argument] = []
        self._read_words(deque(words))
        files = [each.values[0] for each in self._arguments if each.key == "config" and each.values]
        if len(files) > 1:
            raise BadInputError("Give --config only once.")
        if files:
            self._read_file(Path(files[0]))
        self._find_model_after_names()

    def sorted(self) -> tuple[list[str], list[Argument]]:
        """Return the words for typer, and the arguments that are vLLM's. Typer refuses those that are nobody's."""
        own = []
        foreign = []
        for argument in self._arguments:
            option = self._option(argument)
            if option and not self._has_foreign_value(argument, option):
                own += _as_words(argument, option)
            elif argument.is_known:
                foreign.append(argument)
            else:
                own.append(argument.name)
        return [*own, "--", *self._models], foreign

    def _has_foreign_value(self, argument: Argument, option: TyperOption) -> bool:
        """What such a value means may depend on the model, so a command with several takes only Snug's."""
        return self._has_one_model and any(is_foreign_value(str(option.name), value) for value in argument.values)

    def _read_words(self, words: deque[str]) -> None:
        while words:
            word = words.popleft()
            if word == "--":
                self._models += words
                return
            if not _FLAG.fullmatch(word):
                self._models.append(word)
                continue
            name, has_value, value = word.partition("=")
            argument = Argument(name, (value,) if has_value else ())
            argument = replace(argument, values=(*argument.values, *self._take_values(argument, words)))
            if argument.name == "--model":
                self._models += argument.values
            else:
                self._arguments.append(argument)

    def _take_values(self, argument: Argument, words: deque[str]) -> Iterator[str]:
        """Take the words that belong to a flag. Until MODEL is named, one of those that follow may be MODEL."""
        option = self._option(argument)
        if option and option.is_flag:
            return
        if not argument.values and words and (option or _is_value(words[0], argument)):
            yield words.popleft()
        takes_more = argument.key in _TAKES_SEVERAL if option else bool(self._models)
        while takes_more and self._has_one_model and words and not words[0].startswith("-"):
            yield words.popleft()

    def _read_file(self, path: Path) -> None:
        """Add the file's arguments, except those that were typed."""
        typed = {self._identity(each) for each in self._arguments}
        for key, value in read_config_file(path).items():
            argument = Argument.of(key, value)
            option = self._option(replace(argument, name=f"--{argument.key}"))
            if argument.key in ("config", "help"):
                raise BadInputError(f"{path} cannot have the key {key}. Give it on the command line.")
            if option and option.is_flag != isinstance(value, bool):
                wanted = "true or false" if option.is_flag else "a value, and not true or false"
                raise BadInputError(f"In {path}, {key} takes {wanted}.")
            if not option and not argument.is_known:
                names = [name.lstrip("-") for name in self._options]
                raise BadInputError(f"In {path}, Snug has no option {key:.80}.{hint_at_nearest(key, names)}")
            is_off_already = option and argument.is_negated and not option.secondary_opts
            if argument.key == "model":
                self._models = self._models or list(argument.values)
            elif self._identity(argument) not in typed and not is_off_already:
                self._arguments.append(argument)

    def _find_model_after_names(self) -> None:
        """In `--served-model-name NAME MODEL`, the last word is no second name."""
        for at, argument in enumerate(self._arguments):
            if not self._models and argument.key in _TAKES_SEVERAL and len(argument.values) > 1:
                *values, model = argument.values
                self._arguments[at] = replace(argument, values=tuple(values))
                self._models.append(model)

    def _option(self, argument: Argument) -> TyperOption | None:
        return self._options.get(argument.name.replace("_", "-"))

    def _identity(self, argument: Argument) -> str:
        """Return a name that all spellings of an option share."""
        option = self._option(argument) or self._options.get(f"--{argument.key}")
        if option:
            return str(option.name)
        sets_all = argument.option and argument.option not in JSON_OBJECTS  # Several flags may add to one object.
        return argument.option if sets_all else argument.key


def _is_value(word: str, argument: Argument) -> bool:
    """The table of vLLM's flags does not say which take a value, but the name of a switch shows it."""
    is_switch = argument.is_negated or _SWITCH.fullmatch(argument.key)
    return not is_switch and word != "--" and not _FLAG.fullmatch(word)


def _as_words(argument: Argument, option: TyperOption) -> list[str]:
    name = argument.name.replace("_", "-")
    if not option.is_flag and not argument.values:
        raise BadInputError(f"{name} needs a value.")
    if len(argument.values) > 1 and not option.multiple:
        raise BadInputError(f"{name} takes one value in Snug, not {len(argument.values)}.")
    return [f"{name}={value}" for value in argument.values] or [name]
